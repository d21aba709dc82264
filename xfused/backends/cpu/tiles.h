// The walk of kernels that pass over a row several times, while it stays in the cache.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/reduce.h"

namespace xfused {

// Short rows are taken a tile at a time, with a lane for each row's statistics. The steps that end
// a reduction would otherwise cost more than the row itself.
template <class T>
constexpr int kMaxTileRows = kLanes<Compute<T>>;

template <class T>
constexpr int tile_rows(int64_t width) {
  constexpr int64_t tile_bytes = 8 << 10;
  return std::clamp<int64_t>(tile_bytes / (width * sizeof(T)), 1, kMaxTileRows<T>);
}

// K reductions over each row of a tile, which `spread` holds until their lanes are combined.
template <class A, int K>
struct TileReduction {
  Vec<A> spread[K][kLanes<A>] = {};

  template <class Term, class AddTerm>
  XFUSED_INLINE void sum_row(int row, int64_t width, Term&& term, AddTerm&& add) {
    const auto sums = spread_sums<A, K>(width, term, add);
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) spread[k][row] = sums[k];
  }

  XFUSED_INLINE std::array<Vec<A>, K> sums() const {
    std::array<Vec<A>, K> totals;
    for (int k = 0; k < K; ++k) totals[k] = reduce_each(spread[k], Add{});
    return totals;
  }
};

// Returns body(w), where w is the width as a compile-time constant if it is that of a usual head,
// and otherwise 0. The loops over such a row cost more than their bodies unless they are unrolled.
template <class T, class Body>
auto with_head_width(int64_t width, Body&& body) {
  if constexpr (kVectorBytes >= 32 && !std::is_same_v<T, double>) {
    if (width == 64) return body(std::integral_constant<int, 64>{});
    if (width == 128) return body(std::integral_constant<int, 128>{});
  }
  return body(std::integral_constant<int, 0>{});
}

// How far past a row of tensor k its counterpart in the next tile lies, in elements. Rows that
// would push the current one out of L2 are not worth fetching early.
template <class T, int K>
int64_t prefetch_distance(const Rows<K>& rows, int k, int tile) {
  constexpr int64_t widest_bytes = 128 << 10;
  const bool worthwhile = rows.outer_rank > 0 && rows.width * int64_t{sizeof(T)} <= widest_bytes;
  return worthwhile ? tile * rows.stride[rows.outer_rank - 1][k] : 0;
}

// Writes value(lanes) along a row of adjacent elements, and calls meanwhile(at, count) as it goes.
// With `streaming`, the whole cache lines within the row bypass the cache.
template <class T, class Value, class Meanwhile>
XFUSED_INLINE void write_row(T* data, int64_t width, bool streaming, Value&& value,
                             Meanwhile&& meanwhile) {
  constexpr int lanes = kLanes<Compute<T>>;
  constexpr int stride = std::max<int>(2 * lanes, kCacheLineBytes / sizeof(T));
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const bool is_long = width >= 16 * stride;
  streaming = streaming && address % sizeof(T) == 0 &&
              (is_long || (address | width * sizeof(T)) % kCacheLineBytes == 0);
  const auto write_parts = [&](int64_t at, int64_t end) XFUSED_LAMBDA {
    for (; at < end; at += lanes) {
      const Part part{at, static_cast<int>(lesser<int64_t>(lanes, end - at))};
      store(Span<T>{data}, part, value(part));
    }
  };
  int64_t at = streaming && is_long ? -address % kCacheLineBytes / sizeof(T) : 0;
  write_parts(0, at);
  const Span<T> out{data, 1, streaming};
  for (; at + stride <= width; at += stride) {
    meanwhile(at, stride);
    XFUSED_UNROLL
    for (int pair = 0; pair < stride; pair += 2 * lanes) {
      const Whole first{at + pair}, second{at + pair + lanes};
      const auto first_value = value(first), second_value = value(second);
      store(out, first, first_value, second_value);
    }
  }
  if (at == width) return;
  meanwhile(at, stride);
  for (; at + lanes <= width; at += lanes) store(Span<T>{data}, Whole{at}, value(Whole{at}));
  write_parts(at, width);
}

template <class T, class Value>
XFUSED_INLINE void write_row(T* data, int64_t width, bool streaming, Value&& value) {
  write_row(data, width, streaming, value, [](int64_t, int) {});
}

}  // namespace xfused
