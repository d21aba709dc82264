// The elementwise ops and the gated activations. The operator and the activation are the same for
// every thread, so choosing them at run time costs a few uniform branches per pack.
#include "cuda/reduce.cuh"
#include "cuda/strip.cuh"

namespace xfused::pointwise {
namespace {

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

// A team is a power of two of adjacent threads.
int team_for(int64_t tasks) {
  int team = 1;
  while (team < kWarpSize && team < tasks) team *= 2;
  return team;
}

int64_t whole_warps(int64_t threads) { return ceil_div(threads, kWarpSize) * kWarpSize; }

// Blocks per multiprocessor: few enough that the forward kernel's registers do not spill.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 8 ? 5 : 7;

// A thread takes two strips of a row, and requests both before it works on the first.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    forward_kernel(const __grid_constant__ ElementwiseArgs<Working<T>> args,
                   const int64_t threads_per_row) {
  constexpr int n = kStripElements<T>;
  const Rows<3>& rows = args.rows;
  for_each_item(rows.count * threads_per_row, [&](int64_t item) {
    int64_t column = take_digit(item, threads_per_row) * n;
    const int64_t spacing = threads_per_row * n;
    const auto offsets = rows.offsets(item);
    const auto strip = [&](int k, int64_t at) {
      return strip_at<T>(rows, k, offsets.of[k], at, rows.width);
    };
    auto x = strip(kX, column).request(), y = strip(kY, column).request();
    const auto next_x = strip(kX, column + spacing).request();
    const auto next_y = strip(kY, column + spacing).request();
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (; column < rows.width; column += spacing, x = next_x, y = next_y) {
      strip(kResult, column)
          .store(args.formula.forward(strip(kX, column).load(x),
                                      strip(kY, column).load(y, args.formula.number),
                                      Activator<false, T>{args.formula}));
    }
  });
}

template <class T>
void elementwise(Arguments& in) {
  const ElementwiseArgs<Working<T>> args(in);
  const int64_t threads_per_row = ceil_div(args.rows.width, 2 * kStripElements<T>);
  launch_items(in.launch, forward_kernel<T>, args.rows.count * threads_per_row, args,
               threads_per_row);
}

// A team takes a tile. Unless columns are summed, it is one thread, and the tile is one strip wide.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    backward_kernel(const __grid_constant__ ElementwiseGradArgs<Working<T>> args,
                    const int64_t tiles, const int team, const int64_t threads) {
  constexpr int n = kStripElements<T>;
  const Rows<6>& rows = args.rows;
  for_each_item(threads, [&](int64_t item) {
    const int member = static_cast<int>(take_digit(item, team));
    const Tile tile = item < tiles ? args.tile(item) : Tile{};
    const int strips = static_cast<int>(ceil_div(tile.columns, n));
    StripBatch<T> sums{};
    for (int task = member; task < static_cast<int>(tile.rows) * strips; task += team) {
      const int row = strips == 1 ? task : task / strips;
      const int64_t column = tile.first_column + (task - row * strips) * n;
      const auto offsets = rows.offsets(tile.first_row + row);
      const auto strip = [&](int k) {
        return strip_at<T>(rows, k, offsets.of[k], column, tile.first_column + tile.columns);
      };
      const auto grad = strip(kResult).request(), x = strip(kX).request(), y = strip(kY).request();
      StripBatch<T> of_x = strip(kX).load(x), of_y = strip(kY).load(y, args.formula.number);
      args.formula.backward(strip(kResult).load(grad), of_x, of_y,
                            Activator<true, T>{args.formula});
      strip(kDx).store(of_x);
      strip(kDy).store(of_y);
      if (rows.has(kSums)) {
        const int count = strip(kResult).count;
        XFUSED_EACH(i, n) sums[i] += i >= count ? 0 : args.sums_x ? of_x[i] : of_y[i];
      }
    }
    if (!rows.has(kSums)) return;
    if (args.sums_columns()) {
      XFUSED_EACH(i, n - 1) sums[0] += sums[i + 1];
      sums[0] = warp_reduce(sums[0], team, Sum{});
    }
    if (item < tiles && member == 0) {
      const int64_t offset =
          rows.offsets(tile.first_row).of[kSums] + tile.split * args.split_stride;
      const int64_t end = tile.first_column + (args.sums_columns() ? 1 : tile.columns);
      strip_at<T>(rows, kSums, offset, tile.first_column, end).store(sums);
    }
  });
}

template <class T>
void elementwise_grad(Arguments& in) {
  const ElementwiseGradArgs<Working<T>> args(in);
  const int64_t strips = ceil_div(lesser(args.tile_columns, args.rows.width), kStripElements<T>);
  const int team = args.sums_columns() ? team_for(strips * args.tile_rows) : 1;
  const int64_t threads = whole_warps(args.tiles() * team);
  launch_items(in.launch, backward_kernel<T>, threads, args, args.tiles(), team, threads);
}

template <class T, class A>
__global__ void __launch_bounds__(kBlockThreads)
    sum_splits_kernel(const __grid_constant__ SumSplitsArgs args, const int team,
                      const int64_t threads) {
  for_each_item(threads, [&](int64_t item) {
    const int64_t member = take_digit(item, team);
    const int64_t splits = item < args.out.shape[0] ? args.partials.shape[0] : 0;
    double sum = 0;
    for (int64_t split = member; split < splits; split += team) {
      sum += *args.partials.at<A>(split, item);
    }
    sum = warp_reduce(sum, team, Sum{});
    if (member == 0 && item < args.out.shape[0]) *args.out.at<T>(item) = from_working<T>(sum);
  });
}

template <class T>
void sum_splits(Arguments& in) {
  const SumSplitsArgs args(in);
  // Teams of four still read whole 32-byte sectors; few sums need larger ones to fill the GPU.
  const int64_t count = args.out.shape[0];
  const int team = lesser(team_for(args.partials.shape[0]), count >= 4096 ? 4 : kWarpSize);
  const int64_t threads = whole_warps(count * team);
  const auto kernel = args.partials.dtype == DType::kFloat32 ? sum_splits_kernel<T, float>
                                                             : sum_splits_kernel<T, double>;
  launch_items(in.launch, kernel, threads, args, team, threads);
}

XFUSED_REGISTER_KERNEL(elementwise, XFUSED_FLOATS, int8_t, uint8_t, int32_t, int64_t);
XFUSED_REGISTER_KERNEL(elementwise_grad, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(sum_splits, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused::pointwise
