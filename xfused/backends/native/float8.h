// float8_e4m3fn, as a KV cache stores it: value / scale, saturated.
#pragma once

#include "native/half.h"
#include "native/kernel.h"

namespace xfused {

struct Float8 {
  uint8_t bits;
};
template <>
inline constexpr DType kDTypeOf<Float8> = DType::kFloat8;

// Rounds to nearest, ties to even. Anything past 448, infinity included, becomes 448.
// F is float or a vector of floats.
template <class F>
XFUSED_INLINE Bits<F> float_to_float8(F value) {
  using U = Bits<F>;
  constexpr uint32_t largest = 0x43E00000;
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7FFFFFFF;
  const U bounded = magnitude > largest ? splat<U>(largest) : magnitude;
  const U normal = (bounded - (120u << 23) + 0x7FFFF + ((bounded >> 20) & 1)) >> 20;
  // Floats near 2^14 are 2^-9 apart, as the subnormals are, so the addition does the rounding.
  const U subnormal = bit_cast<U>(bit_cast<F>(bounded) + 0x1p14f) - (141u << 23);
  const U finite = bounded < (121u << 23) ? subnormal : normal;
  return (magnitude > 0x7F800000 ? splat<U>(0x7F) : finite) | ((bits >> 24) & 0x80);
}

template <class A>
XFUSED_INLINE Float8 quantize(A value, A scale) {
  return {static_cast<uint8_t>(float_to_float8(static_cast<float>(value / scale)))};
}

struct Scale {
  View<1> per_head;  // of any floating type; if absent, `constant`
  double constant;

  Scale() = default;
  explicit Scale(Arguments& in) : per_head(in.view<1>()), constant(in.real()) {}

  template <class A>
  XFUSED_INLINE A of(int64_t head) const {
    switch (per_head.dtype) {
      case DType::kAbsent:
        return static_cast<A>(constant);
      case DType::kFloat16:
        return half_to_float<float>(*per_head.at<uint16_t>(head));
      case DType::kBFloat16:
        return bfloat16_to_float<float>(*per_head.at<uint16_t>(head));
      case DType::kFloat32:
        return *per_head.at<float>(head);
      default:
        return static_cast<A>(*per_head.at<double>(head));
    }
  }
};

}  // namespace xfused
