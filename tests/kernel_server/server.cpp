// Runs a kernel library's launches for client.py, over stdin and stdout. It lets the tests reach
// kernels that Python cannot load: those built with sanitizers, or for another processor.
// Each storage gets an allocation of exactly its size, so that AddressSanitizer sees any overrun.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "native/abi.h"

using namespace xfused;

namespace {

// The client closing the pipe is the signal to stop.
void receive(void* data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) _Exit(0);
}

template <class T = int64_t>
T receive() {
  T value;
  receive(&value, sizeof(value));
  return value;
}

Outcome run_launch(const std::vector<KernelFunction>& kernels, const std::vector<char*>& storages) {
  const KernelFunction kernel = kernels.at(receive());
  std::vector<Layout> layouts(receive());
  std::vector<char*> data;
  for (Layout& layout : layouts) {
    const int64_t storage = receive(), offset = receive();
    data.push_back(storage < 0 ? nullptr : storages.at(storage) + offset);
    layout = receive<Layout>();
  }
  std::vector<Scalar> scalars(receive());
  for (Scalar& scalar : scalars) scalar = receive<Scalar>();
  const Launch launch{layouts.data(), data.data(), scalars.data(), nullptr, 0, 2};
  Outcome outcome{};
  kernel(&launch, &outcome);
  return outcome;
}

void serve_call(const std::vector<KernelFunction>& kernels) {
  std::vector<char*> storages(receive());
  std::vector<size_t> sizes;
  for (char*& storage : storages) {
    sizes.push_back(receive());
    if (posix_memalign(reinterpret_cast<void**>(&storage), 64, sizes.back()) != 0) abort();
    receive(storage, sizes.back());
  }
  Outcome outcome{};
  while (outcome.status == Status::kOk && receive() != 0) {
    outcome = run_launch(kernels, storages);
    fwrite(&outcome, sizeof(outcome), 1, stdout);
    fflush(stdout);
  }
  for (size_t i = 0; i < storages.size(); ++i) {
    fwrite(storages[i], 1, sizes[i], stdout);
    free(storages[i]);
  }
  fflush(stdout);
}

}  // namespace

int main(int count, char** arguments) {
  void* library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (!library) return fprintf(stderr, "%s\n", count == 2 ? dlerror() : "usage: server LIBRARY"), 1;
  const auto list = reinterpret_cast<const KernelEntry* (*)()>(dlsym(library, "xfused_kernels"));
  std::vector<KernelFunction> kernels;
  for (const KernelEntry* entry = list(); entry; entry = entry->next) {
    printf("%s:%d ", entry->name, static_cast<int>(entry->dtype));
    kernels.push_back(entry->run);
  }
  printf("\n");
  fflush(stdout);
  for (;;) serve_call(kernels);
}
