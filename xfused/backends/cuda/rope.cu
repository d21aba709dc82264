// fused_rope, its gradient, and the tables of fused_get_rotary_embedding.
#include "cuda/rotation.cuh"

namespace xfused {
namespace {

// A thread reuses its rotations for this many heads, and has two loads in flight for each.
constexpr int kHeadsPerThread = 4;

// An item is (batch, token, group of heads, pack of pairs). Groups run through q, then k, then v.
struct RopeItems {
  int64_t count;
  int64_t packs;
  int64_t first_group[RopeArgs::kInputs + 1];
};

template <class T, int N, bool Interleaved>
__global__ void __launch_bounds__(kBlockThreads)
    rope_kernel(const __grid_constant__ RopeArgs args, const __grid_constant__ RopeItems items,
                const DefaultFrequencies defaults) {
  using A = Compute<T>;
  const Angles& angles = args.angles;
  for_each_item(items.count, [&](int64_t item) {
    const int64_t pair = take_digit(item, items.packs) * N;
    const int64_t group = take_digit(item, items.first_group[RopeArgs::kInputs]);
    const int64_t token = take_digit(item, args.tokens()), batch = item;
    const int input = (group >= items.first_group[1]) + (group >= items.first_group[2]);
    const View<4>&x = args.x[input], &y = args.y[input];
    const int64_t head = (group - items.first_group[input]) * kHeadsPerThread;
    const int heads = lesser<int64_t>(kHeadsPerThread, x.shape[2] - head);
    const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, angles.pairs);

    // The data is requested first, to arrive while the angles are fetched or computed.
    Pair<Pack<T, N>> loaded[kHeadsPerThread];
    XFUSED_UNROLL
    for (int i = 0; i < kHeadsPerThread; ++i) {
      if (i >= heads) continue;
      loaded[i] = {load_pack<N>(x.at<T>(batch, token, head + i, columns.first)),
                   load_pack<N>(x.at<T>(batch, token, head + i, columns.second))};
    }
    const int64_t position = angles.position(batch, token);
    if (angles.cos && !assert_in_range(position, angles.cos.shape[1])) return;
    auto rotations = make_rotations<A, N, Interleaved>(angles, defaults, batch, position, pair);
    if (args.transposed) {
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) rotations[i] = rotations[i].transposed();
    }
    XFUSED_UNROLL
    for (int i = 0; i < kHeadsPerThread; ++i) {
      if (i >= heads) continue;
      Pair<Pack<A, N>> wide{widen(loaded[i].first), widen(loaded[i].second)};
      rotate<Interleaved>(rotations, wide);
      store_pack(y.at<T>(batch, token, head + i, columns.first), narrow<T>(wide.first));
      store_pack(y.at<T>(batch, token, head + i, columns.second), narrow<T>(wide.second));
    }

    if (x.data == y.data) return;
    for (int64_t column = 2 * angles.pairs + pair; column < x.shape[3]; column += angles.pairs) {
      Pack<T, N> kept[kHeadsPerThread];
      XFUSED_UNROLL
      for (int i = 0; i < kHeadsPerThread; ++i) {
        if (i < heads) kept[i] = load_pack<N>(x.at<T>(batch, token, head + i, column));
      }
      XFUSED_UNROLL
      for (int i = 0; i < kHeadsPerThread; ++i) {
        if (i < heads) store_pack(y.at<T>(batch, token, head + i, column), kept[i]);
      }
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
    items.packs = args.angles.pairs / n;
    items.count =
        args.batches() * args.tokens() * items.first_group[RopeArgs::kInputs] * items.packs;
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
  for_each_item(args.rows.count * (pairs / N), [&](int64_t item) {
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
