// What the stand-in driver and runtime share: two GPUs, their contexts, streams and memory.
// Work runs at once, on the calling thread, unless its stream is capturing.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

constexpr int DEVICES = 2;

// Python sees these as well: keep them in step with library.py.
struct Gpu {
  int capability, sms, shared_bytes, threads_per_sm;
};
struct Settings {
  Gpu gpus[DEVICES];
  int driver_version;
  int synchronizations;  // how often the host has waited for a GPU
};
extern "C" Settings standin_settings;

// Opaque in cuda.h.
struct CUctx_st {
  int device;
  bool retained;
};
struct CUgraph_st {
  std::vector<std::function<CUresult()>> nodes;
};
struct CUstream_st {
  int device;
  CUgraph capture = nullptr;
  unsigned long long capture_id = 0;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id capturer;
  bool invalidated = false;
};
struct Allocation {
  char* start;
  size_t size;
  int device;
};

extern CUctx_st primary_contexts[DEVICES];
extern thread_local std::vector<CUcontext> context_stack;
extern thread_local CUstreamCaptureMode thread_capture_mode;

inline CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

// Notes which rule was broken, for a test to read, and returns `code`.
CUresult refuse(CUresult code, const char* rule);

#define REQUIRE(condition, code, rule) \
  if (!(condition)) return refuse(CUDA_ERROR_##code, rule)
#define TRY(call) \
  if (CUresult status = (call)) return status

CUstream new_stream(int device);
// Turns the names of the current device's default stream into that stream, and checks any other handle.
CUresult resolve(CUstream* stream);
CUresult enqueue(CUstream stream, std::function<CUresult()> work);

// A wait for one stream, or with null for the whole device. Either ruins a capture.
CUresult synchronize(CUstream stream);
// For calls such as allocation, which a capture forbids unless the thread's mode is relaxed.
CUresult check_capture_allows_unsafe_call();

void* allocate(size_t size, int device);
CUresult release(void* start);
extern "C" bool standin_find_allocation(uintptr_t address, Allocation* found);
