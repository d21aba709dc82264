// Converts a pack for a float8 cache.
#pragma once

#include "cuda/pack.cuh"
#include "native/float8.h"

namespace xfused {

template <class T, int N>
XFUSED_DEVICE Pack<Float8, N> quantize_pack(const Pack<T, N>& pack, Compute<T> scale) {
  Pack<Float8, N> codes;
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) codes[i] = quantize(widen(pack[i]), scale);
  return codes;
}

}  // namespace xfused
