// The CPU library's run-time support.
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <vector>

#include "cpu/parallel.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace xfused {
namespace {

// Starting and joining a team costs about 4 microseconds, which half of this much traffic repays.
constexpr int64_t kParallelBytes = 384 << 10;

int64_t last_level_cache_bytes() {
  constexpr int64_t typical = 32 << 20;
#ifdef _SC_LEVEL3_CACHE_SIZE
  // Virtual machines may report the whole socket's cache, of which they get a slice.
  if (const int64_t bytes = sysconf(_SC_LEVEL3_CACHE_SIZE); bytes > 0)
    return std::min(bytes, typical);
#endif
  return typical;
}

// Streaming stores are weakly ordered: each thread fences its own before the output is used.
void finish_stores() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

}  // namespace

void run_on_device(void (*kernel)(Arguments&), Arguments& arguments) { kernel(arguments); }

int threads_for(const Launch& launch, int64_t bytes) {
  // OpenMP ends the threads that a smaller team leaves out, so use all of them or one.
  return bytes >= kParallelBytes ? launch.threads : 1;
}

bool should_stream(int64_t bytes) {
  static const int64_t cache_bytes = last_level_cache_bytes();
  return bytes > cache_bytes;
}

void* scratch_bytes(size_t bytes) {
  struct alignas(kCacheLineBytes) Line {
    char bytes[kCacheLineBytes];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = ceil_div(bytes, sizeof(Line));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return lines.data();
}

void run_ranges(int threads, int64_t count, RangeFunction function, const void* body) {
  if (count == 0) return;
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
    {
      const int64_t team = omp_get_num_threads(), member = omp_get_thread_num();
      const int64_t begin = count * member / team, end = count * (member + 1) / team;
      try {
        if (begin < end) function(body, begin, end);
      } catch (...) {
#pragma omp critical(xfused_failure)
        failure = std::current_exception();
      }
      finish_stores();
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  function(body, 0, count);
  finish_stores();
}

}  // namespace xfused
