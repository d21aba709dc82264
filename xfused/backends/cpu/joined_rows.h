// Short rows would waste most of an elementwise loop's lanes. So a block of them is laid end to end
// in the first-level cache, and runs as one long row.
#pragma once

#include "cpu/batch.h"
#include "cpu/bytes.h"
#include "cpu/transpose.h"

namespace xfused::pointwise {

constexpr int kJoinedElements = 2048, kShortRow = 128, kFewestJoinedRows = 8;

// For `count` of the rows.
template <int K>
bool is_worth_joining(const Rows<K>& rows, int64_t count) {
  return rows.width < kShortRow && count >= kFewestJoinedRows;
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

// Whether tensor k needs no copy along the last `dims` outer dimensions: it is dense or constant.
template <int K>
bool is_one_row(const Rows<K>& rows, int k, int dims) {
  int64_t stride = rows.width * rows.step[k];
  for (int dim = rows.outer_rank - 1; dim >= rows.outer_rank - dims; stride *= rows.shape[dim--]) {
    if (rows.stride[dim][k] != stride) return false;
  }
  return rows.step[k] <= 1;
}

}  // namespace detail

// Calls body(first, count) on blocks that cover rows [begin, end), with `joined` as the block's one
// row. Only the first Tensors are joined; `written` has a bit for each output.
template <class T, int Tensors, int K, class Body>
void for_each_joined(const Rows<K>& rows, Rows<K>& joined, int written, int64_t begin, int64_t end,
                     Body&& body) {
  alignas(kCacheLineBytes) char rooms[Tensors][kJoinedElements * sizeof(double) + kCacheLineBytes];
  const int width = rows.width, most = kJoinedElements / width, last = rows.outer_rank - 1;
  // Blocks span as few dimensions as fill them, so that more tensors can stay where they are.
  int dims = 0;
  int64_t span = 1;
  while (dims <= last && 2 * span < most) span *= rows.shape[last - dims++];
  int copied = 0, sizes[Tensors] = {};
  joined.outer_rank = 0, joined.count = 1;
  for (int k = 0; k < Tensors; ++k) {
    if (!rows.has(k)) continue;
    with_operand_type<T>(rows.dtype[k], [&](auto type) { sizes[k] = sizeof(type); });
    if (!detail::is_one_row(rows, k, dims)) copied |= 1 << k, joined.step[k] = 1;
  }
  const auto copy = [&](int tensors, bool outward, int count) {
    int done = 0;
    const auto copy_run = [&](auto at, int64_t, int run, int) XFUSED_LAMBDA {
      for (int left = tensors; left; left &= left - 1) {
        const int k = __builtin_ctz(left);
        with_operand_type<T>(rows.dtype[k], [&](auto type) XFUSED_LAMBDA {
          using W = Word<decltype(type)>;
          const detail::ShortRows<W> apart{rows.template at<W>(k, at), rows.stride[last][k],
                                           rows.step[k]},
              together{reinterpret_cast<W*>(rooms[k]) + done * width, width, 1};
          detail::copy_short_rows(outward ? apart : together, outward ? together : apart, run,
                                  width);
        });
      }
      done += run;
    };
    if (tensors) for_each_block(rows, begin, begin + count, copy_run, count);
  };
  for (int count; begin < end; begin += count) {
    count = std::min<int64_t>({most, end - begin, span - begin % span});
    const auto at = rows.offsets(begin);
    for (int k = 0; k < Tensors; ++k) {
      joined.data[k] = copied >> k & 1 ? rooms[k] : rows.data[k] + at.of[k] * sizes[k];
    }
    joined.width = count * width;
    copy(copied & ~written, false, count);
    body(begin, count);
    copy(copied & written, true, count);
  }
}

}  // namespace xfused::pointwise
