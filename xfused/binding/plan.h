// Replays what backends/native/plan.py recorded: allocate, fill in addresses, launch.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "backends/native/abi.h"
#include "binding/signature.h"

namespace xfused {

class Plan {
 public:
  // Slots number the call's arguments, then the tensors that the plan allocates.
  // An operand is (slot or -1, byte offset, dtype code, shape, strides).
  using Operand = std::tuple<int, int64_t, int, std::vector<int64_t>, std::vector<int64_t>>;

  Plan(const Torch& torch, std::string op, size_t arguments, nb::tuple allocators,
       std::vector<size_t> results, std::vector<size_t> written, bool single, int device,
       nb::object stream, nb::object threads)
      : torch_(torch),
        op_(std::move(op)),
        arguments_(arguments),
        allocators_(std::move(allocators)),
        results_(std::move(results)),
        written_(std::move(written)),
        single_(single),
        device_(device),
        stream_(std::move(stream)),
        threads_(std::move(threads)) {
    if (arguments_ > kMaxArguments || allocators_.size() > kMaxAllocations)
      throw nb::value_error("too many tensors");
  }

  void add_launch(uintptr_t function, const std::vector<Operand>& operands, nb::tuple scalars) {
    if (operands.size() > kMaxTensors) throw nb::value_error("too many tensors");
    Step step{reinterpret_cast<KernelFunction>(function), {}, {}, {}};
    for (const auto& [slot, offset, dtype, shape, stride] : operands) {
      if (shape.size() > kMaxDims) throw nb::value_error("too many dimensions");
      Layout layout{static_cast<DType>(dtype), static_cast<int32_t>(shape.size()), {}, {}};
      std::copy(shape.begin(), shape.end(), layout.shape);
      std::copy(stride.begin(), stride.end(), layout.stride);
      step.layouts.push_back(layout);
      step.sources.push_back({slot, offset});
      if (slot >= 0 && !std::count(used_.begin(), used_.end(), slot)) used_.push_back(slot);
    }
    for (nb::handle scalar : scalars) {
      const int64_t integer = PyLong_Check(scalar.ptr()) ? nb::cast<int64_t>(nb::int_(scalar)) : 0;
      step.scalars.push_back({integer, PyFloat_AsDouble(scalar.ptr())});
    }
    steps_.push_back(std::move(step));
  }

  // `known` holds the arguments' addresses, or is null.
  nb::object run(const nb::tuple& arguments, char* const* known) const {
    if (arguments.size() != arguments_) throw nb::value_error("wrong number of arguments");
    nb::handle slots[kMaxSlots];
    nb::object allocated[kMaxAllocations];
    for (size_t i = 0; i < arguments_; ++i) slots[i] = PyTuple_GET_ITEM(arguments.ptr(), i);
    for (size_t i = 0; i < allocators_.size(); ++i)
      slots[arguments_ + i] = allocated[i] = allocators_[i]();
    char* addresses[kMaxSlots];
    for (size_t slot : used_) {
      addresses[slot] = known && slot < arguments_ ? known[slot] : torch_.reader.data(slots[slot]);
    }

    Launch launch{};
    launch.device = device_;
    launch.threads = threads_.is_none() ? 1 : nb::cast<int>(threads_());
    if (!stream_.is_none()) launch.stream = PyLong_AsVoidPtr(stream_().ptr());
    Outcome outcome;
    {
      std::optional<nb::gil_scoped_release> unlocked;
      if (!threads_.is_none()) unlocked.emplace();
      run_steps(launch, addresses, outcome);
    }
    if (outcome.status != Status::kOk) raise(outcome);

    if (!written_.empty()) torch_.increment_version(picked(slots, written_));
    if (single_) return nb::borrow(slots[results_[0]]);
    return results_.empty() ? nb::none() : picked(slots, results_);
  }

 private:
  static constexpr size_t kMaxAllocations = 24, kMaxSlots = kMaxArguments + kMaxAllocations;

  struct Source {
    int slot;
    int64_t offset;
  };
  struct Step {
    KernelFunction function;
    std::vector<Layout> layouts;
    std::vector<Source> sources;
    std::vector<Scalar> scalars;
  };

  static nb::object picked(const nb::handle* slots, const std::vector<size_t>& chosen) {
    nb::object tuple = nb::steal(PyTuple_New(chosen.size()));
    if (!tuple) throw nb::python_error();
    for (size_t i = 0; i < chosen.size(); ++i) {
      PyTuple_SET_ITEM(tuple.ptr(), i, slots[chosen[i]].inc_ref().ptr());
    }
    return tuple;
  }

  void run_steps(Launch launch, char* const* addresses, Outcome& outcome) const {
    outcome.status = Status::kOk;
    for (const Step& step : steps_) {
      char* data[kMaxTensors];
      for (size_t i = 0; i < step.sources.size(); ++i) {
        const auto [slot, offset] = step.sources[i];
        data[i] = slot < 0 ? nullptr : addresses[slot] + offset;
      }
      launch.layouts = step.layouts.data();
      launch.data = data;
      launch.scalars = step.scalars.data();
      step.function(&launch, &outcome);
      if (outcome.status != Status::kOk) return;
    }
  }

  [[noreturn]] void raise(const Outcome& outcome) const {
    PyObject* type = outcome.status == Status::kIndexError          ? PyExc_IndexError
                     : outcome.status == Status::kZeroDivisionError ? PyExc_ZeroDivisionError
                     : outcome.status == Status::kMemoryError       ? PyExc_MemoryError
                                                                    : PyExc_RuntimeError;
    PyErr_Format(type, "%s: %s", op_.c_str(), outcome.message);
    throw nb::python_error();
  }

  const Torch& torch_;
  std::string op_;
  size_t arguments_;
  nb::tuple allocators_;
  std::vector<size_t> results_, written_;
  bool single_;
  int device_;
  nb::object stream_;   // returns the current stream, or is None
  nb::object threads_;  // returns the thread count; None for calls too short to release the GIL
  std::vector<Step> steps_;
  std::vector<int> used_;
};

}  // namespace xfused
