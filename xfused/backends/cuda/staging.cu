#include "cuda/pack.cuh"
#include "native/staging.h"

namespace xfused {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    stage_kernel(const __grid_constant__ StageArgs args) {
  const Rows<2>& rows = args.rows;
  constexpr int source = StageArgs::kSource;
  for_own_item(rows.count * rows.width, [&](int64_t item) {
    const int64_t column = take_digit(item, rows.width);
    const auto at = rows.offsets(item);
    const auto value = load_packs_as<Compute<T>, 1, 1>(
        rows.dtype[source], {rows.data[source]}, {at.of[source] + column * rows.step[source]})[0];
    rows.at<T>(StageArgs::kOut, at)[column] = narrow<T>(value[0]);
  });
}

template <class T>
void stage(Arguments& in) {
  const StageArgs args(in);
  launch_items(in.launch, stage_kernel<T>, args.rows.count * args.rows.width, args);
}

// A block sums a strip of columns, a warp wide. Its warps take the run's rows in turn.
constexpr int kMaxSumWarps = 32;

template <class T>
__global__ void __launch_bounds__(kMaxSumWarps* kWarpSize)
    sum_runs_kernel(const __grid_constant__ SumRunsArgs args, const int64_t strips) {
  using A = Compute<T>;
  __shared__ double of_warp[kMaxSumWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  int64_t row = blockIdx.x;
  const int64_t column = take_digit(row, strips) * kWarpSize + lane;
  const bool present = column < args.out.shape[1];
  const int64_t end = present ? args.end_of(row) : 0;
  constexpr int in_flight = 8;
  double sum = 0;
  for (int64_t first = row * args.run + warp; first < end; first += in_flight * warps) {
    A terms[in_flight];
    XFUSED_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const int64_t term = first + i * warps;
      terms[i] = term < end ? *args.terms.at<A>(term, column) : 0;
    }
    XFUSED_UNROLL
    for (int i = 0; i < in_flight; ++i) sum += terms[i];
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp == 0 && present) {
    for (int other = 1; other < warps; ++other) sum += of_warp[other][lane];
    *args.out.at<T>(row, column) = narrow<T>(static_cast<A>(sum));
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
