// The rotation and the kernel arguments of the rotary ops, for CPU and CUDA.
#pragma once

#include "native/kernel.h"
#include "native/sincos.h"

namespace xfused {

// Two elements that rotate together: neighbours, or half the rotated width apart.
template <class V>
struct Pair {
  V first, second;
};

// Tables may give the two elements of a pair different columns, so each has its own factors.
template <class V>
struct Rotation {
  Pair<V> cos, sin;

  static XFUSED_INLINE Rotation by(SinCos<V> angle) {
    return {{angle.cos, angle.cos}, {angle.sin, angle.sin}};
  }

  // The gradient's matrix. Each element takes its partner's sine, which is more than a sign flip.
  XFUSED_INLINE Rotation transposed() const { return {cos, {-sin.second, -sin.first}}; }

  // Of a pair that is first multiplied by `weight`.
  XFUSED_INLINE Rotation after(Pair<V> weight) const {
    return {{cos.first * weight.first, cos.second * weight.second},
            {sin.first * weight.second, sin.second * weight.first}};
  }

  XFUSED_INLINE Pair<V> operator()(Pair<V> x) const {
    return {mul_add(x.first, cos.first, -(x.second * sin.first)),
            mul_add(x.second, cos.second, x.first * sin.second)};
  }
};

// Where a token's angles come from: the tables if present, else position * base^(-pair / pairs).
struct Angles {
  View<3> cos, sin;   // [batch, position, column]
  View<2> positions;  // [batch, token]; if absent, the token's index
  int64_t pairs;
  bool interleaved;
  double base;

  explicit Angles(Arguments& in)
      : cos(in.view<3>()),
        sin(in.view<3>()),
        positions(in.view<2>()),
        pairs(in.integer()),
        interleaved(in.flag()),
        base(in.real()) {}

  XFUSED_INLINE bool column_per_pair() const { return cos.shape[2] == pairs; }

  XFUSED_INLINE int64_t position(int64_t batch, int64_t token) const {
    return positions ? load_index(positions.data, positions.dtype, positions.offset(batch, token))
                     : token;
  }
};

struct RopeArgs {
  static constexpr int kInputs = 3;

  View<4> x[kInputs], y[kInputs];  // [batch, token, head, column]; absent ones have no heads
  bool transposed;
  Angles angles;

  explicit RopeArgs(Arguments& in)
      : x{in.view<4>(), in.view<4>(), in.view<4>()},
        y{in.view<4>(), in.view<4>(), in.view<4>()},
        transposed(in.flag()),
        angles(in) {}

  XFUSED_INLINE int64_t batches() const { return x[0].shape[0]; }
  XFUSED_INLINE int64_t tokens() const { return x[0].shape[1]; }
  XFUSED_INLINE int64_t head_dim() const { return x[0].shape[3]; }
};

struct RotaryTableArgs {
  enum { kCos, kSin, kPosition };

  Rows<3> rows;
  View<1> frequencies;  // float64; if absent, base^(-pair / pairs)
  bool interleaved;
  double base;
  double gain;

  explicit RotaryTableArgs(Arguments& in)
      : rows(in.rows<3>()),
        frequencies(in.view<1>()),
        interleaved(in.flag()),
        base(in.real()),
        gain(in.real()) {}

  XFUSED_INLINE int64_t position(const Rows<3>::Offsets& at) const {
    return load_index(rows.data[kPosition], rows.dtype[kPosition], at.of[kPosition]);
  }
};

}  // namespace xfused
