// The kernel arguments of get_padding_offset, for CPU and CUDA.
#pragma once

#include "native/indices.h"

namespace xfused {

struct PackingArgs {
  View<2> ids;
  Indices lengths;  // either these
  View<2> mask;     // or this: bool, or any integer type
  int64_t mask_bytes;
  // The outputs, all contiguous.
  View<1> packed_ids, offsets, cum_offsets, starts, counts, positions;

  explicit PackingArgs(Arguments& in)
      : ids(in.view<2>()),
        lengths(in),
        mask(in.view<2>()),
        mask_bytes(in.integer()),
        packed_ids(in.view<1>()),
        offsets(in.view<1>()),
        cum_offsets(in.view<1>()),
        starts(in.view<1>()),
        counts(in.view<1>()),
        positions(in.view<1>()) {}

  XFUSED_INLINE int64_t batches() const { return ids.shape[0]; }
  XFUSED_INLINE int64_t padded() const { return ids.shape[1]; }
  XFUSED_INLINE int64_t tokens() const { return offsets.shape[0]; }

  // Calls body(M{}) for the unsigned type M that is as wide as the mask's elements.
  template <class Body>
  XFUSED_INLINE auto with_mask_type(Body&& body) const {
    if (mask_bytes == 8) return body(uint64_t{});
    if (mask_bytes == 4) return body(uint32_t{});
    if (mask_bytes == 2) return body(uint16_t{});
    return body(uint8_t{});
  }

  XFUSED_INLINE Fault check_total(int64_t total) const {
    return unless(total <= tokens(), "expected at most token_num = %lld tokens, got %lld", tokens(),
                  total);
  }

  XFUSED_INLINE void set_sequence(int64_t batch, int64_t start, int64_t end) const {
    *cum_offsets.at<int32_t>(batch) = batch * padded() - start;
    *starts.at<int32_t>(batch + 1) = end;
    *counts.at<int32_t>(batch) = end - start;
  }

  template <class W>
  XFUSED_INLINE void set_token(int64_t token, W id, int64_t offset, int64_t position) const {
    packed_ids.at<W>()[token] = id;
    offsets.at<int32_t>()[token] = offset;
    positions.at<int64_t>()[token] = position;
  }

  // `start` is the first token of the sequence.
  template <class W>
  XFUSED_INLINE void place(int64_t token, int64_t batch, int64_t column, int64_t start) const {
    set_token(token, *ids.at<W>(batch, column), batch * padded() + column - token, token - start);
  }
};

}  // namespace xfused
