// Reductions over a group of adjacent threads, each of which gets the result. The order of the
// operations depends on the group's size alone.
#pragma once

#include "cuda/pack.cuh"

namespace xfused {

constexpr unsigned kWholeWarp = 0xffffffff;

struct Sum {
  template <class A>
  XFUSED_DEVICE A operator()(A a, A b) const {
    return a + b;
  }
};

// Passes over NaN.
struct Max {
  XFUSED_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  XFUSED_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

// Over each aligned run of `threads` lanes, a power of two up to 32. The whole warp must call it.
template <class A, class Combine>
XFUSED_DEVICE A warp_reduce(A value, int threads, Combine combine) {
  XFUSED_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < threads) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// K reductions at once. A group of more than a warp is the whole block, a whole number of warps.
// Every thread of the block must call it.
template <class A, int K, class Combine>
XFUSED_DEVICE Pack<A, K> group_reduce(Pack<A, K> values, int threads, Combine combine) {
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k) values[k] = warp_reduce(values[k], threads, combine);
  if (threads <= kWarpSize) return values;
  __shared__ Pack<A, K> of_warp[kWarpSize];
  __syncthreads();  // the last call's readers have finished
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  values = of_warp[0];
  for (int warp = 1; warp < threads / kWarpSize; ++warp) {
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) values[k] = combine(values[k], of_warp[warp][k]);
  }
  return values;
}

template <class A, class Combine>
XFUSED_DEVICE A group_reduce(A value, int threads, Combine combine) {
  return group_reduce(Pack<A, 1>{{value}}, threads, combine)[0];
}

}  // namespace xfused
