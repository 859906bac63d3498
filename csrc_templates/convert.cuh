// Narrow floats are plain bits, so that kernels need no CUDA header.

typedef unsigned short float16;

typedef unsigned short bfloat16;

__device__ __forceinline__ float from_float16(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

__device__ __forceinline__ float16 to_float16(float x) {
  float16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}

__device__ __forceinline__ float round_to_float16(float x) { return from_float16(to_float16(x)); }

__device__ __forceinline__ float from_bfloat16(bfloat16 x) { return __uint_as_float((unsigned)x << 16); }

__device__ __forceinline__ bfloat16 to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  bfloat16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
#else
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Converted into the high half of a pair, the result is a float already.
__device__ __forceinline__ float round_to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return __uint_as_float(pair);
#else
  return from_bfloat16(to_bfloat16(x));
#endif
}

template <class To, class From>
__device__ __forceinline__ To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof(To));
  return result;
}
