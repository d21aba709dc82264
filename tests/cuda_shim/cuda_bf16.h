#pragma once

#include "native/half.h"

struct __nv_bfloat16 {
  uint16_t bits;
};
inline __nv_bfloat16 __ushort_as_bfloat16(uint16_t bits) { return {bits}; }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
inline float __bfloat162float(__nv_bfloat16 value) {
  return xfused::bfloat16_to_float<float>(value.bits);
}
inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  return {uint16_t(xfused::float_to_bfloat16(value))};
}
