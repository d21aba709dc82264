// Moves one thread's elements of an elementwise op. Aligned, adjacent elements in the kernel's own
// type take one access; any other dtype, step or tail goes an element at a time.
#pragma once

#include "cuda/pack.cuh"
#include "native/elementwise.h"

namespace xfused::pointwise {

// Sixteen bytes, except of the 8-bit types, whose sixteen floats would crowd the registers.
template <class T>
constexpr int kStripElements = kIsQuantized<T> ? 8 : kPackSize<T>;

template <class T>
using StripBatch = Batch<Working<T>, kStripElements<T>>;

template <class A, class Element>
XFUSED_DEVICE A to_working(Element element) {
  if constexpr (std::is_integral_v<Element>) return static_cast<A>(element);
  else return static_cast<A>(widen(element));
}

template <class Element, class A>
XFUSED_DEVICE Element from_working(A value) {
  if constexpr (kIsQuantized<Element>) return static_cast<Element>(quantize<Element>(value));
  else if constexpr (kIsExact<Element>) return static_cast<Element>(value);
  else return narrow<Element>(static_cast<Compute<Element>>(value));
}

// `count` elements of tensor k, for a kernel whose result is T.
template <class T, int K>
struct Strip {
  using A = Working<T>;
  static constexpr int N = kStripElements<T>;
  using Raw = Access<T, N>;

  const Rows<K>& rows;
  int k;
  int64_t offset;
  int count;

  XFUSED_DEVICE T* elements() const { return reinterpret_cast<T*>(rows.data[k]) + offset; }

  XFUSED_DEVICE bool packed() const {
    return rows.dtype[k] == kDTypeOf<T> && rows.step[k] == 1 && count == N &&
           reinterpret_cast<uintptr_t>(elements()) % sizeof(Raw) == 0;
  }

  // Starts a packed load. Request every strip before the first `load`, so that they overlap.
  XFUSED_DEVICE Raw request() const {
    return packed() ? *reinterpret_cast<const Raw*>(elements()) : Raw{};
  }

  // An absent tensor reads as `absent`.
  XFUSED_DEVICE StripBatch<T> load(Raw requested, A absent = 0) const {
    StripBatch<T> batch;
    if (packed()) {
      const auto pack = bit_cast<Pack<T, N>>(requested);
      XFUSED_EACH(i, N) batch[i] = to_working<A>(pack[i]);
    } else if (!rows.has(k)) {
      XFUSED_EACH(i, N) batch[i] = absent;
    } else {
      with_operand_type<T>(rows.dtype[k], [&](auto type) {
        const auto* data = reinterpret_cast<const decltype(type)*>(rows.data[k]) + offset;
        const int64_t step = rows.step[k];
        batch[0] = to_working<A>(*data);
        XFUSED_EACH(i, N - 1) {
          batch[i + 1] =
              step != 0 && i + 1 < count ? to_working<A>(data[(i + 1) * step]) : batch[0];
        }
      });
    }
    return batch;
  }

  XFUSED_DEVICE void store(const StripBatch<T>& batch) const {
    if (packed()) {
      Pack<T, N> pack;
      XFUSED_EACH(i, N) pack[i] = from_working<T>(batch[i]);
      store_pack(elements(), pack);
    } else if (rows.has(k)) {
      with_operand_type<T>(rows.dtype[k], [&](auto type) {
        using Element = decltype(type);
        Element* data = reinterpret_cast<Element*>(rows.data[k]) + offset;
        XFUSED_EACH(i, N) {
          if (i < count) data[i * rows.step[k]] = from_working<Element>(batch[i]);
        }
      });
    }
  }
};

// The strip that starts at `column` of a row, and stops at `end`.
template <class T, int K>
XFUSED_DEVICE Strip<T, K> strip_at(const Rows<K>& rows, int k, int64_t row_offset, int64_t column,
                                   int64_t end) {
  return {rows, k, row_offset + column * rows.step[k],
          static_cast<int>(lesser<int64_t>(kStripElements<T>, end - column))};
}

}  // namespace xfused::pointwise
