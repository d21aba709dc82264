// softmax along a row, and its gradient.
#include "cpu/tiles.h"
// After the vectors' mul_add.
#include "native/softmax.h"

namespace xfused {
namespace {

// Up to this width a row's exponentials are kept between passes; past it they are computed twice.
constexpr int64_t kWidestKept = 1 << 20;

// An exponential takes about as long as moving this many bytes.
constexpr int64_t kExpBytes = 8;

// exp(x - maximum) along a row.
template <class T, bool Coarse, class A = Compute<T>>
struct Exponentials {
  Span<const T> x;
  A maximum;
  Span<A> kept;  // or null

  template <class Lanes>
  XFUSED_INLINE Vec<A> compute(Lanes lanes) const {
    return padded(softmax_weight<Coarse>(load(x, lanes) - maximum), lanes, 0);
  }

  template <class Lanes>
  XFUSED_INLINE void keep(Lanes lanes, Vec<A> values) const {
    if (kept.data) store(kept, lanes, values);
  }

  template <class Lanes>
  XFUSED_INLINE Vec<A> recall(Lanes lanes) const {
    return kept.data ? load(kept, lanes) : compute(lanes);
  }
};

// A tile's rows, their maxima, and this thread's room for their exponentials.
template <class T, class Out = T, class A = Compute<T>>
class Tile {
 public:
  const T* x[kMaxTileRows<T>];

  XFUSED_INLINE explicit Tile(int64_t width)
      : pitch_(ceil_div(width, kLanes<A>) * kLanes<A>),
        kept_(width <= kWidestKept ? scratch<A>(tile_rows<T>(width) * pitch_) : nullptr) {}

  XFUSED_INLINE void find_maxima(int count, int64_t width) {
    const Greater greater;
    for (int i = 0; i < count; ++i) {
      const Vec<A> least = splat<Vec<A>>(kNoMaximum<A>);
      Vec<A> most[] = {least, least, least, least};
      for_each_chained<A, 4>(
          0, width,
          [&](auto lanes)
              XFUSED_LAMBDA { return padded(load(Span<const T>{x[i]}, lanes), lanes, kMasked<A>); },
          [&](auto, Vec<A> values, int chain)
              XFUSED_LAMBDA { most[chain] = greater(most[chain], values); });
      spread_[i] = greater(greater(most[0], most[1]), greater(most[2], most[3]));
    }
    maxima_ = reduce_each(spread_, greater);
  }

  XFUSED_INLINE Exponentials<T, sizeof(Out) == 2> row(int i) const {
    return {{x[i]}, maxima_[i], {kept_ ? kept_ + i * pitch_ : nullptr}};
  }

 private:
  const int64_t pitch_;
  A* const kept_;
  Vec<A> spread_[kLanes<A>] = {}, maxima_{};
};

template <class T, class Out, int FixedWidth>
void softmax_rows(const Rows<2>& rows, int64_t begin, int64_t end, bool streaming) {
  using A = Compute<T>;
  const int64_t width = FixedWidth ? FixedWidth : rows.width;
  const int height = tile_rows<T>(width);
  const int64_t ahead = prefetch_distance<T>(rows, SoftmaxArgs::kX, height);
  Tile<T, Out> tile(width);
  TileReduction<A, 1> totals;
  // Exponentials kept in the output itself hide the wait for its cache lines behind arithmetic.
  const auto row_of = [&](int i, [[maybe_unused]] Out* output) XFUSED_LAMBDA {
    auto row = tile.row(i);
    if constexpr (std::is_same_v<Out, A>) {
      if (!streaming) row.kept.data = output;
    }
    return row;
  };
  for (; begin < end; begin += height) {
    const int count = lesser<int64_t>(height, end - begin);
    Out* outputs[kMaxTileRows<T>];
    for (int i = 0; i < count; ++i) {
      const auto at = rows.offsets(begin + i);
      tile.x[i] = rows.at<T>(SoftmaxArgs::kX, at);
      outputs[i] = rows.at<Out>(SoftmaxArgs::kOut, at);
    }
    tile.find_maxima(count, width);
    for (int i = 0; i < count; ++i) {
      const auto row = row_of(i, outputs[i]);
      totals.sum_row(
          i, width, [&](auto lanes) XFUSED_LAMBDA { return row.compute(lanes); },
          [&](auto lanes, Vec<A> values, auto& sums) XFUSED_LAMBDA {
            prefetch(row.x.data + ahead + lanes.at, 1);
            row.keep(lanes, values);
            sums[0] += values;
          });
    }
    const Vec<A> scales = A(1) / totals.sums()[0];
    for (int i = 0; i < count; ++i) {
      const auto row = row_of(i, outputs[i]);
      const A scale = scales[i];
      write_row(outputs[i], width, streaming,
                [&](auto lanes) XFUSED_LAMBDA { return row.recall(lanes) * scale; });
    }
  }
}

template <class T, class Grad, int FixedWidth>
void softmax_grad_rows(const Rows<3>& rows, int64_t begin, int64_t end, bool streaming) {
  using A = Compute<T>;
  using Args = SoftmaxGradArgs;
  constexpr bool recomputing = kRecomputesSoftmax<T>;
  const int64_t width = FixedWidth ? FixedWidth : rows.width;
  const int height = tile_rows<T>(width);
  const int64_t saved_ahead = prefetch_distance<T>(rows, Args::kSaved, height);
  const int64_t grad_ahead = prefetch_distance<Grad>(rows, Args::kGrad, height);
  Tile<T> tile(width);
  TileReduction<A, 1 + recomputing> totals;
  for (; begin < end; begin += height) {
    const int count = lesser<int64_t>(height, end - begin);
    const Grad* grads[kMaxTileRows<T>];
    T* outputs[kMaxTileRows<T>];
    for (int i = 0; i < count; ++i) {
      const auto at = rows.offsets(begin + i);
      tile.x[i] = rows.at<T>(Args::kSaved, at);
      grads[i] = rows.at<Grad>(Args::kGrad, at);
      outputs[i] = rows.at<T>(Args::kOut, at);
    }
    if constexpr (recomputing) tile.find_maxima(count, width);
    for (int i = 0; i < count; ++i) {
      const auto row = tile.row(i);
      const Span<const Grad> grad{grads[i]};
      totals.sum_row(
          i, width,
          [&](auto lanes)
              XFUSED_LAMBDA { return recomputing ? row.compute(lanes) : load(row.x, lanes); },
          [&](auto lanes, Vec<A> weight, auto& sums) XFUSED_LAMBDA {
            sums[0] = mul_add(weight, load(grad, lanes), sums[0]);
            if constexpr (recomputing) {
              prefetch(row.x.data + saved_ahead + lanes.at, 1);
              prefetch(grad.data + grad_ahead + lanes.at, 1);
              row.keep(lanes, weight);
              sums[1] += weight;
            }
          });
    }
    const auto sums = totals.sums();
    const Vec<A> scales = A(1) / sums.back();
    const Vec<A> mean_grads = recomputing ? sums[0] / sums.back() : sums[0];
    for (int i = 0; i < count; ++i) {
      const auto row = tile.row(i);
      const Span<const Grad> grad{grads[i]};
      const A scale = recomputing ? scales[i] : 1, mean_grad = mean_grads[i];
      write_row(
          outputs[i], width, streaming,
          [&](auto lanes) XFUSED_LAMBDA {
            const Vec<A> weight = recomputing ? row.recall(lanes) : load(row.x, lanes);
            return softmax_gradient(weight, scale, load(grad, lanes), mean_grad);
          },
          [&](int64_t from, int length) XFUSED_LAMBDA {
            if (recomputing) return;  // the exponentials left more time for it
            prefetch(row.x.data + saved_ahead + from, length);
            prefetch(grad.data + grad_ahead + from, length);
          });
    }
  }
}

template <class T, int K>
void run_rows(const Launch& launch, const Rows<K>& rows,
              void (*run)(const Rows<K>&, int64_t, int64_t, bool)) {
  const int64_t elements = rows.count * rows.width, bytes = K * sizeof(T) * elements;
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(launch, bytes + kExpBytes * elements), rows.count,
               [&](int64_t begin, int64_t end) { run(rows, begin, end, streaming); });
}

template <class T>
void softmax(Arguments& in) {
  const SoftmaxArgs args(in);
  const bool same = args.rows.dtype[SoftmaxArgs::kOut] == kDTypeOf<T>;
  const auto run = with_head_width<T>(args.rows.width, [&](auto fixed) {
    return same ? softmax_rows<T, T, decltype(fixed)::value> : softmax_rows<T, Compute<T>, 0>;
  });
  run_rows<T>(in.launch, args.rows, run);
}

template <class T>
void softmax_grad(Arguments& in) {
  const SoftmaxGradArgs args(in);
  const bool same = args.rows.dtype[SoftmaxGradArgs::kGrad] == kDTypeOf<T>;
  const auto run = with_head_width<T>(args.rows.width, [&](auto fixed) {
    return same ? softmax_grad_rows<T, T, decltype(fixed)::value>
                : softmax_grad_rows<T, Compute<T>, 0>;
  });
  run_rows<T>(in.launch, args.rows, run);
}

XFUSED_REGISTER_KERNEL(softmax, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(softmax_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
