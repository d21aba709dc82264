// How a kernel gets its arguments, reports an error and registers itself.
#pragma once

#include <cinttypes>
#include <cstdio>
#include <new>

#include "native/view.h"

namespace xfused {

// Hands out a launch's tensors, and separately its scalars, in the order the planner gave them.
class Arguments {
 public:
  explicit Arguments(const Launch& launch) : launch(launch) {}

  template <int Rank>
  View<Rank> view() {
    const Layout& layout = launch.layouts[tensor_];
    View<Rank> view{launch.data[tensor_++], layout.dtype, {}, {}};
    for (int dim = 0; dim < Rank; ++dim) {
      view.shape[dim] = layout.shape[dim];
      view.stride[dim] = layout.stride[dim];
    }
    return view;
  }

  // The next K tensors. The first gives the shape; others may be absent.
  template <int K>
  Rows<K> rows() {
    const Layout& first = launch.layouts[tensor_];
    Rows<K> rows{};
    rows.outer_rank = first.rank - 1;
    rows.width = first.shape[rows.outer_rank];
    rows.count = 1;
    for (int dim = 0; dim < rows.outer_rank; ++dim)
      rows.count *= rows.shape[dim] = first.shape[dim];
    for (int k = 0; k < K; ++k) {
      const Layout& layout = launch.layouts[tensor_];
      rows.data[k] = launch.data[tensor_++];
      rows.dtype[k] = layout.dtype;
      rows.step[k] = layout.stride[rows.outer_rank];
      for (int dim = 0; dim < rows.outer_rank; ++dim) rows.stride[dim][k] = layout.stride[dim];
    }
    return rows;
  }

  int64_t integer() { return launch.scalars[scalar_++].integer; }
  bool flag() { return integer() != 0; }
  double real() { return launch.scalars[scalar_++].real; }

  const Launch& launch;

 private:
  int tensor_ = 0;
  int scalar_ = 0;
};

// Becomes the Python exception that `status` names, with the op's name before the message.
template <class... Values>
[[noreturn]] void fail(Status status, const char* format, Values... values) {
  Outcome outcome{status, {}};
  snprintf(outcome.message, sizeof(outcome.message), format, values...);
  throw outcome;
}

// The text matches require_in_range in ops/checks.py.
inline void require_in_range(const char* name, int64_t index, int64_t size) {
  if (!in_range(index, size)) {
    fail(Status::kIndexError, "expected %s in [0, %" PRId64 "), got %" PRId64, name, size, index);
  }
}

extern const KernelEntry* registered_kernels;

// Sets up the device around a kernel; each backend's library.cpp or library.cu defines it.
void run_on_device(void (*kernel)(Arguments&), Arguments& arguments);

template <void (*Kernel)(Arguments&)>
void entry_point(const Launch* launch, Outcome* outcome) {
  try {
    Arguments arguments(*launch);
    run_on_device(Kernel, arguments);
  } catch (const Outcome& failure) {
    *outcome = failure;
  } catch (const std::bad_alloc&) {
    *outcome = {Status::kMemoryError, "out of memory"};
  }
}

template <class... Types, class Instantiate>
bool register_kernel(const char* name, Instantiate instantiate) {
  static KernelEntry entries[] = {{name, kDTypeOf<Types>, instantiate(Types{}), nullptr}...};
  for (KernelEntry& entry : entries) {
    entry.next = registered_kernels;
    registered_kernels = &entry;
  }
  return true;
}

}  // namespace xfused

// Instantiates `template <class T> void name(Arguments&)` for the given types, and lists the
// instances for the Python registry.
#define XFUSED_REGISTER_KERNEL(name, ...)                                       \
  static const bool name##_registered = ::xfused::register_kernel<__VA_ARGS__>( \
      #name, [](auto type) { return &::xfused::entry_point<name<decltype(type)>>; })

#define XFUSED_FLOATS Half, BFloat16, float, double
#define XFUSED_ALL_TYPES XFUSED_FLOATS, bool, uint8_t, int8_t, int16_t, int32_t, int64_t
