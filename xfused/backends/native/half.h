// Conversions of the 16-bit floats in integer arithmetic, for hardware with no instruction for
// them. F is float or a vector of floats; the 16 bits sit in the low half of a 32-bit lane.
#pragma once

#include "native/number.h"

namespace xfused {

template <class F>
XFUSED_INLINE F bfloat16_to_float(Bits<F> bits) {
  return bit_cast<F>(bits << 16);
}

// Rounds to nearest, ties to even.
template <class F>
XFUSED_INLINE Bits<F> float_to_bfloat16(F value) {
  const Bits<F> bits = bit_cast<Bits<F>>(value);
  const Bits<F> rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return value == value ? rounded : splat<Bits<F>>(0x7FC0);
}

template <class F>
XFUSED_INLINE F half_to_float(Bits<F> bits) {
  using U = Bits<F>;
  const U magnitude = (bits & 0x7FFF) << 13;
  const U normal = magnitude + (112u << 23);
  // A subnormal is its mantissa attached to 2^-14, less that 2^-14.
  const U subnormal = bit_cast<U>(bit_cast<F>(normal + (1u << 23)) - 0x1p-14f);
  const U finite = magnitude < (1u << 23) ? subnormal : normal;
  const U widened = magnitude >= (31u << 23) ? (magnitude | 0x7F800000) : finite;
  return bit_cast<F>(widened | ((bits & 0x8000) << 16));
}

// Rounds to nearest, ties to even.
template <class F>
XFUSED_INLINE Bits<F> float_to_half(F value) {
  using U = Bits<F>;
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7FFFFFFF;
  const U normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as half's subnormals are, so the addition does the rounding.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - (126u << 23);
  const U finite = magnitude < (113u << 23) ? subnormal : normal;
  const U special = magnitude > 0x7F800000 ? splat<U>(0x7E00) : splat<U>(0x7C00);
  return (magnitude >= (143u << 23) ? special : finite) | ((bits >> 16) & 0x8000);
}

}  // namespace xfused
