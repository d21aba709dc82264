// The kernel arguments of c_embedding, and of the gradient that it shares with gather_rows.
#pragma once

#include "native/kernel.h"

namespace xfused {

// The ids that one shard of a vocabulary holds.
struct Shard {
  int64_t rows;
  int64_t start;
  int64_t vocabulary;  // negative for no upper limit

  explicit Shard(Arguments& in)
      : rows(in.integer()), start(in.integer()), vocabulary(in.integer()) {}

  XFUSED_INLINE int64_t limit() const { return vocabulary < 0 ? INT64_MAX : vocabulary; }

  // For a valid id. Negative if another shard holds it.
  XFUSED_INLINE int64_t row_of(int64_t id) const {
    return in_range(id - start, rows) ? id - start : -1;
  }

  // The texts match Shard.locate in ops/embedding.py.
  void require_valid(const char* name, int64_t id) const {
    if (vocabulary >= 0) return require_in_range(name, id, vocabulary);
    if (id < 0) fail(Status::kIndexError, "expected %s to be at least 0, got %" PRId64, name, id);
  }
};

struct EmbeddingArgs {
  enum { kOut, kIds };

  Rows<2> rows;  // the id is constant along a row
  View<2> weight;
  Shard shard;

  explicit EmbeddingArgs(Arguments& in) : rows(in.rows<2>()), weight(in.view<2>()), shard(in) {}

  XFUSED_INLINE int64_t id(const Rows<2>::Offsets& at) const {
    return load_index(rows.data[kIds], rows.dtype[kIds], at.of[kIds]);
  }
};

// Sums the gradients of tokens into the rows that they read. Both backends first group the tokens
// by row, so that each row is summed in registers or in cache, and written once.
struct RowSumArgs {
  enum { kGrad, kIds, kOut = kIds };

  Rows<2> tokens;  // one element for each token: where its gradient starts, and its id
  Rows<2> pieces;  // the evenly strided runs of token 0's gradient and of the output's row 0
  int64_t* ends;   // [rows + 1]: where each row's group ends in `terms`
  int64_t* terms;  // [tokens]: the offsets of the gradients, grouped by row
  Shard shard;
  int64_t row_stride;

  explicit RowSumArgs(Arguments& in)
      : tokens(in.rows<2>()),
        pieces(in.rows<2>()),
        ends(in.view<1>().at<int64_t>()),
        terms(in.view<1>().at<int64_t>()),
        shard(in),
        row_stride(in.integer()) {}

  XFUSED_INLINE int64_t id(const Rows<2>::Offsets& at) const {
    return load_index(tokens.data[kIds], tokens.dtype[kIds], at.of[kIds]);
  }
};

}  // namespace xfused
