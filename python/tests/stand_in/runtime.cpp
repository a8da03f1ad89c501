// Overrides the calls that PyTorch makes to libcudart and cuBLAS.

#include <dlfcn.h>
#include <driver_types.h>

#include <utility>

#include "machine.h"

namespace {

thread_local Status last_error = kOk;
const void* sleep_kernel = nullptr;

Status remember(Status status) {
  if (status != kOk && status != kNotReady) last_error = status;
  return status;
}

Status not_supported() { return kNotSupported; }

}  // namespace

#define QUERY(signature, body) \
  extern "C" Status signature { return remember(with_machine([&](Machine& m) { return body; })); }

// Most of the runtime's calls first create the current device's context.
#define CALL(signature, body) \
  QUERY(signature, m.set_device(current_device()) != kOk ? kNoDevice : (body))

extern "C" {

Status cudaGetLastError() { return std::exchange(last_error, kOk); }
Status cudaPeekAtLastError() { return last_error; }
Status cudaDriverGetVersion(int* version) { return give(version, kCudaVersion); }
Status cudaGetDevice(int* device) { return give(device, current_device()); }
Status cudaDeviceGetAttribute(int* value) { return give(value, 1024); }
Status cudaDeviceCanAccessPeer(int* can) { return give(can, setting("STAND_IN_PEERS", 0)); }
Status cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, give(most, -3); }
Status cudaStreamGetPriority(Handle, int* priority) { return give(priority, 0); }
Status cudaEventElapsedTime(float* milliseconds) { return give(milliseconds, 1); }
Status cudaGraphGetNodes(Handle, void*, size_t* count) { return give(count, 1); }
Status cudaGraphInstantiateWithFlags(Handle* runnable, Handle graph) { return give(runnable, graph); }
Status cudaHostAlloc(void** host, size_t size_bytes) { return give(host, std::malloc(size_bytes)); }
Status cudaFreeHost(void* host) { return std::free(host), kOk; }
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return give(blocks, 1); }

Status cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties = {};
  std::strcpy(p.name, kName);
  p.totalGlobalMem = the_machine().total_bytes;
  p.major = 9, p.multiProcessorCount = 8, p.warpSize = 32, p.regsPerMultiprocessor = 65536;
  p.maxThreadsPerBlock = 1024, p.maxThreadsPerMultiProcessor = 2048;
  p.sharedMemPerBlock = p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 48 << 10;
  std::fill_n(p.maxThreadsDim, 3, 1024), std::fill_n(p.maxGridSize, 3, 65535);
  return kOk;
}
Status cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

Status cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->binaryVersion = attributes->ptxVersion = 90;
  return kOk;
}

Status cudaPointerGetAttributes(cudaPointerAttributes* attributes) {
  return give(attributes, cudaPointerAttributes{});
}

// What is read back from a device is all zeros.
Status cudaMemcpy(void* to, const void*, size_t size_bytes, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0, size_bytes);
  return kOk;
}
Status cudaMemcpyAsync(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind) {
  return cudaMemcpy(to, from, size_bytes, kind);
}

Status cudaGetDriverEntryPointByVersion(const char* name, void** function, int, Handle, int* found) {
  void* ours = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  *function = ours ? ours : (void*)&not_supported;
  return give(found, 0);
}
Status cudaGetDriverEntryPoint(const char* name, void** function, Handle flags, int* found) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, found);
}

void __cudaRegisterFunction(void*, const void* kernel, const char* name) {
  if (std::strstr(name, "spin_kernel")) sleep_kernel = kernel;
}
Status __cudaGetKernel(const void** handle, const void* kernel) { return give(handle, kernel); }

}  // extern "C"

struct Extent {
  unsigned x, y, z;
};

// A launch is announced with its stream, and then made.
thread_local Handle launch_stream = 0;
extern "C" Status __cudaPushCallConfiguration(Extent, Extent, size_t, Handle stream) {
  return give(&launch_stream, stream);
}
CALL(cudaLaunchKernel(const void* kernel),
     kernel == sleep_kernel ? give(&m.streams[launch_stream].progress.busy_during, m.waits) : kOk)
extern "C" Status __cudaLaunchKernel(const void* kernel) { return cudaLaunchKernel(kernel); }

QUERY(cudaGetDeviceCount(int* count), (*count = m.gpus.size()) ? kOk : kNoDevice)
QUERY(cudaSetDevice(int device), m.set_device(device))
CALL(cudaDeviceSynchronize(), m.wait_for_device())
CALL(cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes), m.memory_info(free_bytes, total_bytes))
CALL(cudaMalloc(Handle* address, size_t bytes), m.take(address, current_device(), bytes, false))
CALL(cudaFree(Handle address), address ? (m.wait({}), m.release(address)) : kOk)
CALL(cudaIpcGetMemHandle(Memory* handle, Handle address), m.export_plain(handle, address))
CALL(cudaIpcOpenMemHandle(Handle* address, cudaIpcMemHandle_t handle),
     m.import_plain(address, *(const Memory*)handle.reserved))
CALL(cudaIpcCloseMemHandle(Handle address), m.release(address))
CALL(cudaIpcOpenEventHandle(Handle* event), m.create_event(event))
CALL(cudaEventCreate(Handle* event), m.create_event(event))
CALL(cudaEventCreateWithFlags(Handle* event), m.create_event(event))
CALL(cudaEventDestroy(Handle event), m.destroy_event(event))
CALL(cudaEventRecord(Handle event, Handle stream), m.record(event, stream))
CALL(cudaEventRecordWithFlags(Handle event, Handle stream), m.record(event, stream))
CALL(cudaEventQuery(Handle event), m.query(m.events[event]))
CALL(cudaEventSynchronize(Handle event), m.wait(m.events[event]))
CALL(cudaStreamCreate(Handle* stream), m.create_stream(stream))
CALL(cudaStreamCreateWithPriority(Handle* stream), m.create_stream(stream))
CALL(cudaStreamWaitEvent(Handle stream, Handle event), m.follow(stream, event))
CALL(cudaStreamQuery(Handle stream), m.query(m.streams[stream].progress))
CALL(cudaStreamSynchronize(Handle stream), m.wait(m.streams[stream].progress))
CALL(cudaStreamBeginCapture(Handle stream), give(&m.streams[stream].progress.capture, m.new_handle()))
CALL(cudaStreamEndCapture(Handle stream, Handle* graph), m.end_capture(stream, graph))
CALL(cudaStreamIsCapturing(Handle stream, int* status),
     m.capture_info(stream, status, nullptr, nullptr, nullptr))
CALL(cudaStreamGetCaptureInfo(Handle stream, int* status, Handle* id, Handle* graph, void*, void*,
                              size_t* count),
     m.capture_info(stream, status, id, graph, count))
CALL(cudaStreamGetCaptureInfo_v2(Handle stream, int* status, Handle* id, Handle* graph, void*,
                                 size_t* count),
     m.capture_info(stream, status, id, graph, count))

NOTHING(__cudaPopCallConfiguration)
NOTHING(cudaDeviceEnablePeerAccess)
NOTHING(cudaFuncSetAttribute)
NOTHING(cudaGraphDestroy)
NOTHING(cudaGraphExecDestroy)
NOTHING(cudaGraphLaunch)
NOTHING(cudaHostRegister)
NOTHING(cudaHostUnregister)
NOTHING(cudaIpcGetEventHandle)
NOTHING(cudaLaunchKernelExC)
NOTHING(cudaMemcpyPeerAsync)
NOTHING(cudaMemset)
NOTHING(cudaMemsetAsync)
NOTHING(cudaStreamDestroy)
NOTHING(cudaThreadExchangeStreamCaptureMode)

// Enough of cuBLAS for matrix products.
extern "C" Status cublasCreate_v2(Handle* handle) { return give(handle, 1); }
extern "C" Status cublasGetMathMode(Handle, int* mode) { return give(mode, 0); }
extern "C" Status cublasLtMatmulAlgoGetHeuristic(Handle, void*, void*, void*, void*, void*, void*, int,
                                                 void*, int* found) {
  return give(found, 1);
}
NOTHING(cublasLtMatmul)
NOTHING(cublasDestroy_v2)
NOTHING(cublasGemmEx)
NOTHING(cublasGemmStridedBatchedEx)
NOTHING(cublasSetMathMode)
NOTHING(cublasSetStream_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSgemmStridedBatched)
NOTHING(cublasSgemm_v2)
