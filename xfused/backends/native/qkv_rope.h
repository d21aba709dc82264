// The kernel arguments of fused_qkv_rope and its gradient, for CPU and CUDA.
// Include this after the backend's mul_add: cpu/vec.h or cuda/pack.cuh.
#pragma once

#include "native/float8.h"
#include "native/norm.h"
#include "native/rope.h"
#include "native/row_maps.h"

namespace xfused {

// One of q, k and v. The elements of a head are adjacent, except in the cache.
struct HeadStream {
  View<3> x, y;    // [token, head, column]; if absent, it has no heads
  View<1> weight;  // if absent, heads are not normalised
  View<4> cache;   // [block, offset, head, column]
  Scale scale;

  explicit HeadStream(Arguments& in)
      : x(in.view<3>()), y(in.view<3>()), weight(in.view<1>()), cache(in.view<4>()), scale(in) {}

  XFUSED_INLINE int64_t heads() const { return x.shape[1]; }
  XFUSED_INLINE int64_t head_dim() const { return x.shape[2]; }
};

struct QkvRopeArgs {
  enum { kQ, kK, kV, kStreams };

  HeadStream streams[kStreams];  // v is always there, and is not rotated
  Angles angles;
  SlotMap slots;    // with no cache, it has no items
  bool transposed;  // for the gradient of heads that have no norm
  double eps;

  explicit QkvRopeArgs(Arguments& in)
      : streams{HeadStream(in), HeadStream(in), HeadStream(in)},
        angles(in),
        slots(in),
        transposed(in.flag()),
        eps(in.real()) {}

  XFUSED_INLINE int64_t tokens() const { return streams[kV].x.shape[0]; }
  XFUSED_INLINE Move destination(int64_t token) const {
    return token < slots.items() ? slots.locate(token) : Move{};
  }
};

// The gradient of heads that were normalised and then rotated.
struct NormedRopeGradArgs {
  View<3> x, grad, out;  // [token, head, column]
  View<1> weight;
  // [chunk of tokens, group of heads, column]: each one's share of the weight's gradient.
  View<3> partials;
  Angles angles;
  double eps;
  int64_t chunk_tokens, group_heads;

  explicit NormedRopeGradArgs(Arguments& in)
      : x(in.view<3>()),
        grad(in.view<3>()),
        out(in.view<3>()),
        weight(in.view<1>()),
        partials(in.view<3>()),
        angles(in),
        eps(in.real()),
        chunk_tokens(in.integer()),
        group_heads(in.integer()) {}
};

}  // namespace xfused
