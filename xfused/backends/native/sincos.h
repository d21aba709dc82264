// Sine and cosine of an angle that is already split into whole quarter turns and a remainder.
// Include the backend's header first: it supplies mul_add.
#pragma once

#include "native/number.h"

namespace xfused {

constexpr double kQuarterTurn = 1.57079632679489661923;

// Adding this rounds a double below 2^51 to a whole number, which lands in the low mantissa bits.
constexpr double kRoundToWhole = 0x1.8p52;

template <class V>
struct SinCos {
  V sin, cos;
};

// 1 - x2 / ((n+1)(n+2)) * (1 - x2 / ((n+3)(n+4)) * (...)): Taylor's series for cos x (n = 0) and
// sin(x) / x (n = 1).
template <int N, int Last, class V>
XFUSED_INLINE V taylor_tail(V x2) {
  if constexpr (N >= Last) {
    return splat<V>(1);
  } else {
    constexpr Lane<V> ratio = -1.0 / ((N + 1) * (N + 2));
    return mul_add(x2 * ratio, taylor_tail<N + 2, Last>(x2), splat<V>(1));
  }
}

// For |remainder| <= pi/4, the first term dropped is below 2e-9 in float and 5e-17 in double.
template <class V>
XFUSED_INLINE SinCos<V> sin_cos(Bits<V> quarter_turns, V remainder) {
  constexpr int last = sizeof(Lane<V>) == 4 ? 9 : 15;
  const V x2 = remainder * remainder;
  const V s = remainder * taylor_tail<1, last>(x2);
  const V c = taylor_tail<0, last>(x2);
  const V sine = (quarter_turns & 1) != 0 ? c : s;
  const V cosine = (quarter_turns & 1) != 0 ? s : c;
  return {(quarter_turns & 2) != 0 ? -sine : sine,
          ((quarter_turns + 1) & 2) != 0 ? -cosine : cosine};
}

}  // namespace xfused
