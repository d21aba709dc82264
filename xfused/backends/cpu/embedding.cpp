#include "native/embedding.h"

#include "cpu/parallel.h"

namespace xfused {
namespace {

constexpr int64_t kShortRow = 256, kTermsAhead = 8;

template <class W>
void clear_span(Span<W> span, int64_t width) {
  for_each_vector<W>(width, span.step == 1,
                     [&](auto lanes) XFUSED_LAMBDA { store_stored(span, lanes, Vec<W>{}); });
}

template <class W>
void look_up(Arguments& in) {
  const EmbeddingArgs args(in);
  const Rows<2>& rows = args.rows;
  for (int64_t token = 0; token < rows.count; ++token) {
    args.shard.require_valid("ids", args.id(rows.offsets(token)));
  }
  const int64_t width = args.weight.shape[1], bytes = 2 * sizeof(W) * rows.count * width;
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(in.launch, bytes), rows.count, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const auto at = rows.offsets(token);
      const auto out = output_span(rows.at<W>(args.kOut, at), 1, width, streaming);
      const int64_t row = args.shard.row_of(args.id(at));
      if (row < 0) clear_span(out, width);
      else copy_span<W>({args.weight.at<W>(row), args.weight.stride[1]}, out, width);
    }
  });
}

template <class T>
void c_embedding(Arguments& in) {
  look_up<Word<T>>(in);
}

// Calls body(row, the offset of its gradient) for each token whose row the shard holds, in order.
// The compiler knows that no store changes the copies.
template <class Body>
XFUSED_INLINE void for_each_held(const Rows<2> tokens, const Shard shard, const char* name,
                                 Body&& body) {
  constexpr int ids = RowSumArgs::kIds;
  for (int64_t token = 0; token < tokens.count; ++token) {
    const auto at = tokens.offsets(token);
    const int64_t id = load_index(tokens.data[ids], tokens.dtype[ids], at.of[ids]);
    if (!in_range(id, shard.limit())) shard.require_valid(name, id);
    if (const int64_t row = shard.row_of(id); row >= 0) body(row, at.of[RowSumArgs::kGrad]);
  }
}

// A counting sort, which keeps each row's tokens in order, so that sums repeat bit for bit.
void group_by_row(const RowSumArgs& args, const char* name) {
  memset(args.ends, 0, (args.shard.rows + 1) * sizeof(int64_t));
  for_each_held(args.tokens, args.shard, name, [&](int64_t row, int64_t) { ++args.ends[row + 1]; });
  for (int64_t row = 0; row < args.shard.rows; ++row) args.ends[row + 1] += args.ends[row];
  for_each_held(args.tokens, args.shard, name,
                [&](int64_t row, int64_t offset) { args.terms[args.ends[row]++] = offset; });
}

template <class T>
void sum_terms(Span<const T> grad, const int64_t* terms, int64_t count, Span<T> out,
               int64_t width) {
  using A = Compute<T>;
  const bool adjacent = grad.step == 1 && out.step == 1;
  if (width <= kShortRow) {  // the terms stay in the cache, so the sums can stay in a register
    return for_each_vector<A>(width, adjacent, [&](auto lanes) XFUSED_LAMBDA {
      Vec<A> sum{};
      for (int64_t term = 0; term < count; ++term) {
        sum += load(Span<const T>{grad.data + terms[term], grad.step}, lanes);
      }
      store(out, lanes, sum);
    });
  }
  const Span<A> sums{count > 1 ? scratch<A>(width) : nullptr};
  for (int64_t term = 0; term < count; ++term) {
    const Span<const T> addend{grad.data + terms[term], grad.step};
    for_each_vector<A>(width, adjacent, [&](auto lanes) XFUSED_LAMBDA {
      const Vec<A> sum = (term == 0 ? Vec<A>{} : load(sums, lanes)) + load(addend, lanes);
      term + 1 == count ? store(out, lanes, sum) : store(sums, lanes, sum);
    });
  }
}

template <class T>
void sum_into_rows(Arguments& in) {
  const RowSumArgs args(in);
  group_by_row(args, in.flag() ? "ids" : "index");
  const Rows<2>& pieces = args.pieces;
  const int64_t rows = args.shard.rows, width = pieces.width;
  if (rows == 0) return;
  // Threads get equal traffic, rather than equal rows: common ids gather at a vocabulary's start.
  const int64_t terms = args.ends[rows - 1], work = rows + terms;
  const int64_t bytes = work * pieces.count * width * sizeof(T);
  const auto first_row = [&](int64_t unit) {
    int64_t low = 0, high = rows;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (middle + args.ends[middle] < unit) low = middle + 1;
      else high = middle;
    }
    return low;
  };
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(in.launch, bytes), work, [&](int64_t begin, int64_t end) {
    for (int64_t row = first_row(begin), last = first_row(end); row < last; ++row) {
      const int64_t first = row == 0 ? 0 : args.ends[row - 1], count = args.ends[row] - first;
      const int64_t soon = lesser(first + kTermsAhead, terms);
      for (int64_t term = soon; width <= kShortRow && term < lesser(soon + count, terms); ++term) {
        prefetch(pieces.at<T>(args.kGrad, {}) + args.terms[term], width);
      }
      for (int64_t piece = 0; piece < pieces.count; ++piece) {
        const auto at = pieces.offsets(piece);
        const auto out = output_span(pieces.at<T>(args.kOut, at) + row * args.row_stride,
                                     pieces.step[args.kOut], width, streaming);
        if (count == 0) {
          clear_span<Word<T>>({reinterpret_cast<Word<T>*>(out.data), out.step, out.streaming},
                              width);
        } else {
          sum_terms<T>({pieces.at<T>(args.kGrad, at), pieces.step[args.kGrad]}, args.terms + first,
                       count, out, width);
        }
      }
    }
  });
}

// For rows of a few elements, which cost less to add in place than to sort. The sums are contiguous
// and in the working type.
template <class T>
void add_into_rows(Arguments& in) {
  using A = Compute<T>;
  const Rows<2> tokens = in.rows<2>();
  A* const sums = in.view<1>().at<A>();
  const Shard shard(in);
  const char* const name = in.flag() ? "ids" : "index";
  const T* const grad = tokens.at<T>(RowSumArgs::kGrad, {});
  const auto add = [&, step = tokens.step[RowSumArgs::kGrad]](int64_t width) XFUSED_LAMBDA {
    memset(sums, 0, shard.rows * width * sizeof(A));
    for_each_held(tokens, shard, name, [&](int64_t row, int64_t offset) XFUSED_LAMBDA {
      for (int64_t i = 0; i < width; ++i)
        sums[row * width + i] += widen_one(grad + offset + i * step);
    });
  };
  tokens.width == 1 ? add(1) : add(tokens.width);
}

XFUSED_REGISTER_KERNEL(add_into_rows, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(c_embedding, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(sum_into_rows, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
