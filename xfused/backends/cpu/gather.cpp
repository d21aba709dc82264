#include "native/gather.h"

#include "cpu/parallel.h"

namespace xfused {
namespace {

template <class W>
void gather_words(Arguments& in) {
  const GatherArgs args(in);
  const Rows<3>& rows = args.rows;
  for (int64_t row = 0; row < rows.count; ++row) {
    require_in_range("index", args.index(rows.offsets(row)), args.table_rows);
  }
  const int64_t bytes = 2 * sizeof(W) * rows.count * rows.width;
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(in.launch, bytes), rows.count, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const auto at = rows.offsets(row);
      const W* source = rows.at<W>(args.kTable, at) + args.index(at) * args.table_stride;
      copy_span<W>(
          {source, rows.step[args.kTable]},
          output_span(rows.at<W>(args.kOut, at), rows.step[args.kOut], rows.width, streaming),
          rows.width);
    }
  });
}

template <class T>
void gather_rows(Arguments& in) {
  gather_words<Word<T>>(in);
}

XFUSED_REGISTER_KERNEL(gather_rows, XFUSED_ALL_TYPES);

}  // namespace
}  // namespace xfused
