// A call's signature: bytes that are equal for two calls exactly when one checked plan serves both.
// Collecting them in Python would cost several times as much as a small kernel does.
#pragma once

#include <cstring>

#include "binding/tensor_reader.h"

namespace xfused {

// What the signature needs of torch. The handles are never freed.
struct Torch {
  Torch(nb::handle tensor, nb::handle parameter, nb::handle dtype, nb::handle grad_enabled)
      : reader(tensor),
        tensor_type(tensor.inc_ref()),
        parameter_type(parameter.inc_ref()),
        dtype_type(dtype.inc_ref()),
        is_grad_enabled(grad_enabled.inc_ref()),
        is_neg(nb::getattr(tensor, "is_neg").release()),
        requires_grad(PyUnicode_InternFromString("requires_grad")) {}

  TensorReader reader;
  nb::handle tensor_type, parameter_type, dtype_type, is_grad_enabled, is_neg, requires_grad;
};

class Signature {
 public:
  // With `aliasing`, the signature also holds the distance between any two tensors whose address
  // ranges meet, which settles whether they overlap.
  Signature(const Torch& torch, bool aliasing) : torch_(torch), aliasing_(aliasing) {}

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
      for (nb::handle item : value) {
        if (!PyLong_CheckExact(item.ptr()) || !add(item)) return false;
      }
      return put(kSequence, nb::len(value));
    }
    return false;
  }

  nb::bytes bytes() const { return nb::bytes(reinterpret_cast<const char*>(words_), size_ * 8); }

 private:
  enum Tag : int64_t { kSingleton, kFloat, kInteger, kText, kSequence, kTensor, kAlias };
  static constexpr size_t kCapacity = 1024, kMaxTensors = 32;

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
    if (aliasing_ && !info.empty() && !add_aliases(info)) return false;
    for (int dim = 0; dim < info.rank; ++dim) {
      if (!put(info.shape[dim], info.stride[dim])) return false;
    }
    const bool needs_grad = nb::getattr(tensor, torch_.requires_grad).is(Py_True) &&
                            torch_.is_grad_enabled().is(Py_True);
    return put(info.dtype, info.device) && put(kTensor, info.rank * 2 + needs_grad);
  }

  bool add_aliases(const TensorInfo& info) {
    if (tensors_ == kMaxTensors) return false;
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
  const bool aliasing_;
  size_t size_ = 0, tensors_ = 0;
  int64_t words_[kCapacity];
  Range ranges_[kMaxTensors];
};

}  // namespace xfused
