// The backward pass of the elementwise ops and the gated activations.
#include "cpu/activator.h"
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
void backward_tiles(const ElementwiseGradArgs<Working<T>>& args, bool streaming, int64_t begin,
                    int64_t end) {
  using A = Working<T>;
  const Rows<6>& rows = args.rows;
  const auto formula = args.formula;
  const Activator activator(formula);
  const bool sums_x = args.sums_x;
  A* const buffer = rows.has(kSums) ? scratch<A>(args.tile_columns + kBatchElements<T>) : nullptr;
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = args.tile(index);
    const TileSums<T> sums(buffer, args.sums_columns(), tile.columns);
    for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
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
        if (buffer) {
          if (sums_x) of_y = of_x;
          sums.add(at, count, of_y);
        }
      });
    }
    if (buffer) TileSums<T>::finish(args, tile, buffer);
  }
}

template <class T>
void elementwise_grad(Arguments& in) {
  const ElementwiseGradArgs<Working<T>> args(in);
  const int64_t bytes = bytes_moved<T>(args.rows);
  const bool streaming = should_stream(bytes) && args.rows.width >= kStreamedWidth;
  const auto run = with_activator<T, true>(
      args.formula, [](auto activator) { return &backward_tiles<T, decltype(activator)>; });
  parallel_for(threads_for(in.launch, weighted_bytes(args.formula.kind, bytes)), args.tiles(),
               [&](int64_t begin, int64_t end) { run(args, streaming, begin, end); });
}

XFUSED_REGISTER_KERNEL(elementwise_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused::pointwise
