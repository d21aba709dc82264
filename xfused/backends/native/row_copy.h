// The kernel arguments of the strided row copy, which serves every op that only moves tokens.
#pragma once

#include "native/float8.h"
#include "native/row_maps.h"

namespace xfused {

// A target and its source. A call has one for each of q, k and v, all placed by the same map.
struct CopyPart {
  enum { kTo, kFrom };

  Rows<2> rows;  // of the token at place (0, 0)
  Site to_stride, from_stride;
  Scale scale;  // for a float8 target; a row is a head if heads have scales of their own

  CopyPart() = default;
  explicit CopyPart(Arguments& in)
      : rows(in.rows<2>()),
        to_stride{in.integer(), in.integer()},
        from_stride{in.integer(), in.integer()},
        scale(in) {}

  XFUSED_INLINE int64_t to_offset(const Move& move) const {
    return move.to.major * to_stride.major + move.to.minor * to_stride.minor;
  }
  XFUSED_INLINE int64_t from_offset(const Move& move) const {
    return move.from.major * from_stride.major + move.from.minor * from_stride.minor;
  }
};

struct CopyArgs {
  static constexpr int kMaxParts = 3;

  RowMap map;
  int64_t items, checks;
  int part_count;  // 0 if there is nothing to copy, and only the indices to check
  CopyPart parts[kMaxParts]{};

  explicit CopyArgs(Arguments& in)
      : map(in),
        items(map.visit([](const auto& each) { return each.items(); })),
        checks(map.visit([](const auto& each) { return each.checks(); })),
        part_count(in.integer()) {
    for (int part = 0; part < part_count; ++part) parts[part] = CopyPart(in);
  }
};

}  // namespace xfused
