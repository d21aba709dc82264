// Stores a row in a float8 cache.
#pragma once

#include "cpu/span.h"
#include "native/float8.h"

namespace xfused {

template <class T>
XFUSED_INLINE void quantize_span(Span<const T> from, Span<Float8> to, int64_t width,
                                 Compute<T> scale) {
  if constexpr (std::is_same_v<T, double>) {
    for (int64_t i = 0; i < width; ++i) {
      to.data[i * to.step] = quantize(from.data[i * from.step], scale);
    }
  } else {
    using Bytes = Vector<uint8_t, kLanes<float>>;
    for_each_vector<float>(width, from.step == 1 && to.step == 1, [&](auto lanes) XFUSED_LAMBDA {
      const Vec<uint32_t> codes = float_to_float8(load(from, lanes) / scale);
#if defined(__AVX512F__)
      store_stored(to, lanes, (Bytes)_mm512_cvtepi32_epi8((__m512i)codes));
#else
      store_stored(to, lanes, __builtin_convertvector(low_halves(codes), Bytes));
#endif
    });
  }
}

}  // namespace xfused
