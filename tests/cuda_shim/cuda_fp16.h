#pragma once

#include "native/half.h"

struct __half {
  uint16_t bits;
};
inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half value) { return value.bits; }
inline float __half2float(__half value) { return xfused::half_to_float<float>(value.bits); }
inline __half __float2half_rn(float value) { return {uint16_t(xfused::float_to_half(value))}; }
