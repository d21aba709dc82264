// get_padding_offset: count the tokens in each chunk of columns, sum the counts, place the tokens.
#include <algorithm>

#include "cuda/reduce.cuh"
#include "native/packing.h"

namespace xfused {
namespace {

// A warp takes a chunk. Every sequence has at least one.
struct Chunks {
  int32_t* ends;  // first each chunk's count of tokens, then the running sum of those
  int64_t per_sequence, columns, count;

  explicit Chunks(Arguments& in) {
    const View<2> view = in.view<2>();
    ends = view.at<int32_t>();
    per_sequence = view.shape[1];
    columns = in.integer();
    count = view.shape[0] * per_sequence;
  }

  XFUSED_DEVICE int64_t start(int64_t chunk) const { return chunk == 0 ? 0 : ends[chunk - 1]; }
};

XFUSED_DEVICE int lane() { return threadIdx.x % kWarpSize; }

// The sum of `value` over the lanes up to this one. `total` gains the whole warp's.
XFUSED_DEVICE int running_sum(int value, int& total) {
  XFUSED_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_sync(kWholeWarp, value, (lane() - distance) & (kWarpSize - 1));
    if (lane() >= distance) value += below;
  }
  const int before = total;
  total += __shfl_sync(kWholeWarp, value, kWarpSize - 1);
  return before + value;
}

// Calls body(column, token) for the chunk's tokens, numbered from `first`. Returns the next number.
template <class Body>
XFUSED_DEVICE int for_each_token(const PackingArgs& args, const Chunks& chunks, int64_t batch,
                                 int64_t part, int first, Body&& body) {
  const int64_t end = lesser((part + 1) * chunks.columns, args.padded());
  for (int64_t at = part * chunks.columns; at < end; at += kWarpSize) {
    const int64_t column = at + lane();
    const auto in_mask = [&](auto type) {
      return *args.mask.at<decltype(type)>(batch, column) != 0;
    };
    const bool is_token = column < end && (args.lengths ? column < args.lengths[batch]
                                                        : args.with_mask_type(in_mask));
    const int token = running_sum(is_token, first) - 1;
    if (is_token) body(column, token);
  }
  return first;
}

__global__ void __launch_bounds__(kBlockThreads, kRoomyBlocks)
    count_kernel(const __grid_constant__ PackingArgs args, const Chunks chunks) {
  for_own_item(chunks.count * kWarpSize, [&](int64_t item) {
    int64_t batch = item / kWarpSize;
    const int64_t part = take_digit(batch, chunks.per_sequence);
    assert(!args.lengths || !check_length(args.lengths[batch], args.padded()));
    const int count = for_each_token(args, chunks, batch, part, 0, [](int64_t, int) {});
    if (lane() == 0) chunks.ends[item / kWarpSize] = count;
  });
}

// One warp.
__global__ void sum_kernel(const __grid_constant__ PackingArgs args, const Chunks chunks) {
  int total = 0;
  for (int64_t at = 0; at < chunks.count; at += kWarpSize) {
    const int64_t chunk = at + lane();
    const int end = running_sum(chunk < chunks.count ? chunks.ends[chunk] : 0, total);
    if (chunk < chunks.count) chunks.ends[chunk] = end;
  }
  if (lane() == 0) *args.starts.at<int32_t>() = 0;
  assert(!args.check_total(total));
}

template <class W>
__global__ void __launch_bounds__(kBlockThreads, kRoomyBlocks)
    place_kernel(const __grid_constant__ PackingArgs args, const Chunks chunks) {
  for_own_item(chunks.count * kWarpSize, [&](int64_t item) {
    const int64_t chunk = item / kWarpSize;
    int64_t batch = chunk;
    const int64_t part = take_digit(batch, chunks.per_sequence);
    const int64_t start = chunks.start(chunk - part);
    if (part == 0 && lane() == 0) {
      args.set_sequence(batch, start, chunks.start(chunk + chunks.per_sequence));
    }
    for_each_token(args, chunks, batch, part, chunks.start(chunk), [&](int64_t column, int token) {
      if (token < args.tokens()) args.place<W>(token, batch, column, start);
    });
  });
  for_own_item(args.tokens(), [&](int64_t token) {
    if (token >= chunks.start(chunks.count)) args.set_token(token, W{}, 0, 0);
  });
}

template <class T>
void padding_offsets(Arguments& in) {
  const PackingArgs args(in);
  const Chunks chunks(in);
  const int64_t threads = chunks.count * kWarpSize;
  launch_items(in.launch, count_kernel, threads, args, chunks);
  launch_kernel(in.launch, sum_kernel, 1, dim3(kWarpSize), args, chunks);
  launch_items(in.launch, place_kernel<Word<T>>, std::max(threads, args.tokens()), args, chunks);
}

XFUSED_REGISTER_KERNEL(padding_offsets, XFUSED_ALL_TYPES);

}  // namespace
}  // namespace xfused
