// Moves one thread's elements of an elementwise op between memory and a batch in registers.
#pragma once

#include <algorithm>

#include "cuda/reduce.cuh"
#include "native/elementwise.h"

namespace xfused::pointwise {

// Sixteen bytes, except of the 8-bit types, whose sixteen floats would crowd the registers.
template <class T>
constexpr int kStripElements = kIsQuantized<T> ? 8 : kPackSize<T>;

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

// A thread's place in a row: packs of N elements, `spacing` apart from `column` on, up to `end`.
// The kernel's result is T. Regular promises that every tensor has that type, and either aligned
// packs or, if it is only read, one element per row. Otherwise any dtype, step or tail will do.
template <class T, int N, bool Regular>
struct Strips {
  using A = Working<T>;
  static constexpr int kPack = N, kPacks = Regular ? 2 * kStripElements<T> / N : 1;
  static constexpr int kElements = N * kPacks;
  using Values = Batch<A, kElements>;
  using Requested = Pack<Access<T, N>, kPacks>;

  int64_t column;
  int spacing, left;

  XFUSED_INLINE Strips(int64_t column = 0, int spacing = 0, int64_t end = 0)
      : column(column), spacing(spacing), left(lesser<int64_t>(end - column, 1 << 30)) {}

  XFUSED_DEVICE Strips further(int elements) const {
    Strips next = *this;
    next.column += elements, next.left -= elements;
    return next;
  }

  // Whether element i of a batch lies in the row.
  XFUSED_DEVICE bool has(int i) const { return i / N * spacing + (Regular ? 0 : i) < left; }

  // Starts the loads. Request every tensor before the first `load`, so that they overlap.
  template <int K>
  XFUSED_DEVICE Requested request(const Rows<K>& rows, int k, int64_t row_offset) const {
    const T* row = reinterpret_cast<const T*>(rows.data[k]) + row_offset;
    Requested requested{};
    if (is_packed(rows, k, row)) {
      XFUSED_EACH(p, kPacks) {
        if (has(p * N)) requested[p] = load_raw<T, N>(row + column + p * spacing);
      }
    } else if (Regular && rows.has(k)) {
      requested[0] = bit_cast<Access<T, N>>(Pack<T, N>{{*row}});
    }
    return requested;
  }

  template <int K>
  XFUSED_DEVICE void prefetch(const Rows<K>& rows, int k, int64_t row_offset) const {
    const T* row = reinterpret_cast<const T*>(rows.data[k]) + row_offset;
    XFUSED_EACH(p, kPacks) {
      if (is_packed(rows, k, row) && has(p * N)) xfused::prefetch(row + column + p * spacing);
    }
  }

  // An absent tensor reads as `absent`.
  template <int K>
  XFUSED_DEVICE Values load(const Rows<K>& rows, int k, int64_t row_offset,
                            const Requested& requested, A absent = 0) const {
    Values batch;
    if (is_packed(rows, k, reinterpret_cast<const T*>(rows.data[k]) + row_offset)) {
      XFUSED_EACH(p, kPacks) {
        const auto pack = bit_cast<Pack<T, N>>(requested[p]);
        if constexpr (std::is_integral_v<T>) {
          XFUSED_EACH(i, N) batch[p * N + i] = pack[i];
        } else {
          const auto wide = widen(pack);
          XFUSED_EACH(i, N) batch[p * N + i] = wide[i];
        }
      }
    } else if (Regular || !rows.has(k)) {
      const A value = rows.has(k) ? to_working<A>(bit_cast<Pack<T, N>>(requested[0])[0]) : absent;
      XFUSED_EACH(i, kElements) batch[i] = value;
    } else {
      with_operand_type<T>(rows.dtype[k], [&](auto type) {
        const auto* row = reinterpret_cast<const decltype(type)*>(rows.data[k]) + row_offset;
        XFUSED_EACH(i, N) batch[i] = has(i) ? to_working<A>(row[(column + i) * rows.step[k]]) : 0;
      });
    }
    return batch;
  }

  template <int K>
  XFUSED_DEVICE void store(const Rows<K>& rows, int k, int64_t row_offset,
                           const Values& batch) const {
    T* row = reinterpret_cast<T*>(rows.data[k]) + row_offset;
    if (is_packed(rows, k, row)) {
      XFUSED_EACH(p, kPacks) {
        Pack<T, N> pack;
        if constexpr (std::is_integral_v<T>) {
          XFUSED_EACH(i, N) pack[i] = from_working<T>(batch[p * N + i]);
        } else {
          pack = narrow<T>(bit_cast<Pack<Pack<A, N>, kPacks>>(batch)[p]);
        }
        if (has(p * N)) store_pack(row + column + p * spacing, pack);
      }
    } else if (!Regular) {
      store_each(rows, k, row_offset, batch);
    }
  }

  // For a tensor of any dtype and step, whatever Regular says.
  template <int K>
  XFUSED_DEVICE void store_each(const Rows<K>& rows, int k, int64_t row_offset,
                                const Values& batch) const {
    if (!rows.has(k)) return;
    with_operand_type<T>(rows.dtype[k], [&](auto type) {
      using Element = decltype(type);
      Element* row = reinterpret_cast<Element*>(rows.data[k]) + row_offset;
      XFUSED_EACH(i, kElements) {
        const int at = i / N * spacing + i % N;
        if (at < left) row[(column + at) * rows.step[k]] = from_working<Element>(batch[i]);
      }
    });
  }

 private:
  template <int K>
  XFUSED_DEVICE bool is_packed(const Rows<K>& rows, int k, const T* row) const {
    return rows.step[k] == 1 &&
           (Regular || (rows.dtype[k] == kDTypeOf<T> && N <= left &&
                        reinterpret_cast<uintptr_t>(row + column) % sizeof(Access<T, N>) == 0));
  }
};

// Calls body(strips) with the widest Strips that suit the first `count` tensors, of which those
// from `first_input` up to `end_input` are only read. float64 is too rare to be worth it.
template <class T, int K, class Body>
void with_strips(const Rows<K>& rows, int count, int first_input, int end_input, Body&& body) {
  const auto fit = [&](int n) {
    bool all = true;
    for (int k = 0; k < count; ++k) {
      const bool repeats = rows.step[k] == 0 && first_input <= k && k < end_input;
      all = all &&
            (!rows.has(k) || (rows.dtype[k] == kDTypeOf<T> && (repeats || packs_fit(rows, k, n))));
    }
    return all && rows.width % n == 0;
  };
  constexpr int n = kStripElements<T>;
  if constexpr (!std::is_same_v<T, double>) {
    if (fit(n)) return body(Strips<T, n, true>{});
  }
  if constexpr (sizeof(T) == 2) {
    if (fit(n / 2)) return body(Strips<T, n / 2, true>{});
  }
  body(Strips<T, n, false>{});
}

// The operator and the activation are the same for every thread, so choosing them at run time costs
// a few uniform branches per batch.
template <bool Backward, class T>
struct Activator {
  using A = Working<T>;

  const Formula<A>& formula;

  template <int N>
  XFUSED_DEVICE void operator()(Batch<A, N>& z, Batch<A, N>& grad) const {
    with_activation(formula.kind, [&](auto kind) {
      activate_batch<decltype(kind)::value, Backward, kIsCoarse<T>>(z, grad, formula.alpha,
                                                                    formula.beta);
    });
  }
};

// Shares out the rows. A few adjacent threads take a stretch of a row, a batch each at every turn.
// If only one operand comes from memory, and the call fills the GPU anyway, a second turn keeps
// more loads in flight. Prefetching any more would overrun L2.
template <class S>
struct Stretches {
  Radix per_row;
  int abreast_log2, turns;

  template <int K>
  explicit Stretches(const Rows<K>& rows) {
    constexpr int64_t resident_threads = 1 << 17;
    const int64_t batches = ceil_div(rows.width, S::kElements);
    const int abreast = threads_for(batches, 8);
    int streams = 0;
    for (int k : {kX, kY}) streams += !rows.repeats(k);
    const int most = streams <= 1 && rows.count * batches >= 4 * resident_threads ? 2 : 1;
    abreast_log2 = __builtin_ctz(abreast);
    per_row = Radix(ceil_div(batches, abreast * most));
    turns = ceil_div(batches, abreast * per_row.size);
  }

  template <class Kernel, class Args>
  void launch(const Launch& launch, Kernel kernel, const Args& args) const {
    launch_items(launch, kernel, args.rows.count * per_row.size << abreast_log2, args, *this);
  }

  // Calls body(strips, the row's offsets). Tensors from `first` to `last` are read.
  template <int K, class Body>
  XFUSED_DEVICE void for_each_batch(const Rows<K>& rows, int first, int last, Body&& body) const {
    for_own_item(rows.count * per_row.size << abreast_log2, [&](int64_t item) {
      const int member = threadIdx.x & ((1 << abreast_log2) - 1),
                stride = S::kElements << abreast_log2;
      item >>= abreast_log2;
      const int64_t column = take_digit(item, per_row) * (turns * stride) + member * S::kPack;
      const auto at = rows.offsets(item);
      S strips(column, S::kPack << abreast_log2,
               lesser(rows.width, column + turns * stride - member * S::kPack));
      XFUSED_ROLLED
      for (S ahead = strips.further(stride); ahead.left > 0; ahead = ahead.further(stride)) {
        XFUSED_UNROLL
        for (int k = first; k <= last; ++k) ahead.prefetch(rows, k, at.of[k]);
      }
      XFUSED_ROLLED
      for (; strips.left > 0; strips = strips.further(stride)) body(strips, at);
    });
  }
};

}  // namespace xfused::pointwise
