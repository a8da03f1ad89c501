// Stands in for libcuda and NVML, as far as PyTorch and `vramsim-gpu` call them.

#include <sys/mman.h>
#include <unistd.h>

#include "machine.h"

namespace {

thread_local std::vector<Handle> pushed_contexts;

// The start of CUmemAllocationProp.
struct Properties {
  int kind, handle_types, location_kind, device;
  void* windows_metadata;
  uint8_t compression, is_rdma_capable;
};
constexpr int kFileHandle = 1, kFabricHandle = 8;
constexpr int kVirtualMemoryAttribute = 102, kFileHandleAttribute = 103, kRdmaAttribute = 110;
constexpr int kIsRdmaCapable = 15;

// With STAND_IN_PLAIN_PAGES=1 it refuses what its attributes promise, as WSL2's driver does.
Status create_page(Machine& m, Handle* physical, size_t bytes, const Properties& wanted) {
  if (wanted.handle_types & kFabricHandle) return kNotPermitted;
  const bool is_plain = !wanted.handle_types && !wanted.is_rdma_capable;
  if (!is_plain && setting("STAND_IN_PLAIN_PAGES", 0)) return kInvalidValue;
  if (Status error = m.take(physical, wanted.device, bytes, true)) return error;
  m.memory[*physical].is_rdma_capable = wanted.is_rdma_capable;
  return give(&m.memory[*physical].is_shareable, wanted.handle_types & kFileHandle);
}

// The file holds the page's record.
Status export_page(const Memory& page, int* descriptor) {
  if (!page.is_shareable) return kInvalidValue;
  *descriptor = memfd_create("page", 0);
  return write(*descriptor, &page, sizeof page) == sizeof page ? kOk : kOutOfMemory;
}

Status import_page(Machine& m, Handle* physical, int descriptor) {
  Memory page{};
  if (pread(descriptor, &page, sizeof page, 0) != sizeof page) return kInvalidValue;
  if (Status error = m.take(physical, page.device, page.size_bytes, true)) return error;
  return give(&m.memory[*physical].identity, page.identity);
}

Status copy_text(char* to, int room, const char* text) { return std::strncpy(to, text, room), kOk; }

}  // namespace

#define QUERY(signature, body) \
  extern "C" Status signature { return with_machine([&](Machine& m) { return (void)m, body; }); }

// Unlike the runtime, the driver creates no context by itself.
#define CALL(signature, body) QUERY(signature, current_context ? (body) : kNoContext)

extern "C" {

Status cuDriverGetVersion(int* version) { return give(version, kCudaVersion); }
Status cuGetErrorString(int, const char** text) { return give(text, "stand-in driver error"); }
Status cuDeviceGetName(char* name, int room) { return copy_text(name, room, kName); }
Status cuDeviceGetAttribute(int* value, int which) {
  return give(value, which == kVirtualMemoryAttribute || which == kFileHandleAttribute ||
                         which == kRdmaAttribute);
}
Status cuCtxGetCurrent(Handle* context) { return give(context, current_context); }
Status cuCtxSetCurrent(Handle context) { return give(&current_context, context); }
Status cuCtxPushCurrent_v2(Handle context) {
  pushed_contexts.push_back(current_context);
  return give(&current_context, context);
}
Status cuCtxPopCurrent_v2(Handle* context) {
  if (pushed_contexts.empty()) return kNoContext;
  give(context, current_context), give(&current_context, pushed_contexts.back());
  return pushed_contexts.pop_back(), kOk;
}
Status cuMemGetAllocationGranularity(size_t* bytes) { return give(bytes, kPageBytes); }
Status cuGraphNodeGetDependencies(Handle, void*, size_t* count) { return give(count, 0); }

Status nvmlDeviceGetCount_v2(int* count) { return give(count, installed_devices()); }
Status nvmlDeviceGetComputeRunningProcesses(Handle, int* count) { return give(count, 0); }

}  // extern "C"

QUERY(cuInit(), m.gpus.empty() ? kNoDevice : kOk)
QUERY(cuDeviceGetCount(int* count), give(count, m.gpus.size()))
QUERY(cuDeviceGet(int* device, int index), m.has(index) ? give(device, index) : kInvalidDevice)
QUERY(cuDeviceTotalMem_v2(size_t* bytes), give(bytes, m.total_bytes))
QUERY(cuDevicePrimaryCtxRetain(Handle* context, int device),
      (*context = kFirstContext + device, m.create_context(device)))
QUERY(cuDevicePrimaryCtxGetState(int device, int*, int* is_active),
      m.has(device) ? give(is_active, m.gpus[device].has_context) : kInvalidDevice)
CALL(cuCtxGetDevice(int* device), give(device, current_device()))
CALL(cuCtxSynchronize(), m.wait_for_device())

CALL(cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes), m.memory_info(free_bytes, total_bytes))
CALL(cuMemAlloc_v2(Handle* address, size_t bytes), m.take(address, current_device(), bytes, false))
QUERY(cuMemFree_v2(Handle address), (m.wait({}), m.release(address)))
QUERY(cuMemAddressReserve(Handle* address, size_t bytes), give(address, m.new_addresses(bytes)))
QUERY(cuMemCreate(Handle* physical, size_t bytes, const Properties* where),
      create_page(m, physical, bytes, *where))
QUERY(cuMemExportToShareableHandle(int* descriptor, Handle physical),
      export_page(m.memory[physical], descriptor))
QUERY(cuMemImportFromShareableHandle(Handle* physical, intptr_t descriptor),
      import_page(m, physical, descriptor))
QUERY(cuMemRelease(Handle physical), m.release(physical))
QUERY(cuMemMap(Handle address, size_t, size_t, Handle physical), m.map(address, physical))
QUERY(cuMemSetAccess(Handle address, size_t bytes, const Access* access, size_t count),
      m.grant(address, bytes, access, count))
QUERY(cuMemGetAccess(uint64_t* flags, const Access* location, Handle address),
      give(flags, (m.users[address] >> location->device & 1) * 3))
QUERY(cuPointerGetAttribute(int* value, int which, Handle address),
      which == kIsRdmaCapable && address - m.at(address).first < m.at(address).second.size_bytes
          ? give(value, m.at(address).second.is_rdma_capable)
          : kInvalidValue)
// Not CUDA's. Addresses lead nowhere, so this tells a test which byte of which memory is at one.
QUERY(standInLocate(Handle address, uint64_t* place),
      give(place, m.at(address).second.identity + (address - m.at(address).first)))
QUERY(cuMemUnmap(Handle address, size_t bytes), m.unmap(address, bytes))

CALL(cuEventCreate(Handle* event), m.create_event(event))
QUERY(cuEventDestroy_v2(Handle event), m.destroy_event(event))
QUERY(cuEventRecord(Handle event, Handle stream), m.record(event, stream))
QUERY(cuCtxRecordEvent(Handle, Handle event), m.record_everything(event))
QUERY(cuEventQuery(Handle event), m.query(m.events[event]))
QUERY(cuEventSynchronize(Handle event), m.wait(m.events[event]))
CALL(cuStreamCreate(Handle* stream), m.create_stream(stream))
QUERY(cuStreamGetCtx(Handle stream, Handle* context),
      give(context, stream ? kFirstContext + m.streams[stream].device : current_context))
QUERY(cuStreamWaitEvent(Handle stream, Handle event), m.follow(stream, event))
QUERY(cuStreamQuery(Handle stream), m.query(m.streams[stream].progress))
QUERY(cuStreamSynchronize(Handle stream), m.wait(m.streams[stream].progress))
QUERY(cuStreamGetCaptureInfo_v2(Handle stream, int* status, Handle* id, Handle* graph, void*,
                                size_t* count),
      m.capture_info(stream, status, id, graph, count))

NOTHING(cuDevicePrimaryCtxRelease_v2)
NOTHING(cuMemAddressFree)
NOTHING(cuStreamDestroy_v2)
NOTHING(cuThreadExchangeStreamCaptureMode)
NOTHING(nvmlDeviceGetHandleByPciBusId_v2)
NOTHING(nvmlInit)
NOTHING(nvmlInit_v2)

// PyTorch insists on finding these.
#define UNSUPPORTED(name) \
  extern "C" Status name() { return kNotSupported; }
UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuFuncSetCacheConfig)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuMemsetD32Async)
UNSUPPORTED(cuModuleGetFunction)
UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleLoadData)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuModuleUnload)
UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuStreamWriteValue32)
UNSUPPORTED(cuTensorMapEncodeTiled)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)
