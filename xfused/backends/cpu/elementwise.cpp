// The forward pass of the elementwise ops and the gated activations.
#include "cpu/activator.h"
#include "cpu/joined_rows.h"
#include "cpu/transpose.h"

namespace xfused::pointwise {
namespace {

// Elements [begin, end), counted along the rows.
template <class T, class Activator>
void forward_range(const ElementwiseArgs<Working<T>>& args, bool streaming, int64_t begin,
                   int64_t end) {
  const Rows<3>& rows = args.rows;
  const auto formula = args.formula;
  const Activator activator(formula);
  for (int64_t row = begin / rows.width, column = begin % rows.width; begin < end;
       ++row, column = 0) {
    const int64_t width = lesser(rows.width - column, end - begin);
    const auto offsets = rows.offsets(row);
    Strip<T> x(rows, kX, offsets.of[kX], column);
    Strip<T> y(rows, kY, offsets.of[kY], column, formula.number);
    Strip<T> out(rows, kResult, offsets.of[kResult], column);
    const int head = streaming ? out.elements_before_line() : 0;
    out.set_streaming(streaming);
    if (streaming) x.prefetch_ahead(next_row(rows, kX)), y.prefetch_ahead(next_row(rows, kY));
    const bool direct =
        kIsTuned<T> && x.loads_directly() && y.loads_directly() && out.stores_directly(head);
    for_each_batch<T>(width, head, direct, [&](int64_t at, auto count) XFUSED_LAMBDA {
      out.store(at, count, formula.forward(x.load(at, count), y.load(at, count), activator));
    });
    begin += width;
  }
}

// Rows [begin, end), a block at a time, with each transposed operand turned in scratch memory.
template <class T, class Run>
void forward_blocks(const ElementwiseArgs<Working<T>>& args, Run run, int64_t begin, int64_t end) {
  const Rows<3>& rows = args.rows;
  // The spare line keeps a block's rows in different sets of the cache.
  constexpr int64_t pitch = kBlockColumns + kCacheLineBytes / sizeof(T);
  T* const turned = scratch<T>(2 * kBlockRows * pitch);
  auto local = args;
  Rows<3>& block = local.rows;
  block.outer_rank = 1;
  for_each_block(rows, begin, end, [&](auto at, int64_t column, int count, int columns) {
    block.count = block.shape[0] = count, block.width = columns;
    for (int k : {kResult, kX, kY}) {
      if (!rows.has(k)) continue;
      with_float_type(rows.dtype[k], [&](auto type) {
        block.data[k] =
            reinterpret_cast<char*>(rows.at<decltype(type)>(k, at) + column * rows.step[k]);
      });
      block.stride[0][k] = rows.stride[rows.outer_rank - 1][k];
      if (k == kResult || !is_transposed<T>(rows, k)) continue;
      T* const copy = turned + (k - kX) * kBlockRows * pitch;
      transpose(copy, pitch, reinterpret_cast<const T*>(block.data[k]), rows.step[k], count,
                columns);
      block.data[k] = reinterpret_cast<char*>(copy), block.step[k] = 1, block.stride[0][k] = pitch;
    }
    run(local, false, 0, count * columns);
  });
}

// The text matches require_divisors in ops/elementwise.py.
void require_divisors(const Rows<3>& rows) {
  const int64_t width = rows.step[kY] == 0 ? 1 : rows.width;
  for (int64_t row = 0; row < rows.count; ++row) {
    const int64_t offset = rows.offsets(row).of[kY];
    for (int64_t column = 0; column < width; ++column) {
      if (load_index(rows.data[kY], rows.dtype[kY], offset + column * rows.step[kY]) == 0) {
        fail(Status::kZeroDivisionError, "expected %s to have no zeros, got 0", "y");
      }
    }
  }
}

template <class T>
void elementwise(Arguments& in) {
  const ElementwiseArgs<Working<T>> args(in);
  const Rows<3>& rows = args.rows;
  if (kIsExact<T> && args.formula.op == Operator::kDiv && rows.has(kY)) require_divisors(rows);

  const int64_t elements = rows.count * rows.width, bytes = bytes_moved<T>(rows);
  const bool in_place = rows.data[kResult] == rows.data[kX] || rows.data[kResult] == rows.data[kY];
  const bool streaming = should_stream(bytes) && !in_place && rows.width >= kStreamedWidth;
  const auto run = with_activator<T, false>(
      args.formula, [](auto activator) { return &forward_range<T, decltype(activator)>; });
  const int threads = threads_for(in.launch, weighted_bytes(args.formula.kind, bytes));
  if constexpr (!std::is_integral_v<T>) {
    const bool transposed = is_transposed<T>(rows, kX) || is_transposed<T>(rows, kY);
    if (transposed && rows.width >= kLanes<Compute<T>>) {
      return parallel_for(threads, rows.count, [&](int64_t begin, int64_t end) {
        forward_blocks<T>(args, run, begin, end);
      });
    }
  }
  if (is_worth_joining(rows, rows.count)) {
    return parallel_for(threads, rows.count, [&](int64_t begin, int64_t end) {
      auto local = args;
      for_each_joined<T, 3>(rows, local.rows, 1 << kResult, begin, end,
                            [&](int64_t, int) { run(local, false, 0, local.rows.width); });
    });
  }
  constexpr int unit = kBatchElements<T>;
  parallel_for(threads, ceil_div(elements, unit), [&](int64_t begin, int64_t end) {
    run(args, streaming, begin * unit, lesser(end * unit, elements));
  });
}

XFUSED_REGISTER_KERNEL(elementwise, XFUSED_FLOATS, int8_t, uint8_t, int32_t, int64_t);

}  // namespace
}  // namespace xfused::pointwise
