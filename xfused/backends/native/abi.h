// The C interface between the Python binding and a library of kernels. Neither side links PyTorch.
#pragma once

#include <cstdint>

namespace xfused {

constexpr int kMaxDims = 8;
constexpr int kMaxTensors = 24;

// Keep in step with DTYPE_CODES in plan.py.
enum class DType : int32_t {
  kAbsent,
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat8,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

// Strides count elements.
struct Layout {
  DType dtype;
  int32_t rank;
  int64_t shape[kMaxDims];
  int64_t stride[kMaxDims];
};

struct Scalar {
  int64_t integer;
  double real;
};

struct Launch {
  const Layout* layouts;
  char* const* data;
  const Scalar* scalars;
  void* stream;  // CUDA only
  int device;    // CUDA only
  int threads;   // CPU only
};

enum class Status : int32_t { kOk, kIndexError, kZeroDivisionError, kMemoryError, kRuntimeError };

struct Outcome {
  Status status;
  char message[256];
};

using KernelFunction = void (*)(const Launch*, Outcome*);

// A library exports `xfused_kernels()`, which returns a list of these.
struct KernelEntry {
  const char* name;
  DType dtype;
  KernelFunction run;
  const KernelEntry* next;
};

}  // namespace xfused
