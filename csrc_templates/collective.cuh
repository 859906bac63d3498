// Exchanges between the threads of a warp, the blocks of a cluster, and the blocks of a grid.

template <class T>
__device__ __forceinline__ T shuffle_xor(int distance, T x) {
  return __shfl_xor_sync(0xffffffff, x, distance);
}

template <class T>
__device__ __forceinline__ T shuffle_up(int distance, T x) {
  return __shfl_up_sync(0xffffffff, x, distance);
}

// A block may be written to only once it has started. It says so first thing, and the wait is then short.
__device__ __forceinline__ void announce_to_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  wait_for_cluster();
}

// To the same place in the shared memory of another block of the cluster.
template <class T>
__device__ __forceinline__ void write_to_peer(T* address, int rank, T value) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  *address = value;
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

// Until the kernel before this one has ended and its writes are visible. The next one may then start.
__device__ __forceinline__ void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}
