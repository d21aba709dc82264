// softmax along a row, and its gradient.
#include "cuda/row_group.cuh"
// After the scalars' mul_add.
#include "native/softmax.h"

namespace xfused {
namespace {

// The backward pass holds fewer packs, since it holds their gradients too.
constexpr int kForwardPacks = 4, kBackwardPacks = 2;

// A thread's share of a slab, widened: first the elements, and then their exponentials.
template <class T, int P, class A = Compute<T>, int N = kPackSize<T>>
struct Slab {
  Pack<A, N> packs[P];

  template <bool Regular>
  XFUSED_DEVICE void load(const RowGroup<N, P, Regular>& group, const T* row, int64_t start,
                          bool present, A padding) {
    Held<T, N> held[P];
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      held[p] = Held<T, N>::load(row, place);
    });
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      packs[p] = held[p].values();
      if (place.count == N) return;
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) packs[p][i] = i < place.count ? packs[p][i] : padding;
    });
  }

  // Raises `maximum` to the group's. Returns the factor that brings earlier sums to the new one.
  XFUSED_DEVICE A raise(A& maximum, int threads) const {
    const A earlier = maximum;
    XFUSED_UNROLL
    for (int i = 0; i < P * N; ++i) maximum = Max{}(maximum, packs[i / N][i % N]);
    maximum = group_reduce(maximum, threads, Max{});
    return exp_of_nonpositive(earlier - maximum);
  }

  // Returns the thread's sum.
  template <class Out>
  XFUSED_DEVICE A exponentiate(A maximum) {
    A total = 0;
    XFUSED_UNROLL
    for (int p = 0; p < P; ++p) {
      A sum = 0;
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i)
        sum += packs[p][i] = softmax_weight<sizeof(Out) == 2>(packs[p][i] - maximum);
      total += sum;
    }
    return total;
  }
};

template <class T, class Out, bool Regular>
__global__ void __launch_bounds__(kMaxGroupThreads, Regular ? 2 : 1)
    softmax_kernel(const __grid_constant__ SoftmaxArgs args,
                   const RowGroup<kPackSize<T>, kForwardPacks, Regular> group) {
  using A = Compute<T>;
  const Rows<2>& rows = args.rows;
  const int64_t row = group.item();
  const bool present = row < rows.count;
  const auto at = rows.offsets(row);
  const T* x = rows.at<T>(SoftmaxArgs::kX, at);
  Slab<T, kForwardPacks> slab;
  A maximum = kNoMaximum<A>, sum = 0;
  group.for_each_slab([&](int64_t start) {
    slab.load(group, x, start, present, kMasked<A>);
    sum *= slab.raise(maximum, group.threads);
    sum += slab.template exponentiate<Out>(maximum);
  });
  const A scale = 1 / group_reduce(sum, group.threads, Sum{});
  group.for_each_slab([&](int64_t start) {
    if (group.is_wide()) {
      slab.load(group, x, start, present, kMasked<A>);
      slab.template exponentiate<Out>(maximum);
    }
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      XFUSED_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i) slab.packs[p][i] *= scale;
      Held<Out, kPackSize<T>>::rounded(slab.packs[p])
          .store(rows.at<Out>(SoftmaxArgs::kOut, at), place);
    });
  });
}

template <class T, class Grad, bool Regular>
__global__ void __launch_bounds__(kMaxGroupThreads, Regular ? 2 : 1)
    softmax_grad_kernel(const __grid_constant__ SoftmaxGradArgs args,
                        const RowGroup<kPackSize<T>, kBackwardPacks, Regular> group) {
  using A = Compute<T>;
  using Args = SoftmaxGradArgs;
  constexpr bool recomputing = kRecomputesSoftmax<T>;
  const Rows<3>& rows = args.rows;
  const int64_t row = group.item();
  const bool present = row < rows.count;
  const auto at = rows.offsets(row);
  Slab<T, kBackwardPacks> slab;
  Held<Grad, kPackSize<T>> grad[kBackwardPacks];
  const auto fetch = [&](int64_t start) {
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      grad[p] = Held<Grad, kPackSize<T>>::load(rows.at<Grad>(Args::kGrad, at), place);
    });
    slab.load(group, rows.at<T>(Args::kSaved, at), start, present, recomputing ? kMasked<A> : 0);
  };
  A maximum = kNoMaximum<A>, products = 0, weights = 0;
  group.for_each_slab([&](int64_t start) {
    fetch(start);
    if constexpr (recomputing) {
      const A factor = slab.raise(maximum, group.threads);
      products *= factor;
      weights = weights * factor + slab.template exponentiate<T>(maximum);
    }
    A sum = 0;
    XFUSED_UNROLL
    for (int p = 0; p < kBackwardPacks; ++p) {
      const auto dy = grad[p].values();
      XFUSED_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i) sum = mul_add(slab.packs[p][i], dy[i], sum);
    }
    products += sum;
  });
  const auto sums = group_reduce(Pack<A, 2>{{products, weights}}, group.threads, Sum{});
  const A scale = recomputing ? 1 / sums[1] : 1;
  const A mean_grad = recomputing ? sums[0] / sums[1] : sums[0];
  group.for_each_slab([&](int64_t start) {
    if (group.is_wide()) {
      fetch(start);
      if constexpr (recomputing) slab.template exponentiate<T>(maximum);
    }
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      auto dx = grad[p].values();
      XFUSED_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i) {
        dx[i] = softmax_gradient(slab.packs[p][i], scale, dx[i], mean_grad);
      }
      Held<T, kPackSize<T>>::rounded(dx).store(rows.at<T>(Args::kOut, at), place);
    });
  });
}

template <class T>
void softmax(Arguments& in) {
  const SoftmaxArgs args(in);
  const bool same = args.rows.dtype[SoftmaxArgs::kOut] == kDTypeOf<T>;
  with_regularity<T, kForwardPacks>(args.rows, [&](auto flag) {
    constexpr bool regular = decltype(flag)::value;
    const auto kernel =
        same ? softmax_kernel<T, T, regular> : softmax_kernel<T, Compute<T>, regular>;
    const RowGroup<kPackSize<T>, kForwardPacks, regular> group(args.rows.width);
    group.launch(in.launch, kernel, args.rows.count, args);
  });
}

template <class T>
void softmax_grad(Arguments& in) {
  const SoftmaxGradArgs args(in);
  const bool same = args.rows.dtype[SoftmaxGradArgs::kGrad] == kDTypeOf<T>;
  with_regularity<T, kBackwardPacks>(args.rows, [&](auto flag) {
    constexpr bool regular = decltype(flag)::value;
    const auto kernel =
        same ? softmax_grad_kernel<T, T, regular> : softmax_grad_kernel<T, Compute<T>, regular>;
    const RowGroup<kPackSize<T>, kBackwardPacks, regular> group(args.rows.width);
    group.launch(in.launch, kernel, args.rows.count, args);
  });
}

XFUSED_REGISTER_KERNEL(softmax, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(softmax_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
