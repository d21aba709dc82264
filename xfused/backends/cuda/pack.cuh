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
  if constexpr (std::is_same_v<T, BFloat16> && N % 2 == 0) {  // one instruction for each
    const auto pairs = bit_cast<Pack<uint32_t, N / 2>>(pack);
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i)
      wide[i] = bit_cast<float>(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
  } else {
    XFUSED_UNROLL
    for (int i = 0; i < N; ++i) wide[i] = widen(pack[i]);
  }
  return wide;
}

template <class T, int N>
XFUSED_DEVICE Pack<T, N> narrow(const Pack<Compute<T>, N>& wide) {
  Pack<T, N> pack;
  XFUSED_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = narrow<T>(wide[i]);
#ifdef __CUDA_ARCH__
  // Converting a pair runs at the full rate; the single conversions above, at an eighth of it.
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<uint32_t, N / 2> pairs;
    XFUSED_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const float a = wide[2 * i], b = wide[2 * i + 1];
      pairs[i] = std::is_same_v<T, Half> ? bit_cast<uint32_t>(__floats2half2_rn(a, b))
                                         : bit_cast<uint32_t>(__floats2bfloat162_rn(a, b));
    }
    pack = bit_cast<Pack<T, N>>(pairs);
  }
#endif
  return pack;
}

// A pack waits in registers as opaque words. As elements, each half would take a register, and
// the unpacking would make one load wait for the one before it.
template <class T, int N>
XFUSED_DEVICE Access<T, N> load_raw(const T* data) {
  return *reinterpret_cast<const Access<T, N>*>(data);
}

template <class T, int N>
XFUSED_DEVICE Pack<Compute<T>, N> opened(Access<T, N> raw) {
  return widen(bit_cast<Pack<T, N>>(raw));
}

// Starts a line of a tensor on its way to L2, which takes no register.
XFUSED_DEVICE void prefetch([[maybe_unused]] const void* data) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(data)));
#endif
}

// K packs of tables or weights whose one floating type is known only at run time. They are all
// requested before the first is converted.
template <class A, int N, int K, bool MayBeDouble = true>
XFUSED_DEVICE Pack<Pack<A, N>, K> load_packs_as(DType dtype, const char* const (&data)[K],
                                                const int64_t (&offsets)[K]) {
  Pack<Pack<A, N>, K> converted;
  with_float_type(dtype, [&](auto type) {
    using T = std::conditional_t<!MayBeDouble && sizeof(type) == 8, float, decltype(type)>;
    Pack<T, N> packs[K];
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k)
      packs[k] = load_pack<N>(reinterpret_cast<const T*>(data[k]) + offsets[k]);
    XFUSED_UNROLL
    for (int k = 0; k < K; ++k) {
      const auto wide = widen(packs[k]);
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) converted[k][i] = static_cast<A>(wide[i]);
    }
  });
  return converted;
}

constexpr int bytes_of(DType dtype) {
  switch (dtype) {
    case DType::kInt16:
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kInt32:
    case DType::kFloat32:
      return 4;
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
    default:
      return 1;
  }
}

// Whether every row of a tensor can be moved in packs of n elements. Absent tensors can.
inline bool packs_fit(const char* data, DType dtype, int64_t step, const int64_t* shape,
                      const int64_t* stride, int outer_rank, int stride_spacing, int n) {
  const int alignment = lesser(n * bytes_of(dtype), kAccessBytes);
  bool fit = step == 1 && reinterpret_cast<uintptr_t>(data) % alignment == 0;
  for (int dim = 0; dim < outer_rank; ++dim) {
    fit = fit && (shape[dim] == 1 || stride[dim * stride_spacing] % n == 0);
  }
  return fit || data == nullptr;
}

template <int Rank>
bool packs_fit(const View<Rank>& view, int n) {
  return view.shape[Rank - 1] % n == 0 && packs_fit(view.data, view.dtype, view.stride[Rank - 1],
                                                    view.shape, view.stride, Rank - 1, 1, n);
}

template <int K>
bool packs_fit(const Rows<K>& rows, int k, int n) {
  return rows.width % n == 0 && packs_fit(rows.data[k], rows.dtype[k], rows.step[k], rows.shape,
                                          &rows.stride[0][0] + k, rows.outer_rank, K, n);
}

// Calls body(n), with n a compile-time kPackSize<T> if `fit`, and 1 otherwise.
template <class T, class Body>
void with_pack_size(bool fit, Body&& body) {
  fit ? body(std::integral_constant<int, kPackSize<T>>{}) : body(std::integral_constant<int, 1>{});
}

}  // namespace xfused
