// Threads, per-thread scratch memory, and the choice of streaming stores.
#pragma once

#include <cstddef>

#include "cpu/span.h"
#include "native/kernel.h"

namespace xfused {

// How many threads `bytes` of memory traffic pay for. Weight the bytes if the arithmetic is heavy.
int threads_for(const Launch& launch, int64_t bytes);

// Whether a call with this much traffic would flush its own output from the cache anyway.
bool should_stream(int64_t bytes);

// This thread's buffer, aligned to a cache line. It is valid until the thread asks again.
void* scratch_bytes(size_t bytes);

template <class T>
T* scratch(int64_t count) {
  return static_cast<T*>(scratch_bytes(count * sizeof(T)));
}

using RangeFunction = void (*)(const void* body, int64_t begin, int64_t end);
void run_ranges(int threads, int64_t count, RangeFunction function, const void* body);

// Calls body(begin, end) once per thread, on ranges that cover [0, count).
template <class Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  const RangeFunction call = [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  run_ranges(threads, count, call, &body);
}

}  // namespace xfused
