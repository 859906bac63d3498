// Index arithmetic. `index_t` and `uindex_t` come with each kernel.

// For a numerator that is never negative, which spares the sign's correction.
__device__ __forceinline__ index_t divide(index_t a, index_t b) { return (uindex_t)a / (uindex_t)b; }

__device__ __forceinline__ index_t modulo(index_t a, index_t b) { return (uindex_t)a % (uindex_t)b; }

__device__ __forceinline__ index_t floor_divide(index_t a, index_t b) { return a / b - (a % b < 0); }

// By a run-time divisor, for which the host has prepared a multiplier and a shift.
__device__ __forceinline__ index_t multiply_to_divide(index_t a, index_t multiplier, index_t shift) {
  const uindex_t high = sizeof(index_t) == 4 ? __umulhi(a, multiplier) : __umul64hi(a, multiplier);
  return (high + a) >> shift;
}

extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);

// An index from a tensor. One that is out of range becomes 0, so that no access strays.
__device__ __forceinline__ long long checked_index(bool is_used, long long index, long long extent) {
  const bool is_valid = (unsigned long long)index < (unsigned long long)extent;
  if (is_used && !is_valid) __assertfail("index out of range", "fuser kernel", 0, "checked_index", 1);
  return is_valid ? index : 0;
}
