// The CUDA library's run-time support.
#include "cuda/launch.cuh"

namespace xfused {
namespace {

// Makes the tensors' device current, then puts back the caller's.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_));
    if (device_ != previous_) check_cuda(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_;
};

}  // namespace

void run_on_device(void (*kernel)(Arguments&), Arguments& arguments) {
  const DeviceGuard guard(arguments.launch.device);
  kernel(arguments);
}

}  // namespace xfused

// Null if this library's kernels can run on the current device, else the reason.
extern "C" __attribute__((visibility("default"))) const char* xfused_cuda_problem() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return driver / 1000 < CUDART_VERSION / 1000
             ? "the NVIDIA driver is older than the CUDA toolkit that built xfused"
             : nullptr;
}
