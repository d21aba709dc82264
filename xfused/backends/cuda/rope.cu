// fused_rope, its gradient, and the tables of fused_get_rotary_embedding.
#include "cuda/rotation.cuh"

namespace xfused {
namespace {

// A thread reuses its rotations for this many heads, and has two loads in flight for each.
constexpr int kHeadsPerThread = 4;

// An item is (batch, token, group of heads, pack of pairs). Groups run through q, then k, then v.
struct RopeItems {
  int64_t count;
  Radix packs, groups, tokens;
  int64_t first_group[RopeArgs::kInputs + 1];
};

template <class T, int N, bool Interleaved>
__global__ void __launch_bounds__(kBlockThreads, kRoomyBlocks)
    rope_kernel(const __grid_constant__ RopeArgs args, const __grid_constant__ RopeItems items,
                const DefaultFrequencies defaults) {
  using A = Compute<T>;
  const Angles& angles = args.angles;
  for_own_item(items.count, [&](int64_t item) {
    const int64_t pair = take_digit(item, items.packs) * N;
    const int64_t group = take_digit(item, items.groups);
    const int64_t token = take_digit(item, items.tokens), batch = item;
    const int input = (group >= items.first_group[1]) + (group >= items.first_group[2]);
    const View<4>&x = args.x[input], &y = args.y[input];
    const int64_t head = (group - items.first_group[input]) * kHeadsPerThread;
    const int heads = lesser<int64_t>(kHeadsPerThread, x.shape[2] - head);
    const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, angles.pairs);

    const T* const source = x.at<T>(batch, token, head);
    T* const target = y.at<T>(batch, token, head);
    const int64_t x_head = x.stride[2], x_step = N == 1 ? x.stride[3] : 1;
    const int64_t y_head = y.stride[2], y_step = N == 1 ? y.stride[3] : 1;

    // The data is requested first, to arrive while the angles are fetched or computed.
    const int64_t position = angles.position(batch, token);
    Pair<Access<T, N>> loaded[kHeadsPerThread];
    for_each_head<kHeadsPerThread>(heads, [&](int i) {
      loaded[i] = {load_raw<T, N>(source + i * x_head + columns.first * x_step),
                   load_raw<T, N>(source + i * x_head + columns.second * x_step)};
    });
    if (angles.cos && !assert_in_range(position, angles.cos.shape[1])) return;
    auto rotations = make_rotations<A, N, Interleaved>(angles, defaults, batch, position, pair);
    if (args.transposed) transpose(rotations);
    for_each_head<kHeadsPerThread>(heads, [&](int i) {
      Pair<Pack<A, N>> wide{opened<T, N>(loaded[i].first), opened<T, N>(loaded[i].second)};
      rotate<Interleaved>(rotations, wide);
      store_pack(target + i * y_head + columns.first * y_step, narrow<T>(wide.first));
      store_pack(target + i * y_head + columns.second * y_step, narrow<T>(wide.second));
    });

    if (x.data == y.data) return;
    XFUSED_ROLLED
    for (int64_t column = 2 * angles.pairs + pair; column < x.shape[3]; column += angles.pairs) {
      Access<T, N> kept[kHeadsPerThread];
      for_each_head<kHeadsPerThread>(
          heads, [&](int i) { kept[i] = load_raw<T, N>(source + i * x_head + column * x_step); });
      for_each_head<kHeadsPerThread>(heads, [&](int i) {
        store_pack(target + i * y_head + column * y_step, bit_cast<Pack<T, N>>(kept[i]));
      });
    }
  });
}

template <class T>
void rope(Arguments& in) {
  const RopeArgs args(in);
  RopeItems items{};
  bool fit = packs_fit(args.angles, kPackSize<T>);
  for (int i = 0; i < RopeArgs::kInputs; ++i) {
    fit = fit && packs_fit(args.x[i], kPackSize<T>) && packs_fit(args.y[i], kPackSize<T>);
    items.first_group[i + 1] = items.first_group[i] + ceil_div(args.x[i].shape[2], kHeadsPerThread);
  }
  // With no heads at all, one group still checks the positions.
  if (items.first_group[RopeArgs::kInputs] == 0) items.first_group[RopeArgs::kInputs] = 1;
  with_pack_size<T>(fit, [&](auto size) {
    constexpr int n = decltype(size)::value;
    items.packs = Radix(args.angles.pairs / n);
    items.groups = Radix(items.first_group[RopeArgs::kInputs]), items.tokens = Radix(args.tokens());
    items.count = args.batches() * args.tokens() * items.groups.size * items.packs.size;
    const auto kernel =
        args.angles.interleaved ? rope_kernel<T, n, true> : rope_kernel<T, n, false>;
    launch_items(in.launch, kernel, items.count, args, items,
                 DefaultFrequencies(args.angles.base, args.angles.pairs));
  });
}

template <class T, int N, bool Interleaved>
__global__ void __launch_bounds__(kBlockThreads)
    rotary_tables_kernel(const __grid_constant__ RotaryTableArgs args,
                         const DefaultFrequencies defaults) {
  using A = Compute<T>;
  const int64_t pairs = args.rows.width / 2;
  for_own_item(args.rows.count * (pairs / N), [&](int64_t item) {
    const int64_t pair = take_digit(item, pairs / N) * N;
    const auto at = args.rows.offsets(item);
    const int64_t position = args.position(at);
    const Pack<double, N> frequencies = defaults.from<N>(pair);
    const A gain = static_cast<A>(args.gain);
    Pair<Pack<A, N>> cos, sin;
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i) {
      const double frequency =
          args.frequencies ? *args.frequencies.at<double>(pair + i) : frequencies[i];
      const SinCos<A> angle = angle_at<A>(position, frequency);
      const auto factors = Rotation<A>::by({angle.sin * gain, angle.cos * gain});
      set_pair<Interleaved>(cos, i, factors.cos);
      set_pair<Interleaved>(sin, i, factors.sin);
    }
    const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, pairs);
    const auto write = [&](int table, const Pair<Pack<A, N>>& packs) {
      store_pack(args.rows.at<T>(table, at) + columns.first, narrow<T>(packs.first));
      store_pack(args.rows.at<T>(table, at) + columns.second, narrow<T>(packs.second));
    };
    write(RotaryTableArgs::kCos, cos);
    write(RotaryTableArgs::kSin, sin);
  });
}

template <class T>
void rotary_tables(Arguments& in) {
  const RotaryTableArgs args(in);
  const int64_t pairs = args.rows.width / 2;
  const bool fit = pairs % kPackSize<T> == 0 && packs_fit(args.rows, args.kCos, kPackSize<T>) &&
                   packs_fit(args.rows, args.kSin, kPackSize<T>);
  with_pack_size<T>(fit, [&](auto size) {
    constexpr int n = decltype(size)::value;
    const auto kernel =
        args.interleaved ? rotary_tables_kernel<T, n, true> : rotary_tables_kernel<T, n, false>;
    launch_items(in.launch, kernel, args.rows.count * (pairs / n), args,
                 DefaultFrequencies(args.base, pairs));
  });
}

XFUSED_REGISTER_KERNEL(rope, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(rotary_tables, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
