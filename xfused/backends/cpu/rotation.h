// Rotations as vectors of pairs: loading pairs from a row, and making a token's rotation.
#pragma once

#include "cpu/bytes.h"
#include "cpu/parallel.h"
#include "native/rope.h"

namespace xfused {

// The two vectors of elements that hold a vector of pairs.
template <bool Interleaved, class A, class Lanes>
XFUSED_INLINE Pair<Lanes> elements_of(Lanes of_pairs, int64_t pairs) {
  constexpr int lanes = kLanes<A>;
  const int64_t at = 2 * of_pairs.at;
  if constexpr (!Interleaved) {
    return {of_pairs, of_pairs.shifted(pairs)};
  } else if constexpr (std::is_same_v<Lanes, Whole>) {
    return {{at}, {at + lanes}};
  } else {
    const int low = lesser(2 * of_pairs.count, lanes);
    return {{at, low}, {at + low, 2 * of_pairs.count - low}};
  }
}

// `read(lanes)` loads a vector of elements.
template <bool Interleaved, class A, class Lanes, class Read>
XFUSED_INLINE Pair<Vec<A>> load_pairs(Lanes lanes, int64_t pairs, Read&& read) {
  const Pair<Lanes> elements = elements_of<Interleaved, A>(lanes, pairs);
  const Vec<A> a = read(elements.first), b = read(elements.second);
  if constexpr (Interleaved) return {shuffle<even_lanes>(a, b), shuffle<odd_lanes>(a, b)};
  else return {a, b};
}

template <bool Interleaved, class T, class Lanes>
XFUSED_INLINE void store_pairs(Span<T> span, Lanes lanes, int64_t pairs, Pair<Vec<Compute<T>>> x) {
  if constexpr (Interleaved) {
    x = {shuffle<zip_low>(x.first, x.second), shuffle<zip_high>(x.first, x.second)};
  }
  const Pair<Lanes> elements = elements_of<Interleaved, Compute<T>>(lanes, pairs);
  const auto [first, second] = narrow<T>(x.first, x.second);
  store_stored(span, elements.first, first);
  store_stored(span, elements.second, second);
}

// Frequencies are in quarter turns per position, and are padded to whole vectors.
const double* default_frequencies(double base, int64_t pairs);

constexpr int64_t padded_to_vectors(int64_t count) {
  return ceil_div(count, kLanes<float>) * kLanes<float>;
}

// The angle is formed and reduced in double, which keeps it exact enough at any position.
template <class A>
XFUSED_INLINE SinCos<Vec<A>> angles_at(int64_t position, const double* frequencies) {
  Vector<double, kLanes<A>> turns;
  memcpy(&turns, frequencies, sizeof(turns));
  turns *= static_cast<double>(position);
  const auto rounded = turns + kRoundToWhole;
  const auto remainder = (turns - (rounded - kRoundToWhole)) * kQuarterTurn;
  const auto whole = (Vector<uint64_t, kLanes<A>>)rounded;
  return sin_cos<Vec<A>>(__builtin_convertvector(whole, Bits<Vec<A>>),
                         __builtin_convertvector(remainder, Vec<A>));
}

// Raises IndexError for a position that the tables lack.
void check_positions(const Angles& angles);

// Writes a token's rotation, ceil(pairs / kLanes<A>) vectors of it. `frequencies` comes from
// default_frequencies, and is used only when there are no tables.
template <class A>
void make_rotation(const Angles& angles, const double* frequencies, int64_t batch, int64_t token,
                   bool transposed, Rotation<Vec<A>>* rotation);

// Calls body(n), with n a compile-time `pairs` if models commonly have that many, and 0 otherwise.
template <class T, class Body>
auto with_usual_pairs([[maybe_unused]] int64_t pairs, Body&& body) {
  if constexpr (kLanes<Compute<T>> >= 8 && !std::is_same_v<T, double>) {
    if (pairs == 32) return body(std::integral_constant<int, 32>{});
    if (pairs == 40) return body(std::integral_constant<int, 40>{});
    if (pairs == 48) return body(std::integral_constant<int, 48>{});
    if (pairs == 64) return body(std::integral_constant<int, 64>{});
  }
  return body(std::integral_constant<int, 0>{});
}

// Heads that are not whole vectors cannot be streamed as they are rotated. If they are adjacent,
// a run of them is rotated into this buffer, and streamed from there.
template <class T>
struct HeadRun {
  static constexpr int64_t kElements = (8 << 10) / sizeof(T);

  static XFUSED_INLINE bool serves(int64_t width, int64_t head_stride, int64_t step) {
    return step == 1 && head_stride == width && kLanes<Compute<T>> * width <= kElements;
  }

  XFUSED_INLINE void stream_to(T* target, int64_t elements) const {
    copy_bytes(target, data, elements * sizeof(T), true);
  }

  alignas(kCacheLineBytes) T data[kElements];
};

// Rotates the first 2 * pairs elements of a head. `read(lanes)` loads from the input.
template <bool Interleaved, int FixedPairs, class T, class Read>
XFUSED_INLINE void rotate_head(const Rotation<Vec<Compute<T>>>* rotation, int64_t pairs,
                               bool adjacent, Read&& read, Span<T> out) {
  using A = Compute<T>;
  const auto rotate = [&](auto lanes) XFUSED_LAMBDA {
    const auto rotated = (*rotation++)(load_pairs<Interleaved, A>(lanes, pairs, read));
    store_pairs<Interleaved>(out, lanes, pairs, rotated);
  };
  if constexpr (FixedPairs != 0) for_each_vector<A, FixedPairs>(rotate);
  else for_each_vector<A>(pairs, adjacent, rotate);
}

}  // namespace xfused
