// Reads a tensor's address and layout from its Python object, without linking PyTorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

namespace xfused {

namespace nb = nanobind;

struct TensorInfo {
  static constexpr int kMaxRank = 64;  // PyTorch's own limit
  static constexpr int64_t kCpu = -1, kFirstXla = 1 << 20;

  char* data;       // on XLA, which has no addresses, the Python object's
  int64_t dtype;    // equal for equal dtypes; nothing more is promised
  int64_t device;   // likewise
  bool is_integer;  // false if not known
  int64_t element_bytes;
  int64_t rank;
  int64_t shape[kMaxRank];
  int64_t stride[kMaxRank];

  bool empty() const {
    for (int dim = 0; dim < rank; ++dim) {
      if (shape[dim] == 0) return true;
    }
    return false;
  }

  // One past the last byte, if not empty. PyTorch has no negative strides.
  const char* end() const {
    if (device >= kFirstXla) return data + 1;
    int64_t last = 0;
    for (int dim = 0; dim < rank; ++dim) last += (shape[dim] - 1) * stride[dim];
    return data + (last + 1) * element_bytes;
  }
};

// Uses DLPack's exchange table where torch has one (2.10 on), and Python attributes otherwise.
class TensorReader {
 public:
  explicit TensorReader(nb::handle tensor_type) {
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
    const auto* table =
        static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (table->major_version == 1) describe_ = table->describe;
  }

  // False unless the tensor is strided memory on a CPU or a CUDA device, or is on XLA.
  bool read(nb::handle tensor, TensorInfo& info) const {
    return (describe_ ? read_dlpack(tensor, info) : read_attributes(tensor, info)) &&
           (info.data != nullptr || info.empty());
  }

  char* data(nb::handle tensor) const {
    if (!describe_) return static_cast<char*>(PyLong_AsVoidPtr(tensor.attr(data_ptr_)().ptr()));
    Described described;
    if (describe_(tensor.ptr(), &described) != 0) throw nb::python_error();
    return described.data + described.byte_offset;
  }

 private:
  // The layouts of DLTensor and DLPackExchangeAPI in version 1 of the DLPack ABI.
  struct Described {
    char* data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    const int64_t *shape, *stride;
    uint64_t byte_offset;
  };
  struct Exchange {
    uint32_t major_version, minor_version;
    const void* unused[4];
    int (*describe)(void* tensor, Described* described);
  };

  bool read_dlpack(nb::handle tensor, TensorInfo& info) const {
    constexpr int cpu = 1, cuda = 2, unsigned_integer = 1;
    Described described;
    if (describe_(tensor.ptr(), &described) != 0) {
      PyErr_Clear();
      return false;
    }
    if (described.device_type != cpu && described.device_type != cuda) return false;
    if (described.rank > TensorInfo::kMaxRank) return false;
    info.data = described.data ? described.data + described.byte_offset : nullptr;
    info.dtype = described.dtype_code << 8 | described.dtype_bits;
    info.device = described.device_type == cpu ? TensorInfo::kCpu : described.device_index;
    info.is_integer = described.dtype_code <= unsigned_integer;
    info.element_bytes = described.dtype_bits / 8;
    info.rank = described.rank;
    for (int dim = 0; dim < info.rank; ++dim) {
      info.shape[dim] = described.shape[dim];
      info.stride[dim] = described.stride[dim];
    }
    return true;
  }

  bool read_attributes(nb::handle tensor, TensorInfo& info) const {
    try {
      if (nb::cast<bool>(tensor.attr(is_cpu_))) {
        info.device = TensorInfo::kCpu;
      } else if (nb::cast<bool>(tensor.attr(is_cuda_))) {
        info.device = nb::cast<int64_t>(tensor.attr(get_device_)());
      } else if (nb::cast<bool>(tensor.attr(is_xla_))) {
        info.device = TensorInfo::kFirstXla + nb::cast<int64_t>(tensor.attr(get_device_)());
      } else {
        return false;
      }
      const nb::object dtype = tensor.attr(dtype_);
      const auto shape = nb::cast<nb::tuple>(tensor.attr(shape_));
      const auto stride = nb::cast<nb::tuple>(tensor.attr(stride_)());
      if (shape.size() > TensorInfo::kMaxRank) return false;
      info.data = info.device >= TensorInfo::kFirstXla ? reinterpret_cast<char*>(tensor.ptr())
                                                       : data(tensor);
      info.dtype = reinterpret_cast<intptr_t>(dtype.ptr());
      info.is_integer = false;
      info.element_bytes = nb::cast<int64_t>(dtype.attr(itemsize_));
      info.rank = shape.size();
      for (int dim = 0; dim < info.rank; ++dim) {
        info.shape[dim] = nb::cast<int64_t>(shape[dim]);
        info.stride[dim] = nb::cast<int64_t>(stride[dim]);
      }
      return true;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      return false;  // sparse, nested, or otherwise without an address or strides
    }
  }

  // Never freed: these outlive the interpreter.
  static nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }

  int (*describe_)(void*, Described*) = nullptr;
  const nb::handle is_cpu_ = name("is_cpu"), is_cuda_ = name("is_cuda"), is_xla_ = name("is_xla"),
                   get_device_ = name("get_device"), data_ptr_ = name("data_ptr"),
                   dtype_ = name("dtype"), itemsize_ = name("itemsize"), shape_ = name("shape"),
                   stride_ = name("stride");
};

}  // namespace xfused
