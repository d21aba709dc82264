// The formulas and kernel arguments of rms_norm, fused_add_rms_norm and layer_norm. A layer norm
// is `Centred`. Include this after the backend's mul_add: cpu/vec.h or cuda/pack.cuh.
#pragma once

#include "native/kernel.h"
#include "native/math.h"

namespace xfused {

// What an RMS norm multiplies a row by, before the weight.
template <class V>
XFUSED_INLINE V inverse_rms(V sum_of_squares, int64_t width, Lane<V> eps) {
  const Lane<V> count = static_cast<Lane<V>>(width);
#ifdef CUDART_VERSION
  // One step of Newton's, on a residual that is kept exact, rounds once. A root and two divisions
  // would round three times, and take several times the instructions.
  if constexpr (kIsSingle<V>) {
    const V per_element = 1 / count, mean = sum_of_squares * per_element, total = mean + eps;
    const V lost = mul_add(-mean, count, sum_of_squares) * per_element +
                   (mean > eps ? eps - (total - mean) : mean - (total - eps));
    const V rough = rsqrtf(total), root = total * rough;
    const V rest = mul_add(lost, rough, mul_add(total, rough, -root));
    const V error = mul_add(-rest, rough, mul_add(-root, rough, 1.0f));
    return error == error ? mul_add(0.5f * rough, error, rough) : rough;
  }
#endif
  return Lane<V>(1) / square_root(sum_of_squares / count + eps);
}

// What a row's second pass adds up, over its deviations d from the first pass's mean, and over
// g, the incoming gradient times the weight. An RMS norm has no first pass: its d is x.
template <bool Centred, bool Backward>
struct NormSums {
  enum { kSquares, kProducts, kDeviations = 1 + Backward, kGradients };
  static constexpr int kCount = (1 + Centred) * (1 + Backward);

  template <class Sums, class V>
  static XFUSED_INLINE void add(Sums& sums, V d, [[maybe_unused]] V g = V{}) {
    sums[kSquares] = mul_add(d, d, sums[kSquares]);
    if constexpr (Backward) sums[kProducts] = mul_add(g, d, sums[kProducts]);
    if constexpr (Centred) sums[kDeviations] += d;
    if constexpr (Centred && Backward) sums[kGradients] += g;
  }
};

// Of one row; or, if A is a vector, of a row per lane.
template <class A, bool Centred, bool Backward>
struct RowStatistics {
  using Sums = NormSums<Centred, Backward>;

  A mean{};
  A drift{};  // the mean of the deviations: how far off `mean` is
  A scale{};
  A mean_gradient{};
  A projection{};  // the mean of g times the normalised row

  XFUSED_INLINE RowStatistics<Lane<A>, Centred, Backward> lane(int i) const {
    return {mean[i], drift[i], scale[i], mean_gradient[i], projection[i]};
  }

  template <class Totals>
  XFUSED_INLINE void finish(const Totals& sums, int64_t width, Lane<A> eps) {
    const Lane<A> count = static_cast<Lane<A>>(width);
    A squares = sums[Sums::kSquares];
    if constexpr (Centred) {
      drift = sums[Sums::kDeviations] / count;
      squares = at_least(squares - drift * sums[Sums::kDeviations], 0);
    }
    scale = inverse_rms(squares, width, eps);
    if constexpr (Backward) {
      A products = sums[Sums::kProducts];
      if constexpr (Centred) {
        mean_gradient = sums[Sums::kGradients] / count;
        products -= drift * sums[Sums::kGradients];
      }
      projection = products * scale / count;
    }
  }

  template <class V>
  XFUSED_INLINE V normalised(V x) const {
    if constexpr (Centred) return mul_add(x - mean, splat<V>(scale), splat<V>(-drift * scale));
    else return x * scale;
  }

  template <class V>
  XFUSED_INLINE V input_gradient(V normalised_x, V g) const {
    if constexpr (Centred) g -= mean_gradient;
    return mul_add(normalised_x, splat<V>(-projection), g) * scale;
  }
};

// The elements of rows and of weights are adjacent. Weights have the rows' type, or its Compute.
// An output may be in the place of an input.
struct NormArgs {
  enum { kOut, kX, kResidual, kSum };

  Rows<4> rows;
  View<1> weight, bias;
  bool centred;
  double eps, weight_offset;

  explicit NormArgs(Arguments& in)
      : rows(in.rows<4>()),
        weight(in.view<1>()),
        bias(in.view<1>()),
        centred(in.flag()),
        eps(in.real()),
        weight_offset(in.real()) {}
};

// Each chunk of rows leaves its share of the weights' gradients in a row of the partial sums.
struct NormGradArgs {
  enum { kOut, kX, kGrad, kSumGrad };

  Rows<4> rows;
  View<1> weight;
  View<2> weight_partials, bias_partials;
  bool centred;
  double eps, weight_offset;
  int64_t chunk_rows;

  explicit NormGradArgs(Arguments& in)
      : rows(in.rows<4>()),
        weight(in.view<1>()),
        weight_partials(in.view<2>()),
        bias_partials(in.view<2>()),
        centred(in.flag()),
        eps(in.real()),
        weight_offset(in.real()),
        chunk_rows(in.integer()) {}

  XFUSED_INLINE int64_t chunks() const { return ceil_div(rows.count, chunk_rows); }
};

}  // namespace xfused
