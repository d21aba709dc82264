// Element types, and the scalar forms of the helpers that shared formulas are written with.
// A formula is a template over V: float or double on CUDA, a SIMD vector of them on CPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "native/abi.h"

#ifdef __CUDACC__
#define XFUSED_INLINE __host__ __device__ __forceinline__
#define XFUSED_UNROLL _Pragma("unroll")
#define XFUSED_ROLLED _Pragma("unroll 1")
#else
#define XFUSED_INLINE inline __attribute__((always_inline))
#define XFUSED_UNROLL _Pragma("GCC unroll 16")
#define XFUSED_ROLLED
#endif

namespace xfused {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
constexpr DType kDTypeOf = DType::kAbsent;
#define XFUSED_DTYPE(T, code) \
  template <>                 \
  inline constexpr DType kDTypeOf<T> = DType::code
XFUSED_DTYPE(bool, kBool);
XFUSED_DTYPE(uint8_t, kUInt8);
XFUSED_DTYPE(int8_t, kInt8);
XFUSED_DTYPE(int16_t, kInt16);
XFUSED_DTYPE(int32_t, kInt32);
XFUSED_DTYPE(int64_t, kInt64);
XFUSED_DTYPE(Half, kFloat16);
XFUSED_DTYPE(BFloat16, kBFloat16);
XFUSED_DTYPE(float, kFloat32);
XFUSED_DTYPE(double, kFloat64);
#undef XFUSED_DTYPE

// The type that arithmetic on T is done in.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The unsigned integer as wide as T, for kernels that only move data.
template <class T>
using Word =
    std::conditional_t<sizeof(T) == 1, uint8_t,
                       std::conditional_t<sizeof(T) == 2, uint16_t,
                                          std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

// cpu/vec.h specialises this for its vectors.
template <class V>
struct Traits {
  using Lane = V;
  using Bits = Word<V>;
};
template <class V>
using Lane = typename Traits<V>::Lane;
template <class V>
using Bits = typename Traits<V>::Bits;

template <class To, class From>
XFUSED_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Subtracting zero fills every lane and, unlike adding it, keeps the sign of -0.
template <class V>
XFUSED_INLINE V splat(Lane<V> value) {
  return value - V{};
}

// Calls body(T{}) for the floating type T that dtype names.
template <class Body>
XFUSED_INLINE auto with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    default:
      return body(double{});
  }
}

// Turns a run-time flag into a template argument on the host.
template <class Body>
void with_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <class T>
XFUSED_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

XFUSED_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace xfused
