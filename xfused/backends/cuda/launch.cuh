// Launching, and the loop over work items. Kernels keep to the few device features that the tests'
// host shim implements: thread indices, barriers, warp shuffles, shared memory and atomics.
#pragma once

#include <cuda_runtime.h>

// An index out of range must stop the kernel in release builds too.
#undef NDEBUG
#include <assert.h>

#include "native/kernel.h"

#define XFUSED_DEVICE __device__ __forceinline__

namespace xfused {

constexpr int kWarpSize = 32;
constexpr int kBlockThreads = 128;
// As a second launch bound this allows 128 registers. Without one, ptxas may spill to raise
// occupancy.
constexpr int kRoomyBlocks = 4;
constexpr int64_t kMaxBlocks = (int64_t{1} << 31) - 1;

inline void check_cuda(cudaError_t error) {
  if (error != cudaSuccess)
    fail(Status::kRuntimeError, "CUDA error: %s", cudaGetErrorString(error));
}

// Launches on the caller's stream. Nothing here allocates or waits, so graph capture is safe.
template <class... Parameters, class... Values>
void launch_kernel(const Launch& launch, void (*kernel)(Parameters...), int64_t blocks,
                   dim3 threads, const Values&... values) {
  if (blocks == 0) return;
  if (blocks > kMaxBlocks)
    fail(Status::kRuntimeError, "expected fewer than 2^31 blocks, got %" PRId64, blocks);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = threads;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, values...));
}

// Launches a thread per item, for a kernel that calls for_own_item. A grid has room for 2^38.
template <class... Parameters, class... Values>
void launch_items(const Launch& launch, void (*kernel)(Parameters...), int64_t items,
                  const Values&... values) {
  launch_kernel(launch, kernel, ceil_div(items, kBlockThreads), dim3(kBlockThreads), values...);
}

template <class Body>
XFUSED_DEVICE void for_own_item(int64_t items, Body&& body) {
  const int64_t item = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (item < items) body(item);
}

// Returns number % size, and leaves number / size behind.
XFUSED_DEVICE int64_t take_digit(int64_t& number, int64_t size) {
  const int64_t above = static_cast<uint64_t>(number) / static_cast<uint64_t>(size);
  const int64_t digit = number - above * size;
  number = above;
  return digit;
}

// A size that the host knows. Multiplying by its inverse takes half the instructions of a division.
struct Radix {
  int64_t size;
  uint64_t inverse;

  Radix() = default;
  explicit Radix(int64_t size) : size(size), inverse(size ? ~uint64_t{0} / size : 0) {}
};

XFUSED_DEVICE int64_t take_digit(int64_t& number, const Radix& radix) {
  const int64_t above = __umul64hi(number, radix.inverse), digit = number - above * radix.size;
  const bool is_short = digit >= radix.size;  // the estimate is at most 1 too small
  number = above + is_short;
  return is_short ? digit - radix.size : digit;
}

// Fails a device assertion, as PyTorch's indexing does. Skip the access if this returns false.
XFUSED_DEVICE bool assert_in_range(int64_t index, int64_t size) {
  const bool index_is_in_range = in_range(index, size);
  assert(index_is_in_range);
  return index_is_in_range;
}

}  // namespace xfused
