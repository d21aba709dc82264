// The strided row copy: gather_rows, the padding ops and the cache writes.
#include "native/row_copy.h"

#include <algorithm>

#include "cpu/bytes.h"
#include "cpu/float8.h"
#include "cpu/parallel.h"

namespace xfused {
namespace {

// Tokens are copied a tile at a time, so that a [B, H, S, D] tensor is walked in long runs.
constexpr int64_t kTileTokens = 16;

// Threads take blocks of at least this many tokens in turn, since a ragged batch's work is uneven.
// With smaller blocks, each core's prefetcher would fetch the other's lines.
constexpr int64_t kBlockTokens = 512;

// Fills `moves` for the items in [first, end) that are not skipped, and returns how many they are.
template <class Map>
XFUSED_INLINE int locate_tile(const Map& map, int64_t first, int64_t end, Move* moves) {
  if (const int64_t last = end - first - 1; Map::kKeepsOrder && last > 1) {
    const Move a = map.locate(first), b = map.locate(end - 1);
    const auto spans = [&](Site x, Site y) {
      return x.major == y.major && x.minor + last == y.minor;
    };
    if (a.action == Move::kCopy && b.action == Move::kCopy && spans(a.to, b.to) &&
        spans(a.from, b.from)) {
      for (int i = 0; i <= last; ++i) {
        moves[i] = {Move::kCopy, {a.to.major, a.to.minor + i}, {a.from.major, a.from.minor + i}};
      }
      return last + 1;
    }
  }
  int count = 0;
  for (int64_t item = first; item < end; ++item) {
    moves[count] = map.locate(item);
    count += moves[count].action != Move::kSkip;
  }
  return count;
}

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
  const auto move = [&](W* target, const W* source, const Transfer& transfer) XFUSED_LAMBDA {
    const auto [to, from, width] = transfer;
    if (!adjacent || width == 1) {
      for (int64_t column = 0; column < width; ++column) {
        target[to + column * to_step] = from < 0 ? 0 : source[from + column * from_step];
      }
    } else if (from < 0) {
      zero_bytes(target + to, width * sizeof(W), streaming);
    } else {
      copy_bytes(target + to, source + from, width * sizeof(W), streaming);
    }
  };
  // The walk follows the target: scattered stores cost more than scattered loads.
  if (rows.outer_rank == 1 && rows.stride[0][part.kTo] < part.to_stride.minor) {
    const int64_t count = rows.count, to_row = rows.stride[0][part.kTo],
                  from_row = rows.stride[0][part.kFrom];
    for (int i = 0; i < tile.count; ++i) {
      const Transfer transfer = tile.transfers[i];
      W* target = rows.at<W>(part.kTo, {});
      const W* source = rows.at<W>(part.kFrom, {});
      for (int64_t row = 0; row < count; ++row)
        move(target + row * to_row, source + row * from_row, transfer);
    }
    return;
  }
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto at = rows.offsets(row);
    W* const target = rows.at<W>(part.kTo, at);
    const W* const source = rows.at<W>(part.kFrom, at);
    for (int i = 0; i < tile.count; ++i) move(target, source, tile.transfers[i]);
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
  args.map.visit([count = args.checks](const auto map) {  // a copy stays in registers
    for (int64_t i = 0; i < count; ++i) map.check(i).raise();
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
      const int tokens = args.map.visit([&](const auto& map) {
        return locate_tile(map, first, std::min(first + kTileTokens, end), moves);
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

// A lookup of short rows, where the tiles' bookkeeping would cost more than the copies.
template <class W, class Index>
void gather_short_rows(const Launch& launch, const CopyPart& part, const GatherMap& map) {
  const auto* const index = reinterpret_cast<const Index*>(map.index.data[0]);
  const int64_t count = map.index.count, step = map.index.stride[0][0], table_rows = map.rows;
  bool all_in_range = true;
  for (int64_t i = 0; i < count; ++i) all_in_range &= in_range(index[i * step], table_rows);
  for (int64_t i = 0; !all_in_range && i < count; ++i) map.check(i).raise();

  const int64_t width = part.rows.width, row_bytes = width * sizeof(W);
  const int64_t bytes = 2 * count * std::max<int64_t>(row_bytes, kCacheLineBytes / 2);
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(launch, bytes), count, [=, &part](int64_t begin, int64_t end) {
    const auto copy = [=, to = part.rows.at<W>(part.kTo, {}),
                       from = part.rows.at<W>(part.kFrom, {}),
                       stride = part.from_stride.minor](int64_t elements) XFUSED_LAMBDA {
      for (int64_t i = begin; i < end; ++i) {
        copy_bytes(to + i * elements, from + index[i * step] * stride, elements * sizeof(W),
                   streaming);
      }
    };
    width == 1 ? copy(1) : copy(width);
  });
}

// False if the call is of another kind.
template <class W>
bool try_short_gather(const Launch& launch, const CopyArgs& args) {
  const CopyPart& part = args.parts[0];
  const Rows<2>& rows = part.rows;
  const bool one_short_run = rows.count == 1 && rows.step[part.kTo] == 1 &&
                             rows.step[part.kFrom] == 1 &&
                             rows.width * int64_t{sizeof(W)} < kLongRunBytes;
  return one_short_run && args.map.visit([&](const auto& map) {
    if constexpr (std::is_same_v<decltype(map), const GatherMap&>) {
      if (map.index.outer_rank > 1) return false;
      const bool wide = map.index.dtype[0] == DType::kInt64;
      (wide ? gather_short_rows<W, int64_t> : gather_short_rows<W, int32_t>)(launch, part, map);
      return true;
    }
    return false;
  });
}

template <class T>
void copy_rows(Arguments& in) {
  const CopyArgs args(in);
  if constexpr (std::is_same_v<T, Float8>) {
    with_float_type(args.parts[0].rows.dtype[CopyPart::kFrom], [&](auto type) {
      move_tokens(in.launch, args, sizeof(type) + 1, quantize_tile<decltype(type)>);
    });
  } else if (!try_short_gather<Word<T>>(in.launch, args)) {
    move_tokens(in.launch, args, 2 * sizeof(T), copy_tile<Word<T>>);
  }
}

XFUSED_REGISTER_KERNEL(copy_rows, XFUSED_ALL_TYPES, Float8);

}  // namespace
}  // namespace xfused
