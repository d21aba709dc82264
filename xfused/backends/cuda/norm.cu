// rms_norm, fused_add_rms_norm and layer_norm, and their gradients.
#include "cuda/row_group.cuh"
// After the scalars' mul_add.
#include "native/norm.h"

namespace xfused {
namespace {

// What a thread holds of a row. The backward pass leaves registers for the weights' gradients.
constexpr int kForwardBytes = 64, kBackwardBytes = 32;

// A weight or a bias, plus `offset`.
template <class T, int N, bool Regular, class A = Compute<T>>
XFUSED_DEVICE Pack<A, N> parameter(const View<1>& view, Place<Regular> place, A offset,
                                   A if_absent) {
  Pack<A, N> values;
  if (view.dtype == kDTypeOf<T>) {
    values = Held<T, N>::load(view.at<T>(), place).values();
  } else if (sizeof(T) < sizeof(A) && view) {
    values = Held<A, N>::load(view.at<A>(), place).values();
  } else {
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i) values[i] = if_absent;
    return values;
  }
  if (offset == 0) return values;
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) values[i] += offset;
  return values;
}

template <class T, int N, bool Regular, class Args, class A = Compute<T>>
XFUSED_DEVICE auto weight_at(const Args& args, Place<Regular> place) {
  return parameter<T, N>(args.weight, place, A(args.weight_offset), A(1));
}

// One or two passes over a row. fetch(start) fills `x`, and gradient(p, place) gives g.
template <bool Centred, bool Backward, class T, int N, int P, bool Regular, class Fetch,
          class Gradient, class A = Compute<T>>
XFUSED_DEVICE auto statistics_of(const RowGroup<N, P, Regular>& group, const Held<T, N> (&x)[P],
                                 A eps, Fetch&& fetch, Gradient&& gradient) {
  using Sums = NormSums<Centred, Backward>;
  RowStatistics<A, Centred, Backward> statistics;
  if constexpr (Centred) {
    A total = 0;
    group.for_each_slab([&](int64_t start) {
      fetch(start);
      XFUSED_UNROLL
      for (int p = 0; p < P; ++p) {
        const auto values = x[p].values();
        XFUSED_UNROLL
        for (int i = 0; i < N; ++i) total += values[i];
      }
    });
    statistics.mean = group_reduce(total, group.threads, Sum{}) / static_cast<A>(group.width);
  }
  Pack<A, Sums::kCount> totals{};
  group.for_each_slab([&](int64_t start) {
    if (!Centred || group.is_wide()) fetch(start);
    Pack<A, Sums::kCount> sums{};
    group.for_each_pack(start, true, [&](int p, Place<Regular> place) {
      if (place.count <= 0) return;
      const auto values = x[p].values();
      const auto g = gradient(p, place);
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) {
        const A deviation = Regular || i < place.count ? values[i] - statistics.mean : 0;
        Sums::add(sums, Centred ? deviation : values[i], g[i]);
      }
    });
    XFUSED_UNROLL
    for (int k = 0; k < Sums::kCount; ++k) totals[k] += sums[k];
  });
  statistics.finish(group_reduce(totals, group.threads, Sum{}), group.width, eps);
  return statistics;
}

// The bounds leave a regular RMS norm 64 registers, and a regular layer norm 80.
template <class T, bool Centred, int N, int P, bool Regular>
__global__ void __launch_bounds__(!Regular  ? kMaxGroupThreads
                                  : Centred ? 768
                                            : 1024,
                                  1)
    norm_kernel(const __grid_constant__ NormArgs args, const RowGroup<N, P, Regular> group) {
  using A = Compute<T>;
  using Elements = Held<T, N>;
  const Rows<4>& rows = args.rows;
  const bool adding = !Centred && rows.has(NormArgs::kResidual);
  const int64_t row = group.item();
  const bool present = row < rows.count;
  const auto at = rows.offsets(row);
  Elements x[P];
  const auto load = [&](Elements(&into)[P], const T* from, int64_t start) {
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      into[p] = Elements::load(from, place);
    });
  };
  const auto fetch = [&](int64_t start) {
    load(x, rows.at<T>(NormArgs::kX, at), start);
    if (!adding) return;
    Elements residual[P];
    load(residual, rows.at<T>(NormArgs::kResidual, at), start);
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      auto sum = x[p].values();
      const auto addend = residual[p].values();
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) sum[i] += addend[i];
      x[p] = Elements::rounded(sum);
      x[p].store(rows.at<T>(NormArgs::kSum, at), place);
    });
  };
  const auto statistics = statistics_of<Centred, false>(
      group, x, A(args.eps), fetch, [](int, Place<Regular>) { return Pack<A, N>{}; });
  const auto write = [&](int p, Place<Regular> place, const Pack<A, N>& weight,
                         const Pack<A, N>& bias) {
    auto y = x[p].values();
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i) {
      const A normalised = statistics.normalised(y[i]);
      y[i] = Centred ? mul_add(normalised, weight[i], bias[i]) : normalised * weight[i];
    }
    Elements::rounded(y).store(rows.at<T>(NormArgs::kOut, at), place);
  };
  // The usual parameters are requested together. One after another, they would double a short call.
  if (Regular && args.weight.dtype == kDTypeOf<T> && args.weight_offset == 0 &&
      (!Centred || args.bias.dtype == kDTypeOf<T>)) {
    Elements weight[P], bias[P] = {};
    load(weight, args.weight.at<T>(), 0);
    if constexpr (Centred) load(bias, args.bias.at<T>(), 0);
    return group.for_each_pack(0, present, [&](int p, Place<Regular> place) {
      write(p, place, weight[p].values(), bias[p].values());
    });
  }
  group.for_each_slab([&](int64_t start) {
    if (group.is_wide()) {
      load(x, adding ? rows.at<T>(NormArgs::kSum, at) : rows.at<T>(NormArgs::kX, at), start);
    }
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      if (place.count <= 0) return;
      write(p, place, weight_at<T, N>(args, place),
            Centred ? parameter<T, N>(args.bias, place, A(0), -A(0)) : Pack<A, N>{});
    });
  });
}

// Here a chunk is the rows that one block takes, as all groups go through them in turn. Its sums
// stay in registers, unless the rows are wide.
template <class T, bool Centred, int N, int P, bool Regular>
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    norm_grad_kernel(const __grid_constant__ NormGradArgs args,
                     const RowGroup<N, P, Regular> group) {
  using A = Compute<T>;
  using Args = NormGradArgs;
  using Elements = Held<T, N>;
  using Partials = Held<A, N>;
  const Rows<4>& rows = args.rows;
  const bool adding = !Centred && rows.has(Args::kSumGrad);
  const int groups = group.groups_per_block();
  const int64_t first = int64_t{blockIdx.x} * groups, step = int64_t{gridDim.x} * groups,
                end = rows.count;
  A* const weight_row = args.weight_partials.at<A>(blockIdx.x);
  A* const bias_row = args.bias_partials.at<A>(blockIdx.x);
  Pack<A, N> weight_sums[P] = {}, bias_sums[P] = {};
  const auto store_sums = [&](int p, Place<Regular> place) {
    if (args.weight_partials) Partials::rounded(weight_sums[p]).store(weight_row, place);
    if (Centred && args.bias_partials) Partials::rounded(bias_sums[p]).store(bias_row, place);
  };
  // So few threads fit on a processor that their own loads could not keep memory busy. A lead of
  // more than one row would be pushed out of L2 before its use.
  const auto prefetch_row = [&](int64_t row) {
    const auto at = rows.offsets(row);
    group.for_each_pack(0, row < end, [&](int, Place<Regular> place) {
      if (place.count <= 0) return;
      prefetch(rows.at<T>(Args::kX, at) + place.column);
      prefetch(rows.at<T>(Args::kGrad, at) + place.column);
      if (adding) prefetch(rows.at<T>(Args::kSumGrad, at) + place.column);
    });
  };
  for (int64_t turn = first; turn < end; turn += step) {
    const int64_t row = turn + group.in_block();
    const bool present = row < end;
    const auto at = rows.offsets(row);
    Elements x[P], grad[P];
    const auto fetch = [&](int64_t start) {
      group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
        x[p] = Elements::load(rows.at<T>(Args::kX, at), place);
        grad[p] = Elements::load(rows.at<T>(Args::kGrad, at), place);
      });
      if (!group.is_wide()) prefetch_row(row + step);
    };
    const auto weighted = [&](int p, Place<Regular> place) {
      auto g = grad[p].values();
      const auto weight = weight_at<T, N>(args, place);
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) g[i] *= weight[i];
      return g;
    };
    const auto statistics = statistics_of<Centred, true>(group, x, A(args.eps), fetch, weighted);
    group.for_each_slab([&](int64_t start) {
      if (group.is_wide()) fetch(start);
      group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
        if (place.count <= 0) return;
        if (group.is_wide()) {
          const Place<Regular> earlier{place.column, row == first ? 0 : place.count};
          if (args.weight_partials) weight_sums[p] = Partials::load(weight_row, earlier).values();
          if (Centred && args.bias_partials) {
            bias_sums[p] = Partials::load(bias_row, earlier).values();
          }
        }
        Elements sum_grad{};
        if (adding) sum_grad = Elements::load(rows.at<T>(Args::kSumGrad, at), place);
        const auto values = x[p].values(), dy = grad[p].values(), g = weighted(p, place);
        auto dx = sum_grad.values();
        XFUSED_UNROLL
        for (int i = 0; i < N; ++i) {
          const A normalised = statistics.normalised(values[i]);
          weight_sums[p][i] = mul_add(dy[i], normalised, weight_sums[p][i]);
          if constexpr (Centred) bias_sums[p][i] += dy[i];
          dx[i] += statistics.input_gradient(normalised, g[i]);
        }
        Elements::rounded(dx).store(rows.at<T>(Args::kOut, at), place);
        if (group.is_wide()) store_sums(p, place);
      });
    });
  }
  if (group.is_wide()) return;
  group.for_each_pack(0, true, [&](int p, Place<Regular> place) {
    if (groups > 1) {
      weight_sums[p] = sum_down(weight_sums[p], group.threads);
      if constexpr (Centred) bias_sums[p] = sum_down(bias_sums[p], group.threads);
    }
    if (group.in_block() == 0) store_sums(p, place);
  });
}

template <class T>
void row_norm(Arguments& in) {
  const NormArgs args(in);
  const auto launch = [&](auto group) {
    using G = decltype(group);
    const auto kernel = args.centred ? norm_kernel<T, true, G::kPack, G::kPacks, G::kRegular>
                                     : norm_kernel<T, false, G::kPack, G::kPacks, G::kRegular>;
    group.launch(in.launch, kernel, args.rows.count, args);
  };
  with_row_group<T, kForwardBytes, 4>(args.rows.width, args.rows, launch, args.weight, args.bias);
}

template <class T>
void row_norm_grad(Arguments& in) {
  const NormGradArgs args(in);
  const auto launch = [&](auto group) {
    using G = decltype(group);
    const auto kernel = args.centred ? norm_grad_kernel<T, true, G::kPack, G::kPacks, G::kRegular>
                                     : norm_grad_kernel<T, false, G::kPack, G::kPacks, G::kRegular>;
    launch_kernel(in.launch, kernel, args.chunks(), dim3(group.block_threads()), args, group);
  };
  with_row_group<T, kBackwardBytes, 2>(args.rows.width, args.rows, launch, args.weight,
                                       args.weight_partials, args.bias_partials);
}

XFUSED_REGISTER_KERNEL(row_norm, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(row_norm_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
