// All that only a GPU can run. A host build defines these names first, with threads of its own.
#pragma once

#ifdef __CUDACC__

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr int kLanes = 32;

__device__ inline int thread_index() { return threadIdx.x; }
__device__ inline int team_index() { return blockIdx.x; }
__device__ inline int team_count() { return gridDim.x; }
__device__ inline int member_index() { return blockIdx.y; }
__device__ inline int member_count() { return gridDim.y; }
__device__ inline void barrier() { __syncthreads(); }
__device__ inline unsigned votes_of(bool vote) { return __ballot_sync(~0u, vote); }
__device__ inline int popcount(unsigned bits) { return __popc(bits); }
template <class T>
__device__ inline T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

template <class T>
__device__ inline T& block_memory() {
  __shared__ T memory;
  return memory;
}

// Blocks may wait for each other only in a cooperative launch, which runs them all at once.
__device__ inline unsigned arrive(unsigned* arrivals) {
  __threadfence();
  return atomicAdd(arrivals, 1u);
}
__device__ inline void wait_for(const volatile unsigned* arrivals, unsigned count) {
  while (*arrivals < count) continue;
  __threadfence();
}

#endif
