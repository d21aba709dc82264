// The backward pass of the elementwise ops and the gated activations.
#include "cpu/activator.h"
#include "cpu/joined_rows.h"
#include "cpu/reduce.h"

namespace xfused::pointwise {
namespace {

// One tile's running sums: a sum per column, or a single batch that all columns add to.
template <class T>
class TileSums {
  using A = Working<T>;
  static constexpr int kElements = kBatchElements<T>;

 public:
  XFUSED_INLINE TileSums(A* buffer, bool sums_columns, int64_t columns)
      : sums_(buffer), column_mask_(sums_columns ? 0 : -1) {
    if (!sums_) return;
    if (sums_columns) memset(sums_, 0, kElements * sizeof(A));
    else memset(sums_, 0, (columns + kElements) * sizeof(A));
  }

  XFUSED_INLINE explicit operator bool() const { return sums_ != nullptr; }

  XFUSED_INLINE void add(int64_t at, int count, VecBatch<T> terms) const {
    if (count < kElements) {  // the lanes past the end hold anything, even NaN
      XFUSED_EACH(i, kBatchVectors) terms[i] = padded(terms[i], Part{0, count - i * kLanes<A>}, 0);
    }
    const Span<A> span{sums_ + (at & column_mask_)};
    XFUSED_EACH(i, kBatchVectors) {
      const Whole lanes{i * kLanes<A>};
      store(span, lanes, load(span, lanes) + terms[i]);
    }
  }

  // `terms` holds rows of the tile end to end, and then a batch of zeros.
  void add_rows(const A* terms, int count, int width) const {
    if (column_mask_ == 0) width *= count, count = 1;
    for (int at = 0; at < width; at += kLanes<A>) {
      const Span<A> span{sums_ + (column_mask_ ? at : at % kElements)};
      Vec<A> sum = load(span, Whole{0});
      for (int row = 0; row < count; ++row)
        sum += load(Span<const A>{terms + at}, Whole{row * width});
      store(span, Whole{0}, sum);
    }
  }

  __attribute__((noinline)) static void finish(const ElementwiseGradArgs<A>& args, const Tile& tile,
                                               A* sums) {
    const int64_t offset = args.rows.offsets(tile.first_row).of[kSums];
    const Strip<T> out(args.rows, kSums, offset + tile.split * args.split_stride,
                       tile.first_column);
    if (args.sums_columns()) {
      // The last additions have the largest terms, and so the most error.
      Vec<double> total{};
      for (int at = 0; at < kElements; at += kLanes<double>) {
        const auto terms = load_stored<Vector<A, kLanes<double>>>(Span<A>{sums}, Whole{at});
        total += __builtin_convertvector(terms, Vec<double>);
      }
      return out.store_first(static_cast<A>(sum_lanes(total)));
    }
    for_each_batch<T>(tile.columns, 0, false, [&](int64_t at, int count) XFUSED_LAMBDA {
      VecBatch<T> batch;
      XFUSED_EACH(i, kBatchVectors) batch[i] = load(Span<A>{sums + at}, Whole{i * kLanes<A>});
      out.store(at, count, batch);
    });
  }

 private:
  A* sums_;
  int64_t column_mask_;
};

template <class T, class Activator>
void backward_tile(const ElementwiseGradArgs<Working<T>>& args, const Tile& tile, bool streaming,
                   const TileSums<T> sums) {
  using A = Working<T>;
  const Rows<6>& rows = args.rows;
  const auto formula = args.formula;
  const Activator activator(formula);
  const bool sums_x = args.sums_x;
  for (int64_t row = tile.first_row, end = row + tile.rows; row < end; ++row) {
    const auto offsets = rows.offsets(row);
    const auto strip = [&](int k, A absent) XFUSED_LAMBDA {
      Strip<T> made(rows, k, offsets.of[k], tile.first_column, absent);
      made.set_streaming(streaming);
      if (streaming) made.prefetch_ahead(next_row(rows, k));
      return made;
    };
    const Strip<T> grad = strip(kResult, 0), x = strip(kX, 0), y = strip(kY, formula.number);
    const Strip<T> dx = strip(kDx, 0), dy = strip(kDy, 0);
    const int head = !streaming ? 0 : dx ? dx.elements_before_line() : dy.elements_before_line();
    const bool direct = kIsTuned<T> && grad.loads_directly() && x.loads_directly() &&
                        y.loads_directly() && (!dx || dx.stores_directly(head)) &&
                        (!dy || dy.stores_directly(head));
    for_each_batch<T>(tile.columns, head, direct, [&](int64_t at, auto count) XFUSED_LAMBDA {
      VecBatch<T> of_x = x.load(at, count), of_y = y.load(at, count);
      formula.backward(grad.load(at, count), of_x, of_y, activator);
      if (dx) dx.store(at, count, of_x);
      if (dy) dy.store(at, count, of_y);
      if (sums) {
        if (sums_x) of_y = of_x;
        sums.add(at, count, of_y);
      }
    });
  }
}

// The sums of `count` rows that lie end to end, and may be read past.
template <class T, class A = Working<T>>
XFUSED_INLINE VecBatch<T> sums_of_rows(const A* terms, int count, int width) {
  VecBatch<T> batch{};
  for (int i = 0; i * kLanes<A> < count; ++i) {
    Vec<A> spread[kLanes<A>];
    for (int lane = 0; lane < kLanes<A>; ++lane) {
      const Span<const A> row{terms + lesser(i * kLanes<A> + lane, count - 1) * width};
      Vec<A> sum{};
      for_each_vector<A>(width, true, [&](auto lanes) XFUSED_LAMBDA {
        sum += padded(load(row, Whole{lanes.at}), lanes, 0);
      });
      spread[lane] = sum;
    }
    batch[i] = reduce_each(spread, Add{});
  }
  return batch;
}

// For rows that each have a sum of their own, so that the sums of a run of them make a strip.
template <class T>
void store_row_sums(const Rows<6>& rows, int64_t first, int count, const Working<T>* terms) {
  Rows<6> down = rows;
  down.step[kSums] = rows.stride[rows.outer_rank - 1][kSums];
  const auto store_run = [&](auto at, int64_t, int run, int) XFUSED_LAMBDA {
    Strip<T>(down, kSums, at.of[kSums], 0).store(0, run, sums_of_rows<T>(terms, run, rows.width));
    terms += run * rows.width;
  };
  for_each_block(rows, first, first + count, store_run, kBatchElements<T>);
}

// Runs the short rows [begin, end) in blocks. If the launch sums, use(first, count, terms) then
// gets each block's terms.
template <class T, class Run, class Use>
void backward_joined(const ElementwiseGradArgs<Working<T>>& args, Run run, int64_t begin,
                     int64_t end, Use&& use) {
  alignas(kCacheLineBytes) Working<T> room[kJoinedElements + kBatchElements<T>];
  auto* const terms = args.rows.has(kSums) ? room : nullptr;
  auto local = args;
  const auto run_block = [&](int64_t first, int count) {
    const int64_t columns = local.rows.width;
    run(local, Tile{0, 1, 0, columns, 0}, false, TileSums<T>(terms, false, columns));
    if (terms) use(first, count, terms);
  };
  for_each_joined<T, kSums>(args.rows, local.rows, 1 << kDx | 1 << kDy, begin, end, run_block);
}

template <class T>
void elementwise_grad(Arguments& in) {
  using A = Working<T>;
  const ElementwiseGradArgs<A> args(in);
  const Rows<6>& rows = args.rows;
  const int64_t bytes = bytes_moved<T>(rows);
  const bool streaming = should_stream(bytes) && rows.width >= kStreamedWidth;
  const auto run = with_activator<T, true>(
      args.formula, [](auto activator) { return &backward_tile<T, decltype(activator)>; });
  const int threads = threads_for(in.launch, weighted_bytes(args.formula.kind, bytes));
  const bool sums_each_row = args.sums_columns() && args.group_rows == 1;
  if (is_worth_joining(rows, rows.count) && (sums_each_row || !rows.has(kSums))) {
    const auto store_sums = [&](int64_t first, int count, const A* terms) {
      store_row_sums<T>(rows, first, count, terms);
    };
    return parallel_for(threads, rows.count, [&](int64_t begin, int64_t end) {
      backward_joined<T>(args, run, begin, end, store_sums);
    });
  }
  parallel_for(threads, args.tiles(), [&](int64_t begin, int64_t end) {
    A* const buffer = rows.has(kSums) ? scratch<A>(args.tile_columns + kBatchElements<T>) : nullptr;
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = args.tile(index);
      const TileSums<T> sums(buffer, args.sums_columns(), tile.columns);
      if (is_worth_joining(rows, tile.rows)) {
        backward_joined<T>(
            args, run, tile.first_row, tile.first_row + tile.rows,
            [&](int64_t, int count, const A* terms) { sums.add_rows(terms, count, rows.width); });
      } else {
        run(args, tile, streaming, sums);
      }
      if (buffer) TileSums<T>::finish(args, tile, buffer);
    }
  });
}

XFUSED_REGISTER_KERNEL(elementwise_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused::pointwise
