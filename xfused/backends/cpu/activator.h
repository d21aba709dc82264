// How a CPU kernel reaches its activation: inlined for those that models use most, and
// through a pointer, once per batch, for the rest. That keeps the instances of each loop few.
#pragma once

#include "cpu/batch.h"

namespace xfused::pointwise {

// Whether T's loops get extra copies. The baseline library would take the longest to compile them.
template <class T>
constexpr bool kIsTuned =
    kVectorBytes > 16 && std::is_same_v<Working<T>, float> && !kIsQuantized<T>;

template <Activation Kind, bool Backward, bool Coarse, class A>
struct InlineActivator {
  explicit InlineActivator(const Formula<A>&) {}

  XFUSED_INLINE void operator()(VecBatch<A>& z, VecBatch<A>& grad) const {
    activate_batch<Kind, Backward, Coarse>(z, grad, 0, 0);
  }
};

template <bool Backward, bool Coarse, class A>
class IndirectActivator {
 public:
  explicit IndirectActivator(const Formula<A>& formula)
      : alpha_(formula.alpha), beta_(formula.beta) {
    function_ =
        with_activation(formula.kind, [](auto kind) { return &run<decltype(kind)::value>; });
  }

  // The copies let the caller keep its own batches in registers.
  XFUSED_INLINE void operator()(VecBatch<A>& z, VecBatch<A>& grad) const {
    VecBatch<A> values, grads;
    XFUSED_EACH(i, kBatchVectors) {
      values[i] = z[i];
      if constexpr (Backward) grads[i] = grad[i];
    }
    function_(values, grads, alpha_, beta_);
    XFUSED_EACH(i, kBatchVectors) {
      z[i] = values[i];
      if constexpr (Backward) grad[i] = grads[i];
    }
  }

 private:
  template <Activation Kind>
  static void run(VecBatch<A>& z, VecBatch<A>& grad, A alpha, A beta) {
    VecBatch<A> values = z, grads = grad;  // the compiler must take the references to overlap
    activate_batch<Kind, Backward, Coarse>(values, grads, alpha, beta);
    z = values;
    if constexpr (Backward) grad = grads;
  }

  void (*function_)(VecBatch<A>&, VecBatch<A>&, A, A);
  A alpha_, beta_;
};

// Returns choose(activator).
template <class T, bool Backward, class Choose>
auto with_activator(const Formula<Working<T>>& formula, Choose&& choose) {
  using A = Working<T>;
  if constexpr (kIsExact<T>) {
    return choose(InlineActivator<Activation::kIdentity, Backward, kIsCoarse<T>, A>(formula));
  } else {
    return with_activation(formula.kind, [&](auto constant) {
      constexpr Activation kind = decltype(constant)::value;
      constexpr bool usual = kind <= Activation::kGeluTanh || kind >= Activation::kSigmoid;
      if constexpr (kIsTuned<T> ? usual : kind <= Activation::kRelu) {
        return choose(InlineActivator<kind, Backward, kIsCoarse<T>, A>(formula));
      } else {
        return choose(IndirectActivator<Backward, kIsCoarse<T>, A>(formula));
      }
    });
  }
}

// For threads_for: the activations past relu cost about as much again as the traffic.
inline int64_t weighted_bytes(Activation kind, int64_t bytes) {
  return kind > Activation::kRelu ? 2 * bytes : bytes;
}

// The traffic of a call. Broadcast operands stay in the cache.
template <class T, int K>
int64_t bytes_moved(const Rows<K>& rows) {
  int streams = 0;
  for (int k = 0; k < K; ++k) streams += !rows.repeats(k);
  return streams * sizeof(T) * rows.count * rows.width;
}

}  // namespace xfused::pointwise
