// The forward pass of the elementwise ops and the gated activations.
#include "cpu/activator.h"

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
  constexpr int unit = kBatchElements<T>;
  parallel_for(threads_for(in.launch, weighted_bytes(args.formula.kind, bytes)),
               ceil_div(elements, unit), [&](int64_t begin, int64_t end) {
                 run(args, streaming, begin * unit, lesser(end * unit, elements));
               });
}

XFUSED_REGISTER_KERNEL(elementwise, XFUSED_FLOATS, int8_t, uint8_t, int32_t, int64_t);

}  // namespace
}  // namespace xfused::pointwise
