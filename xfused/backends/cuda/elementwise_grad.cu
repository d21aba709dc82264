// The backward pass of the elementwise ops and the gated activations.
#include "cuda/strip.cuh"

namespace xfused::pointwise {
namespace {

// Stores the gradients that have the result's shape, and returns the one that may be summed.
template <class T, class S>
XFUSED_DEVICE auto differentiate(const ElementwiseGradArgs<Working<T>>& args, const S strips,
                                 const Rows<6>::Offsets at) {
  const Rows<6>& rows = args.rows;
  const auto grad = strips.request(rows, kResult, at.of[kResult]);
  const auto x = strips.request(rows, kX, at.of[kX]), y = strips.request(rows, kY, at.of[kY]);
  auto of_x = strips.load(rows, kX, at.of[kX], x);
  auto of_y = strips.load(rows, kY, at.of[kY], y, args.formula.number);
  args.formula.backward(strips.load(rows, kResult, at.of[kResult], grad), of_x, of_y,
                        Activator<true, T>{args.formula});
  strips.store(rows, kDx, at.of[kDx], of_x);
  strips.store(rows, kDy, at.of[kDy], of_y);
  XFUSED_EACH(i, S::kElements) of_y[i] = args.sums_x ? of_x[i] : of_y[i];
  return of_y;
}

template <class T, class S>
__global__ void __launch_bounds__(kBlockThreads, kRoomyBlocks)
    backward_kernel(const __grid_constant__ ElementwiseGradArgs<Working<T>> args,
                    const Stretches<S> stretches) {
  stretches.for_each_batch(args.rows, kResult, kY, [&](const S strips, const auto at) {
    differentiate<T>(args, strips, at);
  });
}

// The threads that share a tile: a block if rows are summed, and at most a warp if columns are.
// Both counts are powers of two.
struct Team {
  int across, down;
};

template <class T, class S>
__global__ void __launch_bounds__(kBlockThreads, 3)
    summing_kernel(const __grid_constant__ ElementwiseGradArgs<Working<T>> args,
                   const int64_t tiles, const Team team, const int64_t threads) {
  using Sums = Pack<Working<T>, S::kElements>;
  const Rows<6>& rows = args.rows;
  const int size = team.across * team.down;
  for_own_item(threads, [&](int64_t item) {
    const int member = take_digit(item, size), lane = member & (team.across - 1);
    const Tile tile = item < tiles ? args.tile(item) : Tile{};
    const int64_t end = tile.first_column + tile.columns;
    const int64_t target = rows.offsets(tile.first_row).of[kSums] + tile.split * args.split_stride;
    Sums sums{};
    XFUSED_ROLLED
    for (int64_t start = tile.first_column; start < end; start += team.across * S::kElements) {
      const S strips(start + lane * S::kPack, team.across * S::kPack, end);
      XFUSED_ROLLED
      for (int row = member / team.across; row < tile.rows; row += team.down) {
        const auto at = rows.offsets(tile.first_row + row);
        if (const int last = rows.outer_rank - 1;
            row + team.down < tile.rows && rows.shape[last] >= args.group_rows) {
          XFUSED_EACH(k, kY + 1)
          strips.prefetch(rows, k, at.of[k] + team.down * rows.stride[last][k]);
        }
        const auto terms = differentiate<T>(args, strips, at);
        XFUSED_EACH(i, S::kElements) sums[i] += strips.has(i) ? terms[i] : 0;
      }
      if (args.sums_columns()) continue;
      const auto totals = bit_cast<typename S::Values>(sum_down(sums, team.across));
      if (member < team.across) strips.store_each(rows, kSums, target, totals);
      sums = {};
    }
    if (!args.sums_columns()) return;
    Pack<double, 1> total{};  // the last additions have the largest terms, and so the most error
    XFUSED_EACH(i, S::kElements) total[0] += sums[i];
    total = warp_reduce(total, size, Sum{});
    if (item < tiles && member == 0) {
      Strips<T, 1, false>(0, 0, 1).store_each(rows, kSums, target, {{Working<T>(total[0])}});
    }
  });
}

template <class T>
void elementwise_grad(Arguments& in) {
  const ElementwiseGradArgs<Working<T>> args(in);
  with_strips<T>(args.rows, kDy + 1, kResult, kY + 1, [&](auto strips) {
    using S = decltype(strips);
    if (!args.rows.has(kSums))
      return Stretches<S>(args.rows).launch(in.launch, backward_kernel<T, S>, args);
    Team team;
    team.across = threads_for(ceil_div(lesser(args.tile_columns, args.rows.width), S::kElements));
    team.down = args.sums_columns() ? threads_for(args.tile_rows, kWarpSize / team.across)
                                    : kBlockThreads / team.across;
    const int64_t threads = whole_warps(args.tiles() * team.across * team.down);
    launch_items(in.launch, summing_kernel<T, S>, threads, args, args.tiles(), team, threads);
  });
}

XFUSED_REGISTER_KERNEL(elementwise_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused::pointwise
