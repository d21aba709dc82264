// Stands in for the CUDA runtime, so that the .cu sources compile as C++ and run on the host.
// It checks indexing, tails, alignment and launch limits. It says nothing about speed, or about
// races that depend on how a real GPU schedules threads.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define CUDART_VERSION 0

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorAssert, cudaErrorDeadlock };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }

namespace shim {
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void fail_assertion();
// Waits for the lanes in `mask`, and returns the bits that `source_lane` passed.
uint64_t exchange(unsigned mask, uint64_t bits, int source_lane);
int lane();
}  // namespace shim

template <class... Parameters, class... Values>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Values&... values) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "CUDA's limit on kernel parameters");
  return shim::launch(*config, [&] { kernel(values...); });
}

void __syncthreads();

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<__uint128_t>(a) * b >> 64; }

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline void __stwb(uint4* address, uint4 value) { *address = value; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane, int width = 32) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = shim::exchange(mask, bits, shim::lane() / width * width + source_lane % width);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, shim::lane() ^ lane_mask);
}

// Only one emulated thread runs at a time.
template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}
