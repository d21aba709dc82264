// Conversion between elements as they are stored and the vector that arithmetic is done in.
#pragma once

#include "cpu/vec.h"
#include "native/half.h"

namespace xfused {

// The bits of as many T as Vec<Compute<T>> has lanes.
template <class T>
using Stored = Vector<Word<T>, kLanes<Compute<T>>>;

XFUSED_INLINE Vec<uint32_t> zero_extend(Stored<Half> words) {
#if defined(__AVX512F__)
  return (Vec<uint32_t>)_mm512_cvtepu16_epi32((__m256i)words);
#elif defined(__AVX2__)
  return (Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)words);
#else
  return __builtin_convertvector(words, Vec<uint32_t>);
#endif
}

// Every lane must already fit in 16 bits.
XFUSED_INLINE Stored<Half> low_halves(Vec<uint32_t> lanes) {
#if defined(__AVX512F__)
  return (Stored<Half>)_mm512_cvtepi32_epi16((__m512i)lanes);
#elif defined(__AVX2__)
  return (Stored<Half>)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)lanes),
                                        _mm256_extracti128_si256((__m256i)lanes, 1));
#else
  return __builtin_convertvector(lanes, Stored<Half>);
#endif
}

template <class T>
XFUSED_INLINE Vec<Compute<T>> widen(Stored<T> stored) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bfloat16_to_float<Vec<float>>(zero_extend(stored));
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)stored);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)stored);
#elif defined(__aarch64__)
    return vcvt_f32_f16(bit_cast<float16x4_t>(stored));
#else
    return half_to_float<Vec<float>>(zero_extend(stored));
#endif
  } else {
    return bit_cast<Vec<T>>(stored);
  }
}

constexpr int kSubnormalClass = 0x20;

// Rounds to nearest, ties to even.
template <class T>
XFUSED_INLINE Stored<T> narrow(Vec<Compute<T>> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512BF16__)
    // The instruction flushes subnormals to zero, so a vector that has one goes the long way.
    if (__builtin_expect(_mm512_fpclass_ps_mask(value, kSubnormalClass) == 0, 1)) {
      return (Stored<T>)_mm512_cvtneps_pbh(value);
    }
#endif
    return low_halves(float_to_bfloat16(value));
  } else if constexpr (std::is_same_v<T, Half>) {
#if defined(__AVX512F__)
    return (Stored<T>)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
    return (Stored<T>)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__aarch64__)
    return bit_cast<Stored<T>>(vcvt_f16_f32(value));
#else
    return low_halves(float_to_half(value));
#endif
  } else {
    return bit_cast<Stored<T>>(value);
  }
}

// Narrows two vectors, which for bfloat16 is cheaper than narrowing each.
template <class T>
XFUSED_INLINE std::pair<Stored<T>, Stored<T>> narrow(Vec<Compute<T>> a, Vec<Compute<T>> b) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    __m512i both = (__m512i)_mm512_cvtne2ps_pbh(b, a);
    if (__builtin_expect(!_kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, kSubnormalClass),
                                              _mm512_fpclass_ps_mask(b, kSubnormalClass)),
                         0)) {
      both = _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)low_halves(float_to_bfloat16(a))),
                                (__m256i)low_halves(float_to_bfloat16(b)), 1);
    }
    return {(Stored<T>)_mm512_castsi512_si256(both), (Stored<T>)_mm512_extracti64x4_epi64(both, 1)};
  }
#endif
  return {narrow<T>(a), narrow<T>(b)};
}

// One element, for the paths that are too rare to vectorise.
template <class T>
XFUSED_INLINE Compute<T> widen_one(const T* element) {
  Word<T> bits;
  memcpy(&bits, element, sizeof(bits));
  if constexpr (std::is_same_v<T, BFloat16>) return bfloat16_to_float<float>(bits);
  else if constexpr (std::is_same_v<T, Half>) return half_to_float<float>(bits);
  else return bit_cast<T>(bits);
}

}  // namespace xfused
