// The sum of each row, over a divisor.
#include "cpu/tiles.h"

namespace xfused {
namespace {

// x's elements are adjacent. out repeats along a row, and has any floating type.
enum { kX, kOut };

template <class T>
void average_rows(const Rows<2>& rows, Compute<T> divisor, int64_t begin, int64_t end) {
  using A = Compute<T>;
  TileReduction<A, 1> totals;
  for (; begin < end; begin += kMaxTileRows<T>) {
    const int count = lesser<int64_t>(kMaxTileRows<T>, end - begin);
    Rows<2>::Offsets offsets[kMaxTileRows<T>];
    for (int i = 0; i < count; ++i) {
      const Span<const T> x{rows.at<T>(kX, offsets[i] = rows.offsets(begin + i))};
      totals.sum_row(
          i, rows.width, [&](auto lanes) XFUSED_LAMBDA { return load(x, lanes); },
          [](auto, Vec<A> values, auto& sums) XFUSED_LAMBDA { sums[0] += values; });
    }
    const Vec<A> means = totals.sums()[0] / divisor;
    for (int i = 0; i < count; ++i) {
      store_one(rows.data[kOut], rows.dtype[kOut], offsets[i].of[kOut], means[i]);
    }
  }
}

template <class T>
void row_means(Arguments& in) {
  const Rows<2> rows = in.rows<2>();
  const auto divisor = static_cast<Compute<T>>(in.integer());
  parallel_for(threads_for(in.launch, sizeof(T) * rows.count * rows.width), rows.count,
               [&](int64_t begin, int64_t end) { average_rows<T>(rows, divisor, begin, end); });
}

XFUSED_REGISTER_KERNEL(row_means, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
