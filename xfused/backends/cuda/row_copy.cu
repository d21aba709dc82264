// The strided row copy: gather_rows, the padding ops and the cache writes.
#include <algorithm>

#include "cuda/float8.cuh"
#include "native/row_copy.h"

namespace xfused {
namespace {

// A thread moves this many packs of one row, all requested before the first is stored.
constexpr int kPacksPerThread = 4;

// A token's threads run through its parts, then their rows.
struct TokenThreads {
  Radix per_row[CopyArgs::kMaxParts], per_token;
  int64_t first[CopyArgs::kMaxParts + 1];
};

template <class To, class From, int N>
__global__ void __launch_bounds__(kBlockThreads, kRoomyBlocks)
    copy_kernel(const __grid_constant__ CopyArgs args,
                const __grid_constant__ TokenThreads threads) {
  for_own_item(args.checks, [&](int64_t i) {
    const bool index_is_in_range = args.map.visit([&](const auto& map) { return !map.check(i); });
    assert(index_is_in_range);
  });
  for_own_item(args.items * threads.per_token.size, [&](int64_t item) {
    int64_t row = take_digit(item, threads.per_token);
    const Move move = args.map.visit([&](const auto& map) { return map.locate(item); });
    if (move.action == Move::kSkip) return;
    const int p = (row >= threads.first[1]) + (row >= threads.first[2]);
    const CopyPart& part = args.parts[p];
    const Rows<2>& rows = part.rows;
    row -= threads.first[p];
    const int64_t first = take_digit(row, threads.per_row[p]) * N,
                  spacing = threads.per_row[p].size * N;
    const auto at = rows.offsets(row);
    const From* source = rows.at<From>(CopyPart::kFrom, at) + part.from_offset(move);
    To* target = rows.at<To>(CopyPart::kTo, at) + part.to_offset(move);

    const int64_t from_step = N == 1 ? rows.step[CopyPart::kFrom] : 1,
                  to_step = N == 1 ? rows.step[CopyPart::kTo] : 1;
    Access<From, N> raw[kPacksPerThread]{};
    XFUSED_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int64_t column = first + i * spacing;
      if (column < rows.width && move.action == Move::kCopy) {
        raw[i] = load_raw<From, N>(source + column * from_step);
      }
    }
    XFUSED_UNROLL
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int64_t column = first + i * spacing;
      if (column >= rows.width) continue;
      To* const out = target + column * to_step;
      const auto pack = bit_cast<Pack<From, N>>(raw[i]);
      if constexpr (std::is_same_v<To, Float8>) {
        store_pack(out, quantize_pack(pack, part.scale.of<Compute<From>>(row)));
      } else {
        store_pack(out, pack);
      }
    }
  });
}

bool packs_fit(const CopyPart& part, int n) {
  const int64_t strides =
      part.to_stride.major | part.to_stride.minor | part.from_stride.major | part.from_stride.minor;
  return strides % n == 0 && packs_fit(part.rows, part.kTo, n) &&
         packs_fit(part.rows, part.kFrom, n);
}

template <class To, class From, int N>
void launch_copy(const Launch& launch, const CopyArgs& args) {
  TokenThreads threads{};
  for (int p = 0; p < CopyArgs::kMaxParts; ++p) {
    threads.per_row[p] = Radix(ceil_div(args.parts[p].rows.width, N * kPacksPerThread));
    threads.first[p + 1] = threads.first[p] + args.parts[p].rows.count * threads.per_row[p].size;
  }
  threads.per_token = Radix(threads.first[CopyArgs::kMaxParts]);
  launch_items(launch, copy_kernel<To, From, N>,
               std::max(args.checks, args.items * threads.per_token.size), args, threads);
}

bool packs_fit(const CopyArgs& args, int n) {
  return std::all_of(args.parts, args.parts + args.part_count,
                     [&](const CopyPart& part) { return packs_fit(part, n); });
}

template <class T>
void copy_rows(Arguments& in) {
  const CopyArgs args(in);
  const auto launch = [&](auto to, auto from) {
    using From = decltype(from);
    with_pack_size<From>(packs_fit(args, kPackSize<From>), [&](auto size) {
      launch_copy<decltype(to), From, decltype(size)::value>(in.launch, args);
    });
  };
  if constexpr (std::is_same_v<T, Float8>) {
    with_float_type(args.parts[0].rows.dtype[CopyPart::kFrom],
                    [&](auto from) { launch(Float8{}, from); });
  } else {
    launch(Word<T>{}, Word<T>{});
  }
}

XFUSED_REGISTER_KERNEL(copy_rows, XFUSED_ALL_TYPES, Float8);

}  // namespace
}  // namespace xfused
