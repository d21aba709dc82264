// softmax along the middle dimension of contiguous [outer, length, columns] tensors, and its
// gradient. The output may be in the place of an input.
#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/reduce.h"
// After the vectors' mul_add.
#include "native/softmax.h"

namespace xfused {
namespace {

constexpr int64_t kNarrowestStrip = 64, kWidestStrip = 512, kStripElements = 1 << 17;

// Rows are summed in runs of this many. What a sum rounds off starts the next run, so the error
// does not grow with the length.
constexpr int64_t kRunRows = 8;

// Some adjacent columns, whose weights stay in the cache between passes. Every lane has a column
// to itself, so a result does not depend on how the columns are cut.
template <class A>
struct Strip {
  int64_t outer, first, length, width;
  A* kept;

  template <class T>
  XFUSED_INLINE Span<T> row(const View<3>& view, int64_t index) const {
    return {view.at<std::remove_const_t<T>>(outer, index, first)};
  }

  // Rows are too far apart for the hardware to foresee.
  template <class T>
  XFUSED_INLINE Span<const T> first_read(const View<3>& view, int64_t index) const {
    const Span<const T> span = row<const T>(view, index);
    prefetch(span.data + kRunRows * view.stride[1], width);
    return span;
  }

  XFUSED_INLINE Vec<A>* weights(int64_t index) const {
    return reinterpret_cast<Vec<A>*>(kept) + index * ceil_div(width, kLanes<A>);
  }

  // body(lanes, the vector's number)
  template <class Body>
  XFUSED_INLINE void across(Body&& body) const {
    for_each_vector<A>(width, true, [&](auto lanes) XFUSED_LAMBDA {
      body(lanes, static_cast<uint64_t>(lanes.at) / kLanes<A>);
    });
  }
};

template <class A>
using PerColumn = std::array<Vec<A>, kWidestStrip / kLanes<A>>;

// The column sums of terms(index)(lanes, the vector's number).
template <class A, class Terms>
XFUSED_INLINE void sum_columns(const Strip<A>& strip, PerColumn<A>& sums, Terms&& terms) {
  PerColumn<A> run;
  const int64_t vectors = ceil_div(strip.width, kLanes<A>);
  for (int64_t i = 0; i < vectors; ++i) sums[i] = run[i] = Vec<A>{};
  for (int64_t index = 0; index < strip.length; ++index) {
    const auto term = terms(index);
    strip.across([&](auto lanes, int64_t i) XFUSED_LAMBDA { run[i] += term(lanes, i); });
    if ((index + 1) % kRunRows && index + 1 < strip.length) continue;
    for (int64_t i = 0; i < vectors; ++i) {
      const Vec<A> sum = sums[i] + run[i], lost = run[i] - (sum - sums[i]);
      sums[i] = sum, run[i] = lost == lost ? lost : Vec<A>{};  // an infinite sum stays so
    }
  }
}

// Keeps exp(x - maximum), and gives its sums.
template <class T, bool Coarse, class A = Compute<T>>
void keep_weights(const Strip<A> strip, const View<3>& x, PerColumn<A>& sums) {
  PerColumn<A> maxima;
  std::fill_n(maxima.begin(), ceil_div(strip.width, kLanes<A>), splat<Vec<A>>(kNoMaximum<A>));
  for (int64_t index = 0; index < strip.length; ++index) {
    const auto row = strip.template first_read<T>(x, index);
    Vec<A>* const kept = strip.weights(index);
    strip.across([&](auto lanes, int64_t i) XFUSED_LAMBDA {
      maxima[i] = Greater{}(maxima[i], kept[i] = load(row, lanes));
    });
  }
  sum_columns(strip, sums, [&](int64_t index) XFUSED_LAMBDA {
    return [&, kept = strip.weights(index)](auto, int64_t i)
               XFUSED_LAMBDA { return kept[i] = softmax_weight<Coarse>(kept[i] - maxima[i]); };
  });
}

template <class T, class Out, class A = Compute<T>>
void forward(const Strip<A> strip, const View<3>* views) {
  PerColumn<A> scales;
  keep_weights<T, sizeof(Out) == 2>(strip, views[SoftmaxArgs::kX], scales);
  strip.across([&](auto, int64_t i) XFUSED_LAMBDA { scales[i] = A(1) / scales[i]; });
  for (int64_t index = 0; index < strip.length; ++index) {
    const auto out = strip.template row<Out>(views[SoftmaxArgs::kOut], index);
    const Vec<A>* const kept = strip.weights(index);
    strip.across([&](auto lanes, int64_t i)
                     XFUSED_LAMBDA { store(out, lanes, kept[i] * scales[i]); });
  }
}

template <class T, class Grad, class A = Compute<T>>
void backward(const Strip<A> strip, const View<3>* views) {
  using Args = SoftmaxGradArgs;
  constexpr bool recomputing = kRecomputesSoftmax<T>;
  PerColumn<A> scales, mean_grads;
  if constexpr (recomputing) keep_weights<T, true>(strip, views[Args::kSaved], scales);
  sum_columns(strip, mean_grads, [&](int64_t index) XFUSED_LAMBDA {
    const auto grad = strip.template first_read<Grad>(views[Args::kGrad], index);
    const auto saved =
        recomputing ? Span<const T>{} : strip.template first_read<T>(views[Args::kSaved], index);
    return [=, kept = strip.weights(index)](auto lanes, int64_t i) XFUSED_LAMBDA {
      if (!recomputing) kept[i] = load(saved, lanes);
      return kept[i] * load(grad, lanes);
    };
  });
  if constexpr (recomputing) {
    strip.across([&](auto, int64_t i)
                     XFUSED_LAMBDA { mean_grads[i] /= scales[i], scales[i] = A(1) / scales[i]; });
  }
  for (int64_t index = 0; index < strip.length; ++index) {
    const auto out = strip.template row<T>(views[Args::kOut], index);
    const auto grad = strip.template row<const Grad>(views[Args::kGrad], index);
    const Vec<A>* const kept = strip.weights(index);
    strip.across([&](auto lanes, int64_t i) XFUSED_LAMBDA {
      const Vec<A> scale = recomputing ? scales[i] : splat<Vec<A>>(1);
      store(out, lanes, softmax_gradient(kept[i], scale, load(grad, lanes), mean_grads[i]));
    });
  }
}

template <class A>
void for_each_strip(const Launch& launch, const View<3>* views,
                    void (*run)(Strip<A>, const View<3>*)) {
  const int64_t outer = views->shape[0], length = views->shape[1], columns = views->shape[2];
  const int64_t fitting = kStripElements / length / kNarrowestStrip * kNarrowestStrip;
  const int threads = threads_for(launch, 4 * sizeof(A) * outer * length * columns);
  const int64_t share = ceil_div(outer * columns, threads * kNarrowestStrip) * kNarrowestStrip;
  const int64_t width = std::clamp(lesser(fitting, share), kNarrowestStrip, kWidestStrip);
  const int64_t across = ceil_div(columns, width);
  parallel_for(threads, outer * across, [&](int64_t begin, int64_t end) {
    A* const kept = scratch<A>(length * width);
    for (int64_t strip = begin; strip < end; ++strip) {
      const int64_t first = strip % across * width;
      run({strip / across, first, length, lesser(width, columns - first), kept}, views);
    }
  });
}

template <class T>
void softmax_columns(Arguments& in) {
  const View<3> views[] = {in.view<3>(), in.view<3>()};
  const bool same = views[SoftmaxArgs::kOut].dtype == kDTypeOf<T>;
  for_each_strip<Compute<T>>(in.launch, views, same ? forward<T, T> : forward<T, Compute<T>>);
}

template <class T>
void softmax_grad_columns(Arguments& in) {
  const View<3> views[] = {in.view<3>(), in.view<3>(), in.view<3>()};
  const bool same = views[SoftmaxGradArgs::kGrad].dtype == kDTypeOf<T>;
  for_each_strip<Compute<T>>(in.launch, views, same ? backward<T, T> : backward<T, Compute<T>>);
}

XFUSED_REGISTER_KERNEL(softmax_columns, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(softmax_grad_columns, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
