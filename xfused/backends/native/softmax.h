// The formulas and kernel arguments of softmax. Include this after the backend's header.
#pragma once

#include "native/kernel.h"
#include "native/math.h"

namespace xfused {

// Where a row's maximum starts. Being finite, it keeps -inf - max from being NaN, so a masked
// stretch adds exactly 0. A row that is all -inf then comes out as 0 / 0, as in PyTorch.
template <class A>
constexpr A kNoMaximum = std::numeric_limits<A>::lowest();

template <class A>
constexpr A kMasked = -std::numeric_limits<A>::infinity();

// A half type's rounded result is too coarse for its gradient, which starts from x again.
template <class T>
constexpr bool kRecomputesSoftmax = sizeof(T) < sizeof(Compute<T>);

// exp(x), for x of at most 0. `Coarse` says that the results will be rounded to 16 bits.
template <bool Coarse, class V>
XFUSED_INLINE V softmax_weight(V x) {
  if constexpr (Coarse) return quick_exp<true>(x * Lane<V>(kQuickExpUnit<V>));
  else return exp_of_nonpositive(x);
}

// `weight * scale` is the softmax, and `mean_grad` the gradient's mean under it.
template <class V, class PerRow>
XFUSED_INLINE V softmax_gradient(V weight, PerRow scale, V grad, PerRow mean_grad) {
  return weight * scale * (grad - mean_grad);
}

// The elements of rows are adjacent, and the output may be in the place of an input.
struct SoftmaxArgs {
  enum { kOut, kX };  // out has x's type, or its Compute

  Rows<2> rows;

  explicit SoftmaxArgs(Arguments& in) : rows(in.rows<2>()) {}
};

struct SoftmaxGradArgs {
  enum { kOut, kSaved, kGrad };  // saved is x or the result; grad has its type, or its Compute

  Rows<3> rows;

  explicit SoftmaxGradArgs(Arguments& in) : rows(in.rows<3>()) {}
};

}  // namespace xfused
