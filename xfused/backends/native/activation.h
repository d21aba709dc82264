// Each activation with its derivative, for CPU and CUDA. Include the backend's header first.
#pragma once

#include "native/normal.h"

namespace xfused {

// Keep in step with FORMULAS in ops/activations.py.
enum class Activation : int32_t {
  kIdentity,
  kRelu,
  kSilu,
  kGeluErf,
  kGeluTanh,
  kLeakyRelu,
  kClip,
  kHardSigmoid,
  kHardSwish,
  kSwish,
  kMish,
  kAbs,
  kSigmoid,
  kSqrt,
  kTanh,
};

template <Activation Kind>
using ActivationConstant = std::integral_constant<Activation, Kind>;

// Calls body(kind), with the kind as a compile-time constant.
template <int Candidate = 0, class Body>
XFUSED_INLINE auto with_activation(Activation kind, Body&& body) {
  constexpr Activation candidate = static_cast<Activation>(Candidate);
  if constexpr (candidate != Activation::kTanh) {
    if (kind != candidate) return with_activation<Candidate + 1>(kind, body);
  }
  return body(ActivationConstant<candidate>{});
}

// The compiler drops whichever of the two a kernel does not use.
template <class V>
struct Activated {
  V value;
  V grad;  // the incoming gradient times the derivative
};

template <class V>
struct Sigmoid {
  V value;
  V rest;  // 1 - value, without the cancellation
};

// sigmoid(u), from e = exp(-u).
template <class V>
XFUSED_INLINE Sigmoid<V> sigmoid_from(V e) {
  const V value = reciprocal(e + 1);
  return {value, value < Lane<V>(0.5) ? 1 - value : e * value};
}

template <bool Coarse, class V>
XFUSED_INLINE V exp_of_minus(V z) {
  if constexpr (Coarse) return quick_exp(z * Lane<V>(-kQuickExpUnit<V>));
  else return exp(-z);
}

// z * sigmoid(u), from exp(-u) and z * du/dz.
template <class V>
XFUSED_INLINE Activated<V> self_gated(V z, V grad, V e, V z_slope) {
  const Sigmoid<V> s = sigmoid_from(e);
  return {z * s.value, grad * mul_add(z_slope * s.rest, s.value, s.value)};
}

// The gradient is 0 at the bounds.
template <class V>
XFUSED_INLINE Activated<V> clipped(V z, V grad, Lane<V> low, Lane<V> high) {
  return {at_most(at_least(z, low), high), z <= low ? V{} : z >= high ? V{} : grad};
}

// `Coarse` says that the results will be rounded to 16 bits or fewer.
template <Activation Kind, bool Coarse, class V>
XFUSED_INLINE Activated<V> activate(V z, V grad, [[maybe_unused]] Lane<V> alpha,
                                    [[maybe_unused]] Lane<V> beta) {
  using A = Lane<V>;
  if constexpr (Kind == Activation::kIdentity) {
    return {z, grad};
  } else if constexpr (Kind == Activation::kRelu) {
    return {at_least(z, 0), z <= 0 ? V{} : grad};
  } else if constexpr (Kind == Activation::kSilu) {
    return self_gated(z, grad, exp_of_minus<Coarse>(z), z);
  } else if constexpr (Kind == Activation::kGeluErf) {
    const Normal<V> normal = standard_normal(z);
    return {z * normal.cdf, grad * mul_add(z, normal.density, normal.cdf)};
  } else if constexpr (Kind == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u). The bound is past saturation, and keeps z^3 finite.
    constexpr double linear = 1.59576912160573071176, cubic = 0.044715 * linear;
    constexpr double unit = -kQuickExpUnit<V>;
    const V z2 = z * z, near = at_most(at_least(z, -100), 100);
    return self_gated(z, grad, quick_exp(z * polynomial(z2, unit * linear, unit * cubic)),
                      near * polynomial(near * near, linear, 3 * cubic));
  } else if constexpr (Kind == Activation::kLeakyRelu) {
    return {z > 0 ? z : z * alpha, z > 0 ? grad : grad * alpha};
  } else if constexpr (Kind == Activation::kClip) {
    return clipped(z, grad, alpha, beta);
  } else if constexpr (Kind == Activation::kHardSigmoid) {
    return clipped(z * alpha + beta, grad * alpha, 0, 1);
  } else if constexpr (Kind == Activation::kHardSwish) {
    const Activated<V> gate = clipped(z * alpha + beta, z * alpha, 0, 1);
    return {z * gate.value, grad * (gate.value + gate.grad)};
  } else if constexpr (Kind == Activation::kSwish) {
    return self_gated(z, grad, exp_of_minus<Coarse>(z * alpha), z * alpha);
  } else if constexpr (Kind == Activation::kMish) {
    // tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2). It is 1 well before the bound.
    const V near = at_most(z, 40), e = exp(near), n = e * (e + 2);
    const V gate = n / (n + 2), r = reciprocal(n + 2);
    return {z * gate, grad * mul_add(near * (e * r), (e + 1) * r * 4, gate)};
  } else if constexpr (Kind == Activation::kAbs) {
    return {magnitude(z), z > 0 ? grad : z < 0 ? -grad : grad * 0};
  } else if constexpr (Kind == Activation::kSigmoid) {
    const Sigmoid<V> s = sigmoid_from(exp_of_minus<Coarse>(z));
    return {s.value, grad * (s.value * s.rest)};
  } else if constexpr (Kind == Activation::kSqrt) {
    const V root = square_root(z);
    return {root, grad * A(0.5) / root};
  } else {
    const V value = hyperbolic_tangent<Coarse>(z);
    return {value, grad * mul_add(-value, value, splat<V>(1))};
  }
}

}  // namespace xfused
