#include "machine.h"

#include <sys/mman.h>

#include <cstring>
#include <set>

// The driver claims CUDA 13.9, so that it takes the PTX of whichever NVRTC 13 is installed.
Settings standin_settings = {{{90, 132, 227 << 10, 2048}, {90, 132, 227 << 10, 2048}}, 13090, 0};
CUctx_st primary_contexts[DEVICES] = {{0}, {1}};
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

namespace {

thread_local const char* last_refusal = "";
CUstream_st default_streams[DEVICES] = {{0}, {1}};

// Never destroyed, because torch still frees memory while the process exits.
std::mutex& tables = *new std::mutex;
auto& streams = *new std::set<CUstream>;
auto& allocations = *new std::map<uintptr_t, Allocation>;

// Ruins every capture that `conflicts` picks, and says whether there was one.
bool invalidate_captures(const std::function<bool(CUstream)>& conflicts) {
  std::lock_guard lock(tables);
  bool any = false;
  for (CUstream stream : streams)
    if (stream->capture && conflicts(stream)) any = stream->invalidated = true;
  return any;
}

}  // namespace

CUresult refuse(CUresult code, const char* rule) {
  last_refusal = rule;
  return code;
}

extern "C" const char* standin_last_refusal() { return last_refusal; }

CUstream new_stream(int device) {
  std::lock_guard lock(tables);
  return *streams.insert(new CUstream_st{device}).first;
}

CUresult resolve(CUstream* stream) {
  REQUIRE(current_context(), INVALID_CONTEXT, "the thread has no current context");
  REQUIRE(*stream != CU_STREAM_PER_THREAD, NOT_SUPPORTED, "torch never uses the per-thread stream");
  if (!*stream || *stream == CU_STREAM_LEGACY) {
    *stream = &default_streams[current_context()->device];
    return CUDA_SUCCESS;
  }
  std::lock_guard lock(tables);
  REQUIRE(streams.count(*stream), INVALID_HANDLE, "there is no such stream");
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<CUresult()> work) {
  if (!stream->capture) return work();
  REQUIRE(!stream->invalidated, STREAM_CAPTURE_INVALIDATED, "an earlier call ruined the capture");
  stream->capture->nodes.push_back(std::move(work));
  return CUDA_SUCCESS;
}

CUresult synchronize(CUstream stream) {
  REQUIRE(current_context(), INVALID_CONTEXT, "the thread has no current context");
  int device = current_context()->device;
  bool ruined = invalidate_captures([&](CUstream other) { return stream ? other == stream : other->device == device; });
  REQUIRE(!ruined, STREAM_CAPTURE_UNSUPPORTED, "the host waited for a capturing stream");
  standin_settings.synchronizations++;
  return CUDA_SUCCESS;
}

CUresult check_capture_allows_unsafe_call() {
  bool ruined = invalidate_captures([](CUstream stream) {
    if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (stream->capturer == std::this_thread::get_id()) return stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && stream->capture_mode == thread_capture_mode;
  });
  REQUIRE(!ruined, STREAM_CAPTURE_UNSUPPORTED, "an unsafe call was made during a capture");
  return CUDA_SUCCESS;
}

void* allocate(size_t size, int device) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  memset(start, 0xFF, std::min<size_t>(size, 32 << 20));  // NaN, so that nothing can count on zeros
  std::lock_guard lock(tables);
  allocations[uintptr_t(start)] = {static_cast<char*>(start), size, device};
  return start;
}

CUresult release(void* start) {
  std::lock_guard lock(tables);
  auto found = allocations.find(uintptr_t(start));
  REQUIRE(found != allocations.end(), INVALID_VALUE, "there is no such allocation");
  munmap(start, found->second.size);
  allocations.erase(found);
  return CUDA_SUCCESS;
}

bool standin_find_allocation(uintptr_t address, Allocation* found) {
  std::lock_guard lock(tables);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return false;
  *found = std::prev(after)->second;
  return address - uintptr_t(found->start) < found->size;
}
