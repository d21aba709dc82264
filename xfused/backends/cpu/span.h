// Loads, stores and the loop over a row. A kernel gives for_each_vector one generic lambda, which
// serves whole vectors, the tail and strided rows, so a formula has no scalar copy.
#pragma once

#include "cpu/convert.h"
#include "native/view.h"

namespace xfused {

constexpr int kCacheLineBytes = 64;

// A full vector of adjacent elements, from element `at`.
struct Whole {
  int64_t at;

  XFUSED_INLINE Whole shifted(int64_t by) const { return {at + by}; }
};

// `count` elements at any step, from element `at`. The other lanes load as zero.
struct Part {
  int64_t at;
  int count;

  XFUSED_INLINE Part shifted(int64_t by) const { return {at + by, count}; }
};

// A row of a tensor.
template <class T>
struct Span {
  T* data;
  int64_t step = 1;
  bool streaming = false;  // whole vectors are stored past the cache
};

// A row whose floating type is known only at run time: a table or a weight.
struct AnySpan {
  const char* data;
  DType dtype;
  int64_t offset;
  int64_t step;
};

// A row to write. Streaming needs aligned vectors, and pays only if cache lines are written whole.
template <class T>
XFUSED_INLINE Span<T> output_span(T* data, int64_t step, int64_t width, bool streaming) {
  const uintptr_t ends = reinterpret_cast<uintptr_t>(data) | width * sizeof(T);
  return {data, step, streaming && step == 1 && ends % kCacheLineBytes == 0};
}

// `adjacent` promises that every span that the body touches has a step of 1.
template <class A, class Body>
XFUSED_INLINE void for_each_vector(int64_t width, bool adjacent, Body&& body) {
  constexpr int lanes = kLanes<A>;
  int64_t at = 0;
  if (adjacent) {
    for (; at + lanes <= width; at += lanes) body(Whole{at});
  }
  for (; at < width; at += lanes)
    body(Part{at, static_cast<int>(lesser<int64_t>(lanes, width - at))});
}

// The same, unrolled, for a short row of adjacent elements.
template <class A, int Width, class Body>
XFUSED_INLINE void for_each_vector(Body&& body) {
  constexpr int lanes = kLanes<A>, tail = Width % lanes;
  XFUSED_UNROLL
  for (int at = 0; at < Width - tail; at += lanes) body(Whole{at});
  if constexpr (tail != 0) body(Part{Width - tail, tail});
}

namespace detail {

template <class S, class W>
__attribute__((noinline)) S gather(const W* data, int64_t step, int count) {
  S stored{};
  for (int lane = 0; lane < count; ++lane) {
    memcpy(reinterpret_cast<W*>(&stored) + lane, data + lane * step, sizeof(W));
  }
  return stored;
}

template <class S, class W>
__attribute__((noinline)) void scatter(W* data, int64_t step, int count, S stored) {
  for (int lane = 0; lane < count; ++lane) {
    memcpy(data + lane * step, reinterpret_cast<const W*>(&stored) + lane, sizeof(W));
  }
}

template <class A>
__attribute__((noinline)) Vec<A> gather_converted(const AnySpan& span, Part part) {
  Vec<A> values{};
  with_float_type(span.dtype, [&](auto type) {
    const auto* data = reinterpret_cast<const decltype(type)*>(span.data) + span.offset;
    for (int lane = 0; lane < part.count; ++lane) {
      values[lane] = static_cast<A>(widen_one(data + (part.at + lane) * span.step));
    }
  });
  return values;
}

#if defined(__AVX512F__)
template <class T>
XFUSED_INLINE uint64_t byte_mask(int count) {
  return _bzhi_u64(~uint64_t{0}, count * sizeof(T));
}
#endif

}  // namespace detail

// load_stored and store_stored move the bits of a vector of elements, S, without converting them.

template <class S, class T>
XFUSED_INLINE S load_stored(Span<T> span, Whole whole) {
  S stored;
  memcpy(&stored, span.data + whole.at, sizeof(S));
  return stored;
}

template <class S, class T>
XFUSED_INLINE S load_stored(Span<T> span, Part part) {
  const T* data = span.data + part.at * span.step;
#if defined(__AVX512F__)
  if (span.step == 1) {
    const uint64_t mask = detail::byte_mask<T>(part.count);
    if constexpr (sizeof(S) == 64) return (S)_mm512_maskz_loadu_epi8(mask, data);
    else if constexpr (sizeof(S) == 32) return (S)_mm256_maskz_loadu_epi8(mask, data);
    else return (S)_mm_maskz_loadu_epi8(mask, data);
  }
#endif
  return detail::gather<S>(reinterpret_cast<const Word<T>*>(data), span.step, part.count);
}

template <class S, class T>
XFUSED_INLINE void store_stored(Span<T> span, Whole whole, S stored) {
  T* data = span.data + whole.at;
#if defined(__AVX2__)
  if (span.streaming) {
    if constexpr (sizeof(S) == 16) return _mm_stream_si128((__m128i*)data, (__m128i)stored);
    if constexpr (sizeof(S) == 32) return _mm256_stream_si256((__m256i*)data, (__m256i)stored);
#if defined(__AVX512F__)
    if constexpr (sizeof(S) == 64) return _mm512_stream_si512((__m512i*)data, (__m512i)stored);
#endif
  }
#endif
  // Unlike memcpy, a typed store lets the compiler keep pointers and sizes in registers.
  typedef S Unaligned __attribute__((aligned(1)));
  *reinterpret_cast<Unaligned*>(data) = stored;
}

template <class S, class T>
XFUSED_INLINE void store_stored(Span<T> span, Part part, S stored) {
  T* data = span.data + part.at * span.step;
#if defined(__AVX512F__)
  if (span.step == 1) {
    const uint64_t mask = detail::byte_mask<T>(part.count);
    if constexpr (sizeof(S) == 64) return _mm512_mask_storeu_epi8(data, mask, (__m512i)stored);
    else if constexpr (sizeof(S) == 32) return _mm256_mask_storeu_epi8(data, mask, (__m256i)stored);
    else return _mm_mask_storeu_epi8(data, mask, (__m128i)stored);
  }
#endif
  detail::scatter(reinterpret_cast<Word<T>*>(data), span.step, part.count, stored);
}

template <class T, class Lanes>
XFUSED_INLINE auto load(Span<T> span, Lanes lanes) {
  using Element = std::remove_const_t<T>;
  return widen<Element>(load_stored<Stored<Element>>(span, lanes));
}

template <class T, class Lanes>
XFUSED_INLINE void store(Span<T> span, Lanes lanes, Vec<Compute<T>> value) {
  store_stored(span, lanes, narrow<T>(value));
}

// Two whole vectors, one after the other.
template <class T>
XFUSED_INLINE void store(Span<T> span, Whole whole, Vec<Compute<T>> a, Vec<Compute<T>> b) {
  if constexpr (kNarrowsInPairs<T>) {
    store_stored(span, whole, narrow_pair(a, b));
  } else {
    store(span, whole, a);
    store(span, whole.shifted(kLanes<Compute<T>>), b);
  }
}

template <class A, class Lanes>
XFUSED_INLINE Vec<A> load_as(const AnySpan& span, Lanes lanes) {
  const auto typed = [&](auto type) XFUSED_LAMBDA {
    using T = const decltype(type);
    return load(Span<T>{reinterpret_cast<T*>(span.data) + span.offset, span.step}, lanes);
  };
  if (span.dtype == kDTypeOf<A>) return typed(A{});
  if constexpr (std::is_same_v<A, float>) {
    if (span.dtype == DType::kBFloat16) return typed(BFloat16{});
    if (span.dtype == DType::kFloat16) return typed(Half{});
  }
  if constexpr (std::is_same_v<Lanes, Whole>) {
    return detail::gather_converted<A>(span, {lanes.at, kLanes<A>});
  } else {
    return detail::gather_converted<A>(span, lanes);
  }
}

template <class A>
XFUSED_INLINE A first_as(const AnySpan& span) {
  return with_float_type(span.dtype, [&](auto type) XFUSED_LAMBDA {
    return static_cast<A>(
        widen_one(reinterpret_cast<const decltype(type)*>(span.data) + span.offset));
  });
}

// Writes one element of a floating type that is known only at run time.
template <class A>
XFUSED_INLINE void store_one(char* data, DType dtype, int64_t offset, A value) {
  with_float_type(dtype, [&](auto type) XFUSED_LAMBDA {
    using T = decltype(type);
    const auto stored = narrow<T>(splat<Vec<Compute<T>>>(value));
    memcpy(data + offset * sizeof(T), &stored, sizeof(T));
  });
}

// Asks for `count` elements to be brought into L2. Any address is safe.
template <class T>
XFUSED_INLINE void prefetch(const T* data, int64_t count) {
  XFUSED_UNROLL
  for (size_t byte = 0; byte < count * sizeof(T); byte += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(data) + byte, 0, 2);
  }
}

// Copies bit for bit.
template <class T>
XFUSED_INLINE void copy_span(Span<const T> from, Span<T> to, int64_t width) {
  using W = Word<T>;
  for_each_vector<W>(width, from.step == 1 && to.step == 1, [&](auto lanes) XFUSED_LAMBDA {
    store_stored(to, lanes, load_stored<Vec<W>>(from, lanes));
  });
}

}  // namespace xfused
