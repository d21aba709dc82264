// rms_norm, fused_add_rms_norm and layer_norm, and their gradients.
#include "cpu/tiles.h"
// After the vectors' mul_add.
#include "native/norm.h"

namespace xfused {
namespace {

// A weight or a bias in the working type. An absent one is one constant vector, read throughout.
template <class A>
struct Parameter {
  const A* data;
  int64_t index_mask;

  template <class Lanes>
  XFUSED_INLINE Vec<A> operator()(Lanes lanes) const {
    lanes.at &= index_mask;
    return load(Span<const A>{data}, lanes);
  }
};

// Elements of scratch memory that end on a cache line.
int64_t whole_lines(int64_t count) { return ceil_div(count, kCacheLineBytes) * kCacheLineBytes; }

int64_t room_for(const View<1>& view) { return whole_lines(view ? view.shape[0] : 1); }

template <class T, class A = Compute<T>>
Parameter<A> widened(const View<1>& view, A offset, A if_absent, A* room) {
  if (!view) {
    store(Span<A>{room}, Whole{0}, splat<Vec<A>>(if_absent));
    return {room, 0};
  }
  if (view.dtype == kDTypeOf<A> && offset == 0) return {view.at<A>(), -1};
  if (offset == 0) offset = -A(0);  // which changes no value, not even -0
  const auto convert = [&](auto type) XFUSED_LAMBDA {
    const Span<const decltype(type)> from{view.at<decltype(type)>()};
    write_row(room, view.shape[0], false,
              [&](auto lanes) XFUSED_LAMBDA { return load(from, lanes) + offset; });
  };
  view.dtype == kDTypeOf<A> ? convert(A{}) : convert(T{});
  return {room, -1};
}

// The statistics of each row x[i] of a tile. gradient(i, lanes) gives g.
template <class A, bool Centred, bool Backward>
class TileStatistics {
 public:
  template <class T, class Gradient>
  XFUSED_INLINE auto of(const T* const* x, int count, int64_t width, A eps, Gradient&& gradient) {
    RowStatistics<Vec<A>, Centred, Backward> tile;
    const int64_t sampled = lesser<int64_t>(width, kSampledElements);
    if constexpr (Centred) {
      for (int i = 0; i < count; ++i) {
        first_.sum_row(
            i, sampled, [&](auto lanes) XFUSED_LAMBDA { return load(Span<const T>{x[i]}, lanes); },
            [](auto, Vec<A> values, auto& sums) XFUSED_LAMBDA { sums[0] += values; });
      }
      tile.mean = first_.sums()[0] / static_cast<A>(sampled);
    }
    for (bool last = !Centred || sampled == width;; last = true) {
      for (int i = 0; i < count; ++i) {
        const Span<const T> row{x[i]};
        const A mean = tile.mean[i];
        const auto deviation = [&](auto lanes) XFUSED_LAMBDA {
          return Centred ? padded(load(row, lanes) - mean, lanes, 0) : load(row, lanes);
        };
        second_.sum_row(i, width, deviation, [&](auto lanes, Vec<A> d, auto& sums) XFUSED_LAMBDA {
          Sums::add(sums, d, gradient(i, lanes));
        });
      }
      const auto sums = second_.sums();
      tile.finish(sums, width, eps);
      if (last) return tile;
      // Where the sample's mean was far enough off to cost the variance a bit, go round again.
      const auto far = tile.drift * tile.drift * static_cast<A>(4 * width) > sums[Sums::kSquares];
      bool any = false;
      for (int i = 0; i < count; ++i) any |= far[i] != 0;
      if (!any) return tile;
      tile.mean = far ? tile.mean + tile.drift : tile.mean;
    }
  }

 private:
  using Sums = NormSums<Centred, Backward>;

  // The first pass need only land near the mean, so it reads no more than this.
  static constexpr int kSampledElements = 128;

  TileReduction<A, 1> first_;
  TileReduction<A, Sums::kCount> second_;
};

template <class T, bool Centred, int FixedWidth>
void normalise_rows(const NormArgs& args, int64_t begin, int64_t end, bool streaming) {
  using A = Compute<T>;
  const Rows<4>& rows = args.rows;
  const int64_t width = FixedWidth ? FixedWidth : rows.width;
  const int tile = tile_rows<T>(width);
  const bool adding = !Centred && rows.has(NormArgs::kResidual);
  // A streamed sum cannot be read back cheaply, so it is formed in scratch memory first.
  const bool sum_in_scratch = adding && streaming && width <= (1 << 16);
  const int64_t parameters = room_for(args.weight) + room_for(args.bias);
  A* const room = scratch<A>(parameters + (sum_in_scratch ? tile * width : 0));
  const auto weight = widened<T>(args.weight, A(args.weight_offset), A(1), room);
  const auto bias = widened<T>(args.bias, A(0), -A(0), room + room_for(args.weight));
  const int64_t x_ahead = prefetch_distance<T>(rows, NormArgs::kX, tile);
  const int64_t residual_ahead = prefetch_distance<T>(rows, NormArgs::kResidual, tile);
  TileStatistics<A, Centred, false> statistics;

  for (; begin < end; begin += tile) {
    const int count = lesser<int64_t>(tile, end - begin);
    const T* inputs[kMaxTileRows<T>];
    const T* upcoming[kMaxTileRows<T>];
    T* outputs[kMaxTileRows<T>];
    for (int i = 0; i < count; ++i) {
      const auto at = rows.offsets(begin + i);
      const Span<const T> x{rows.at<T>(NormArgs::kX, at)};
      inputs[i] = x.data, upcoming[i] = x.data + x_ahead;
      outputs[i] = rows.at<T>(NormArgs::kOut, at);
      if (!adding) continue;
      const Span<const T> residual{rows.at<T>(NormArgs::kResidual, at)};
      T* const sum = rows.at<T>(NormArgs::kSum, at);
      T* const kept = sum_in_scratch ? reinterpret_cast<T*>(room + parameters) + i * width : sum;
      inputs[i] = kept;
      write_row(kept, width, false,
                [&](auto lanes) XFUSED_LAMBDA { return load(x, lanes) + load(residual, lanes); });
      if (!sum_in_scratch) continue;
      write_row(
          sum, width, true,
          [&](auto lanes) XFUSED_LAMBDA { return load(Span<const T>{kept}, lanes); },
          [&](int64_t from, int length)
              XFUSED_LAMBDA { prefetch(residual.data + residual_ahead + from, length); });
    }
    const auto of_tile = statistics.of(inputs, count, width, args.eps,
                                       [](int, auto) XFUSED_LAMBDA { return Vec<A>{}; });
    for (int i = 0; i < count; ++i) {
      const Span<const T> x{inputs[i]};
      const T* const next = upcoming[i];
      const auto row = of_tile.lane(i);
      write_row(
          outputs[i], width, streaming,
          [&](auto lanes) XFUSED_LAMBDA {
            const Vec<A> normalised = row.normalised(load(x, lanes));
            if constexpr (Centred) return mul_add(normalised, weight(lanes), bias(lanes));
            else return normalised * weight(lanes);
          },
          [&](int64_t from, int length) XFUSED_LAMBDA { prefetch(next + from, length); });
    }
  }
}

template <class T>
void row_norm(Arguments& in) {
  const NormArgs args(in);
  const int64_t tensors = args.rows.has(NormArgs::kResidual) ? 4 : 2;
  const int64_t bytes = tensors * sizeof(T) * args.rows.count * args.rows.width;
  const auto normalise = with_head_width<T>(args.rows.width, [&](auto fixed) {
    constexpr int width = decltype(fixed)::value;
    return args.centred ? normalise_rows<T, true, width> : normalise_rows<T, false, width>;
  });
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(in.launch, bytes), args.rows.count,
               [&](int64_t begin, int64_t end) { normalise(args, begin, end, streaming); });
}

// A chunk's row of partial sums, zeroed; or null.
template <class A>
A* fresh_partials(const View<2>& partials, int64_t chunk) {
  if (!partials) return nullptr;
  std::fill_n(partials.at<A>(chunk), partials.shape[1], A(0));
  return partials.at<A>(chunk);
}

template <class T, bool Centred, int FixedWidth, class A = Compute<T>>
void differentiate_chunk(const NormGradArgs& args, const Parameter<A> weight, int64_t chunk,
                         bool streaming) {
  using Args = NormGradArgs;
  const Rows<4>& rows = args.rows;
  const int64_t width = FixedWidth ? FixedWidth : rows.width;
  const int64_t end = lesser((chunk + 1) * args.chunk_rows, rows.count);
  const int tile = tile_rows<T>(width);
  const Span<A> weight_sums{fresh_partials<A>(args.weight_partials, chunk)};
  const Span<A> bias_sums{fresh_partials<A>(args.bias_partials, chunk)};
  const int64_t x_ahead = prefetch_distance<T>(rows, Args::kX, tile);
  const int64_t grad_ahead = prefetch_distance<T>(rows, Args::kGrad, tile);
  const int64_t sum_grad_ahead = prefetch_distance<T>(rows, Args::kSumGrad, tile);
  const bool adding = !Centred && rows.has(Args::kSumGrad);
  TileStatistics<A, Centred, true> statistics;

  for (int64_t begin = chunk * args.chunk_rows; begin < end; begin += tile) {
    const int count = lesser<int64_t>(tile, end - begin);
    Rows<4>::Offsets offsets[kMaxTileRows<T>];
    const T* inputs[kMaxTileRows<T>];
    const T* grads[kMaxTileRows<T>];
    for (int i = 0; i < count; ++i) {
      offsets[i] = rows.offsets(begin + i);
      inputs[i] = rows.at<T>(Args::kX, offsets[i]);
      grads[i] = rows.at<T>(Args::kGrad, offsets[i]);
    }
    const auto of_tile =
        statistics.of(inputs, count, width, args.eps, [&](int i, auto lanes) XFUSED_LAMBDA {
          return load(Span<const T>{grads[i]}, lanes) * weight(lanes);
        });
    for (int i = 0; i < count; ++i) {
      const Span<const T> x{inputs[i]}, grad{grads[i]};
      const Span<const T> sum_grad{rows.at<T>(Args::kSumGrad, offsets[i])};
      const auto row = of_tile.lane(i);
      write_row(
          rows.at<T>(Args::kOut, offsets[i]), width, streaming,
          [&](auto lanes) XFUSED_LAMBDA {
            const Vec<A> normalised = row.normalised(load(x, lanes)), dy = load(grad, lanes);
            if (weight_sums.data) {
              store(weight_sums, lanes, mul_add(dy, normalised, load(weight_sums, lanes)));
            }
            if (Centred && bias_sums.data) store(bias_sums, lanes, load(bias_sums, lanes) + dy);
            const Vec<A> dx = row.input_gradient(normalised, dy * weight(lanes));
            return adding ? dx + load(sum_grad, lanes) : dx;
          },
          [&](int64_t from, int length) XFUSED_LAMBDA {
            prefetch(x.data + x_ahead + from, length);
            prefetch(grad.data + grad_ahead + from, length);
            if (adding) prefetch(sum_grad.data + sum_grad_ahead + from, length);
          });
    }
  }
}

template <class T>
void row_norm_grad(Arguments& in) {
  using A = Compute<T>;
  const NormGradArgs args(in);
  const int64_t tensors = args.rows.has(NormGradArgs::kSumGrad) ? 4 : 3;
  const int64_t bytes = tensors * sizeof(T) * args.rows.count * args.rows.width;
  const auto differentiate = with_head_width<T>(args.rows.width, [&](auto fixed) {
    constexpr int width = decltype(fixed)::value;
    return args.centred ? differentiate_chunk<T, true, width>
                        : differentiate_chunk<T, false, width>;
  });
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(in.launch, bytes), args.chunks(), [&](int64_t begin, int64_t end) {
    A* const room = scratch<A>(room_for(args.weight));
    const auto weight = widened<T>(args.weight, A(args.weight_offset), A(1), room);
    for (int64_t chunk = begin; chunk < end; ++chunk) differentiate(args, weight, chunk, streaming);
  });
}

XFUSED_REGISTER_KERNEL(row_norm, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(row_norm_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
