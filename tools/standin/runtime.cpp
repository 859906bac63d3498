// libcudart: what torch needs to see two GPUs. Preloading puts these in front of the real library's.
// The runtime's handles and error numbers are the driver's, so the driver's types serve.
#include <driver_types.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "machine.h"

struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

namespace {

constexpr size_t MEMORY_BYTES = 80ull << 30;
thread_local CUresult launch_error = CUDA_SUCCESS;

CUresult use_device(int device) {
  CUcontext context;
  cuInit(0);
  TRY(cuDevicePrimaryCtxRetain(&context, device));
  return cuCtxSetCurrent(context);
}

// A call that needs a context takes the first device's if the thread has none.
int bound_device() {
  if (!current_context()) use_device(0);
  return current_context()->device;
}

CUresult bind(CUstream* stream) {
  bound_device();
  return resolve(stream);
}

template <class T, class U>
CUresult answer(T* result, U value) {
  if (result) *result = T(value);
  return CUDA_SUCCESS;
}

}  // namespace

// These take no arguments that matter here.
#define SUCCEEDS(name) \
  CUresult name() { return CUDA_SUCCESS; }
// aten.py runs torch's ops on the CPU. One that it misses must fail, not quietly compute nothing.
#define HAS_NO_GPU(name) \
  CUresult name() { return launch_error = CUDA_ERROR_NO_BINARY_FOR_GPU; }

extern "C" {

CUresult cudaGetLastError() { return std::exchange(launch_error, CUDA_SUCCESS); }
CUresult cudaPeekAtLastError() { return launch_error; }
HAS_NO_GPU(cudaLaunchKernel)
HAS_NO_GPU(cudaLaunchKernelExC)
HAS_NO_GPU(__cudaLaunchKernel)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)

// Devices

CUresult cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
CUresult cudaGetDeviceCount(int* count) { return cuInit(0), answer(count, DEVICES); }
CUresult cudaGetDevice(int* device) { return answer(device, current_context() ? current_context()->device : 0); }
CUresult cudaSetDevice(int device) { return use_device(device); }
CUresult cudaDeviceSynchronize() { return bound_device(), synchronize(nullptr); }
CUresult cudaDeviceCanAccessPeer(int* can) { return answer(can, 0); }

CUresult cudaDeviceGetAttribute(int* value, CUdevice_attribute attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device) ? answer(value, 0) : CUDA_SUCCESS;
}

CUresult cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const Gpu& gpu = standin_settings.gpus[device];
  *properties = {};
  properties->major = gpu.capability / 10;
  properties->minor = gpu.capability % 10;
  properties->multiProcessorCount = gpu.sms;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = gpu.shared_bytes;
  properties->maxThreadsPerMultiProcessor = gpu.threads_per_sm;
  properties->maxThreadsPerBlock = 1024;
  properties->regsPerMultiprocessor = 65536;
  properties->warpSize = 32;
  properties->l2CacheSize = 50 << 20;
  properties->totalGlobalMem = MEMORY_BYTES;
  return cuDeviceGetName(properties->name, sizeof properties->name, device);
}

CUresult cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {  // its name in CUDA 12
  return cudaGetDeviceProperties(properties, device);
}

CUresult cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, cuuint64_t flags,
                                          CUdriverProcAddressQueryResult* found) {
  return cuGetProcAddress(name, function, version, flags, found);
}

// Memory

CUresult cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = MEMORY_BYTES); }

CUresult cudaMalloc(void** start, size_t size) {
  TRY(check_capture_allows_unsafe_call());
  *start = size && size <= MEMORY_BYTES ? allocate(size, bound_device()) : nullptr;
  return *start || !size ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cudaFree(void* start) { return bound_device(), start ? release(start) : CUDA_SUCCESS; }
CUresult cudaHostAlloc(void** start, size_t size) { return CUresult(posix_memalign(start, 4096, size)); }
CUresult cudaFreeHost(void* start) { return free(start), CUDA_SUCCESS; }

CUresult cudaMemcpyAsync(void* to, const void* from, size_t size, int, CUstream stream) {
  TRY(bind(&stream));
  return enqueue(stream, [=] { return memmove(to, from, size), CUDA_SUCCESS; });
}

CUresult cudaMemsetAsync(void* start, int value, size_t size, CUstream stream) {
  return bound_device(), size ? cuMemsetD8Async(CUdeviceptr(start), value, size, stream) : CUDA_SUCCESS;
}

// Streams and events. All work is already done, so there is never anything to wait for.

CUresult cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return answer(least, 0), answer(greatest, -5); }
CUresult cudaStreamCreateWithPriority(CUstream* stream) { return answer(stream, new_stream(bound_device())); }
CUresult cudaStreamCreateWithFlags(CUstream* stream) { return cudaStreamCreateWithPriority(stream); }
CUresult cudaStreamSynchronize(CUstream stream) { return bound_device(), cuStreamSynchronize(stream); }
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaStreamDestroy)

CUresult cudaEventCreateWithFlags(CUevent* event) { return answer(event, new CUevent_st); }
CUresult cudaEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cudaEventRecord(CUevent event) { return answer(&event->recorded, std::chrono::steady_clock::now()); }
CUresult cudaEventRecordWithFlags(CUevent event) { return cudaEventRecord(event); }
CUresult cudaEventSynchronize() { return standin_settings.synchronizations++, check_capture_allows_unsafe_call(); }
SUCCEEDS(cudaEventQuery)

CUresult cudaEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return answer(milliseconds, std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count());
}

// Graphs, of one stream each. An executable graph is a copy of the captured one.

CUresult cudaThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

CUresult cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static std::atomic<unsigned long long> captures;
  REQUIRE(stream && stream != CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED, "the default stream can't capture");
  *stream = {stream->device, new CUgraph_st, ++captures, mode, std::this_thread::get_id()};
  return CUDA_SUCCESS;
}

CUresult cudaStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  REQUIRE(!stream->invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier call ruined the capture");
  return CUDA_SUCCESS;
}

CUresult cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  if (!stream || stream == CU_STREAM_LEGACY || !stream->capture) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  return answer(status, stream->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cudaStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, unsigned long long* id,
                                  CUgraph* graph) {
  cudaStreamIsCapturing(stream, status);
  if (*status) answer(id, stream->capture_id), answer(graph, stream->capture);
  return CUDA_SUCCESS;
}

CUresult cudaStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, unsigned long long* id,
                                     CUgraph* graph) {  // its name in CUDA 12
  return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

CUresult cudaGraphGetNodes(CUgraph graph, void*, size_t* count) { return answer(count, graph->nodes.size()); }
CUresult cudaGraphInstantiateWithFlags(CUgraph* copy, CUgraph graph) { return answer(copy, new CUgraph_st(*graph)); }
CUresult cudaGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cudaGraphExecDestroy(CUgraph graph) { return cudaGraphDestroy(graph); }

CUresult cudaGraphLaunch(CUgraph graph) {
  for (auto& node : graph->nodes) TRY(node());
  return CUDA_SUCCESS;
}

// Lets aten.py add its ops to a graph.
CUresult standin_enqueue(CUstream stream, CUresult (*work)()) {
  TRY(bind(&stream));
  return enqueue(stream, work);
}

}  // extern "C"
