// The walk of kernels that pass over a row several times, while it stays in the cache.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"

namespace xfused {

constexpr int kMaxTileRows = 16;

// A reduction ends in a long chain of dependent steps. Short rows are therefore taken a tile at a
// time, each pass over all of them, so that their chains overlap.
template <class T>
int tile_rows(int64_t width) {
  constexpr int64_t tile_bytes = 4 << 10;
  return std::clamp<int64_t>(tile_bytes / (width * sizeof(T)), 1, kMaxTileRows);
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
  streaming = streaming && address % sizeof(T) == 0 &&
              (width >= 16 * stride || (address | width * sizeof(T)) % kCacheLineBytes == 0);
  const auto write_parts = [&](int64_t at, int64_t end) XFUSED_LAMBDA {
    for (; at < end; at += lanes) {
      const Part part{at, static_cast<int>(lesser<int64_t>(lanes, end - at))};
      store(Span<T>{data}, part, value(part));
    }
  };
  int64_t at = streaming ? -address % kCacheLineBytes / sizeof(T) : 0;
  write_parts(0, at);
  const Span<T> out{data, 1, streaming};
  for (; at + stride <= width; at += stride) {
    meanwhile(at, stride);
    XFUSED_UNROLL
    for (int pair = 0; pair < stride; pair += 2 * lanes) {
      const Whole first{at + pair}, second{at + pair + lanes};
      const auto first_value = value(first), second_value = value(second);
      const auto stored = narrow<T>(first_value, second_value);
      store_stored(out, first, stored.first);
      store_stored(out, second, stored.second);
    }
  }
  if (at == width) return;
  meanwhile(at, stride);
  for (; at + lanes <= width; at += lanes) store(Span<T>{data}, Whole{at}, value(Whole{at}));
  write_parts(at, width);
}

}  // namespace xfused
