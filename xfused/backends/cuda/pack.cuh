// Elements in registers: conversions, and packs that move in 16-byte accesses.
// Kernels are templates over the pack's length N: kPackSize<T> if every tensor is aligned and
// has adjacent elements, else 1, which serves any stride.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/launch.cuh"

namespace xfused {

constexpr int kAccessBytes = 16;

template <class T>
constexpr int kPackSize = kAccessBytes / sizeof(T);

XFUSED_INLINE float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
XFUSED_INLINE double mul_add(double a, double b, double c) { return fma(a, b, c); }

template <class T>
XFUSED_DEVICE Compute<T> widen(T value) {
  if constexpr (std::is_same_v<T, Half>) return __half2float(__ushort_as_half(value.bits));
  else if constexpr (std::is_same_v<T, BFloat16>)
    return __bfloat162float(__ushort_as_bfloat16(value.bits));
  else return value;
}

// Rounds to nearest, ties to even.
template <class T>
XFUSED_DEVICE T narrow(Compute<T> value) {
  if constexpr (std::is_same_v<T, Half>) return {__half_as_ushort(__float2half_rn(value))};
  else if constexpr (std::is_same_v<T, BFloat16>)
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  else return value;
}

template <class T, int N>
struct Pack {
  T values[N];

  XFUSED_DEVICE T& operator[](int i) { return values[i]; }
  XFUSED_DEVICE const T& operator[](int i) const { return values[i]; }
};

// The widest type that moves a pack of this size. The pack's address must be aligned to it.
template <class T, int N, int Bytes = sizeof(T) * N>
using Access =
    std::conditional_t<Bytes >= 16, uint4, std::conditional_t<Bytes == 8, uint2, Word<Pack<T, N>>>>;

template <int N, class T>
XFUSED_DEVICE Pack<T, N> load_pack(const T* data) {
  using Unit = Access<T, N>;
  constexpr int count = sizeof(T) * N / sizeof(Unit);
  Pack<Unit, count> units;
  XFUSED_UNROLL
  for (int i = 0; i < count; ++i) units[i] = reinterpret_cast<const Unit*>(data)[i];
  return bit_cast<Pack<T, N>>(units);
}

// To global memory.
template <class T, int N>
XFUSED_DEVICE void store_pack(T* data, const Pack<T, N>& pack) {
  using Unit = Access<T, N>;
  constexpr int count = sizeof(T) * N / sizeof(Unit);
  const auto units = bit_cast<Pack<Unit, count>>(pack);
  XFUSED_UNROLL
  for (int i = 0; i < count; ++i) {
    // nvcc splits a plain assignment of 16-bit elements into four stores.
    if constexpr (sizeof(Unit) == kAccessBytes) __stwb(reinterpret_cast<Unit*>(data) + i, units[i]);
    else reinterpret_cast<Unit*>(data)[i] = units[i];
  }
}

template <class T, int N>
XFUSED_DEVICE Pack<Compute<T>, N> widen(const Pack<T, N>& pack) {
  Pack<Compute<T>, N> wide;
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) wide[i] = widen(pack[i]);
  return wide;
}

template <class T, int N>
XFUSED_DEVICE Pack<T, N> narrow(const Pack<Compute<T>, N>& wide) {
  Pack<T, N> pack;
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = narrow<T>(wide[i]);
  return pack;
}

// Loads from a table or a weight, whose floating type is known only at run time.
template <class A, int N>
XFUSED_DEVICE Pack<A, N> load_pack_as(const char* data, DType dtype, int64_t offset) {
  Pack<A, N> converted;
  const auto load = [&](auto type) {
    const auto wide = widen(load_pack<N>(reinterpret_cast<const decltype(type)*>(data) + offset));
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i) converted[i] = static_cast<A>(wide[i]);
  };
  with_float_type(dtype, load);
  return converted;
}

// Whether every row of a tensor can be moved in packs of n elements. Absent tensors can.
inline bool packs_fit(const char* data, int64_t step, const int64_t* shape, const int64_t* stride,
                      int outer_rank, int stride_spacing, int n) {
  bool fit = step == 1 && reinterpret_cast<uintptr_t>(data) % kAccessBytes == 0;
  for (int dim = 0; dim < outer_rank; ++dim) {
    fit = fit && (shape[dim] == 1 || stride[dim * stride_spacing] % n == 0);
  }
  return fit || data == nullptr;
}

template <int Rank>
bool packs_fit(const View<Rank>& view, int n) {
  return view.shape[Rank - 1] % n == 0 &&
         packs_fit(view.data, view.stride[Rank - 1], view.shape, view.stride, Rank - 1, 1, n);
}

template <int K>
bool packs_fit(const Rows<K>& rows, int k, int n) {
  return rows.width % n == 0 && packs_fit(rows.data[k], rows.step[k], rows.shape,
                                          &rows.stride[0][0] + k, rows.outer_rank, K, n);
}

// Calls body(n), with n a compile-time kPackSize<T> if `fit`, and 1 otherwise.
template <class T, class Body>
void with_pack_size(bool fit, Body&& body) {
  fit ? body(std::integral_constant<int, kPackSize<T>>{}) : body(std::integral_constant<int, 1>{});
}

}  // namespace xfused
