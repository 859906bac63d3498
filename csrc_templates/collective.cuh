// Exchanges between the threads of a warp, the blocks of a cluster, and the blocks of a grid.

template <class T>
__device__ __forceinline__ T shuffle_xor(int distance, T x) {
  return __shfl_xor_sync(0xffffffff, x, distance);
}

template <class T>
__device__ __forceinline__ T shuffle_up(int distance, T x) {
  return __shfl_up_sync(0xffffffff, x, distance);
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T>
__device__ __forceinline__ const T* in_peer(const T* address, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  return address;
}

// True in the last of `count` blocks to get here, which then sees all that the others wrote.
__device__ __forceinline__ bool is_last_to_arrive(int* arrivals, int count) {
  __threadfence();
  __syncthreads();
  const bool leads = threadIdx.x + threadIdx.y + threadIdx.z == 0;
  const bool is_last = __syncthreads_or(leads && atomicAdd(arrivals, 1) == count - 1);
  if (is_last) __threadfence();
  return is_last;
}
