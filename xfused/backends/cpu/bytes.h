// Copies and clears runs of adjacent bytes, of any length and alignment.
#pragma once

#include "cpu/span.h"

namespace xfused {

// From this length on, the C library's routines beat a loop: they skip reading the target.
constexpr int64_t kLongRunBytes = 2048;

namespace detail {

// Stores value(lanes) over at least one vector of bytes. The ends overlap the middle.
template <class Value>
XFUSED_INLINE void fill_vectors(uint8_t* to, int64_t bytes, Value&& value) {
  const int64_t last = bytes - kVectorBytes;
  for (int64_t at = 0; at < last; at += kVectorBytes)
    store_stored(Span<uint8_t>{to}, Whole{at}, value(Whole{at}));
  store_stored(Span<uint8_t>{to}, Whole{last}, value(Whole{last}));
}

// Two writes that may overlap cover less than a vector. Each, of a constant size, is one
// instruction.
template <int Size = kVectorBytes / 2, class Library>
XFUSED_INLINE void write_short(int64_t bytes, Library&& library) {
  if (bytes >= Size) {
    library(0, Size);
    if (bytes > Size) library(bytes - Size, Size);
  } else if constexpr (Size > 1) {
    write_short<Size / 2>(bytes, library);
  }
}

// `library(at, count)` writes any part of the run.
template <class Value, class Library>
XFUSED_INLINE void write_bytes(uint8_t* to, int64_t bytes, bool streaming, Value&& value,
                               Library&& library) {
  const int64_t head = -reinterpret_cast<uintptr_t>(to) % kCacheLineBytes;
  if (streaming && (bytes >= kLongRunBytes || (head | bytes) % kCacheLineBytes == 0)) {
    const int64_t end = bytes - (bytes - head) % kCacheLineBytes;
    if (head > 0) library(0, head);
    for (int64_t at = head; at < end; at += kVectorBytes) {
      store_stored(Span<uint8_t>{to, 1, true}, Whole{at}, value(Whole{at}));
    }
    if (end < bytes) library(end, bytes - end);
  } else if (bytes >= kVectorBytes && bytes < kLongRunBytes) {
    fill_vectors(to, bytes, value);
  } else if (bytes < kVectorBytes) {
    write_short(bytes, library);
  } else {
    library(0, bytes);
  }
}

}  // namespace detail

// With `streaming`, whole cache lines bypass the cache where that pays.
XFUSED_INLINE void copy_bytes(void* target, const void* source, int64_t bytes, bool streaming) {
  auto* const to = static_cast<uint8_t*>(target);
  const Span<const uint8_t> from{static_cast<const uint8_t*>(source)};
  detail::write_bytes(
      to, bytes, streaming,
      [&](Whole lanes) XFUSED_LAMBDA { return load_stored<Vec<uint8_t>>(from, lanes); },
      [&](int64_t at, int64_t count) XFUSED_LAMBDA { memcpy(to + at, from.data + at, count); });
}

XFUSED_INLINE void zero_bytes(void* target, int64_t bytes, bool streaming) {
  auto* const to = static_cast<uint8_t*>(target);
  detail::write_bytes(
      to, bytes, streaming, [](Whole) XFUSED_LAMBDA { return Vec<uint8_t>{}; },
      [&](int64_t at, int64_t count) XFUSED_LAMBDA { memset(to + at, 0, count); });
}

}  // namespace xfused
