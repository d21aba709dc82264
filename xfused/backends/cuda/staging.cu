#include "cuda/pack.cuh"
#include "native/staging.h"

namespace xfused {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    stage_kernel(const __grid_constant__ StageArgs args) {
  const Rows<2>& rows = args.rows;
  constexpr int source = StageArgs::kSource;
  for_each_item(rows.count * rows.width, [&](int64_t item) {
    const int64_t column = take_digit(item, rows.width);
    const auto at = rows.offsets(item);
    const auto value = load_pack_as<Compute<T>, 1>(rows.data[source], rows.dtype[source],
                                                   at.of[source] + column * rows.step[source]);
    rows.at<T>(StageArgs::kOut, at)[column] = narrow<T>(value[0]);
  });
}

template <class T>
void stage(Arguments& in) {
  const StageArgs args(in);
  launch_items(in.launch, stage_kernel<T>, args.rows.count * args.rows.width, args);
}

// A block sums a strip of columns, a warp wide. Its warps take the run's rows in turn.
constexpr int kMaxSumWarps = 16;

template <class T>
__global__ void __launch_bounds__(kMaxSumWarps* kWarpSize)
    sum_runs_kernel(const __grid_constant__ SumRunsArgs args, const int64_t strips) {
  using A = Compute<T>;
  __shared__ A of_warp[kMaxSumWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  for (int64_t item = blockIdx.x; item < args.out.shape[0] * strips; item += gridDim.x) {
    int64_t row = item;
    const int64_t column = take_digit(row, strips) * kWarpSize + lane;
    const bool present = column < args.out.shape[1];
    const int64_t end = present ? args.end_of(row) : 0;
    constexpr int in_flight = 4;
    A sums[in_flight] = {};
    for (int64_t first = row * args.run + warp; first < end; first += in_flight * warps) {
      XFUSED_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        const int64_t term = first + i * warps;
        sums[i] += term < end ? *args.terms.at<A>(term, column) : 0;
      }
    }
    of_warp[warp][lane] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    __syncthreads();
    if (warp == 0 && present) {
      A total = 0;
      for (int other = 0; other < warps; ++other) total += of_warp[other][lane];
      *args.out.at<T>(row, column) = narrow<T>(total);
    }
    __syncthreads();
  }
}

template <class T>
void sum_runs(Arguments& in) {
  const SumRunsArgs args(in);
  const int64_t strips = ceil_div(args.out.shape[1], kWarpSize);
  const int warps = lesser<int64_t>(args.terms.shape[0] / 8 + 1, kMaxSumWarps);
  launch_kernel(in.launch, sum_runs_kernel<T>, args.out.shape[0] * strips, dim3(warps * kWarpSize),
                args, strips);
}

XFUSED_REGISTER_KERNEL(stage, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(sum_runs, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
