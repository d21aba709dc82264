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
    // One permutation puts each element in the high half of its lane.
#if defined(__AVX512BF16__)
    constexpr Vec<uint32_t> lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vec<float>)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(lanes << 16),
                                                      _mm512_castsi256_si512((__m256i)stored));
#elif defined(__AVX2__) && !defined(__AVX512F__)
    constexpr Vec<uint32_t> lanes{0, 1, 2, 3, 4, 5, 6, 7};
    return (Vec<float>)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)stored),
                                           (__m256i)(lanes * 0x02020000 + 0x01008080));
#else
    return bfloat16_to_float<Vec<float>>(zero_extend(stored));
#endif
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

// Whether two vectors of T narrow faster together, into one register, than one at a time.
template <class T>
constexpr bool kNarrowsInPairs = std::is_same_v<T, BFloat16> && kVectorBytes >= 32;

#if defined(__AVX512F__)
XFUSED_INLINE Vec<uint16_t> joined(Stored<Half> low, Stored<Half> high) {
  return (Vec<uint16_t>)_mm512_inserti64x4(_mm512_castsi256_si512((__m256i)low), (__m256i)high, 1);
}
#elif defined(__AVX2__)
XFUSED_INLINE Vec<uint16_t> joined(Stored<Half> low, Stored<Half> high) {
  return (Vec<uint16_t>)_mm256_set_m128i((__m128i)high, (__m128i)low);
}
#endif

// a's elements as bfloat16, then b's.
template <class V>
XFUSED_INLINE Vec<uint16_t> narrow_pair(V a, V b);

#if defined(__AVX2__)
template <>
XFUSED_INLINE Vec<uint16_t> narrow_pair(Vec<float> a, Vec<float> b) {
  using Words = Vec<uint16_t>;
#if defined(__AVX512BF16__)
  const bool ordinary = _kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, kSubnormalClass),
                                            _mm512_fpclass_ps_mask(b, kSubnormalClass));
  const Words rounded = (Words)_mm512_cvtne2ps_pbh(b, a);
#else
  // The low halves decide, in 16-bit lanes, whether the high ones go up. A NaN's might overflow.
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
#if defined(__AVX512F__)
  const bool ordinary = _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q) == 0;
  const __m512i x = _mm512_shuffle_epi8((__m512i)a, _mm512_broadcast_i32x4(order)),
                y = _mm512_shuffle_epi8((__m512i)b, _mm512_broadcast_i32x4(order));
#else
  const bool ordinary = _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)) == 0;
  const __m256i x = _mm256_shuffle_epi8((__m256i)a, _mm256_broadcastsi128_si256(order)),
                y = _mm256_shuffle_epi8((__m256i)b, _mm256_broadcastsi128_si256(order));
#endif
  const Words high = (Words)XFUSED_X86(unpackhi, epi64)(x, y);
  const Words carry = (Words)XFUSED_X86(avg, epu16)(XFUSED_X86(unpacklo, epi64)(x, y),
                                                    (Vec<long long>)((high & 1) | 0x7FFE));
  const auto mixed = (Vec<uint64_t>)(high + (carry >> 15));
  const Words rounded = (Words)shuffle<evens_then_odds>(mixed, mixed);
#endif
  if (__builtin_expect(ordinary, 1)) return rounded;
  return joined(low_halves(float_to_bfloat16(a)), low_halves(float_to_bfloat16(b)));
}
#endif

template <class T>
XFUSED_INLINE std::pair<Stored<T>, Stored<T>> narrow(Vec<Compute<T>> a, Vec<Compute<T>> b) {
  if constexpr (kNarrowsInPairs<T>) {
    const auto both = narrow_pair(a, b);
#if defined(__AVX512F__)
    return {(Stored<T>)_mm512_castsi512_si256((__m512i)both),
            (Stored<T>)_mm512_extracti64x4_epi64((__m512i)both, 1)};
#elif defined(__AVX2__)
    return {(Stored<T>)_mm256_castsi256_si128((__m256i)both),
            (Stored<T>)_mm256_extracti128_si256((__m256i)both, 1)};
#endif
  } else {
    return {narrow<T>(a), narrow<T>(b)};
  }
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
