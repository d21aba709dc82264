// rms_norm, fused_add_rms_norm and layer_norm, and their gradients.
#include "cuda/row_group.cuh"
// After the scalars' mul_add.
#include "native/norm.h"

namespace xfused {
namespace {

// The backward pass holds fewer packs, to leave registers for the sums of the weights' gradients.
constexpr int kForwardPacks = 4, kBackwardPacks = 2;

template <class T, bool Regular>
using ForwardGroup = RowGroup<kPackSize<T>, kForwardPacks, Regular>;
template <class T, bool Regular>
using BackwardGroup = RowGroup<kPackSize<T>, kBackwardPacks, Regular>;

// A weight or a bias, plus `offset`. For none, callers pass -0, which changes no value.
template <class T, bool Regular, class A = Compute<T>, int N = kPackSize<T>>
XFUSED_DEVICE Pack<A, N> parameter(const View<1>& view, Place<Regular> place, A offset,
                                   A if_absent) {
  Pack<A, N> values{};
  if (view.dtype == kDTypeOf<T>) values = Held<T, N>::load(view.at<T>(), place).values();
  else if (sizeof(T) < sizeof(A) && view) values = Held<A, N>::load(view.at<A>(), place).values();
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) values[i] = view ? values[i] + offset : if_absent;
  return values;
}

template <class T, bool Regular, class Args, class A = Compute<T>>
XFUSED_DEVICE auto weight_at(const Args& args, Place<Regular> place) {
  const A offset = args.weight_offset;
  return parameter<T>(args.weight, place, offset == 0 ? -A(0) : offset, A(1));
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
        const A deviation = i < place.count ? values[i] - statistics.mean : 0;
        Sums::add(sums, Centred ? deviation : values[i], g[i]);
      }
    });
    XFUSED_UNROLL
    for (int k = 0; k < Sums::kCount; ++k) totals[k] += sums[k];
  });
  statistics.finish(group_reduce(totals, group.threads, Sum{}), group.width, eps);
  return statistics;
}

template <class T, bool Centred, bool Regular>
__global__ void __launch_bounds__(kMaxGroupThreads, Regular && !Centred ? 2 : 1)
    norm_kernel(const __grid_constant__ NormArgs args, const ForwardGroup<T, Regular> group) {
  using A = Compute<T>;
  constexpr int n = kPackSize<T>;
  using Elements = Held<T, n>;
  const Rows<4>& rows = args.rows;
  const bool adding = !Centred && rows.has(NormArgs::kResidual);
  const int64_t row = group.item();
  const bool present = row < rows.count;
  const auto at = rows.offsets(row);
  Elements x[kForwardPacks];
  const auto load = [&](Elements(&into)[kForwardPacks], const T* from, int64_t start) {
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      into[p] = Elements::load(from, place);
    });
  };
  const auto fetch = [&](int64_t start) {
    load(x, rows.at<T>(NormArgs::kX, at), start);
    if (!adding) return;
    Elements residual[kForwardPacks];
    load(residual, rows.at<T>(NormArgs::kResidual, at), start);
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      auto sum = x[p].values();
      const auto addend = residual[p].values();
      XFUSED_UNROLL
      for (int i = 0; i < n; ++i) sum[i] += addend[i];
      x[p] = Elements::rounded(sum);
      x[p].store(rows.at<T>(NormArgs::kSum, at), place);
    });
  };
  const auto statistics = statistics_of<Centred, false>(
      group, x, A(args.eps), fetch, [](int, Place<Regular>) { return Pack<A, kPackSize<T>>{}; });
  group.for_each_slab([&](int64_t start) {
    if (group.is_wide()) {
      load(x, adding ? rows.at<T>(NormArgs::kSum, at) : rows.at<T>(NormArgs::kX, at), start);
    }
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      if (place.count <= 0) return;
      auto y = x[p].values();
      const auto weight = weight_at<T>(args, place);
      Pack<A, n> bias{};
      if constexpr (Centred) bias = parameter<T>(args.bias, place, -A(0), -A(0));
      XFUSED_UNROLL
      for (int i = 0; i < n; ++i) {
        const A normalised = statistics.normalised(y[i]);
        y[i] = Centred ? mul_add(normalised, weight[i], bias[i]) : normalised * weight[i];
      }
      Elements::rounded(y).store(rows.at<T>(NormArgs::kOut, at), place);
    });
  });
}

// A group takes a chunk of rows. It keeps the chunk's sums in registers, unless the rows are wide.
template <class T, bool Centred, bool Regular>
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    norm_grad_kernel(const __grid_constant__ NormGradArgs args,
                     const BackwardGroup<T, Regular> group) {
  using A = Compute<T>;
  using Args = NormGradArgs;
  constexpr int n = kPackSize<T>;
  using Elements = Held<T, n>;
  using Partials = Held<A, n>;
  const Rows<4>& rows = args.rows;
  const bool adding = !Centred && rows.has(Args::kSumGrad);
  const int64_t chunk = group.item();
  const int64_t first = chunk * args.chunk_rows, end = first + args.chunk_rows;
  A *const weight_row = args.weight_partials.at<A>(chunk), *const bias_row =
                                                               args.bias_partials.at<A>(chunk);
  Pack<A, n> weight_sums[kBackwardPacks] = {}, bias_sums[kBackwardPacks] = {};
  for (int64_t row = first; row < end; ++row) {
    const bool present = row < rows.count;
    const auto at = rows.offsets(row);
    Elements x[kBackwardPacks], grad[kBackwardPacks];
    const auto fetch = [&](int64_t start) {
      group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
        x[p] = Elements::load(rows.at<T>(Args::kX, at), place);
        grad[p] = Elements::load(rows.at<T>(Args::kGrad, at), place);
      });
    };
    const auto weighted = [&](int p, Place<Regular> place) {
      auto g = grad[p].values();
      const auto weight = weight_at<T>(args, place);
      XFUSED_UNROLL
      for (int i = 0; i < n; ++i) g[i] *= weight[i];
      return g;
    };
    const auto statistics = statistics_of<Centred, true>(group, x, A(args.eps), fetch, weighted);
    const bool is_last = row + 1 == lesser(end, rows.count);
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
        for (int i = 0; i < n; ++i) {
          const A normalised = statistics.normalised(values[i]);
          weight_sums[p][i] = mul_add(dy[i], normalised, weight_sums[p][i]);
          if constexpr (Centred) bias_sums[p][i] += dy[i];
          dx[i] += statistics.input_gradient(normalised, g[i]);
        }
        Elements::rounded(dx).store(rows.at<T>(Args::kOut, at), place);
        if (!group.is_wide() && !is_last) return;
        if (args.weight_partials) Partials::rounded(weight_sums[p]).store(weight_row, place);
        if (Centred && args.bias_partials) Partials::rounded(bias_sums[p]).store(bias_row, place);
      });
    });
  }
}

template <class T>
void row_norm(Arguments& in) {
  const NormArgs args(in);
  const auto launch = [&](auto flag) {
    constexpr bool regular = decltype(flag)::value;
    const auto kernel =
        args.centred ? norm_kernel<T, true, regular> : norm_kernel<T, false, regular>;
    ForwardGroup<T, regular>(args.rows.width).launch(in.launch, kernel, args.rows.count, args);
  };
  with_regularity<T, kForwardPacks>(args.rows, launch, args.weight, args.bias);
}

template <class T>
void row_norm_grad(Arguments& in) {
  const NormGradArgs args(in);
  const auto launch = [&](auto flag) {
    constexpr bool regular = decltype(flag)::value;
    const auto kernel =
        args.centred ? norm_grad_kernel<T, true, regular> : norm_grad_kernel<T, false, regular>;
    BackwardGroup<T, regular>(args.rows.width).launch(in.launch, kernel, args.chunks(), args);
  };
  with_regularity<T, kBackwardPacks>(args.rows, launch, args.weight, args.weight_partials,
                                     args.bias_partials);
}

XFUSED_REGISTER_KERNEL(row_norm, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(row_norm_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
