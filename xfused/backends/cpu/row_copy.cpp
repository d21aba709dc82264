// The strided row copy: gather_rows, the padding ops and the cache writes.
#include "native/row_copy.h"

#include <algorithm>

#include "cpu/bytes.h"
#include "cpu/float8.h"
#include "cpu/parallel.h"

namespace xfused {
namespace {

// A tile's tokens are copied a head at a time, so a [B, H, S, D] tensor is walked in long runs.
constexpr int64_t kTileTokens = 16;

// Threads take blocks of at least this many tokens in turn, since a ragged batch's work is uneven.
// With smaller blocks, each core's prefetcher would fetch the other's lines.
constexpr int64_t kBlockTokens = 512;

// A token's offsets, and those of the tokens after it that continue its row on both sides.
struct Transfer {
  int64_t to, from;  // from is negative for zeros
  int64_t width;
};

struct Tile {
  Transfer transfers[kTileTokens];
  int count;
  bool from_memory;

  void fill(const CopyPart& part, const Move* moves, int tokens) {
    const Rows<2>& rows = part.rows;
    const bool adjacent = rows.step[part.kTo] == 1 && rows.step[part.kFrom] == 1;
    const bool joinable = adjacent && !part.scale.per_head;
    Transfer* last = nullptr;
    count = 0;
    for (const Move* move = moves; move < moves + tokens; ++move) {
      const int64_t to = part.to_offset(*move);
      const int64_t from = move->action == Move::kCopy ? part.from_offset(*move) : -1;
      if (joinable && last && to == last->to + last->width &&
          from == (last->from < 0 ? -1 : last->from + last->width)) {
        last->width += rows.width;
      } else {
        *(last = &transfers[count++]) = {to, from, rows.width};
      }
    }
  }
};

template <class W>
void copy_tile(const CopyPart& part, const Tile& tile) {
  const Rows<2>& rows = part.rows;
  const int64_t to_step = rows.step[part.kTo], from_step = rows.step[part.kFrom];
  const bool adjacent = to_step == 1 && from_step == 1, streaming = tile.from_memory;
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto at = rows.offsets(row);
    W* const target = rows.at<W>(part.kTo, at);
    const W* const source = rows.at<W>(part.kFrom, at);
    for (int i = 0; i < tile.count; ++i) {
      const auto [to, from, width] = tile.transfers[i];
      if (!adjacent || width == 1) {
        for (int64_t column = 0; column < width; ++column) {
          target[to + column * to_step] = from < 0 ? 0 : source[from + column * from_step];
        }
      } else if (from < 0) {
        zero_bytes(target + to, width * sizeof(W), streaming);
      } else {
        copy_bytes(target + to, source + from, width * sizeof(W), streaming);
      }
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
      const auto [to, from, width] = tile.transfers[i];
      quantize_span<T>({rows.at<T>(part.kFrom, at) + from, rows.step[part.kFrom]},
                       {rows.at<Float8>(part.kTo, at) + to, rows.step[part.kTo]}, width, scale);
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
  const int64_t turns = std::clamp<int64_t>(args.items / (threads * kBlockTokens), 1, 4);
  const int64_t block = ceil_div(args.items, threads * turns);
  const auto move_block = [&](int64_t first, int64_t end) {
    Move moves[kTileTokens];
    Tile tile;
    tile.from_memory = should_stream(bytes);
    for (; first < end; first += kTileTokens) {
      int tokens = 0;
      args.map.visit([&](const auto& map) {
        for (int64_t item = first; item < std::min(first + kTileTokens, end); ++item) {
          moves[tokens] = map.locate(item);
          tokens += moves[tokens].action != Move::kSkip;
        }
      });
      for (int p = 0; p < args.part_count && tokens > 0; ++p) {
        tile.fill(args.parts[p], moves, tokens);
        move_tile(args.parts[p], tile);
      }
    }
  };
  parallel_for(threads, threads, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * block; first < args.items; first += threads * block) {
      move_block(first, std::min(first + (end - begin) * block, args.items));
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
