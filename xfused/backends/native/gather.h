// The kernel arguments of gather_rows, for CPU and CUDA.
#pragma once

#include "native/kernel.h"

namespace xfused {

struct GatherArgs {
  enum { kOut, kTable, kIndex };

  Rows<3> rows;  // the table is seen at its row 0, and the index is constant along a row
  int64_t table_rows;
  int64_t table_stride;

  explicit GatherArgs(Arguments& in)
      : rows(in.rows<3>()), table_rows(in.integer()), table_stride(in.integer()) {}

  XFUSED_INLINE int64_t index(const Rows<3>::Offsets& at) const {
    return load_index(rows.data[kIndex], rows.dtype[kIndex], at.of[kIndex]);
  }
};

}  // namespace xfused
