// The strided row copy: gather_rows, the padding ops and the cache writes.
#include "native/row_copy.h"

#include <algorithm>

#include "cpu/float8.h"
#include "cpu/parallel.h"

namespace xfused {
namespace {

// A tile's tokens are copied a head at a time, so a [B, H, S, D] tensor is walked in long runs.
constexpr int64_t kTileTokens = 16;

struct Transfer {
  int64_t to, from;  // from is negative for a row of zeros
};

struct Tile {
  Transfer transfers[kTileTokens];
  int count;
  bool from_memory;
};

template <class W>
XFUSED_INLINE void zero_span(Span<W> to, int64_t width) {
  for_each_vector<W>(width, to.step == 1,
                     [&](auto lanes) XFUSED_LAMBDA { store_stored(to, lanes, Vec<W>{}); });
}

template <class W>
void copy_tile(const CopyPart& part, const Tile& tile) {
  const Rows<2>& rows = part.rows;
  const int64_t width = rows.width;
  const int64_t to_step = rows.step[part.kTo], from_step = rows.step[part.kFrom];
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto at = rows.offsets(row);
    W* const target = rows.at<W>(part.kTo, at);
    const W* const source = rows.at<W>(part.kFrom, at);
    for (int i = 0; i < tile.count; ++i) {
      const auto [to, from] = tile.transfers[i];
      const Span<W> out = output_span(target + to, to_step, width, tile.from_memory);
      if (from < 0) zero_span(out, width);
      else if (width == 1) *out.data = source[from];
      else copy_span<W>({source + from, from_step}, out, width);
    }
  }
}

template <class T>
void quantize_tile(const CopyPart& part, const Tile& tile) {
  const Rows<2>& rows = part.rows;
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto at = rows.offsets(row);
    const auto scale = part.scale.of<Compute<T>>(row);
    for (int i = 0; i < tile.count; ++i) {
      const auto [to, from] = tile.transfers[i];
      quantize_span<T>({rows.at<T>(part.kFrom, at) + from, rows.step[part.kFrom]},
                       {rows.at<Float8>(part.kTo, at) + to, rows.step[part.kTo]}, rows.width,
                       scale);
    }
  }
}

using TileFunction = void (*)(const CopyPart&, const Tile&);

// `bytes_per_element` counts the read and the write.
void move_tokens(const Launch& launch, const CopyArgs& args, int64_t bytes_per_element,
                 TileFunction move_tile) {
  args.map.visit([&](const auto& map) {
    for (int64_t i = 0; i < args.checks; ++i) map.check(i).raise();
  });
  int64_t bytes = 0;
  for (const CopyPart& part : args.parts) {
    bytes += bytes_per_element * args.items * part.rows.count * part.rows.width;
  }
  if (bytes == 0) return;

  const int threads = threads_for(launch, bytes);
  const int64_t tile_tokens = std::min(kTileTokens, ceil_div(args.items, threads));
  // Threads take tiles in turn, since a ragged batch's work is spread unevenly.
  parallel_for(threads, threads, [&](int64_t begin, int64_t end) {
    Move moves[kTileTokens];
    Tile tile;
    tile.from_memory = should_stream(bytes);
    for (int64_t turn = begin; turn < end; ++turn) {
      for (int64_t first = turn * tile_tokens; first < args.items; first += threads * tile_tokens) {
        tile.count = 0;
        args.map.visit([&](const auto& map) {
          for (int64_t item = first; item < std::min(first + tile_tokens, args.items); ++item) {
            moves[tile.count] = map.locate(item);
            tile.count += moves[tile.count].action != Move::kSkip;
          }
        });
        for (int p = 0; p < args.part_count && tile.count > 0; ++p) {
          const CopyPart& part = args.parts[p];
          for (int i = 0; i < tile.count; ++i) {
            const bool copied = moves[i].action == Move::kCopy;
            tile.transfers[i] = {part.to_offset(moves[i]),
                                 copied ? part.from_offset(moves[i]) : -1};
          }
          move_tile(part, tile);
        }
      }
    }
  });
}

template <class T>
void copy_rows(Arguments& in) {
  const CopyArgs args(in);
  if constexpr (std::is_same_v<T, Float8>) {
    with_float_type(args.parts[0].rows.dtype[CopyPart::kFrom], [&](auto type) {
      move_tokens(in.launch, args, sizeof(type) + 1, quantize_tile<decltype(type)>);
    });
  } else {
    move_tokens(in.launch, args, 2 * sizeof(T), copy_tile<Word<T>>);
  }
}

XFUSED_REGISTER_KERNEL(copy_rows, XFUSED_ALL_TYPES, Float8);

}  // namespace
}  // namespace xfused
