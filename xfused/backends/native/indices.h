// Tensors of indices or lengths, and what a check of their values finds.
#pragma once

#include "native/kernel.h"

namespace xfused {

// A one-dimensional int32 or int64 tensor.
struct Indices : View<1> {
  explicit Indices(Arguments& in) : View<1>(in.view<1>()) {}

  XFUSED_INLINE int64_t size() const { return shape[0]; }
  XFUSED_INLINE int64_t operator[](int64_t i) const { return load_index(data, dtype, offset(i)); }
};

// A bad index or length. CPU raises it as IndexError; CUDA asserts that there is none.
// The texts match those of the decompositions.
struct Fault {
  const char* format = nullptr;  // takes `limit`, then `got`
  long long limit = 0, got = 0;

  XFUSED_INLINE explicit operator bool() const { return format != nullptr; }

  void raise() const {
    if (format) fail(Status::kIndexError, format, limit, got);
  }
};

XFUSED_INLINE Fault unless(bool right, const char* format, int64_t limit, int64_t got) {
  return {right ? nullptr : format, limit, got};
}

XFUSED_INLINE Fault check_length(int64_t length, int64_t padded) {
  return unless(in_range(length, padded + 1), "expected seq_lens from 0 to %lld, got %lld", padded,
                length);
}

}  // namespace xfused
