// Moves batches of vectors between registers and the rows of an elementwise op. Adjacent elements
// in the kernel's own type are inlined; one function serves everything else.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"
#include "native/elementwise.h"

namespace xfused::pointwise {

constexpr int kBatchVectors = 4;

// Whether a load or store of some lanes is one instruction, and so worth inlining.
constexpr bool kMasksLanes = kVectorBytes == 64;

// Shorter rows would spend too many of their cache lines on ragged ends.
constexpr int64_t kStreamedWidth = 512;
constexpr int64_t kLongestPrefetchedRow = 1 << 15;

template <class T>
using VecBatch = Batch<Vec<Working<T>>, kBatchVectors>;
template <class T>
constexpr int kBatchElements = kBatchVectors * kLanes<Working<T>>;

// The count of a whole batch that every strip can move without a call.
template <class T>
using Direct = std::integral_constant<int, kBatchElements<T>>;

// The elements that fill one vector of A, as they are stored.
template <class Element, class A>
using StoredFor = Vector<Word<Element>, kLanes<A>>;

template <class A, class Element>
XFUSED_INLINE Vec<A> to_working(StoredFor<Element, A> stored) {
  if constexpr (kIsQuantized<Element>) {
    [[maybe_unused]] constexpr bool is_signed = std::is_signed_v<Element>;
#if defined(__AVX512F__)
    const auto bytes = (__m128i)stored;
    return _mm512_cvtepi32_ps(is_signed ? _mm512_cvtepi8_epi32(bytes)
                                        : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
    const __m128i bytes = _mm_cvtsi64_si128(bit_cast<int64_t>(stored));
    return _mm256_cvtepi32_ps(is_signed ? _mm256_cvtepi8_epi32(bytes)
                                        : _mm256_cvtepu8_epi32(bytes));
#else
    return __builtin_convertvector((Vector<Element, kLanes<A>>)stored, Vec<A>);
#endif
  } else {
    if constexpr (kIsExact<Element>) return bit_cast<Vec<A>>(stored);
    else return widen<Element>(stored);
  }
}

template <class Element, class V>
XFUSED_INLINE StoredFor<Element, Lane<V>> from_working(V value) {
  using S = StoredFor<Element, Lane<V>>;
  if constexpr (kIsQuantized<Element>) {
#if defined(__AVX512F__)
    return (S)_mm512_cvtepi32_epi8((__m512i)quantize<Element>(value));
#else
    return __builtin_convertvector(low_halves(quantize<Element>(value) & 0xFF), S);
#endif
  } else if constexpr (kIsExact<Element>) {
    return bit_cast<S>(value);
  } else {
    return narrow<Element>(value);
  }
}

template <class T>
XFUSED_INLINE VecBatch<T> load_whole(Span<const T> span) {
  using A = Working<T>;
  VecBatch<T> batch;
  XFUSED_EACH(i, kBatchVectors) {
    batch[i] = to_working<A, T>(load_stored<StoredFor<T, A>>(span, Whole{i * kLanes<A>}));
  }
  return batch;
}

template <class T>
XFUSED_INLINE void store_whole(Span<T> span, const VecBatch<T>& batch) {
  constexpr int lanes = kLanes<Working<T>>;
  if constexpr (kNarrowsInPairs<T>) {
    XFUSED_EACH(i, kBatchVectors / 2)
    store(span, Whole{2 * i * lanes}, batch[2 * i], batch[2 * i + 1]);
  } else {
    XFUSED_EACH(i, kBatchVectors) store_stored(span, Whole{i * lanes}, from_working<T>(batch[i]));
  }
}

template <class A, class Element>
XFUSED_INLINE A element_as(const Element* element) {
  if constexpr (std::is_integral_v<Element>) return static_cast<A>(*element);
  else return static_cast<A>(widen_one(element));
}

// Copies past the cache at any alignment. One ordinary store among streamed ones would have to
// fetch its line, and hold up every store behind it.
inline void stream_bytes(char* target, const char* source, int count) {
#if defined(__AVX2__)
  for (; count >= 8; count -= 8, target += 8, source += 8) {
    long long word;
    memcpy(&word, source, 8);
    _mm_stream_si64(reinterpret_cast<long long*>(target), word);
  }
  if (count == 0) return;
#endif
  memcpy(target, source, count);
}

// Part of a row of one tensor, for a kernel whose result is T.
template <class T>
class Strip {
 public:
  using A = Working<T>;

  // An absent tensor reads as `absent`.
  template <int K>
  XFUSED_INLINE Strip(const Rows<K>& rows, int k, int64_t row_offset, int64_t column, A absent = 0)
      : data_(rows.data[k]),
        offset_(row_offset + column * rows.step[k]),
        step_(rows.step[k]),
        dtype_(rows.dtype[k]),
        plain_(dtype_ == kDTypeOf<T> && step_ == 1),
        constant_(absent) {
    if (!rows.has(k) || step_ != 0) return;
    constant_ = dtype_ == kDTypeOf<T> ? element_as<A>(elements()) : first(data_, dtype_, offset_);
  }

  XFUSED_INLINE explicit operator bool() const { return dtype_ != DType::kAbsent; }

  // Loads fetch the element this far on. 0 leaves that to the hardware.
  XFUSED_INLINE void prefetch_ahead(int64_t elements) { ahead_ = elements; }

  // Stores go past the cache.
  XFUSED_INLINE void set_streaming(bool streaming) { streaming_ = streaming && plain_; }

  XFUSED_INLINE int elements_before_line() const {
    return plain_ ? -reinterpret_cast<uintptr_t>(elements()) % kCacheLineBytes / sizeof(T) : 0;
  }

  // Whether whole batches can be loaded, or stored from element `at`, with a `count` of Direct.
  XFUSED_INLINE bool loads_directly() const { return plain_ || step_ == 0; }
  XFUSED_INLINE bool stores_directly(int64_t at) const {
    const bool on_line = reinterpret_cast<uintptr_t>(elements() + at) % kCacheLineBytes == 0;
    return plain_ && (on_line || !streaming_);
  }

  template <class Count>
  XFUSED_INLINE VecBatch<T> load(int64_t at, Count count) const {
    VecBatch<T> batch;
    if (__builtin_expect(plain_ && count == kBatchElements<T>, 1)) {
      const Span<const T> span{elements() + at};
      if (ahead_) prefetch(span.data + ahead_, kBatchElements<T>);
      batch = load_whole(span);
    } else if (std::is_same_v<Count, Direct<T>> || step_ == 0) {
      XFUSED_EACH(i, kBatchVectors) batch[i] = splat<Vec<A>>(constant_);
    } else if (kMasksLanes && plain_) {
      const Span<const T> span{elements() + at};
      XFUSED_EACH(i, kBatchVectors) {
        batch[i] = to_working<A, T>(load_stored<StoredFor<T, A>>(span, part_of(i, count)));
      }
    } else {
      VecBatch<T> spilled;
      load_any(data_, dtype_, offset_ + at * step_, step_, count, spilled);
      XFUSED_EACH(i, kBatchVectors) batch[i] = spilled[i];
    }
    return batch;
  }

  template <class Count>
  XFUSED_INLINE void store(int64_t at, Count count, const VecBatch<T>& batch) const {
    if (std::is_same_v<Count, Direct<T>> ||
        __builtin_expect(count == kBatchElements<T> && stores_directly(at), 1)) {
      store_whole(Span<T>{elements() + at, 1, streaming_}, batch);
    } else if (kMasksLanes && plain_ && !streaming_) {
      XFUSED_EACH(i, kBatchVectors) {
        const Part part = part_of(i, count);
        if (part.count) store_stored(Span<T>{elements() + at}, part, from_working<T>(batch[i]));
      }
    } else {
      VecBatch<T> spilled;
      XFUSED_EACH(i, kBatchVectors) spilled[i] = batch[i];
      if (streaming_) stream_ragged(elements() + at, count, spilled);
      else store_any(data_, dtype_, offset_ + at * step_, step_, count, spilled);
    }
  }

  XFUSED_INLINE void store_first(A value) const { store_one(data_, dtype_, offset_, value); }

 private:
  XFUSED_INLINE T* elements() const { return reinterpret_cast<T*>(data_) + offset_; }

  static XFUSED_INLINE Part part_of(int vector, int count) {
    return {vector * kLanes<A>, std::clamp(count - vector * kLanes<A>, 0, kLanes<A>)};
  }

  __attribute__((noinline)) static A first(const char* data, DType dtype, int64_t offset) {
    A value;
    with_operand_type<T>(dtype, [&](auto type) {
      value = element_as<A>(reinterpret_cast<const decltype(type)*>(data) + offset);
    });
    return value;
  }

  // Lanes past `count` are 0.
  __attribute__((noinline)) static void load_any(const char* data, DType dtype, int64_t offset,
                                                 int64_t step, int count, VecBatch<T>& batch) {
    XFUSED_EACH(i, kBatchVectors) batch[i] = Vec<A>{};
    with_operand_type<T>(dtype, [&](auto type) {
      using Element = decltype(type);
      const Span<const Element> span{reinterpret_cast<const Element*>(data) + offset, step};
      if constexpr (std::is_same_v<Working<Element>, A>) {
        for_each_vector<A>(count, step == 1, [&](auto lanes) XFUSED_LAMBDA {
          batch[lanes.at / kLanes<A>] =
              to_working<A, Element>(load_stored<StoredFor<Element, A>>(span, lanes));
        });
      } else {
        for (int at = 0; at < count; ++at) {
          batch[at / kLanes<A>][at % kLanes<A>] = element_as<A>(span.data + at * step);
        }
      }
    });
  }

  __attribute__((noinline)) static void store_any(char* data, DType dtype, int64_t offset,
                                                  int64_t step, int count,
                                                  const VecBatch<T>& batch) {
    with_operand_type<T>(dtype, [&](auto type) {
      using Element = decltype(type);
      using Near = Working<Element>;
      const Span<Element> span{reinterpret_cast<Element*>(data) + offset, step};
      for_each_vector<Near>(count, step == 1, [&](auto lanes) XFUSED_LAMBDA {
        Vec<Near> value{};
        if constexpr (std::is_same_v<Near, A>) {
          value = batch[lanes.at / kLanes<A>];
        } else {
          for (int at = lanes.at; at < lesser<int>(count, lanes.at + kLanes<Near>); ++at) {
            value[at - lanes.at] = static_cast<Near>(batch[at / kLanes<A>][at % kLanes<A>]);
          }
        }
        store_stored(span, lanes, from_working<Element>(value));
      });
    });
  }

  __attribute__((noinline)) static void stream_ragged(T* target, int count,
                                                      const VecBatch<T>& batch) {
    Batch<StoredFor<T, A>, kBatchVectors> stored;
    XFUSED_EACH(i, kBatchVectors) stored[i] = from_working<T>(batch[i]);
    stream_bytes(reinterpret_cast<char*>(target), reinterpret_cast<const char*>(&stored),
                 count * sizeof(T));
  }

  char* data_;
  int64_t offset_, step_, ahead_ = 0;
  DType dtype_;
  bool plain_, streaming_ = false;
  A constant_;
};

// How far ahead to prefetch a tensor that comes from memory. The hardware follows one long run, but
// starts cold after each jump, and heavy arithmetic leaves it few loads in flight.
template <int K>
XFUSED_INLINE int64_t next_row(const Rows<K>& rows, int k) {
  const int64_t stride = rows.outer_rank ? rows.stride[rows.outer_rank - 1][k] : 0;
  return rows.width <= kLongestPrefetchedRow ? stride : 0;
}

// Calls body(at, count) on batches that cover [0, width). The first `head` elements, if any, are
// kept apart from the rest. If `direct`, whole batches get a loop of their own, free of calls.
template <class T, class Body>
XFUSED_INLINE void for_each_batch(int64_t width, int head, bool direct, Body&& body) {
  constexpr int whole = kBatchElements<T>;
  for (int64_t at = 0; at < width;) {
    if (direct && at >= head) {
      for (; at + whole <= width; at += whole) body(at, Direct<T>{});
      if (at == width) break;
    }
    const int64_t end = at < head ? lesser<int64_t>(head, width) : width;
    const int count = static_cast<int>(lesser<int64_t>(whole, end - at));
    body(at, count);
    at += count;
  }
}

}  // namespace xfused::pointwise
