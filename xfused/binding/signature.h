// A call's signature: bytes that are equal for two calls exactly when one checked plan serves both.
// Collecting them in Python would cost several times as much as a small kernel does.
#pragma once

#include <cstring>

#include "binding/tensor_reader.h"

namespace xfused {

// What the signature needs of torch. The handles are never freed.
struct Torch {
  explicit Torch(nb::handle torch)
      : tensor_type(kept(torch, "Tensor")),
        parameter_type(kept(torch.attr("nn"), "Parameter")),
        dtype_type(kept(torch, "dtype")),
        is_grad_enabled(kept(torch, "is_grad_enabled")),
        is_inference_mode(kept(torch, "is_inference_mode_enabled")),
        increment_version(kept(torch.attr("_C"), "_increment_version")),
        is_neg(kept(tensor_type, "is_neg")),
        is_inference(kept(tensor_type, "is_inference")),
        requires_grad(PyUnicode_InternFromString("requires_grad")),
        reader(tensor_type) {}

  nb::handle tensor_type, parameter_type, dtype_type, is_grad_enabled, is_inference_mode,
      increment_version, is_neg, is_inference, requires_grad;
  TensorReader reader;

 private:
  static nb::handle kept(nb::handle owner, const char* name) {
    return nb::getattr(owner, name).release();
  }
};

constexpr size_t kMaxArguments = 32;

class Signature {
 public:
  // `written` has a bit for each argument that the call may write to. If there is any, the
  // signature also holds the distance between any two tensors whose address ranges meet, which
  // settles whether they overlap.
  Signature(const Torch& torch, int64_t written) : torch_(torch), written_(written) {}

  // False if any of `watchers` returns true, or if an argument is not plain.
  bool read(nb::handle arguments, nb::handle scope, nb::handle watchers) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(watchers.ptr()); ++i) {
      if (PyObject_IsTrue(nb::handle(PyTuple_GET_ITEM(watchers.ptr(), i))().ptr())) return false;
    }
    const size_t count = PyTuple_GET_SIZE(arguments.ptr());
    if (count > kMaxArguments) return false;
    grad_enabled_ = torch_.is_grad_enabled().is(Py_True);
    for (position_ = 0; position_ < count; ++position_) {
      if (!add(PyTuple_GET_ITEM(arguments.ptr(), position_))) return false;
    }
    return add(scope);
  }

  nb::bytes bytes() const { return nb::bytes(reinterpret_cast<const char*>(words_), size_ * 8); }

  // Of the arguments that are tensors, by position.
  char* const* addresses() const { return addresses_; }

 private:
  enum Tag : int64_t { kSingleton, kFloat, kInteger, kText, kSequence, kTensor, kAlias };
  static constexpr size_t kCapacity = 1024;

  // False if the value is anything that a plan cannot stand in for.
  bool add(nb::handle value) {
    const nb::handle type = value.type();
    PyObject* object = value.ptr();
    if (type.is(torch_.tensor_type) || type.is(torch_.parameter_type)) return add_tensor(value);
    if (value.is_none() || PyBool_Check(object) || type.is(torch_.dtype_type)) {
      return put(kSingleton, reinterpret_cast<intptr_t>(object));
    }
    if (PyFloat_CheckExact(object)) {
      const double real = PyFloat_AsDouble(object);
      return put_bytes(kFloat, &real, sizeof(real));
    }
    if (PyLong_CheckExact(object)) {
      int overflow;
      const int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
      return !overflow && put(kInteger, integer);
    }
    if (PyUnicode_CheckExact(object)) {
      Py_ssize_t size;
      const char* text = PyUnicode_AsUTF8AndSize(object, &size);
      if (!text) throw nb::python_error();
      return put_bytes(kText, text, size);
    }
    if (PyTuple_Check(object) || PyList_Check(object)) {
      const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
      for (Py_ssize_t i = 0; i < count; ++i) {
        PyObject* item = PySequence_Fast_GET_ITEM(object, i);
        if (!PyLong_CheckExact(item) || !add(item)) return false;
      }
      return put(kSequence, count);
    }
    return false;
  }

  bool put(int64_t first, int64_t second) {
    if (size_ + 2 > kCapacity) return false;
    words_[size_++] = first;
    words_[size_++] = second;
    return true;
  }

  bool put_bytes(Tag tag, const void* bytes, size_t count) {
    const size_t words = (count + 7) / 8;
    if (size_ + words + 2 > kCapacity) return false;
    if (words > 0) words_[size_ + words - 1] = 0;
    memcpy(words_ + size_, bytes, count);
    size_ += words;
    return put(tag, count);
  }

  // Every entry ends with its tag, so that the words can be read back in only one way.
  bool add_tensor(nb::handle tensor) {
    TensorInfo info;
    if (!torch_.reader.read(tensor, info) || torch_.is_neg(tensor).is(Py_True)) return false;
    addresses_[position_] = info.data;
    if (written_ && !info.empty() && !add_aliases(info)) return false;
    for (int dim = 0; dim < info.rank; ++dim) {
      if (!put(info.shape[dim], info.stride[dim])) return false;
    }
    const bool needs_grad =
        grad_enabled_ && !info.is_integer && nb::getattr(tensor, torch_.requires_grad).is(Py_True);
    const bool frozen = (written_ >> position_ & 1) && torch_.is_inference(tensor).is(Py_True) &&
                        !torch_.is_inference_mode().is(Py_True);
    return put(info.dtype, info.device) && put(kTensor, info.rank * 4 + frozen * 2 + needs_grad);
  }

  bool add_aliases(const TensorInfo& info) {
    const Range range = ranges_[tensors_] = {info.data, info.end()};
    for (size_t other = 0; other < tensors_; ++other) {
      const bool meet = range.begin < ranges_[other].end && ranges_[other].begin < range.end;
      if (meet && !(put(other, range.begin - ranges_[other].begin) && put(kAlias, 0))) return false;
    }
    ++tensors_;
    return true;
  }

  struct Range {
    const char *begin, *end;
  };

  const Torch& torch_;
  const int64_t written_;
  bool grad_enabled_ = false;
  size_t size_ = 0, tensors_ = 0, position_ = 0;
  int64_t words_[kCapacity];
  Range ranges_[kMaxArguments];
  char* addresses_[kMaxArguments];
};

}  // namespace xfused
