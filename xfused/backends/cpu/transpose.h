// Turns a block whose columns are adjacent in memory into one whose rows are.
#pragma once

#include "cpu/span.h"

namespace xfused {

// Whether tensor k is of type T, and has adjacent elements down its columns instead of along rows.
template <class T, int K>
bool is_transposed(const Rows<K>& rows, int k) {
  return rows.dtype[k] == kDTypeOf<T> && rows.step[k] > 1 && rows.outer_rank > 0 &&
         rows.stride[rows.outer_rank - 1][k] == 1;
}

// to[row * to_stride + column] = from[column * from_stride + row]
template <class T>
__attribute__((noinline)) void transpose(T* to, int64_t to_stride, const T* from,
                                         int64_t from_stride, int rows, int columns) {
  using V = Vec<Compute<T>>;
  constexpr int lanes = kLanes<Compute<T>>;
  const auto square = [&](auto down, auto across) XFUSED_LAMBDA {
    const auto count = [&](auto side) XFUSED_LAMBDA {
      if constexpr (std::is_same_v<decltype(side), Whole>) return lanes;
      else return side.count;
    };
    V vectors[lanes] = {}, zipped[lanes];
    XFUSED_UNROLL
    for (int i = 0; i < lanes; ++i) {
      if (i < count(across))
        vectors[i] = load(Span<const T>{from + (across.at + i) * from_stride}, down);
    }
    XFUSED_UNROLL
    for (int round = 1; round < lanes; round *= 2) {
      XFUSED_UNROLL
      for (int i = 0; i < lanes / 2; ++i) {
        zipped[2 * i] = shuffle<zip_low>(vectors[i], vectors[i + lanes / 2]);
        zipped[2 * i + 1] = shuffle<zip_high>(vectors[i], vectors[i + lanes / 2]);
      }
      XFUSED_UNROLL
      for (int i = 0; i < lanes; ++i) vectors[i] = zipped[i];
    }
    XFUSED_UNROLL
    for (int i = 0; i < lanes; ++i) {
      if (i < count(down)) store(Span<T>{to + (down.at + i) * to_stride}, across, vectors[i]);
    }
  };
  for (int column = 0; column < columns; column += lanes) {
    for (int row = 0; row < rows; row += lanes) {
      const Part down{row, lesser(lanes, rows - row)},
          across{column, lesser(lanes, columns - column)};
      if (down.count == lanes && across.count == lanes) square(Whole{row}, Whole{column});
      else square(down, across);
    }
  }
}

constexpr int kBlockRows = 64, kBlockColumns = 256;

// Calls body(offsets, column, rows, columns) on blocks that cover rows [begin, end). `offsets` are
// those of a block's first row; the others follow along the last outer dimension.
template <int K, class Body>
void for_each_block(const Rows<K>& rows, int64_t begin, int64_t end, Body&& body,
                    int most_rows = kBlockRows) {
  const int64_t run = rows.shape[rows.outer_rank - 1];
  while (begin < end) {
    const int count = lesser(lesser<int64_t>(most_rows, end - begin), run - begin % run);
    const auto offsets = rows.offsets(begin);
    for (int64_t column = 0; column < rows.width; column += kBlockColumns) {
      body(offsets, column, count,
           static_cast<int>(lesser<int64_t>(kBlockColumns, rows.width - column)));
    }
    begin += count;
  }
}

}  // namespace xfused
