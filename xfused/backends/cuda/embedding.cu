#include "cuda/pack.cuh"
#include "native/embedding.h"

namespace xfused {
namespace {

// Loads that a thread requests before it uses the first.
constexpr int kInFlight = 4;

template <class W, int N>
__global__ void __launch_bounds__(kBlockThreads)
    lookup_kernel(const __grid_constant__ EmbeddingArgs args, const int64_t threads_per_row) {
  const int64_t width = args.weight.shape[1], spacing = threads_per_row * N;
  for_own_item(args.rows.count * threads_per_row, [&](int64_t item) {
    const int64_t first = take_digit(item, threads_per_row) * N;
    const auto at = args.rows.offsets(item);
    const int64_t id = args.id(at);
    if (!assert_in_range(id, args.shard.limit())) return;
    const int64_t row = args.shard.row_of(id);
    Pack<W, N> packs[kInFlight] = {};
    XFUSED_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t column = first + i * spacing;
      if (row >= 0 && column < width) packs[i] = load_pack<N>(args.weight.at<W>(row, column));
    }
    XFUSED_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t column = first + i * spacing;
      if (column < width) store_pack(args.rows.at<W>(EmbeddingArgs::kOut, at) + column, packs[i]);
    }
  });
}

template <class T>
void c_embedding(Arguments& in) {
  using W = Word<T>;
  const EmbeddingArgs args(in);
  const bool fit =
      packs_fit(args.weight, kPackSize<W>) && packs_fit(args.rows, args.kOut, kPackSize<W>);
  with_pack_size<W>(fit, [&](auto size) {
    constexpr int n = decltype(size)::value;
    const int64_t threads_per_row = ceil_div(args.weight.shape[1], n * kInFlight);
    launch_items(in.launch, lookup_kernel<W, n>, args.rows.count * threads_per_row, args,
                 threads_per_row);
  });
}

// A padding id may fill most of a batch. So `terms` is cut into chunks, and those that lie within
// one row's group are summed first, in parallel.
struct GroupedArgs : RowSumArgs {
  int64_t* counts;  // [rows]
  int64_t* owners;  // [tokens]: the row of each term
  View<2> chunk_sums;
  int64_t chunk_terms;

  explicit GroupedArgs(Arguments& in)
      : RowSumArgs(in),
        counts(in.view<1>().at<int64_t>()),
        owners(in.view<1>().at<int64_t>()),
        chunk_sums(in.view<2>()),
        chunk_terms(in.integer()) {}

  XFUSED_INLINE int64_t& terms_placed() const { return ends[shard.rows]; }
};

XFUSED_DEVICE int64_t fetch_add(int64_t& counter, int64_t amount) {
  using Counter = unsigned long long;
  return atomicAdd(reinterpret_cast<Counter*>(&counter), static_cast<Counter>(amount));
}

enum class Pass { kClear, kCount, kReserve, kPlace };

// A counting sort. Groups need not be in row order, so each reserves its place, with no scan.
__global__ void __launch_bounds__(kBlockThreads)
    grouping_kernel(const __grid_constant__ GroupedArgs args, const Pass pass,
                    const int64_t items) {
  for_own_item(items, [&](int64_t item) {
    if (pass == Pass::kClear) {
      args.ends[item] = 0;
      if (item < args.shard.rows) args.counts[item] = 0;
    } else if (pass == Pass::kReserve) {
      if (const int64_t count = args.counts[item])
        args.ends[item] = fetch_add(args.terms_placed(), count);
    } else {
      const auto at = args.tokens.offsets(item);
      const int64_t id = args.id(at);
      const int64_t row = assert_in_range(id, args.shard.limit()) ? args.shard.row_of(id) : -1;
      if (row < 0) return;
      const int64_t place = fetch_add((pass == Pass::kCount ? args.counts : args.ends)[row], 1);
      if (pass == Pass::kPlace) {
        args.terms[place] = at.of[GroupedArgs::kGrad];
        args.owners[place] = row;
      }
    }
  });
}

// Adds load(begin), ..., load(end - 1) to `sum`.
template <class A, int N, class Load>
XFUSED_DEVICE void accumulate(Pack<A, N>& sum, int64_t begin, int64_t end, Load&& load) {
  for (; begin < end; begin += kInFlight) {
    decltype(load(begin)) packs[kInFlight] = {};
    XFUSED_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (begin + i < end) packs[i] = load(begin + i);
    }
    XFUSED_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      XFUSED_UNROLL
      for (int lane = 0; lane < N; ++lane) sum[lane] += widen(packs[i][lane]);
    }
  }
}

// A thread sums one pack of columns: of a chunk if `chunks`, and otherwise of an output row.
template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 2 ? 6 : 8)
    sum_kernel(const __grid_constant__ GroupedArgs args, const bool chunks, const int64_t items,
               const Radix packs) {
  using A = Compute<T>;
  const Rows<2>& pieces = args.pieces;
  const int64_t size = args.chunk_terms;
  for_own_item(items, [&](int64_t item) {
    const int64_t column = take_digit(item, packs) * N;
    const int64_t piece = pieces.count == 1 ? 0 : take_digit(item, pieces.count);
    const auto at = pieces.offsets(piece);
    const T* grad = pieces.at<T>(GroupedArgs::kGrad, at) + column * pieces.step[GroupedArgs::kGrad];
    const auto term = [&](int64_t place) { return load_pack<N>(grad + args.terms[place]); };
    const auto chunk_sum = [&](int64_t chunk) {
      return args.chunk_sums.at<A>(chunk, piece * pieces.width + column);
    };
    Pack<A, N> sum{};
    if (chunks) {
      const int64_t begin = item * size, end = begin + size;
      if (end > args.terms_placed() || args.owners[begin] != args.owners[end - 1]) return;
      accumulate(sum, begin, end, term);
      return store_pack(chunk_sum(item), sum);
    }
    const int64_t end = args.ends[item];
    int64_t begin = end - args.counts[item];
    if (end - begin >= size) {
      const int64_t first = ceil_div(begin, size), last = end / size;
      accumulate(sum, begin, first * size, term);
      accumulate(sum, first, last, [&](int64_t chunk) { return load_pack<N>(chunk_sum(chunk)); });
      begin = last * size;
    }
    accumulate(sum, begin, end, term);
    T* out = pieces.at<T>(GroupedArgs::kOut, at) + item * args.row_stride;
    store_pack(out + column * pieces.step[GroupedArgs::kOut], narrow<T>(sum));
  });
}

template <class T>
void sum_into_rows(Arguments& in) {
  const GroupedArgs args(in);
  const int64_t rows = args.shard.rows, tokens = args.tokens.count;
  const auto group = [&](Pass pass, int64_t items) {
    launch_items(in.launch, grouping_kernel, items, args, pass, items);
  };
  group(Pass::kClear, rows + 1);
  group(Pass::kCount, tokens);
  group(Pass::kReserve, rows);
  group(Pass::kPlace, tokens);

  constexpr int pack = kPackSize<T>;
  bool fit = packs_fit(args.pieces, args.kGrad, pack) && packs_fit(args.pieces, args.kOut, pack);
  for (int dim = 0; dim < args.tokens.outer_rank; ++dim) {
    fit = fit && args.tokens.stride[dim][args.kGrad] % pack == 0;
  }
  with_pack_size<T>(fit, [&](auto size) {
    constexpr int n = decltype(size)::value;
    const auto sum = [&](bool chunks, int64_t count) {
      const int64_t items = count * args.pieces.count * (args.pieces.width / n);
      launch_items(in.launch, sum_kernel<T, n>, items, args, chunks, items,
                   Radix(args.pieces.width / n));
    };
    sum(true, args.chunk_sums.shape[0]);
    sum(false, rows);
  });
}

XFUSED_REGISTER_KERNEL(c_embedding, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(sum_into_rows, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
