// The SIMD vector type, on the compiler's vector extensions. Every kernel is compiled once per
// instruction set into a library of its own, so the width is a compile-time constant.
#pragma once

#include <utility>

#include "native/number.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// On a lambda in a hot loop.
#define XFUSED_LAMBDA __attribute__((always_inline))

// Picks the x86 intrinsic for the vectors' width.
#if defined(__AVX512F__)
#define XFUSED_X86(name, suffix) _mm512_##name##_##suffix
#elif defined(__AVX2__)
#define XFUSED_X86(name, suffix) _mm256_##name##_##suffix
#endif

namespace xfused {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N>
using Vector = typename VectorType<T, N>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// One register of T.
template <class T>
using Vec = Vector<T, kLanes<T>>;

#define XFUSED_VECTOR_TRAITS(T) \
  template <>                   \
  struct Traits<Vec<T>> {       \
    using Lane = T;             \
    using Bits = Vec<Word<T>>;  \
  }
XFUSED_VECTOR_TRAITS(float);
XFUSED_VECTOR_TRAITS(double);
XFUSED_VECTOR_TRAITS(int32_t);
XFUSED_VECTOR_TRAITS(int64_t);
XFUSED_VECTOR_TRAITS(uint32_t);
XFUSED_VECTOR_TRAITS(uint64_t);
#undef XFUSED_VECTOR_TRAITS

// a * b + c. The compiler may not fuse on its own, or a result could depend on which copy of a
// loop body produced it.
template <class V>
XFUSED_INLINE V mul_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<Lane<V>, float>;
#if defined(__AVX512F__)
  if constexpr (single) return _mm512_fmadd_ps(a, b, c);
  else return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_fmadd_ps(a, b, c);
  else return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (single) return vfmaq_f32(c, a, b);
  else return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

template <int (*Source)(int lane, int lanes), class V, int... I>
XFUSED_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, Bits<V>{Source(I, sizeof...(I))...});
#endif
}

// Lane i of the result is lane Source(i, lanes) of a followed by b.
template <int (*Source)(int lane, int lanes), class V>
XFUSED_INLINE V shuffle(V a, V b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes<Lane<V>>>{});
}

constexpr int even_lanes(int lane, int) { return 2 * lane; }
constexpr int odd_lanes(int lane, int) { return 2 * lane + 1; }
constexpr int evens_then_odds(int lane, int lanes) { return 2 * lane % lanes + 2 * lane / lanes; }
constexpr int zip_low(int lane, int lanes) { return lane / 2 + lane % 2 * lanes; }
constexpr int zip_high(int lane, int lanes) { return zip_low(lane, lanes) + lanes / 2; }

}  // namespace xfused
