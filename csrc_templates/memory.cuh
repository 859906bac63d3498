// Wide and atomic accesses.

template <int BYTES> struct Word;
template <> struct Word<2> { typedef unsigned short type; };
template <> struct Word<4> { typedef unsigned type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

// N elements in one access. If they aren't `present`, zeros are written and nothing is read.
template <int N, class T>
__device__ __forceinline__ void copy_vector(T* to, const T* from, bool present = true) {
  typedef typename Word<N * sizeof(T)>::type Vector;
  Vector value = {};
  if (present) value = *reinterpret_cast<const Vector*>(from);
  *reinterpret_cast<Vector*>(to) = value;
}

template <class T>
__device__ __forceinline__ void atomic_add(T* address, T value) {
  if constexpr (sizeof(T) == 8 && T(0.5) == 0) atomicAdd((unsigned long long*)address, value);
  else atomicAdd(address, value);
}
