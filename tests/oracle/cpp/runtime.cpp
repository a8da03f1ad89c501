// Stands in for libcudart, libcuda and NVML: as much of them as PyTorch's native allocator calls.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "host.h"

Answer (*oracle_host)(Query, const std::array<uint64_t, 3>*) = nullptr;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t runtime(const Answer& answer) {
  const auto error = static_cast<cudaError_t>(answer.error);
  if (error != cudaSuccess) last_error = error;
  return error;
}

// The runtime and the driver number the errors that occur here alike.
CUresult driver(const Answer& answer) { return static_cast<CUresult>(answer.error); }

template <typename T>
Answer into(T* result, const Answer& answer) {
  if (answer.error == 0) *result = (T)answer.first;
  return answer;
}

[[noreturn]] void not_simulated() {
  std::fputs("PyTorch called a CUDA function that the stand-in runtime lacks\n", stderr);
  std::abort();
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorSimulated"; }
const char* cudaGetErrorString(cudaError_t error) {
  thread_local char text[32];
  std::snprintf(text, sizeof text, "simulated error %d.", error);
  return text;
}
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return runtime(into(count, ask(Query::DeviceCount))); }
cudaError_t cudaGetDevice(int* device) { return runtime(into(device, ask(Query::GetDevice))); }
cudaError_t cudaSetDevice(int device) { return runtime(ask(Query::SetDevice, device)); }
cudaError_t cudaDeviceSynchronize() { return runtime(ask(Query::SynchronizeDevice)); }

// The size lies at one offset in CUDA 12 and 13, and nothing else in the record matters.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime(into(&properties->totalGlobalMem, ask(Query::TotalBytes, device)));
}
cudaError_t cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const Answer answer = into(free_bytes, ask(Query::MemoryInfo));
  *total_bytes = answer.second;
  return runtime(answer);
}
cudaError_t cudaMalloc(void** address, size_t size_bytes) {
  return runtime(into(address, ask(Query::Allocate, size_bytes)));
}
cudaError_t cudaFree(void* address) { return runtime(ask(Query::Free, address)); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return runtime(into(event, ask(Query::CreateEvent)));
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime(ask(Query::RecordEvent, event, stream));
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Answer answer = ask(Query::PollEvent, event);
  return answer.error == 0 && !answer.first ? cudaErrorNotReady : runtime(answer);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime(ask(Query::SynchronizeEvent, event));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return runtime(ask(Query::DestroyEvent, event)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime(ask(Query::SynchronizeStream, stream));
}

// Every simulated capture is in relaxed mode already.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime(into(status, ask(Query::CaptureStatus, stream)));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData**,
                                     size_t* count) {
  const Answer capture = into(status, ask(Query::CaptureStatus, stream));
  if (capture.error != 0 || *status != cudaStreamCaptureStatusActive) return runtime(capture);
  if (id) *id = capture.second;
  if (graph) *graph = (cudaGraph_t)capture.second;
  if (!nodes) return cudaSuccess;
  const Answer frontier = into(nodes, ask(Query::CaptureFrontier, stream));
  *count = frontier.second;
  return runtime(frontier);
}
// CUDA 13 put an argument before the count.
cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t* parents,
                                         cudaGraphEdgeData* third, size_t* fourth) {
  size_t* count = CUDA_MAJOR >= 13 ? fourth : (size_t*)third;
  const Answer answer = ask(Query::NodeParents, node);
  const auto* known = (const cudaGraphNode_t*)answer.first;
  if (parents) std::copy_n(known, std::min(*count, answer.second), parents);
  *count = answer.second;
  return runtime(answer);
}
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                        unsigned long long* id, cudaGraph_t* graph,
                                        const cudaGraphNode_t** nodes, size_t* count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, nullptr, count);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  Dl_info self;
  dladdr((void*)&not_simulated, &self);
  void* found = dlsym(dlopen(self.dli_fname, RTLD_LAZY), name);
  *function = found ? found : (void*)&not_simulated;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(static_cast<cudaError_t>(error)), CUDA_SUCCESS;
}
// From 2.14 PyTorch adds the driver's log to its errors. This one logs nothing.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return CUDA_SUCCESS; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  return *value = 0, CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size_bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return driver(into(address, ask(Query::ReserveAddresses, size_bytes)));
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size_bytes) {
  return driver(ask(Query::ReleaseAddresses, address, size_bytes));
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size_bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  // A single machine has no fabric to share memory over.
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
  return driver(into(handle, ask(Query::CreatePhysical, size_bytes, properties->location.id)));
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return driver(ask(Query::ReleasePhysical, handle));
}
CUresult cuMemMap(CUdeviceptr address, size_t size_bytes, size_t,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  return driver(ask(Query::Map, address, size_bytes, handle));
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t size_bytes, const CUmemAccessDesc* access,
                        size_t) {
  return driver(ask(Query::GrantAccess, address, size_bytes, access->location.id));
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size_bytes) {
  return driver(ask(Query::Unmap, address, size_bytes));
}

// An out-of-memory message lists the device's processes. There are none.
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void**) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return *count = 0; }

}  // extern "C"

// PyTorch insists on finding these, and the allocator never calls them.
#define ABSENT(name)                                  \
  extern "C" void absent_##name() __asm__(#name); \
  void absent_##name() { not_simulated(); }
ABSENT(cuMemExportToShareableHandle)
ABSENT(cuMemGetAddressRange)
ABSENT(cuMemGetAllocationGranularity)
ABSENT(cuMemImportFromShareableHandle)
ABSENT(cuMemsetD32Async)
ABSENT(cuStreamWriteValue32)
ABSENT(nvmlDeviceGetNvLinkRemoteDeviceType)
ABSENT(nvmlDeviceGetNvLinkRemotePciInfo_v2)
ABSENT(nvmlSystemGetCudaDriverVersion_v2)
