// Reductions along a row. The order of their additions depends on the width alone.
#pragma once

#include <array>

#include "cpu/span.h"

namespace xfused {

template <int Distance>
constexpr int partner_lane(int lane, int) {
  return lane ^ Distance;
}

struct Add {
  template <class V>
  XFUSED_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// b, if either is NaN.
struct Greater {
  template <class V>
  XFUSED_INLINE V operator()(V a, V b) const {
#ifdef XFUSED_X86  // the compiler's compare and blend would make a longer chain
    if constexpr (std::is_same_v<Lane<V>, float>) return XFUSED_X86(max, ps)(a, b);
#endif
    return a > b ? a : b;
  }
};

template <class V, int Distance = kLanes<Lane<V>> / 2>
XFUSED_INLINE Lane<V> sum_lanes(V values) {
  values += shuffle<partner_lane<Distance>>(values, values);
  if constexpr (Distance == 1) return values[0];
  else return sum_lanes<V, Distance / 2>(values);
}

template <int Distance, int Flip>
constexpr int folded_lane(int lane, int lanes) {
  return (lane ^ Flip) + (lane & Distance ? lanes : 0);
}

// Lane i of the result combines the lanes of vectors[i], in the order that sum_lanes takes. It
// costs a third as much as reducing each vector alone.
template <int Distance = 1, class V, class Combine>
XFUSED_INLINE V reduce_each(const V* vectors, Combine combine) {
  if constexpr (Distance == kLanes<Lane<V>>) {
    return *vectors;
  } else {
    const V a = reduce_each<2 * Distance>(vectors, combine);
    const V b = reduce_each<2 * Distance>(vectors + Distance, combine);
    return combine(shuffle<folded_lane<Distance, 0>>(a, b),
                   shuffle<folded_lane<Distance, Distance>>(a, b));
  }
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

// Calls use(lanes, term(lanes), chain) over [at, end), taking Chains accumulators in turn. A
// round's terms come before any use of them, so that their steps can be interleaved.
template <class A, int Chains, class Term, class Use>
XFUSED_INLINE void for_each_chained(int64_t at, int64_t end, Term&& term, Use&& use) {
  constexpr int lanes = kLanes<A>;
  for (; at + Chains * lanes <= end; at += Chains * lanes) {
    Vec<A> terms[Chains];
    XFUSED_UNROLL
    for (int chain = 0; chain < Chains; ++chain) terms[chain] = term(Whole{at + chain * lanes});
    XFUSED_UNROLL
    for (int chain = 0; chain < Chains; ++chain)
      use(Whole{at + chain * lanes}, terms[chain], chain);
  }
  if (at == end) return;
  for (; at + lanes <= end; at += lanes) use(Whole{at}, term(Whole{at}), 0);
  const Part tail{at, static_cast<int>(end - at)};
  if (tail.count) use(tail, term(tail), 1);
}

// K sums over a row, each still spread over the lanes of a vector. add(lanes, term(lanes), sums)
// adds to them. Blocks are totalled in a wider type, so the error does not grow with the width.
template <class A, int K, class Term, class AddTerm>
XFUSED_INLINE std::array<Vec<A>, K> spread_sums(int64_t width, Term&& term, AddTerm&& add) {
  using Wider = std::conditional_t<std::is_same_v<A, float>, double, long double>;
  constexpr int chains = K <= 2 ? 4 : 2;
  constexpr int64_t block = 16 * chains * kLanes<A>;
  std::array<Vec<A>, K> sums;
  Wider totals[K] = {};
  int64_t at = 0;
  do {
    Vec<A> partial[chains][K] = {};
    for_each_chained<A, chains>(at, lesser(at + block, width), term,
                                [&](auto lanes, Vec<A> value, int chain)
                                    XFUSED_LAMBDA { add(lanes, value, partial[chain]); });
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) {
      sums[k] = partial[0][k] + partial[1][k];
      if constexpr (chains == 4) sums[k] += partial[2][k] + partial[3][k];
    }
    if (width <= block) return sums;
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) totals[k] += sum_lanes(sums[k]);
  } while ((at += block) < width);
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k) sums[k] = Vec<A>{static_cast<A>(totals[k])};
  return sums;
}

// K sums over one row: add(lanes, sums) adds a vector of terms to each.
template <class A, int K, class AddTerms>
XFUSED_INLINE std::array<A, K> row_sums(int64_t width, AddTerms&& add) {
  const auto spread = spread_sums<A, K>(
      width, [](auto) XFUSED_LAMBDA { return Vec<A>{}; },
      [&](auto lanes, Vec<A>, auto& sums) XFUSED_LAMBDA { add(lanes, sums); });
  std::array<A, K> sums;
  XFUSED_UNROLL
  for (int k = 0; k < K; ++k) sums[k] = sum_lanes(spread[k]);
  return sums;
}

}  // namespace xfused
