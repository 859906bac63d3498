// Scalar operations whose C++ forms differ from torch's.

template <class T>
__device__ __forceinline__ T maximum(T a, T b) {
  if constexpr (sizeof(T) == 4 && T(0.5) != 0 && __CUDA_ARCH__ >= 800) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  return a > b || a != a ? a : b;
}

template <class T>
__device__ __forceinline__ T minimum(T a, T b) {
  if constexpr (sizeof(T) == 4 && T(0.5) != 0 && __CUDA_ARCH__ >= 800) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  return a < b || a != a ? a : b;
}

template <class T>
__device__ __forceinline__ T shift_left(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? T((unsigned long long)a << b) : T(0);
}

template <class T>
__device__ __forceinline__ T shift_right(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? T(a >> b) : T(a < T(1) && a != T(0) ? -1 : 0);
}

// NVRTC turns a 64-bit sum with small products in it into dp2a or dp4a, whose 32 bits overflow.
// It can't where the terms come from here.
__device__ __forceinline__ long long opaque(long long x) {
  asm("" : "+l"(x));
  return x;
}

template <class T>
__device__ __forceinline__ T approximate_exp(T x) {
  if constexpr (sizeof(T) == 4) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
  }
  return exp(x);
}

// For magnitudes from 1 up. It is off by at most one unit in the last place.
template <class T>
__device__ __forceinline__ T approximate_reciprocal(T x) {
  if constexpr (sizeof(T) == 4) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  return 1 / x;
}

// 1 + erf(x), to 2e-7. The polynomial is a minimax fit of log2(erfc(|x|)) / |x|.
__device__ __forceinline__ float approximate_one_plus_erf(float x) {
  const float a = fabsf(x);
  float p = fmaf(a, -1.65588099e-5f, 2.03460047e-4f);
  p = fmaf(a, fmaf(a, fmaf(a, p, -7.03586556e-4f), -2.03490304e-3f), 2.93110684e-2f);
  p = fmaf(a, fmaf(a, fmaf(a, p, -0.148932531f), -0.918329954f), -1.62791395f) * a;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(p));
  return x < 0.0f ? p : 2.0f - p;
}
