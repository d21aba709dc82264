// Runs a grid one block at a time, and a block's threads as fibers that switch at barriers and
// shuffles. A fiber whose thread ends goes on to the next thread, so barrier-free kernels never
// switch.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <memory>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr int kWarp = 32, kMaxThreads = 1024;

struct Context {
  ucontext_t registers;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

enum class State { kReady, kAtBarrier, kAtShuffle, kDone };

struct Thread {
  State state;
  Fiber* fiber;
  unsigned mask;
  int source_lane;
  uint64_t sent, received;
};

class Scheduler {
 public:
  cudaError_t run_block(const std::function<void()>& body) {
    body_ = &body;
    error = cudaSuccess;
    threads_.assign(blockDim.x * blockDim.y * blockDim.z, Thread{});
    next_ = 0;
    while (next_ < size()) switch_to(host_, idle_fiber()->context);
    // Each warp runs as far as it can, so a missing barrier shows as a wrong result.
    for (bool waiting = true; waiting;) {
      for (int first = 0; first < size(); first += kWarp) {
        while (release_shuffles(first)) {
        }
      }
      if (count(State::kAtShuffle) > 0) return abandon();
      waiting = count(State::kAtBarrier) > 0;
      for (int index = size() - 1; index >= 0; --index) {
        if (threads_[index].state == State::kAtBarrier) resume(index);
      }
    }
    return error;
  }

  Thread& current() { return threads_[current_]; }
  int lane() const { return current_ % kWarp; }

  void wait(State state) {
    current().state = state;
    switch_to(current().fiber->context, host_);
  }

  cudaError_t error;

 private:
  int size() const { return threads_.size(); }

  int count(State state) const {
    int total = 0;
    for (const Thread& thread : threads_) total += thread.state == state;
    return total;
  }

  void enter(int index) {
    current_ = index;
    threadIdx =
        dim3(index % blockDim.x, index / blockDim.x % blockDim.y, index / blockDim.x / blockDim.y);
  }

  void resume(int index) {
    enter(index);
    current().state = State::kReady;
    switch_to(host_, current().fiber->context);
  }

  // A shuffle completes once every lane in its mask has arrived. A lane that has left the kernel,
  // or a source outside the mask, is undefined behaviour in CUDA and a deadlock here.
  bool release_shuffles(int first) {
    unsigned arrived = 0, released = 0;
    for (int lane = 0; lane < kWarp && first + lane < size(); ++lane) {
      arrived |= unsigned{threads_[first + lane].state == State::kAtShuffle} << lane;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      if (!(arrived >> lane & 1)) continue;
      Thread& thread = threads_[first + lane];
      if ((thread.mask & ~arrived) != 0 || !(thread.mask >> thread.source_lane & 1)) continue;
      thread.received = threads_[first + thread.source_lane].sent;
      released |= 1u << lane;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      if (released >> lane & 1) resume(first + lane);
    }
    return released != 0;
  }

  cudaError_t abandon() {
    idle_.clear();
    fibers_.clear();
    return cudaErrorDeadlock;
  }

  Fiber* idle_fiber() {
    if (idle_.empty()) {
      Fiber* fiber = fibers_.emplace_back(new Fiber).get();
      Context& context = fiber->context;
      getcontext(&context.registers);
      context.stack = context.registers.uc_stack.ss_sp = fiber->stack.get();
      context.stack_bytes = context.registers.uc_stack.ss_size = kStackBytes;
      makecontext(&context.registers, fiber_main, 0);
      return starting_ = fiber;
    }
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    return fiber;
  }

  static void fiber_main();

  void switch_to(Context& from, Context& to) {
#ifdef __SANITIZE_ADDRESS__
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
    swapcontext(&from.registers, &to.registers);
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
  }

  const std::function<void()>* body_;
  std::vector<Thread> threads_;
  int current_, next_;
  Context host_{};
  Fiber* starting_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
};

thread_local Scheduler scheduler;

void Scheduler::fiber_main() {
  Scheduler& self = scheduler;
  Fiber* fiber = self.starting_;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &self.host_.stack, &self.host_.stack_bytes);
#endif
  for (;;) {
    while (self.next_ < self.size()) {
      self.enter(self.next_++);
      self.current().fiber = fiber;
      (*self.body_)();
      self.current().state = State::kDone;
    }
    self.idle_.push_back(fiber);
    self.switch_to(fiber->context, self.host_);
  }
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const dim3 grid = gridDim = config.gridDim, block = blockDim = config.blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads == 0 || threads > kMaxThreads || block.z > 64 || grid.x == 0 || grid.y == 0 ||
      grid.z == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return cudaErrorInvalidConfiguration;
  }
  // Last block first: nothing may rely on the order of blocks.
  for (uint64_t index = uint64_t{grid.x} * grid.y * grid.z; index-- > 0;) {
    blockIdx = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
    if (const cudaError_t error = scheduler.run_block(thread)) return error;
  }
  return cudaSuccess;
}

void fail_assertion() { scheduler.error = cudaErrorAssert; }

int lane() { return scheduler.lane(); }

uint64_t exchange(unsigned mask, uint64_t bits, int source_lane) {
  Thread& thread = scheduler.current();
  thread.mask = mask;
  thread.source_lane = source_lane;
  thread.sent = bits;
  scheduler.wait(State::kAtShuffle);
  return thread.received;
}

}  // namespace shim

void __syncthreads() { shim::scheduler.wait(shim::State::kAtBarrier); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorDeadlock:
      return "a warp shuffle waits for a lane that never arrives";
    default:
      return "no error";
  }
}
