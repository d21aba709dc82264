// The arguments of the kernels that prepare and finish a row kernel's work.
#pragma once

#include "native/kernel.h"

namespace xfused {

// A copy from any strides and floating type, to rows of adjacent elements.
struct StageArgs {
  enum { kOut, kSource };

  Rows<2> rows;

  explicit StageArgs(Arguments& in) : rows(in.rows<2>()) {}
};

// Row i of `out` is the sum of the i-th run of rows of `terms`, which has out's Compute type.
struct SumRunsArgs {
  View<2> out, terms;
  int64_t run;

  explicit SumRunsArgs(Arguments& in) : out(in.view<2>()), terms(in.view<2>()), run(in.integer()) {}

  XFUSED_INLINE int64_t end_of(int64_t row) const {
    return lesser((row + 1) * run, terms.shape[0]);
  }
};

}  // namespace xfused
