// Reductions over a group of adjacent threads, each of which gets the result. The order of the
// operations depends on the group's size alone.
#pragma once

#include <limits>

#include "cuda/pack.cuh"

namespace xfused {

constexpr unsigned kWholeWarp = 0xffffffff;
constexpr int kMaxGroupThreads = 512;

struct Sum {
  static constexpr float kIdentity = -0.0f;

  template <class A>
  XFUSED_DEVICE A operator()(A a, A b) const {
    return a + b;
  }
};

// Passes over NaN.
struct Max {
  static constexpr float kIdentity = -std::numeric_limits<float>::infinity();

  XFUSED_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  XFUSED_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

// K reductions at once, over each aligned run of `threads` lanes, a power of two up to 32. The
// whole warp must call it.
template <class A, int K, class Combine>
XFUSED_DEVICE Pack<A, K> warp_reduce(Pack<A, K> values, int threads, Combine combine) {
  XFUSED_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= threads) break;
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k)
      values[k] = combine(values[k], __shfl_xor_sync(kWholeWarp, values[k], distance));
  }
  return values;
}

// A group of more than a warp is the whole block, a whole number of warps. Every thread of the
// block must call it.
template <class A, int K, class Combine>
XFUSED_DEVICE Pack<A, K> group_reduce(Pack<A, K> values, int threads, Combine combine) {
  if (threads <= kWarpSize) return warp_reduce(values, threads, combine);
  values = warp_reduce(values, kWarpSize, combine);
  constexpr int most = kMaxGroupThreads / kWarpSize;
  __shared__ Pack<A, K> of_warp[most];
  __syncthreads();  // the last call's readers have finished
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  const int warp = threadIdx.x % most;
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k)
    values[k] = warp * kWarpSize < threads ? of_warp[warp][k] : A(Combine::kIdentity);
  return warp_reduce(values, most, combine);
}

template <class A, class Combine>
XFUSED_DEVICE A group_reduce(A value, int threads, Combine combine) {
  return group_reduce(Pack<A, 1>{{value}}, threads, combine)[0];
}

// Adds up the threads that are a multiple of `across` apart, which is a power of two up to 32.
// Every thread of a block of kBlockThreads must call it.
template <class A, int K>
XFUSED_DEVICE Pack<A, K> sum_down(Pack<A, K> values, int across) {
  for (int distance = across; distance < kWarpSize; distance *= 2) {
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) values[k] += __shfl_xor_sync(kWholeWarp, values[k], distance);
  }
  static_assert(kBlockThreads == 4 * kWarpSize);
  __shared__ A of_thread[K][kBlockThreads];
  __syncthreads();  // the last call's readers have finished
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k) of_thread[k][threadIdx.x] = values[k];
  __syncthreads();
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k) {
    const A* column = of_thread[k] + threadIdx.x % kWarpSize;
    values[k] = (column[0] + column[kWarpSize]) + (column[2 * kWarpSize] + column[3 * kWarpSize]);
  }
  return values;
}

// The least power of two that gives each task a thread, up to `most`.
inline int threads_for(int64_t tasks, int most = kWarpSize) {
  int threads = 1;
  while (threads < most && threads < tasks) threads *= 2;
  return threads;
}

inline int64_t whole_warps(int64_t threads) { return ceil_div(threads, kWarpSize) * kWarpSize; }

}  // namespace xfused
