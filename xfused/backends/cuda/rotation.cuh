// Rotations in registers. A thread holds N pairs of one token, and applies them to several heads.
#pragma once

#include "cuda/pack.cuh"
#include "native/rope.h"

namespace xfused {

// Calls body(i) for i below `count`, unrolled.
template <int Most, class Body>
XFUSED_DEVICE void for_each_head(int count, Body&& body) {
  XFUSED_UNROLL
  for (int i = 0; i < Most; ++i) {
    if (i < count) body(i);
  }
}

// The columns where the two packs that hold N pairs start.
template <bool Interleaved, int N>
XFUSED_DEVICE Pair<int64_t> columns_of(int64_t pair, int64_t pairs) {
  return Interleaved ? Pair<int64_t>{2 * pair, 2 * pair + N} : Pair<int64_t>{pair, pair + pairs};
}

// The first (Member 0) or second (Member 1) element of pair i, in those two packs.
template <bool Interleaved, int Member, class A, int N>
XFUSED_DEVICE A& member(Pair<Pack<A, N>>& packs, int i) {
  const int index = Interleaved ? 2 * i + Member : i + Member * N;
  return index < N ? packs.first[index] : packs.second[index - N];
}

template <bool Interleaved, class A, int N>
XFUSED_DEVICE Pair<A> get_pair(Pair<Pack<A, N>>& packs, int i) {
  return {member<Interleaved, 0>(packs, i), member<Interleaved, 1>(packs, i)};
}

template <bool Interleaved, class A, int N>
XFUSED_DEVICE void set_pair(Pair<Pack<A, N>>& packs, int i, Pair<A> value) {
  member<Interleaved, 0>(packs, i) = value.first;
  member<Interleaved, 1>(packs, i) = value.second;
}

// base^(-pair / pairs) as a geometric series, so that N pairs cost one exp2.
struct DefaultFrequencies {
  double log2_ratio;
  double ratio;

  DefaultFrequencies(double base, int64_t pairs)
      : log2_ratio(-std::log2(base) / pairs), ratio(std::exp2(log2_ratio)) {}

  template <int N>
  XFUSED_DEVICE Pack<double, N> from(int64_t pair) const {
    Pack<double, N> frequencies;
    frequencies[0] = exp2(log2_ratio * pair);
    XFUSED_UNROLL
    for (int i = 1; i < N; ++i) frequencies[i] = frequencies[i - 1] * ratio;
    return frequencies;
  }
};

// The angle is formed and reduced in double, which keeps it exact enough at any position.
template <class A>
XFUSED_DEVICE SinCos<A> angle_at(int64_t position, double frequency) {
  const double turns = position * (1 / kQuarterTurn) * frequency;
  const double rounded = turns + kRoundToWhole;
  const double remainder = (turns - (rounded - kRoundToWhole)) * kQuarterTurn;
  return sin_cos<A>(static_cast<Bits<A>>(bit_cast<uint64_t>(rounded)), static_cast<A>(remainder));
}

// The rotations of N pairs, from `pair` on. With tables, the position must be in range.
template <class A, int N, bool Interleaved>
XFUSED_DEVICE Pack<Rotation<A>, N> make_rotations(const Angles& angles,
                                                  const DefaultFrequencies& defaults, int64_t batch,
                                                  int64_t position, int64_t pair) {
  Pack<Rotation<A>, N> rotations;
  if (!angles.cos) {
    const Pack<double, N> frequencies = defaults.from<N>(pair);
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i)
      rotations[i] = Rotation<A>::by(angle_at<A>(position, frequencies[i]));
    return rotations;
  }
  const Pair<int64_t> columns = angles.column_per_pair()
                                    ? Pair<int64_t>{pair, pair}
                                    : columns_of<Interleaved, N>(pair, angles.pairs);
  const auto at = [&](const View<3>& table, int64_t column) {
    return table.offset(batch, position) + column * (N == 1 ? table.stride[2] : 1);
  };
  const auto read = [&](const View<3>& table) {
    const auto packs =
        load_packs_as<A, N, 2>(table.dtype, {table.data, table.data},
                               {at(table, columns.first), at(table, columns.second)});
    return Pair<Pack<A, N>>{packs[0], packs[1]};
  };
  Pair<Pack<A, N>> cos, sin;
  if constexpr (N > 1) {  // packs_fit has seen that the tables share a dtype, and that it is not
                          // float64
    const auto packs = load_packs_as<A, N, 4, false>(
        angles.cos.dtype, {angles.cos.data, angles.cos.data, angles.sin.data, angles.sin.data},
        {at(angles.cos, columns.first), at(angles.cos, columns.second),
         at(angles.sin, columns.first), at(angles.sin, columns.second)});
    cos = {packs[0], packs[1]}, sin = {packs[2], packs[3]};
  } else {
    cos = read(angles.cos), sin = read(angles.sin);
  }
  if (Interleaved && angles.column_per_pair()) {
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i) rotations[i] = Rotation<A>::by({sin.first[i], cos.first[i]});
    return rotations;
  }
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) {
    rotations[i] = {get_pair<Interleaved>(cos, i), get_pair<Interleaved>(sin, i)};
  }
  return rotations;
}

template <class A, int N>
XFUSED_DEVICE void transpose(Pack<Rotation<A>, N>& rotations) {
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) rotations[i] = rotations[i].transposed();
}

template <bool Interleaved, class A, int N>
XFUSED_DEVICE void rotate(const Pack<Rotation<A>, N>& rotations, Pair<Pack<A, N>>& packs) {
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) {
    set_pair<Interleaved>(packs, i, rotations[i](get_pair<Interleaved>(packs, i)));
  }
}

inline bool packs_fit(const Angles& angles, int n) {
  const bool alike = angles.cos.dtype == angles.sin.dtype && angles.cos.dtype != DType::kFloat64;
  return angles.pairs % n == 0 && alike && packs_fit(angles.cos, n) && packs_fit(angles.sin, n);
}

}  // namespace xfused
