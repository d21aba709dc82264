// The one symbol that a kernel library exports.
#include "native/kernel.h"

const xfused::KernelEntry* xfused::registered_kernels = nullptr;

extern "C" __attribute__((visibility("default"))) const xfused::KernelEntry* xfused_kernels() {
  return xfused::registered_kernels;
}
