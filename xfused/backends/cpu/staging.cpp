#include "native/staging.h"

#include "cpu/parallel.h"
#include "cpu/transpose.h"

namespace xfused {
namespace {

template <class T>
void stage(Arguments& in) {
  using A = Compute<T>;
  const Rows<2> rows = StageArgs(in).rows;
  constexpr int out = StageArgs::kOut, source = StageArgs::kSource;
  const int threads = threads_for(in.launch, 8 * sizeof(T) * rows.count * rows.width);
  parallel_for(threads, rows.count, [&](int64_t begin, int64_t end) {
    const int64_t step = rows.step[source];
    if (is_transposed<T>(rows, source) && rows.step[out] == 1) {
      return for_each_block(rows, begin, end, [&](auto at, int64_t column, int count, int columns) {
        transpose(rows.at<T>(out, at) + column, rows.stride[rows.outer_rank - 1][out],
                  rows.at<T>(source, at) + column * step, step, count, columns);
      });
    }
    for (int64_t row = begin; row < end; ++row) {
      const auto at = rows.offsets(row);
      const AnySpan from{rows.data[source], rows.dtype[source], at.of[source], step};
      const Span<T> to{rows.at<T>(out, at), rows.step[out]};
      if (step == 0) {  // such as the gradient of a sum
        const auto repeated = narrow<T>(splat<Vec<A>>(first_as<A>(from)));
        for_each_vector<A>(rows.width, to.step == 1,
                           [&](auto lanes) XFUSED_LAMBDA { store_stored(to, lanes, repeated); });
        continue;
      }
      for_each_vector<A>(rows.width, step == 1 && to.step == 1, [&](auto lanes) XFUSED_LAMBDA {
        store(to, lanes, load_as<A>(from, lanes));
      });
    }
  });
}

template <class T>
void sum_runs(Arguments& in) {
  using A = Compute<T>;
  using Sum = Vector<double, kLanes<A>>;
  const SumRunsArgs args(in);
  constexpr int64_t strip = 512;
  const int64_t width = args.out.shape[1], strips = ceil_div(width, strip);
  const int threads = threads_for(in.launch, sizeof(A) * args.terms.shape[0] * width);
  parallel_for(threads, args.out.shape[0] * strips, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item / strips, column = item % strips * strip;
      const int64_t count = lesser(strip, width - column);
      Sum sums[strip / kLanes<A>] = {};
      for (int64_t term = row * args.run; term < args.end_of(row); ++term) {
        const Span<const A> terms{args.terms.at<A>(term, column)};
        for_each_vector<A>(count, true, [&](auto lanes) XFUSED_LAMBDA {
          sums[lanes.at / kLanes<A>] += __builtin_convertvector(load(terms, lanes), Sum);
        });
      }
      const Span<T> out{args.out.at<T>(row, column)};
      for_each_vector<A>(count, true, [&](auto lanes) XFUSED_LAMBDA {
        store(out, lanes, __builtin_convertvector(sums[lanes.at / kLanes<A>], Vec<A>));
      });
    }
  });
}

XFUSED_REGISTER_KERNEL(stage, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(sum_runs, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
