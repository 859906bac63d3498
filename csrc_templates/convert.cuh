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

__device__ __forceinline__ float from_bfloat16(bfloat16 x) {
  float wide;
  asm("mov.b32 %0, {0, %1};" : "=f"(wide) : "h"(x));
  return wide;
}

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

typedef unsigned char float8_e4m3fn;

typedef unsigned char float8_e5m2;

// The code of the float8 nearest to a magnitude, ties to even. Too large a magnitude gives too large a code.
template <int mantissa_bits, int bias>
__device__ __forceinline__ unsigned nearest_float8(float magnitude) {
  constexpr int dropped = 23 - mantissa_bits;
  const unsigned bits = __float_as_uint(magnitude);
  if (bits < (128 - bias) << 23) return __float2uint_rn(magnitude * (1 << (bias - 1 + mantissa_bits)));
  return (bits - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// It has no infinity, and saturates.
__device__ __forceinline__ float8_e4m3fn to_float8_e4m3fn(float x) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return pair;
#else
  return (x != x ? 0x7f : min(nearest_float8<3, 7>(fabsf(x)), 0x7eu)) | (__float_as_uint(x) >> 24 & 0x80);
#endif
}

// Read as a float16, its bits are 256 times too small.
__device__ __forceinline__ float from_float8_e4m3fn(float8_e4m3fn x) {
  return (x & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000) : from_float16((x & 0x80) << 8 | (x & 0x7f) << 7) * 256;
}

// It overflows to infinity, which the hardware's conversion can't.
__device__ __forceinline__ float8_e5m2 to_float8_e5m2(float x) {
  return (x != x ? 0x7f : min(nearest_float8<2, 15>(fabsf(x)), 0x7cu)) | (__float_as_uint(x) >> 24 & 0x80);
}

__device__ __forceinline__ float from_float8_e5m2(float8_e5m2 x) { return from_float16(x << 8); }

template <class To, class From>
__device__ __forceinline__ To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof(To));
  return result;
}
