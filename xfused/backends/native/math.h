// Elementary functions of float, double, or a SIMD vector of either. All propagate NaN.
// Include the backend's header first: it supplies mul_add and the intrinsics.
#pragma once

#include <limits>

#include "native/number.h"

namespace xfused {

template <class V>
constexpr bool kIsScalar = std::is_floating_point_v<V>;
template <class V>
constexpr bool kIsSingle = std::is_same_v<Lane<V>, float>;

// max(x, bound), and x if either is NaN.
template <class V>
XFUSED_INLINE V at_least(V x, Lane<V> bound) {
#ifdef XFUSED_X86
  if constexpr (kIsSingle<V> && !kIsScalar<V>) return XFUSED_X86(max, ps)(splat<V>(bound), x);
#endif
  return x < bound ? splat<V>(bound) : x;
}

// min(x, bound), and x if either is NaN.
template <class V>
XFUSED_INLINE V at_most(V x, Lane<V> bound) {
#ifdef XFUSED_X86
  if constexpr (kIsSingle<V> && !kIsScalar<V>) return XFUSED_X86(min, ps)(splat<V>(bound), x);
#endif
  return x > bound ? splat<V>(bound) : x;
}

// first + x * (rest[0] + x * (rest[1] + ...))
template <class V, class... Rest>
XFUSED_INLINE V polynomial(V x, double first, Rest... rest) {
  const V constant = splat<V>(static_cast<Lane<V>>(first));
  if constexpr (sizeof...(Rest) == 0) return constant;
  else return mul_add(polynomial(x, rest...), x, constant);
}

namespace detail {

// Adding this rounds to a whole number, which lands in the low mantissa bits.
template <class V>
constexpr Lane<V> kRounder = kIsSingle<V> ? 0x1.8p23 : 0x1.8p52;

// x * 2^n for whole n, rounded once even if the result is subnormal.
template <class V>
XFUSED_INLINE V times_power_of_two(V x, V n) {
#if defined(__AVX512F__)
  if constexpr (kIsSingle<V>) return _mm512_scalef_ps(x, n);
  else return _mm512_scalef_pd(x, n);
#else
  using Limits = std::numeric_limits<Lane<V>>;
  constexpr Lane<V> biased = kRounder<V> + (Limits::max_exponent - 1);
  const V first = mul_add(n, splat<V>(0.5), splat<V>(biased));
  const V second = n - (first - biased) + biased;
  return x * bit_cast<V>(bit_cast<Bits<V>>(first) << (Limits::digits - 1)) *
         bit_cast<V>(bit_cast<Bits<V>>(second) << (Limits::digits - 1));
#endif
}

// e^r for |r| <= ln(2) / 2: a minimax fit in float, Taylor's series in double.
template <class V>
XFUSED_INLINE V exp_near_zero(V r) {
  if constexpr (kIsSingle<V>) {
    return polynomial(r, 1, 1, 0.49999994, 0.166665196, 0.0416683927, 0.00836875848, 0.00138145254);
  } else {
    return polynomial(r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                      1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  }
}

}  // namespace detail

// exp for x that is at most 0, or NaN. It saves one clamp.
template <class V>
XFUSED_INLINE V exp_of_nonpositive(V x) {
  if constexpr (kIsScalar<V>) {
    return std::exp(x);
  } else {
    // ln 2 in two parts; the first is short enough that its product with n is exact.
    constexpr Lane<V> high = kIsSingle<V> ? 0x1.62e4p-1 : 0x1.62e42fee00000p-1;
    constexpr Lane<V> low = kIsSingle<V> ? 1.42860682030941723e-6 : 1.90821492927058770e-10;
    constexpr Lane<V> rounder = detail::kRounder<V>;
    x = at_least(x, kIsSingle<V> ? -105 : -746);
    const V n = mul_add(x, splat<V>(1.44269504088896340736), splat<V>(rounder)) - rounder;
    const V r = mul_add(n, splat<V>(-low), mul_add(n, splat<V>(-high), x));
    return detail::times_power_of_two(detail::exp_near_zero(r), n);
  }
}

// Within 2 ulp, subnormal results included. It is 0 at -inf and overflows to inf.
template <class V>
XFUSED_INLINE V exp(V x) {
  if constexpr (kIsScalar<V>) return std::exp(x);
  else return exp_of_nonpositive(at_most(x, kIsSingle<V> ? 89 : 710));
}

// quick_exp(x * kQuickExpUnit<V>) is e^x. In float the unit makes it a power of 2, which takes half
// the work of exp. The product's rounding costs about |x| ulp, so it suits an argument that has
// been rounded anyway, or a result that will be rounded to 16 bits.
template <class V>
constexpr double kQuickExpUnit = kIsSingle<V> ? 1.44269504088896340736 : 1;

// A subnormal result may become 0, unless `NonPositive` promises that x is at most 0, or NaN.
template <bool NonPositive = false, class V>
XFUSED_INLINE V quick_exp(V x) {
  if constexpr (!kIsSingle<V>) {
    return exp(x);
  } else if constexpr (kIsScalar<V>) {
#ifdef __CUDA_ARCH__
    if constexpr (!NonPositive) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
    return exp2f(x);
  } else {
    const auto of_fraction = [](V fraction, double scale) __attribute__((always_inline)) {
      return polynomial(fraction, scale, scale * 0.693151295, scale * 0.240164444,
                        scale * 0.0557999313, scale * 0.00901700463, scale * 0.00186714204);
    };
#if defined(__AVX512F__)
    // The fraction of an infinity is 0, and scaling rounds its exponent down by itself.
    return _mm512_scalef_ps(
        of_fraction(_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC), 1), x);
#else
    // The power of 2 is made from its bits, which give 0 and infinity at the two ends.
    constexpr int lift = NonPositive ? 32 : 0;
    x = at_least(NonPositive ? x : at_most(x, 128), -127 - lift);
#if defined(__AVX2__)
    const V n = _mm256_floor_ps(x);
#else
    const V nearest = x + detail::kRounder<V> - detail::kRounder<V>,
            n = nearest > x ? nearest - 1 : nearest;
#endif
    const V power = bit_cast<V>(bit_cast<Bits<V>>(n + (detail::kRounder<V> + (127 + lift))) << 23);
    return of_fraction(x - n, 1. / (int64_t{1} << lift)) * power;
#endif
  }
}

template <class V>
XFUSED_INLINE V magnitude(V x) {
  return bit_cast<V>(bit_cast<Bits<V>>(x) & (~Word<Lane<V>>{0} >> 1));
}

template <class V>
XFUSED_INLINE V square_root(V x) {
  if constexpr (kIsScalar<V>) {
    return std::sqrt(x);
  } else {
#ifdef XFUSED_X86
    if constexpr (kIsSingle<V>) return XFUSED_X86(sqrt, ps)(x);
    else return XFUSED_X86(sqrt, pd)(x);
#else
    for (unsigned lane = 0; lane < sizeof(V) / sizeof(x[0]); ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
#endif
  }
}

// 1 / x for x >= 1. A GPU's exact division costs several times as much as this, which is 1 ulp off.
template <class V>
XFUSED_INLINE V reciprocal(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (kIsSingle<V>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / x;
}

namespace detail {

// tanh(size) as m / (m + 2), with m = e^(2 size) - 1. It is 1 well before the bound.
template <class V>
XFUSED_INLINE V coarse_tanh(V size) {
  constexpr float biased = kRounder<V> + 127;
  const V t = at_most(size, 10) * float(2 * kQuickExpUnit<V>), rounded = t + biased;
  const V fraction = t - (rounded - biased), power = bit_cast<V>(bit_cast<Bits<V>>(rounded) << 23);
  const V growth = fraction * polynomial(fraction, 0.693147182, 0.240226507, 0.0555035695,
                                         0.00961808302, 0.00133908633, 0.000154531634);
  const V m = mul_add(power, growth, power - 1);
#ifdef __CUDA_ARCH__
  return m * reciprocal(m + 2);
#else
  return m / (m + 2);
#endif
}

template <class V>
XFUSED_INLINE V fine_tanh(V size) {
  const V x2 = size * size;
  V series;
  if constexpr (kIsSingle<V>) {
    series = polynomial(x2, -0.333332954, 0.133323446, -0.0538798024, 0.0214866566, -0.00794610485,
                        0.00230136332, -0.000358451605);
  } else {
    series = polynomial(x2, -0.3333333333333333, 0.13333333333333042, -0.05396825396789699,
                        0.021869488519008305, -0.008863235103240878, 0.0035921217511549622,
                        -0.0014557754120478055, 0.0005896606577757043, -0.0002375906496055562,
                        9.257116129556769e-05, -3.12011014257974e-05, 6.485163482793113e-06);
  }
  const V small = mul_add(size * x2, series, size);
  const V large = 1 - 2 * reciprocal(exp(size + size) + 1);
  return size < Lane<V>(kIsSingle<V> ? 1 : 0.625) ? small : large;
}

}  // namespace detail

// Within 3 ulp. `Coarse`, for float only, trades about one more for speed.
template <bool Coarse, class V>
XFUSED_INLINE V hyperbolic_tangent(V x) {
  const V size = magnitude(x);
  V value;
  if constexpr (Coarse) value = detail::coarse_tanh(size);
  else value = detail::fine_tanh(size);
  return bit_cast<V>(bit_cast<Bits<V>>(value) | (bit_cast<Bits<V>>(x) ^ bit_cast<Bits<V>>(size)));
}

}  // namespace xfused
