// xfused._binding: the bridge from Python tensors to the kernel libraries.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include "binding/plan.h"
#include "binding/signature.h"

namespace xfused {
namespace {

const Torch* torch = nullptr;
nb::handle plan_type;

// Best first.
std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back("avx512_bf16");
  if (avx512) sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

// Only a hint, so a refusal is ignored. It covers just the pages that lie wholly in the block.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

nb::object signature(nb::tuple arguments, int64_t written, nb::handle scope, nb::tuple watchers) {
  Signature result(*torch, written);
  return result.read(arguments, scope, watchers) ? nb::object(result.bytes()) : nb::none();
}

// Runs the route that is cached under the call's signature; NotImplemented if there is none.
nb::object run_cached(nb::dict routes, nb::tuple arguments, int64_t written, nb::handle scope,
                      nb::tuple watchers) {
  Signature key(*torch, written);
  if (!key.read(arguments, scope, watchers)) return nb::not_implemented();
  // Owned, since another thread may clear the cache while the route runs.
  const nb::object route = nb::borrow(PyDict_GetItem(routes.ptr(), key.bytes().ptr()));
  if (!route) return nb::not_implemented();
  if (!route.type().is(plan_type)) return route(arguments);
  return nb::inst_ptr<Plan>(route)->run(arguments, key.addresses());
}

}  // namespace
}  // namespace xfused

NB_MODULE(_binding, module) {
  using namespace xfused;
  nb::set_leak_warnings(false);  // cached plans live until the process ends
  torch = new Torch(nb::module_::import_("torch"));

  module.def("supported_instruction_sets", supported_instruction_sets);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("signature", signature);
  module.def("run_cached", run_cached);
  nb::class_<Plan>(module, "Plan")
      .def(
          "__init__",
          [](Plan* plan, std::string op, size_t arguments, nb::tuple allocators,
             std::vector<size_t> results, std::vector<size_t> written, bool single, int device,
             nb::object stream, nb::object threads) {
            new (plan) Plan(*torch, op, arguments, allocators, results, written, single, device,
                            stream, threads);
          },
          nb::arg("op"), nb::arg("arguments"), nb::arg("allocators"), nb::arg("results"),
          nb::arg("written"), nb::arg("single"), nb::arg("device"), nb::arg("stream").none(),
          nb::arg("threads").none())
      .def("add_launch", &Plan::add_launch)
      .def("__call__",
           [](const Plan& plan, nb::tuple arguments) { return plan.run(arguments, nullptr); });
  plan_type = nb::type<Plan>();
}
