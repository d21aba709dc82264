// Short rows would waste most of an elementwise loop's lanes. So a block of them is laid end to end
// in the first-level cache, and runs as one long row.
#pragma once

#include "cpu/batch.h"
#include "cpu/bytes.h"
#include "cpu/transpose.h"

namespace xfused::pointwise {

constexpr int kJoinedElements = 2048;

template <int K>
bool has_rows_to_join(const Rows<K>& rows) {
  constexpr int widest = 127, fewest = 8;
  return rows.width <= widest && rows.outer_rank > 0 && rows.shape[rows.outer_rank - 1] >= fewest;
}

namespace detail {

template <class W>
struct ShortRows {
  W* data;
  int64_t stride, step;
};

// A repeated element may be written up to a vector past the end of `to`.
template <class W>
__attribute__((noinline)) void copy_short_rows(ShortRows<W> to, ShortRows<W> from, int count,
                                               int width) {
  const auto for_each_row = [&](auto&& body) XFUSED_LAMBDA {
    for (int row = 0; row < count; ++row) {
      body(to.data + row * to.stride, from.data + row * from.stride);
    }
  };
  if (from.step == 0) {
    for_each_row([&](W* target, const W* source) XFUSED_LAMBDA {
      const Vec<W> repeated = Vec<W>{} + *source;
      int at = 0;
      do store_stored(Span<W>{target}, Whole{at}, repeated);
      while ((at += kLanes<W>) < width);
    });
  } else if (from.step == 1 && to.step == 1) {
    for_each_row([&](W* target, const W* source)
                     XFUSED_LAMBDA { copy_bytes(target, source, width * sizeof(W), false); });
  } else {
    for_each_row([&](W* target, const W* source) XFUSED_LAMBDA {
      for (int at = 0; at < width; ++at) target[at * to.step] = source[at * from.step];
    });
  }
}

}  // namespace detail

// Calls body(offsets, count) on blocks that cover rows [begin, end), with `joined` as the block's
// one row. Only the first Tensors are joined; `written` has a bit for each output.
template <class T, int Tensors, int K, class Body>
void for_each_joined(const Rows<K>& rows, Rows<K>& joined, int written, int64_t begin, int64_t end,
                     Body&& body) {
  alignas(kCacheLineBytes) char rooms[Tensors][kJoinedElements * sizeof(double) + kCacheLineBytes];
  const int width = rows.width;
  const int64_t* const strides = rows.stride[rows.outer_rank - 1];
  joined.outer_rank = 0, joined.count = 1;
  const auto run_block = [&](auto at, int64_t, int count, int) {
    const auto move = [&](int k, bool outward) {
      with_operand_type<T>(rows.dtype[k], [&](auto type) {
        using W = Word<decltype(type)>;
        const detail::ShortRows<W> apart{rows.template at<W>(k, at), strides[k], rows.step[k]};
        const detail::ShortRows<W> together{reinterpret_cast<W*>(rooms[k]), width, 1};
        const bool even = apart.stride == width * apart.step && apart.step <= 1;
        joined.data[k] = even ? reinterpret_cast<char*>(apart.data) : rooms[k];
        joined.step[k] = even ? apart.step : 1;
        if (even || outward != (written >> k & 1)) return;
        detail::copy_short_rows(outward ? apart : together, outward ? together : apart, count,
                                width);
      });
    };
    joined.width = count * width;
    for (int k = 0; k < Tensors; ++k) {
      if (rows.has(k)) move(k, false);
    }
    body(at, count);
    for (int k = 0; k < Tensors; ++k) {
      if (rows.has(k) && written >> k & 1) move(k, true);
    }
  };
  for_each_block(rows, begin, end, run_block, kJoinedElements / width);
}

}  // namespace xfused::pointwise
