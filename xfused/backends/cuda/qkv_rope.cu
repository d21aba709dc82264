// fused_qkv_rope and its gradient. A few adjacent threads, its lanes, share each head.
#include "cuda/float8.cuh"
#include "cuda/reduce.cuh"
#include "cuda/rotation.cuh"
// After the scalars' mul_add.
#include "native/qkv_rope.h"

namespace xfused {
namespace {

// A thread reuses its rotations for this many heads; more would spill. Elements that move one at a
// time are rare, and take a head each.
template <int N>
constexpr int kHeadsPerThread = N == 1 ? 1 : 2;

// Leaves a thread 168 registers. On its own the compiler takes far more, or settles for spills.
[[maybe_unused]] constexpr int kBlocksPerProcessor = 3;

// An item is (token, group of heads, lane). Groups run through q, then k, then v.
struct Items {
  int64_t count;  // whole warps, since all of a warp must join its reductions
  int lanes;
  int64_t first_group[QkvRopeArgs::kStreams + 1];

  void finish(int64_t groups, int64_t packs) {
    for (lanes = 1; lanes < packs && lanes < kWarpSize;) lanes *= 2;
    count = ceil_div(groups * lanes, kWarpSize) * kWarpSize;
  }
};

// Calls body(i) for i below `count`, unrolled.
template <int Most, class Body>
XFUSED_DEVICE void for_each_head(int count, Body&& body) {
  XFUSED_UNROLL
  for (int i = 0; i < Most; ++i) {
    if (i < count) body(i);
  }
}

// The planner gives weights in T or in its working type.
template <class T, int N, class A = Compute<T>>
XFUSED_DEVICE Pack<A, N> weight_at(const View<1>& weight, int64_t column) {
  if (weight.dtype == kDTypeOf<A>) return load_pack<N>(weight.at<A>() + column);
  return widen(load_pack<N>(weight.at<T>() + column));
}

template <class A, int N>
XFUSED_DEVICE Pack<A, N> normalised(Pack<A, N> x, A scale, const Pack<A, N>& weight) {
  XFUSED_UNROLL
  for (int j = 0; j < N; ++j) x[j] = x[j] * scale * weight[j];
  return x;
}

template <class A, int N, bool Interleaved>
XFUSED_DEVICE auto rotations_at(const Angles& angles, const DefaultFrequencies& defaults,
                                int64_t token, int64_t pair, bool transposed) {
  int64_t position = angles.position(0, token);
  if (angles.cos && !assert_in_range(position, angles.cos.shape[1])) position = 0;
  auto rotations = make_rotations<A, N, Interleaved>(angles, defaults, 0, position, pair);
  XFUSED_UNROLL
  for (int j = 0; j < N; ++j) {
    if (transposed) rotations[j] = rotations[j].transposed();
  }
  return rotations;
}

// Out of line, since every store to the cache has this alternative.
template <class T, int N>
__device__ __noinline__ void store_quantized(Float8* to, Pack<T, N> pack, Compute<T> scale) {
  store_pack(to, quantize_pack(pack, scale));
}

template <class T, int N, bool Interleaved>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerProcessor)
    qkv_rope_kernel(const __grid_constant__ QkvRopeArgs args, const __grid_constant__ Items items,
                    const DefaultFrequencies defaults) {
  using A = Compute<T>;
  // Packs wait in registers as opaque words: as elements, halves would take a register each.
  using Raw = Access<T, N>;
  const auto opened = [](Raw raw) { return widen(bit_cast<Pack<T, N>>(raw)); };
  const auto closed = [](const Pack<A, N>& wide) { return bit_cast<Raw>(narrow<T>(wide)); };
  constexpr int most = kHeadsPerThread<N>;
  const bool any_norm = args.streams[args.kQ].weight || args.streams[args.kK].weight;
  for_each_item(items.count, [&](int64_t token) {
    const int64_t first = take_digit(token, items.lanes) * N, spacing = items.lanes * N;
    const int64_t group = take_digit(token, items.first_group[args.kStreams]);
    const int which = (group >= items.first_group[1]) + (group >= items.first_group[2]);
    const HeadStream& stream = args.streams[which];
    const int64_t head = (group - items.first_group[which]) * most, width = stream.head_dim();
    const int heads = token < args.tokens() ? lesser<int64_t>(most, stream.heads() - head) : 0;
    const T* const source = stream.x.at<T>(token, head);
    const auto load = [&](int i, int64_t column) {
      return *reinterpret_cast<const Raw*>(source + i * stream.x.stride[1] + column);
    };

    A scales[most] = {};
    if (any_norm) {
      for (int64_t column = first; stream.weight && column < width; column += spacing) {
        Raw loaded[most];
        for_each_head<most>(heads, [&](int i) { loaded[i] = load(i, column); });
        for_each_head<most>(heads, [&](int i) {
          const Pack<A, N> x = opened(loaded[i]);
          XFUSED_UNROLL
          for (int j = 0; j < N; ++j) scales[i] = mul_add(x[j], x[j], scales[i]);
        });
      }
      for_each_head<most>(most, [&](int i) {
        scales[i] = inverse_rms(warp_reduce(scales[i], items.lanes, Sum{}), width, A(args.eps));
      });
    }
    if (heads == 0) return;

    assert(!stream.cache || !args.slots.check(token));
    const Move move = stream.cache ? args.destination(token) : Move{};
    T* const target = stream.y.at<T>(token, head);
    const int64_t slot = stream.cache.offset(move.to.major, move.to.minor, head);
    const auto store = [&](int i, int64_t column, Raw raw) {
      const auto pack = bit_cast<Pack<T, N>>(raw);
      store_pack(target + i * stream.y.stride[1] + column, pack);
      if (move.action != Move::kCopy) return;
      const int64_t at = slot + stream.cache.offset(0, 0, i, column);
      if (stream.cache.dtype == kDTypeOf<T>) store_pack(stream.cache.at<T>() + at, pack);
      else store_quantized(stream.cache.at<Float8>() + at, pack, stream.scale.of<A>(head + i));
    };

    const int64_t pairs = which == args.kV ? 0 : args.angles.pairs;
    for (int64_t pair = first; pair < pairs; pair += spacing) {
      const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, pairs);
      // The data is requested first, to arrive while the angles are fetched or computed.
      Pair<Raw> loaded[most];
      for_each_head<most>(
          heads, [&](int i) { loaded[i] = {load(i, columns.first), load(i, columns.second)}; });
      const auto rotations =
          rotations_at<A, N, Interleaved>(args.angles, defaults, token, pair, args.transposed);
      Pair<Pack<A, N>> weight{};
      if (stream.weight) {
        weight = {weight_at<T, N>(stream.weight, columns.first),
                  weight_at<T, N>(stream.weight, columns.second)};
      }
      for_each_head<most>(heads, [&](int i) {
        Pair<Pack<A, N>> x{opened(loaded[i].first), opened(loaded[i].second)};
        if (stream.weight) {
          x = {normalised(x.first, scales[i], weight.first),
               normalised(x.second, scales[i], weight.second)};
        }
        rotate<Interleaved>(rotations, x);
        store(i, columns.first, closed(x.first));
        store(i, columns.second, closed(x.second));
      });
    }
    for (int64_t column = 2 * pairs + first; column < width; column += spacing) {
      Raw kept[most];
      for_each_head<most>(heads, [&](int i) { kept[i] = load(i, column); });
      if (stream.weight) {
        const Pack<A, N> weight = weight_at<T, N>(stream.weight, column);
        for_each_head<most>(heads, [&](int i) {
          kept[i] = closed(normalised(opened(kept[i]), scales[i], weight));
        });
      }
      for_each_head<most>(heads, [&](int i) { store(i, column, kept[i]); });
    }
  });
}

template <class T>
void qkv_rope(Arguments& in) {
  const QkvRopeArgs args(in);
  constexpr int size = kPackSize<T>;
  bool fit = packs_fit(args.angles, size);
  for (const HeadStream& stream : args.streams) {
    fit = fit && packs_fit(stream.x, size) && packs_fit(stream.y, size) &&
          packs_fit(stream.weight, size) && packs_fit(stream.cache, size);
  }
  with_pack_size<T>(fit, [&](auto chosen) {
    constexpr int n = decltype(chosen)::value;
    Items items{};
    for (int i = 0; i < args.kStreams; ++i) {
      items.first_group[i + 1] =
          items.first_group[i] + ceil_div(args.streams[i].heads(), kHeadsPerThread<n>);
    }
    items.finish(args.tokens() * items.first_group[args.kStreams], args.angles.pairs / n);
    const auto kernel =
        args.angles.interleaved ? qkv_rope_kernel<T, n, true> : qkv_rope_kernel<T, n, false>;
    launch_items(in.launch, kernel, items.count, args, items,
                 DefaultFrequencies(args.angles.base, args.angles.pairs));
  });
}

// A chunk is one token here. The columns of the partial sums that a thread adds to are its alone.
template <class T, int N, bool Interleaved>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerProcessor)
    normed_rope_grad_kernel(const __grid_constant__ NormedRopeGradArgs args,
                            const __grid_constant__ Items items,
                            const DefaultFrequencies defaults) {
  using A = Compute<T>;
  using Statistics = RowStatistics<A, false, true>;
  constexpr int most = kHeadsPerThread<N>;
  const int64_t pairs = args.angles.pairs, width = args.x.shape[2];
  for_each_item(items.count, [&](int64_t token) {
    const int64_t first = take_digit(token, items.lanes) * N, spacing = items.lanes * N;
    const int64_t group = take_digit(token, args.partials.shape[1]);
    A* const partial = args.partials.at<A>(token, group);
    for (int64_t done = 0; done < args.group_heads; done += most) {
      const int64_t head = group * args.group_heads + done;
      const int64_t left = lesser(args.group_heads - done, args.x.shape[1] - head);
      const int heads = token < args.x.shape[0] ? lesser<int64_t>(most, left) : 0;
      const auto load = [&](const View<3>& view, int i, int64_t column) {
        return widen(load_pack<N>(view.at<T>(token, head + i) + column));
      };
      // Calls body(column, dy), where dy is each head's gradient from before the rotation.
      const auto for_each_pack = [&](auto&& body) {
        Pack<A, N> dy[2][most];
        for (int64_t pair = first; heads > 0 && pair < pairs; pair += spacing) {
          const Pair<int64_t> columns = columns_of<Interleaved, N>(pair, pairs);
          const auto rotations =
              rotations_at<A, N, Interleaved>(args.angles, defaults, token, pair, true);
          for_each_head<most>(heads, [&](int i) {
            Pair<Pack<A, N>> grad{load(args.grad, i, columns.first),
                                  load(args.grad, i, columns.second)};
            rotate<Interleaved>(rotations, grad);
            dy[0][i] = grad.first, dy[1][i] = grad.second;
          });
          body(columns.first, dy[0]);
          body(columns.second, dy[1]);
        }
        for (int64_t column = 2 * pairs + first; heads > 0 && column < width; column += spacing) {
          for_each_head<most>(heads, [&](int i) { dy[0][i] = load(args.grad, i, column); });
          body(column, dy[0]);
        }
      };

      Pack<A, Statistics::Sums::kCount> sums[most] = {};
      for_each_pack([&](int64_t column, const Pack<A, N>(&dy)[most]) {
        const Pack<A, N> weight = weight_at<T, N>(args.weight, column);
        for_each_head<most>(heads, [&](int i) {
          const Pack<A, N> x = load(args.x, i, column);
          XFUSED_UNROLL
          for (int j = 0; j < N; ++j) Statistics::Sums::add(sums[i], x[j], dy[i][j] * weight[j]);
        });
      });
      Statistics statistics[most];
      for_each_head<most>(most, [&](int i) {
        for (A& sum : sums[i].values) sum = warp_reduce(sum, items.lanes, Sum{});
        statistics[i].finish(sums[i], width, A(args.eps));
      });
      for_each_pack([&](int64_t column, const Pack<A, N>(&dy)[most]) {
        const Pack<A, N> weight = weight_at<T, N>(args.weight, column);
        Pack<A, N> total = done == 0 ? Pack<A, N>{} : load_pack<N>(partial + column);
        for_each_head<most>(heads, [&](int i) {
          Pack<A, N> x = load(args.x, i, column);
          XFUSED_UNROLL
          for (int j = 0; j < N; ++j) {
            const A unit = statistics[i].normalised(x[j]);
            total[j] = mul_add(dy[i][j], unit, total[j]);
            x[j] = statistics[i].input_gradient(unit, dy[i][j] * weight[j]);
          }
          store_pack(args.out.at<T>(token, head + i) + column, narrow<T>(x));
        });
        store_pack(partial + column, total);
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
  with_pack_size<T>(fit, [&](auto chosen) {
    constexpr int n = decltype(chosen)::value;
    Items items{};
    items.finish(args.partials.shape[0] * args.partials.shape[1], args.angles.pairs / n);
    const auto kernel = args.angles.interleaved ? normed_rope_grad_kernel<T, n, true>
                                                : normed_rope_grad_kernel<T, n, false>;
    launch_items(in.launch, kernel, items.count, args, items,
                 DefaultFrequencies(args.angles.base, args.angles.pairs));
  });
}

XFUSED_REGISTER_KERNEL(qkv_rope, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(normed_rope_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
