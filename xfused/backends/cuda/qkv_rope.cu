// fused_qkv_rope and its gradient. A few adjacent threads, its lanes, share each head.
#include <algorithm>

#include "cuda/float8.cuh"
#include "cuda/reduce.cuh"
#include "cuda/rotation.cuh"
// After the scalars' mul_add.
#include "native/qkv_rope.h"

namespace xfused {
namespace {

// Most models rotate all of a head, and it fits in one pair of packs per lane. Then it is Whole: a
// thread reads its share once, and holds it. Other heads are walked in loops, and read again.
template <int N>
bool is_whole(const Angles& angles, int64_t head_dim) {
  return N > 1 && 2 * angles.pairs == head_dim && angles.pairs <= N * kWarpSize;
}

// A thread reuses its rotations for this many heads; more would spill.
template <int N, bool Whole>
constexpr int kHeadsPerThread = Whole   ? 4
                                : N > 1 ? 2
                                        : 1;

// Leaves a thread 168 registers. On its own the compiler takes far more, or settles for spills.
[[maybe_unused]] constexpr int kBlocksPerProcessor = 3;

// An item is (token, group of heads, lane). Groups run through q, then k, then v.
struct Items {
  int64_t count;  // whole warps, since all of a warp must join its reductions
  Radix lanes, groups;
  int64_t first_group[QkvRopeArgs::kStreams + 1];

  // Only a reduction needs the lanes to be a power of two.
  void finish(int64_t tokens, int64_t groups_per_token, int64_t packs, bool reduces) {
    lanes = Radix(reduces ? threads_for(packs) : std::clamp<int64_t>(packs, 1, kWarpSize));
    groups = Radix(groups_per_token);
    count = whole_warps(tokens * groups.size * lanes.size);
  }
};

// The planner gives weights in T or in its working type.
template <class T, int N, class A = Compute<T>>
XFUSED_DEVICE Pack<A, N> weight_at(const View<1>& weight, int64_t column) {
  if (weight.dtype == kDTypeOf<A>) return load_pack<N>(weight.at<A>() + column);
  return widen(load_pack<N>(weight.at<T>() + column));
}

template <class A, int N>
XFUSED_DEVICE Pack<A, N> scaled(Pack<A, N> x, A scale) {
  XFUSED_UNROLL
  for (int j = 0; j < N; ++j) x[j] *= scale;
  return x;
}

template <class A, int N, bool Interleaved>
XFUSED_DEVICE auto rotations_at(const Angles& angles, const DefaultFrequencies& defaults,
                                int64_t position, int64_t pair, bool transposed) {
  if (angles.cos && !assert_in_range(position, angles.cos.shape[1])) position = 0;
  auto rotations = make_rotations<A, N, Interleaved>(angles, defaults, 0, position, pair);
  if (transposed) transpose(rotations);
  return rotations;
}

// Out of line, since every store to the cache has this alternative.
template <class T, int N>
__device__ __noinline__ void store_quantized(Float8* to, Pack<T, N> pack, Compute<T> scale) {
  store_pack(to, quantize_pack(pack, scale));
}

template <class T, int N, bool Interleaved, bool Whole>
__global__ void __launch_bounds__(kBlockThreads, Whole ? kRoomyBlocks : kBlocksPerProcessor)
    qkv_rope_kernel(const __grid_constant__ QkvRopeArgs args, const __grid_constant__ Items items,
                    const DefaultFrequencies defaults) {
  using A = Compute<T>;
  using Raw = Access<T, N>;
  const auto closed = [](const Pack<A, N>& wide) { return bit_cast<Raw>(narrow<T>(wide)); };
  constexpr int most = kHeadsPerThread<N, Whole>;
  for_own_item(items.count, [&](int64_t token) {
    const int first = take_digit(token, items.lanes) * N, spacing = items.lanes.size * N;
    const int64_t group = take_digit(token, items.groups);
    const int which = (group >= items.first_group[1]) + (group >= items.first_group[2]);
    const HeadStream& stream = args.streams[which];
    const int64_t head = (group - items.first_group[which]) * most, width = stream.head_dim();
    const int64_t pairs = Whole || which != args.kV ? args.angles.pairs : 0;
    const bool idle = token >= args.tokens() || (Whole && first >= pairs);
    const int heads = idle ? 0 : lesser<int64_t>(most, stream.heads() - head);
    const T* const source = stream.x.at<T>(token, head);
    const auto load = [&](int i, int64_t column) {
      return load_raw<T, N>(source + i * stream.x.stride[1] + column);
    };
    Pair<Raw> loaded[most];
    const auto fetch = [&](int64_t pair) {
      const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, pairs);
      for_each_head<most>(
          heads, [&](int i) { loaded[i] = {load(i, columns.first), load(i, columns.second)}; });
    };
    // Everything is requested first, to arrive while the norms and the angles are worked out.
    const int64_t position = idle ? 0 : args.angles.position(0, token);
    if constexpr (Whole) fetch(first);
    assert(idle || !stream.cache || !args.slots.check(token));
    const Move move = !idle && stream.cache ? args.destination(token) : Move{};
    const int64_t slot = stream.cache.offset(move.to.major, move.to.minor, head);

    Pack<A, most> scales{};
    if (args.streams[args.kQ].weight || args.streams[args.kK].weight) {
      const auto add_squares = [&](int i, Raw raw) {
        const Pack<A, N> x = opened<T, N>(raw);
        XFUSED_UNROLL
        for (int j = 0; j < N; ++j) scales[i] = mul_add(x[j], x[j], scales[i]);
      };
      if constexpr (Whole) {
        for_each_head<most>(heads, [&](int i) {
          add_squares(i, loaded[i].first), add_squares(i, loaded[i].second);
        });
      } else {
        for (int64_t column = first; stream.weight && column < width; column += spacing) {
          for_each_head<most>(heads, [&](int i) { loaded[i].first = load(i, column); });
          for_each_head<most>(heads, [&](int i) { add_squares(i, loaded[i].first); });
        }
      }
      scales = warp_reduce(scales, items.lanes.size, Sum{});
      for_each_head<most>(most,
                          [&](int i) { scales[i] = inverse_rms(scales[i], width, A(args.eps)); });
    }
    if (idle) return;

    T* const target = stream.y.at<T>(token, head);
    const auto store = [&](int i, int64_t column, Raw raw) {
      const auto pack = bit_cast<Pack<T, N>>(raw);
      store_pack(target + i * stream.y.stride[1] + column, pack);
      if (move.action != Move::kCopy) return;
      const int64_t at =
          slot + i * stream.cache.stride[2] + column * (N == 1 ? stream.cache.stride[3] : 1);
      if (stream.cache.dtype == kDTypeOf<T>) store_pack(stream.cache.at<T>() + at, pack);
      else store_quantized(stream.cache.at<Float8>() + at, pack, stream.scale.of<A>(head + i));
    };
    for (int64_t pair = first; pair < pairs; pair += spacing) {
      const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, pairs);
      if constexpr (!Whole) fetch(pair);
      if (which != args.kV) {
        auto rotations =
            rotations_at<A, N, Interleaved>(args.angles, defaults, position, pair, args.transposed);
        if (stream.weight) {  // in the factors it serves every head, and takes no registers of its
                              // own
          Pair<Pack<A, N>> weight{weight_at<T, N>(stream.weight, columns.first),
                                  weight_at<T, N>(stream.weight, columns.second)};
          XFUSED_UNROLL
          for (int j = 0; j < N; ++j)
            rotations[j] = rotations[j].after(get_pair<Interleaved>(weight, j));
        }
        for_each_head<most>(heads, [&](int i) {
          Pair<Pack<A, N>> x{opened<T, N>(loaded[i].first), opened<T, N>(loaded[i].second)};
          if (stream.weight) x = {scaled(x.first, scales[i]), scaled(x.second, scales[i])};
          rotate<Interleaved>(rotations, x);
          loaded[i] = {closed(x.first), closed(x.second)};
        });
      }
      for_each_head<most>(heads, [&](int i) {
        store(i, columns.first, loaded[i].first), store(i, columns.second, loaded[i].second);
      });
      if constexpr (Whole) return;
    }
    for (int64_t column = 2 * pairs + first; !Whole && column < width; column += spacing) {
      Raw kept[most];
      for_each_head<most>(heads, [&](int i) { kept[i] = load(i, column); });
      if (stream.weight) {
        const Pack<A, N> weight = weight_at<T, N>(stream.weight, column);
        for_each_head<most>(heads, [&](int i) {
          Pack<A, N> x = scaled(opened<T, N>(kept[i]), scales[i]);
          XFUSED_UNROLL
          for (int j = 0; j < N; ++j) x[j] *= weight[j];
          kept[i] = closed(x);
        });
      }
      for_each_head<most>(heads, [&](int i) { store(i, column, kept[i]); });
    }
  });
}

// Calls body(n, interleaved, whole) with compile-time constants.
template <class T, class Body>
void with_form(bool fit, const Angles& angles, int64_t head_dim, Body&& body) {
  with_pack_size<T>(fit, [&](auto size) {
    with_flag(angles.interleaved, [&](auto interleaved) {
      if constexpr (decltype(size)::value > 1 && !std::is_same_v<T, double>) {
        if (is_whole<decltype(size)::value>(angles, head_dim))
          return body(size, interleaved, std::true_type{});
      }
      body(size, interleaved, std::false_type{});
    });
  });
}

template <class T>
void qkv_rope(Arguments& in) {
  const QkvRopeArgs args(in);
  constexpr int size = kPackSize<T>;
  bool fit = packs_fit(args.angles, size), normed = false;
  for (const HeadStream& stream : args.streams) {
    fit = fit && packs_fit(stream.x, size) && packs_fit(stream.y, size) &&
          packs_fit(stream.weight, size) && packs_fit(stream.cache, size);
    normed = normed || stream.weight;
  }
  with_form<T>(fit, args.angles, args.streams[args.kV].head_dim(),
               [&](auto chosen, auto interleaved, auto flag) {
                 constexpr int n = decltype(chosen)::value;
                 constexpr bool whole = decltype(flag)::value;
                 Items items{};
                 for (int i = 0; i < args.kStreams; ++i) {
                   items.first_group[i + 1] =
                       items.first_group[i] +
                       ceil_div(args.streams[i].heads(), kHeadsPerThread<n, whole>);
                 }
                 items.finish(args.tokens(), items.first_group[args.kStreams],
                              args.angles.pairs / n, normed);
                 launch_items(in.launch, qkv_rope_kernel<T, n, decltype(interleaved)::value, whole>,
                              items.count, args, items,
                              DefaultFrequencies(args.angles.base, args.angles.pairs));
               });
}

// A chunk is one token here. The columns of the partial sums that a thread adds to are its alone.
template <class T, int N, bool Interleaved, bool Whole>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerProcessor)
    normed_rope_grad_kernel(const __grid_constant__ NormedRopeGradArgs args,
                            const __grid_constant__ Items items,
                            const DefaultFrequencies defaults) {
  using A = Compute<T>;
  using Statistics = RowStatistics<A, false, true>;
  // A pack of a head. dy is the gradient from before the rotation.
  struct Share {
    int64_t column;
    Pack<A, N> x, dy, total;
  };
  const int64_t pairs = args.angles.pairs, width = args.x.shape[2];
  for_own_item(items.count, [&](int64_t token) {
    const int first = take_digit(token, items.lanes) * N, spacing = items.lanes.size * N;
    const int64_t group = take_digit(token, items.groups), first_head = group * args.group_heads;
    const bool idle = token >= args.x.shape[0] || (Whole && first >= pairs);
    const int heads = idle ? 0 : lesser(args.group_heads, args.x.shape[1] - first_head);
    const int64_t position = idle ? 0 : args.angles.position(0, token);
    A* const partial = args.partials.at<A>(token, group);
    Pack<Rotation<A>, N> rotations;
    Share shares[2] = {};
    const auto turn_to = [&](int64_t pair) {
      const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, pairs);
      shares[0].column = columns.first, shares[1].column = columns.second;
      rotations = rotations_at<A, N, Interleaved>(args.angles, defaults, position, pair, true);
    };
    const auto prefetch_head = [&](int i) {
      const Pair<int64_t> columns = columns_of<Interleaved, N>(first, pairs);
      for (const T* head :
           {args.x.at<T>(token, first_head + i), args.grad.at<T>(token, first_head + i)}) {
        prefetch(head + columns.first), prefetch(head + columns.second);
      }
    };
    if (Whole && !idle) prefetch_head(0), turn_to(first);
    XFUSED_ROLLED
    for (int i = 0; i < args.group_heads; ++i) {
      const auto load = [&](const View<3>& view, const Share& share) {
        return load_raw<T, N>(view.at<T>(token, first_head + i) + share.column);
      };
      const auto fetch_pair = [&] {
        const Access<T, N> raw[] = {load(args.grad, shares[0]), load(args.grad, shares[1]),
                                    load(args.x, shares[0]), load(args.x, shares[1])};
        Pair<Pack<A, N>> grad{opened<T, N>(raw[0]), opened<T, N>(raw[1])};
        rotate<Interleaved>(rotations, grad);
        shares[0].dy = grad.first, shares[0].x = opened<T, N>(raw[2]);
        shares[1].dy = grad.second, shares[1].x = opened<T, N>(raw[3]);
      };
      const auto for_each_share = [&](auto&& body) {
        if (i >= heads) return;
        for (int64_t pair = first; pair < pairs; pair += spacing) {
          if constexpr (!Whole) turn_to(pair), fetch_pair();
          body(shares[0]), body(shares[1]);
          if constexpr (Whole) return;
        }
        for (int64_t column = 2 * pairs + first; !Whole && column < width; column += spacing) {
          Share& share = shares[0];
          share.column = column;
          share.dy = opened<T, N>(load(args.grad, share)),
          share.x = opened<T, N>(load(args.x, share));
          body(share);
        }
      };
      if (Whole && i + 1 < heads) prefetch_head(i + 1);
      if (Whole && i < heads) fetch_pair();

      Pack<A, Statistics::Sums::kCount> sums{};
      for_each_share([&](const Share& share) {
        const Pack<A, N> weight = weight_at<T, N>(args.weight, share.column);
        XFUSED_UNROLL
        for (int j = 0; j < N; ++j)
          Statistics::Sums::add(sums, share.x[j], share.dy[j] * weight[j]);
      });
      Statistics statistics;
      statistics.finish(warp_reduce(sums, items.lanes.size, Sum{}), width, A(args.eps));
      for_each_share([&](Share& share) {
        const Pack<A, N> weight = weight_at<T, N>(args.weight, share.column);
        if constexpr (!Whole)
          share.total = i == 0 ? Pack<A, N>{} : load_pack<N>(partial + share.column);
        XFUSED_UNROLL
        for (int j = 0; j < N; ++j) {
          const A unit = statistics.normalised(share.x[j]);
          share.total[j] = mul_add(share.dy[j], unit, share.total[j]);
          share.x[j] = statistics.input_gradient(unit, share.dy[j] * weight[j]);
        }
        store_pack(args.out.at<T>(token, first_head + i) + share.column, narrow<T>(share.x));
        if (!Whole || i + 1 == heads) store_pack(partial + share.column, share.total);
      });
    }
  });
}

template <class T>
void normed_rope_grad(Arguments& in) {
  const NormedRopeGradArgs args(in);
  constexpr int size = kPackSize<T>;
  const bool fit = packs_fit(args.angles, size) && packs_fit(args.x, size) &&
                   packs_fit(args.grad, size) && packs_fit(args.out, size) &&
                   packs_fit(args.weight, size);
  with_form<T>(fit, args.angles, args.x.shape[2], [&](auto chosen, auto interleaved, auto whole) {
    constexpr int n = decltype(chosen)::value;
    Items items{};
    items.finish(args.partials.shape[0], args.partials.shape[1], args.angles.pairs / n, true);
    launch_items(
        in.launch,
        normed_rope_grad_kernel<T, n, decltype(interleaved)::value, decltype(whole)::value>,
        items.count, args, items, DefaultFrequencies(args.angles.base, args.angles.pairs));
  });
}

XFUSED_REGISTER_KERNEL(qkv_rope, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(normed_rope_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
