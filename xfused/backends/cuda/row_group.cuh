// A group of threads that holds a row in its registers, for kernels that pass over it several
// times. Which thread holds which element depends on the width alone, not on alignment.
#pragma once

#include "cuda/reduce.cuh"

namespace xfused {

constexpr int kMaxGroupThreads = 512;

namespace detail {

// Out of line, since every load and store has this fallback.
template <class W>
__device__ __noinline__ uint4 load_unaligned(const W* data, int count) {
  constexpr int n = kPackSize<W>;
  if (count == n && reinterpret_cast<uintptr_t>(data) % sizeof(uint2) == 0) {
    const uint2* halves = reinterpret_cast<const uint2*>(data);
    return {halves[0].x, halves[0].y, halves[1].x, halves[1].y};
  }
  Pack<W, n> pack;
  XFUSED_UNROLL
  for (int i = 0; i < n; ++i) pack[i] = i < count ? data[i] : W{};
  return bit_cast<uint4>(pack);
}

template <class W>
__device__ __noinline__ void store_unaligned(W* data, int count, uint4 bits) {
  constexpr int n = kPackSize<W>;
  if (count == n && reinterpret_cast<uintptr_t>(data) % sizeof(uint2) == 0) {
    reinterpret_cast<uint2*>(data)[0] = {bits.x, bits.y};
    reinterpret_cast<uint2*>(data)[1] = {bits.z, bits.w};
    return;
  }
  const auto pack = bit_cast<Pack<W, n>>(bits);
  XFUSED_UNROLL
  for (int i = 0; i < n; ++i) {
    if (i < count) data[i] = pack[i];
  }
}

}  // namespace detail

// Up to N adjacent elements of a row: `count` of them exist, from `column` on. Regular promises
// all or none of them, at a multiple of 16 bytes.
template <bool Regular>
struct Place {
  int64_t column;
  int count;
};

// N elements as they are stored. They stay opaque words until they are used, so that a load does
// not wait for the one before it. Elements past the row's end are zeros.
template <class T, int N>
struct Held {
  static constexpr int kUnit = kPackSize<T>, kUnits = N / kUnit;

  Pack<uint4, kUnits> units;

  template <bool Regular>
  static XFUSED_DEVICE Held load(const T* row, Place<Regular> place) {
    Held held{};
    XFUSED_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const auto* data = reinterpret_cast<const Word<T>*>(row + place.column) + i * kUnit;
      const int count = lesser(place.count - i * kUnit, int{kUnit});
      if (Regular ? place.count > 0 : is_whole(data, count))
        held.units[i] = *reinterpret_cast<const uint4*>(data);
      else if (!Regular && count > 0) held.units[i] = detail::load_unaligned(data, count);
    }
    return held;
  }

  template <bool Regular>
  XFUSED_DEVICE void store(T* row, Place<Regular> place) const {
    XFUSED_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      auto* data = reinterpret_cast<Word<T>*>(row + place.column) + i * kUnit;
      const int count = lesser(place.count - i * kUnit, int{kUnit});
      if (Regular ? place.count > 0 : is_whole(data, count))
        *reinterpret_cast<uint4*>(data) = units[i];
      else if (!Regular && count > 0) detail::store_unaligned(data, count, units[i]);
    }
  }

  static XFUSED_DEVICE Held rounded(const Pack<Compute<T>, N>& values) {
    return bit_cast<Held>(narrow<T>(values));
  }

  XFUSED_DEVICE Pack<Compute<T>, N> values() const { return widen(bit_cast<Pack<T, N>>(units)); }

 private:
  static XFUSED_DEVICE bool is_whole(const void* data, int count) {
    return count == kUnit && reinterpret_cast<uintptr_t>(data) % kAccessBytes == 0;
  }
};

// Each thread holds P packs of N elements: between them, a slab of the row. Most rows are one slab
// and are read once. A wider one is read again, from L2 if it fits, in every pass.
template <int N, int P, bool Regular>
struct RowGroup {
  int64_t width;
  int threads;

  explicit RowGroup(int64_t width) : width(width), threads(1) {
    const int64_t packs = ceil_div(width, N), needed = ceil_div(packs, P);
    // At least four, so that each access of a group covers 64 adjacent bytes.
    while (threads < kWarpSize && (threads < needed || threads < lesser<int64_t>(packs, 4))) {
      threads *= 2;
    }
    if (needed > kWarpSize) {
      threads = lesser<int64_t>(ceil_div(needed, kWarpSize) * kWarpSize, kMaxGroupThreads);
    }
  }

  XFUSED_INLINE int block_threads() const { return threads > kWarpSize ? threads : kBlockThreads; }
  XFUSED_INLINE int groups_per_block() const { return block_threads() / threads; }
  XFUSED_INLINE int slab() const { return threads * N * P; }
  XFUSED_INLINE bool is_wide() const { return !Regular && width > slab(); }

  // Launches a group per item; no tensor that fits in memory has too many rows for the grid.
  // The kernel's last parameter is this object.
  template <class Kernel, class Args>
  void launch(const Launch& launch, Kernel kernel, int64_t items, const Args& args) const {
    launch_kernel(launch, kernel, ceil_div(items, groups_per_block()), dim3(block_threads()), args,
                  *this);
  }

  // Spare groups get items past the end, since they must still take part in shuffles.
  XFUSED_DEVICE int64_t item() const {
    if (threads > kWarpSize) return blockIdx.x;
    return int64_t{blockIdx.x} * (kBlockThreads / threads) + threadIdx.x / threads;
  }

  // Calls body(p, place) for this thread's packs of a slab. Unless `present`, they are all empty.
  template <class Body>
  XFUSED_DEVICE void for_each_pack(int64_t start, bool present, Body&& body) const {
    const int member = threads > kWarpSize ? threadIdx.x : threadIdx.x & (threads - 1);
    const int length = present ? static_cast<int>(lesser<int64_t>(width - start, slab())) : 0;
    XFUSED_UNROLL
    for (int p = 0; p < P; ++p) {
      const int within = (p * threads + member) * N;
      const int count = Regular ? (within < length ? N : 0) : lesser(length - within, N);
      body(p, Place<Regular>{start + within, count});
    }
  }

  template <class Body>
  XFUSED_DEVICE void for_each_slab(Body&& body) const {
    int64_t start = 0;
    do body(start);
    while (!Regular && (start += slab()) < width);
  }
};

// Calls body(regular) with a compile-time flag: whether the rows are one slab, and they and the
// views move in whole packs. That spares many registers. float64 is too rare to be worth it.
template <class T, int P, int K, class Body, class... Views>
void with_regularity(const Rows<K>& rows, Body&& body, const Views&... views) {
  if constexpr (!std::is_same_v<T, double>) {
    constexpr int n = kPackSize<T>;
    bool regular = rows.width <= kMaxGroupThreads * n * P && (packs_fit(views, n) && ...);
    for (int k = 0; k < K; ++k) regular = regular && packs_fit(rows, k, n);
    if (regular) return body(std::true_type{});
  }
  body(std::false_type{});
}

}  // namespace xfused
