// The arguments and the formula of the elementwise ops and gated activations, for CPU and CUDA.
// Include the backend's header first.
#pragma once

#include "native/activation.h"
#include "native/kernel.h"

#define XFUSED_EACH(i, count) \
  XFUSED_UNROLL               \
  for (int i = 0; i < (count); ++i)

namespace xfused::pointwise {

// Keep in step with OPERATORS in planners/elementwise.py. kGate is activation(x) * y, and kUnary
// has no y.
enum class Operator : int32_t { kAdd, kSub, kMul, kDiv, kGate, kUnary };

template <class T>
constexpr bool kIsQuantized = sizeof(T) == 1;
template <class T>
constexpr bool kIsExact = std::is_integral_v<T> && !kIsQuantized<T>;

template <class T>
constexpr bool kIsCoarse = sizeof(T) <= 2;

// The type that the formula works in.
template <class T>
using Working = std::conditional_t<kIsExact<T>, T, Compute<T>>;

// Calls body(Element{}) for the dtype of an operand of a kernel for T.
template <class T, class Body>
XFUSED_INLINE void with_operand_type([[maybe_unused]] DType dtype, Body&& body) {
  if constexpr (kIsQuantized<T>) body(T{});
  else if constexpr (kIsExact<T>) dtype == DType::kInt32 ? body(int32_t{}) : body(int64_t{});
  else with_float_type(dtype, body);
}

// Rounds to even and saturates, leaving the result in the low byte. NaN gives 0.
template <class T, class V>
XFUSED_INLINE Bits<V> quantize(V value) {
  using Limits = std::numeric_limits<T>;
  const V bounded = at_most(at_least(value == value ? value : V{}, Limits::min()), Limits::max());
  return bit_cast<Bits<V>>(bounded + detail::kRounder<V>);
}

// Values that take the formula's run-time branches together: vectors on CPU, scalars on CUDA.
template <class V, int N>
struct Batch {
  V values[N];

  XFUSED_INLINE V& operator[](int i) { return values[i]; }
  XFUSED_INLINE const V& operator[](int i) const { return values[i]; }
};

// Leaves the activation's values in z and, if `Backward`, the gradient of z in grad.
template <Activation Kind, bool Backward, bool Coarse, class V, int N>
XFUSED_INLINE void activate_batch(Batch<V, N>& z, Batch<V, N>& grad, Lane<V> alpha, Lane<V> beta) {
  XFUSED_EACH(i, N) {
    const Activated<V> result = activate<Kind, Coarse>(z[i], Backward ? grad[i] : V{}, alpha, beta);
    z[i] = result.value;
    if constexpr (Backward) grad[i] = result.grad;
  }
}

// Toward zero. The overflowing quotient wraps, and a zero divisor gives -1.
template <class I>
XFUSED_INLINE I exact_quotient(I x, I y) {
  return y == 0 ? -1 : y == -1 ? static_cast<I>(0 - static_cast<Word<I>>(x)) : x / y;
}

// Its methods take `activation(z, grad)`, which does what activate_batch does.
template <class A>
struct Formula {
  Operator op;
  Activation kind;
  A number;  // stands in for an absent y
  A alpha, beta, scale_x, scale_y, scale_out, output_scale;
  bool scaled;

  explicit Formula(Arguments& in)
      : op(static_cast<Operator>(in.integer())), kind(static_cast<Activation>(in.integer())) {
    for (A* value : {&number, &alpha, &beta, &scale_x, &scale_y, &scale_out, &output_scale}) {
      if constexpr (std::is_integral_v<A>) *value = static_cast<A>(in.integer());
      else *value = static_cast<A>(in.real());
    }
    scaled = scale_x != 1 || scale_y != 1 || scale_out != 1;
  }

  template <class V, int N>
  XFUSED_INLINE Batch<V, N> exact(Batch<V, N> x, const Batch<V, N>& y) const {
    XFUSED_EACH(i, N) {
      const auto a = bit_cast<Bits<V>>(x[i]), b = bit_cast<Bits<V>>(y[i]);  // unsigned wraps
      if (op != Operator::kDiv) {
        x[i] = bit_cast<V>(op == Operator::kAdd ? a + b : op == Operator::kSub ? a - b : a * b);
      } else if constexpr (std::is_integral_v<V>) {
        x[i] = exact_quotient(x[i], y[i]);
      } else {
        for (unsigned lane = 0; lane < sizeof(V) / sizeof(A); ++lane) {
          x[i][lane] = exact_quotient<A>(x[i][lane], y[i][lane]);
        }
      }
    }
    return x;
  }

  // What the activation takes. Leaves x and y divided by their scales: multiplying by reciprocals
  // would move quantised results off their ties.
  template <class V, int N>
  XFUSED_INLINE Batch<V, N> combined(Batch<V, N>& x, Batch<V, N>& y) const {
    if (op >= Operator::kGate) return x;
    if (scaled) {
      XFUSED_EACH(i, N) x[i] /= scale_x, y[i] /= scale_y;
    }
    Batch<V, N> z;
    if (op == Operator::kAdd) {
      XFUSED_EACH(i, N) z[i] = x[i] + y[i];
    } else if (op == Operator::kSub) {
      XFUSED_EACH(i, N) z[i] = x[i] - y[i];
    } else if (op == Operator::kMul) {
      XFUSED_EACH(i, N) z[i] = x[i] * y[i];
    } else {
      XFUSED_EACH(i, N) z[i] = x[i] / y[i];
    }
    if (scaled) {
      XFUSED_EACH(i, N) z[i] *= scale_out;
    }
    return z;
  }

  // The step after the activation, which is its own transpose.
  template <class V, int N>
  XFUSED_INLINE Batch<V, N> weighted(Batch<V, N> z, const Batch<V, N>& y) const {
    if (op == Operator::kGate) {
      XFUSED_EACH(i, N) z[i] *= y[i];
    } else if (output_scale != 1) {
      XFUSED_EACH(i, N) z[i] *= output_scale;
    }
    return z;
  }

  template <class V, int N, class Activate>
  XFUSED_INLINE Batch<V, N> forward(Batch<V, N> x, Batch<V, N> y, Activate&& activation) const {
    if constexpr (std::is_integral_v<A>) {
      return exact(x, y);
    } else {
      Batch<V, N> z = combined(x, y);
      activation(z, z);
      return weighted(z, y);
    }
  }

  // Replaces x and y with their gradients.
  template <class V, int N, class Activate>
  XFUSED_INLINE void backward(const Batch<V, N>& grad, Batch<V, N>& x, Batch<V, N>& y,
                              Activate&& activation) const {
    Batch<V, N> z = combined(x, y), dz = weighted(grad, y);
    activation(z, dz);
    if (op >= Operator::kGate) {
      XFUSED_EACH(i, N) x[i] = dz[i], y[i] = grad[i] * z[i];
      return;
    }
    if (scaled) {
      XFUSED_EACH(i, N) dz[i] *= scale_out;
    }
    if (op == Operator::kAdd) {
      XFUSED_EACH(i, N) x[i] = y[i] = dz[i];
    } else if (op == Operator::kSub) {
      XFUSED_EACH(i, N) x[i] = dz[i], y[i] = -dz[i];
    } else if (op == Operator::kMul) {
      XFUSED_EACH(i, N) {
        const V dy = dz[i] * x[i];
        x[i] = dz[i] * y[i], y[i] = dy;
      }
    } else {
      XFUSED_EACH(i, N) {
        const V dx = dz[i] / y[i];
        y[i] = -dx * (x[i] / y[i]), x[i] = dx;
      }
    }
    if (scaled) {
      XFUSED_EACH(i, N) x[i] /= scale_x, y[i] /= scale_y;
    }
  }
};

// Tensors, in the order that the planner gives them. The first is the result or its gradient.
enum ElementwiseTensor { kResult, kX, kY, kDx, kDy, kSums };

template <class A>
struct ElementwiseArgs {
  Rows<3> rows;
  Formula<A> formula;

  explicit ElementwiseArgs(Arguments& in) : rows(in.rows<3>()), formula(in) {}
};

// A block of rows and columns that one worker handles.
struct Tile {
  int64_t first_row, rows, first_column, columns;
  int64_t split;  // which partial sum it gives
};

// A launch may sum the gradient of one broadcast operand. The rows that share a sum are adjacent:
// a group. Each tile sums its share, in an order that the planner fixes, and if several tiles
// share a sum then `sum_runs` adds them up.
template <class A>
struct ElementwiseGradArgs {
  Rows<6> rows;
  Formula<A> formula;
  bool sums_x;  // otherwise, if there are sums, they are y's
  int64_t group_rows, tile_rows, tile_columns, split_stride;

  explicit ElementwiseGradArgs(Arguments& in)
      : rows(in.rows<6>()),
        formula(in),
        sums_x(in.flag()),
        group_rows(in.integer()),
        tile_rows(in.integer()),
        tile_columns(in.integer()),
        split_stride(in.integer()),
        across_(ceil_div(rows.width, tile_columns)),
        down_(ceil_div(group_rows, tile_rows)) {}

  XFUSED_INLINE bool sums_columns() const { return rows.has(kSums) && rows.step[kSums] == 0; }

  int64_t tiles() const { return rows.count / group_rows * down_ * across_; }

  XFUSED_INLINE Tile tile(int64_t index) const {
    const int64_t band = index / across_, across = index - band * across_;
    const int64_t group = down_ == 1 ? band : band / down_, down = band - group * down_;
    const int64_t row = down * tile_rows, column = across * tile_columns;
    return {group * group_rows + row, lesser(tile_rows, group_rows - row), column,
            lesser(tile_columns, rows.width - column),
            sums_columns() ? down * across_ + across : down};
  }

 private:
  int64_t across_, down_;
};

}  // namespace xfused::pointwise
