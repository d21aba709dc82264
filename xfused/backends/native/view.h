// Tensors as kernels see them. These are plain structs, so that CUDA can take them by value.
#pragma once

#include "native/number.h"

namespace xfused {

// A tensor whose rank the kernel fixes. An absent optional tensor is false.
template <int Rank>
struct View {
  char* data;
  DType dtype;
  int64_t shape[Rank];
  int64_t stride[Rank];

  XFUSED_INLINE explicit operator bool() const { return dtype != DType::kAbsent; }

  // In elements. Dimensions left out at the end are taken at 0.
  template <class... Index>
  XFUSED_INLINE int64_t offset(Index... index) const {
    int dim = 0;
    int64_t total = 0;
    ((total += index * stride[dim++]), ...);
    return total;
  }

  template <class T, class... Index>
  XFUSED_INLINE T* at(Index... index) const {
    return reinterpret_cast<T*>(data) + offset(index...);
  }
};

// Reads an element of an int32 or int64 tensor.
XFUSED_INLINE int64_t load_index(const char* data, DType dtype, int64_t offset) {
  return dtype == DType::kInt64 ? reinterpret_cast<const int64_t*>(data)[offset]
                                : reinterpret_cast<const int32_t*>(data)[offset];
}

XFUSED_INLINE bool in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// K tensors of one shape and any rank, seen as `count` rows of `width` elements.
// The planner folds dimensions first, so that most calls have one outer dimension or none.
template <int K>
struct Rows {
  struct Offsets {
    int64_t of[K];
  };

  char* data[K];
  DType dtype[K];
  int64_t step[K];  // between the elements of a row
  int64_t count;
  int64_t width;
  int outer_rank;
  int64_t shape[kMaxDims - 1];
  int64_t stride[kMaxDims - 1][K];

  XFUSED_INLINE bool has(int k) const { return dtype[k] != DType::kAbsent; }

  // Whether tensor k is absent, or is broadcast along some dimension.
  bool repeats(int k) const {
    bool found = step[k] == 0;
    for (int dim = 0; dim < outer_rank; ++dim) found |= stride[dim][k] == 0;
    return found;
  }

  // Where a row starts in each tensor, in elements.
  XFUSED_INLINE Offsets offsets(int64_t row) const {
    Offsets result{};
    XFUSED_ROLLED
    for (int dim = outer_rank - 1; dim > 0; --dim) {
      const int64_t above = row / shape[dim];
      XFUSED_UNROLL
      for (int k = 0; k < K; ++k) result.of[k] += (row - above * shape[dim]) * stride[dim][k];
      row = above;
    }
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) result.of[k] += row * stride[0][k];
    return result;
  }

  template <class T>
  XFUSED_INLINE T* at(int k, const Offsets& offsets) const {
    return reinterpret_cast<T*>(data[k]) + offsets.of[k];
  }
};

}  // namespace xfused
