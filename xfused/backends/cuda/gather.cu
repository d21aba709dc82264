#include "cuda/pack.cuh"
#include "native/gather.h"

namespace xfused {
namespace {

// A thread moves this many packs of one row, all requested before the first is stored.
constexpr int kPacksPerThread = 4;

template <class W, int N>
__global__ void __launch_bounds__(kBlockThreads)
    gather_kernel(const __grid_constant__ GatherArgs args, const int64_t threads_per_row) {
  const Rows<3>& rows = args.rows;
  for_each_item(rows.count * threads_per_row, [&](int64_t item) {
    const int64_t first = take_digit(item, threads_per_row) * N, spacing = threads_per_row * N;
    const auto at = rows.offsets(item);
    const int64_t index = args.index(at);
    if (!assert_in_range(index, args.table_rows)) return;
    const W* source = rows.at<W>(GatherArgs::kTable, at) + index * args.table_stride;
    W* target = rows.at<W>(GatherArgs::kOut, at);
    Pack<W, N> packs[kPacksPerThread];
    XFUSED_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int64_t column = first + i * spacing;
      if (column < rows.width)
        packs[i] = load_pack<N>(source + column * rows.step[GatherArgs::kTable]);
    }
    XFUSED_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int64_t column = first + i * spacing;
      if (column < rows.width) store_pack(target + column * rows.step[GatherArgs::kOut], packs[i]);
    }
  });
}

template <class T>
void gather_rows(Arguments& in) {
  using W = Word<T>;
  const GatherArgs args(in);
  const bool fit = args.table_stride % kPackSize<W> == 0 &&
                   packs_fit(args.rows, args.kOut, kPackSize<W>) &&
                   packs_fit(args.rows, args.kTable, kPackSize<W>);
  with_pack_size<W>(fit, [&](auto size) {
    constexpr int n = decltype(size)::value;
    const int64_t threads_per_row = ceil_div(args.rows.width, n * kPacksPerThread);
    launch_items(in.launch, gather_kernel<W, n>, args.rows.count * threads_per_row, args,
                 threads_per_row);
  });
}

XFUSED_REGISTER_KERNEL(gather_rows, XFUSED_ALL_TYPES);

}  // namespace
}  // namespace xfused
