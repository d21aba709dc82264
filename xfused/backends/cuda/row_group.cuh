// A group of threads that holds a row in its registers, for kernels that pass over it several
// times. Which thread holds which element depends on the width alone, not on alignment.
#pragma once

#include <algorithm>

#include "cuda/reduce.cuh"

namespace xfused {

namespace detail {

// Out of line, since every load and store has this fallback.
template <class Unit, class W>
__device__ __noinline__ Unit load_unaligned(const W* data, int count) {
  constexpr int n = sizeof(Unit) / sizeof(W);
  Pack<W, n> pack;
  XFUSED_UNROLL
  for (int i = 0; i < n; ++i) pack[i] = i < count ? data[i] : W{};
  return bit_cast<Unit>(pack);
}

template <class Unit, class W>
__device__ __noinline__ void store_unaligned(W* data, int count, Unit bits) {
  constexpr int n = sizeof(Unit) / sizeof(W);
  const auto pack = bit_cast<Pack<W, n>>(bits);
  XFUSED_UNROLL
  for (int i = 0; i < n; ++i) {
    if (i < count) data[i] = pack[i];
  }
}

}  // namespace detail

// Up to N adjacent elements of a row: `count` of them exist, from `column` on. Regular promises
// all or none of them, aligned as a pack.
template <bool Regular>
struct Place {
  int64_t column;
  int count;
};

// N elements as they are stored. They stay opaque words until they are used, so that a load does
// not wait for the one before it. Elements past the row's end are zeros.
template <class T, int N>
struct Held {
  using Unit = Access<T, N>;
  static constexpr int kUnit = sizeof(Unit) / sizeof(T), kUnits = N / kUnit;

  Pack<Unit, kUnits> units;

  template <bool Regular>
  static XFUSED_DEVICE Held load(const T* row, Place<Regular> place) {
    Held held{};
    XFUSED_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const auto* data = reinterpret_cast<const Word<T>*>(row + place.column) + i * kUnit;
      const int count = lesser(place.count - i * kUnit, int{kUnit});
      if (Regular ? place.count > 0 : is_whole(data, count))
        held.units[i] = *reinterpret_cast<const Unit*>(data);
      else if (!Regular && count > 0) held.units[i] = detail::load_unaligned<Unit>(data, count);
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
        *reinterpret_cast<Unit*>(data) = units[i];
      else if (!Regular && count > 0) detail::store_unaligned(data, count, units[i]);
    }
  }

  static XFUSED_DEVICE Held rounded(const Pack<Compute<T>, N>& values) {
    return bit_cast<Held>(narrow<T>(values));
  }

  XFUSED_DEVICE Pack<Compute<T>, N> values() const { return widen(bit_cast<Pack<T, N>>(units)); }

 private:
  static XFUSED_DEVICE bool is_whole(const void* data, int count) {
    return count == kUnit && reinterpret_cast<uintptr_t>(data) % sizeof(Unit) == 0;
  }
};

// Each thread holds P packs of N elements: between them, a slab of the row. Most rows are one slab
// and are read once. A wider one is read again, from L2 if it fits, in every pass.
template <int N, int P, bool Regular>
struct RowGroup {
  static constexpr int kPack = N, kPacks = P;
  static constexpr bool kRegular = Regular;

  int64_t width;
  int threads;
  int shift;  // log2(threads), for a group within a warp

  // Short rows still get `least` threads, so that an access covers whole 32-byte sectors.
  RowGroup(int64_t width, int least) : width(width) {
    const int64_t packs = ceil_div(width, N), needed = ceil_div(packs, P);
    threads = needed > kWarpSize ? lesser<int64_t>(whole_warps(needed), kMaxGroupThreads)
                                 : threads_for(std::max(needed, lesser<int64_t>(packs, least)));
    shift = __builtin_ctz(threads);
  }

  XFUSED_INLINE int block_threads() const { return threads > kWarpSize ? threads : kBlockThreads; }
  XFUSED_INLINE int groups_per_block() const {
    return threads > kWarpSize ? 1 : kBlockThreads >> shift;
  }
  XFUSED_INLINE int slab() const { return threads * N * P; }
  XFUSED_INLINE bool is_wide() const { return !Regular && width > slab(); }

  // Launches a group per item. The kernel's last parameter is this object.
  template <class Kernel, class... Values>
  void launch(const Launch& launch, Kernel kernel, int64_t items, const Values&... values) const {
    launch_kernel(launch, kernel, ceil_div(items, groups_per_block()), dim3(block_threads()),
                  values..., *this);
  }

  // Spare groups get items past the end, since they must still take part in shuffles.
  XFUSED_DEVICE int64_t item() const {
    return int64_t{blockIdx.x} * groups_per_block() + in_block();
  }
  XFUSED_DEVICE int in_block() const { return threads > kWarpSize ? 0 : threadIdx.x >> shift; }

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

// Calls body(group) with a RowGroup whose threads each hold `Bytes` of a row `width` wide.
// It is regular if that is one slab, and the rows and the views move in whole packs. That spares
// many registers. float64 is too rare to be worth it.
template <class T, int Bytes, int Least, int K, class Body, class... Views>
void with_row_group(int64_t width, const Rows<K>& rows, Body&& body, const Views&... views) {
  constexpr int held = Bytes / sizeof(T);
  const auto with_pack = [&](auto size) {
    constexpr int n = decltype(size)::value;
    if constexpr (!std::is_same_v<T, double>) {
      bool regular = width <= kMaxGroupThreads * held && (packs_fit(views, n) && ...);
      for (int k = 0; k < K; ++k) regular = regular && packs_fit(rows, k, n);
      if (regular) return body(RowGroup<n, held / n, true>(width, Least));
    }
    body(RowGroup<n, held / n, false>(width, Least));
  };
  if constexpr (sizeof(T) ==
                2) {  // every other row of such a width starts half way through 16 bytes
    if (rows.width % 8 == 4) return with_pack(std::integral_constant<int, 4>{});
  }
  with_pack(std::integral_constant<int, kPackSize<T>>{});
}

}  // namespace xfused
