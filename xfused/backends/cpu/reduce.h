// Reductions along a row. The order of their additions depends on the width alone.
#pragma once

#include <array>

#include "cpu/span.h"

namespace xfused {

template <int Distance>
constexpr int partner_lane(int lane, int) {
  return lane ^ Distance;
}

template <class V, int Distance = kLanes<Lane<V>> / 2, class Combine>
XFUSED_INLINE Lane<V> reduce_lanes(V values, Combine combine) {
  values = combine(values, shuffle<partner_lane<Distance>>(values, values));
  if constexpr (Distance == 1) return values[0];
  else return reduce_lanes<V, Distance / 2>(values, combine);
}

template <class V>
XFUSED_INLINE Lane<V> sum_lanes(V values) {
  return reduce_lanes(values, [](V a, V b) XFUSED_LAMBDA { return a + b; });
}

// `values`, with `padding` in the lanes that lie past the end of the row.
template <class V>
XFUSED_INLINE V padded(V values, Whole, Lane<V>) {
  return values;
}

template <class V>
XFUSED_INLINE V padded(V values, Part part, Lane<V> padding) {
  V lanes;
  XFUSED_UNROLL
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) lanes[lane] = lane;
  return lanes < static_cast<Lane<V>>(part.count) ? values : splat<V>(padding);
}

// Calls body(lanes, chain) over [at, end), taking Chains accumulators in turn so that none waits
// for the last operation on it.
template <class A, int Chains, class Body>
XFUSED_INLINE void for_each_chained(int64_t at, int64_t end, Body&& body) {
  constexpr int lanes = kLanes<A>;
  for (; at + Chains * lanes <= end; at += Chains * lanes) {
    XFUSED_UNROLL
    for (int chain = 0; chain < Chains; ++chain) body(Whole{at + chain * lanes}, chain);
  }
  if (at == end) return;
  for (; at + lanes <= end; at += lanes) body(Whole{at}, 0);
  if (at < end) body(Part{at, static_cast<int>(end - at)}, 1);
}

// K sums over a row of adjacent elements: add(lanes, sums) adds a vector of terms to each.
// Blocks are totalled in a wider type, so the error does not grow with the width.
template <class A, int K, class Add>
XFUSED_INLINE std::array<A, K> row_sums(int64_t width, Add&& add) {
  using Wider = std::conditional_t<std::is_same_v<A, float>, double, long double>;
  constexpr int chains = K <= 2 ? 4 : 2;
  constexpr int64_t block = 16 * chains * kLanes<A>;
  std::array<A, K> sums;
  Wider totals[K] = {};
  int64_t at = 0;
  do {
    Vec<A> partial[chains][K] = {};
    for_each_chained<A, chains>(at, lesser(at + block, width),
                                [&](auto lanes, int chain)
                                    XFUSED_LAMBDA { add(lanes, partial[chain]); });
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) {
      Vec<A> sum = partial[0][k] + partial[1][k];
      if constexpr (chains == 4) sum += partial[2][k] + partial[3][k];
      sums[k] = sum_lanes(sum);
    }
    if (width <= block) return sums;
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) totals[k] += sums[k];
  } while ((at += block) < width);
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k) sums[k] = static_cast<A>(totals[k]);
  return sums;
}

// The same bits as rms_norm's own sum, at any step.
template <class T>
XFUSED_INLINE Compute<T> sum_of_squares(Span<const T> row, int64_t width) {
  using A = Compute<T>;
  return row_sums<A, 1>(width, [&](auto lanes, auto& sums) XFUSED_LAMBDA {
    Vec<A> x;
    if constexpr (std::is_same_v<decltype(lanes), Whole>) {
      x = row.step == 1 ? load(row, lanes) : load(row, Part{lanes.at, kLanes<A>});
    } else {
      x = load(row, lanes);
    }
    sums[0] = mul_add(x, x, sums[0]);
  })[0];
}

}  // namespace xfused
