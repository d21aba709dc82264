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

// How far ahead a transposing copy prefetches. The hardware cannot follow a stream for each head.
constexpr int64_t kTokensAhead = 2;

// Threads take blocks of at least this many tokens in turn, since a ragged batch's work is uneven.
// With smaller blocks, each core's prefetcher would fetch the other's lines.
constexpr int64_t kBlockTokens = 512;

// The most traffic in one transfer. The C library is slower on megabytes at a time.
constexpr int64_t kRunBytes = 256 << 10;

// A move, and the same for the tokens that follow it on both sides.
struct Run {
  Move move;
  int64_t tokens;
};

// The longest run of at most `most` copies from item `first`. Any other move is a run of one.
template <class Map>
XFUSED_INLINE Run locate_run(const Map& map, int64_t first, int64_t most) {
  const Move a = map.locate(first);
  if (!Map::kKeepsOrder || a.action != Move::kCopy) return {a, 1};
  // `tokens` are known to be a run, and `too_many` not. Most runs are `most` or 1 long, so those
  // are tried before bisecting.
  int64_t tokens = 1, too_many = most + 1;
  for (int64_t guess = most; tokens + 1 < too_many;) {
    const Move b = map.locate(first + guess - 1);
    const auto spans = [&](Site x, Site y) {
      return x.major == y.major && x.minor + guess - 1 == y.minor;
    };
    const bool is_run = b.action == Move::kCopy && spans(a.to, b.to) && spans(a.from, b.from);
    (is_run ? tokens : too_many) = guess;
    guess = tokens == 1 ? 2 : (tokens + too_many) / 2;
  }
  return {a, tokens};
}

bool has_joinable_rows(const CopyPart& part) {
  return part.rows.step[part.kTo] == 1 && part.rows.step[part.kFrom] == 1 && !part.scale.per_head;
}

// Whether a token's rows continue those of the one before, so that a run is one transfer.
bool has_joinable_runs(const CopyPart& part) {
  return has_joinable_rows(part) && part.to_stride.minor == part.rows.width &&
         part.from_stride.minor == part.rows.width;
}

// A token's offsets, and those of the tokens after it that continue its row on both sides.
struct Transfer {
  int64_t to, from;  // from is negative for zeros
  int64_t width;
};

struct Tile {
  Transfer transfers[kTileTokens];
  int count;
  bool streaming, prefetching;

  void fill(const CopyPart& part, const Run* runs, const Run* end) {
    const bool joinable = has_joinable_rows(part), whole = has_joinable_runs(part);
    Transfer* next = transfers;
    for (const Run* run = runs; run < end; ++run) {
      const int64_t to = part.to_offset(run->move);
      const int64_t from = run->move.action == Move::kCopy ? part.from_offset(run->move) : -1;
      const int64_t width = part.rows.width * (whole ? run->tokens : 1);
      Transfer* const last = joinable && run->tokens == 1 && next > transfers ? next - 1 : nullptr;
      if (last && to == last->to + last->width &&
          from == (last->from < 0 ? -1 : last->from + last->width)) {
        last->width += width;
        continue;
      }
      for (int64_t i = 0; i < (whole ? 1 : run->tokens); ++i) {
        *next++ = {to + i * part.to_stride.minor, from + i * part.from_stride.minor, width};
      }
    }
    count = next - transfers;
  }
};

template <class W>
void copy_tile(const CopyPart& part, const Tile& tile) {
  const Rows<2>& rows = part.rows;
  const int64_t to_step = rows.step[part.kTo], from_step = rows.step[part.kFrom];
  const bool adjacent = to_step == 1 && from_step == 1, streaming = tile.streaming;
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
    const int64_t ahead = tile.prefetching && adjacent ? kTokensAhead * part.from_stride.minor : 0;
    for (int i = 0; i < tile.count; ++i) {
      const Transfer transfer = tile.transfers[i];
      W* target = rows.at<W>(part.kTo, {});
      const W* source = rows.at<W>(part.kFrom, {});
      for (int64_t row = 0; row < count; ++row) {
        if (ahead) prefetch(source + row * from_row + transfer.from + ahead, rows.width);
        move(target + row * to_row, source + row * from_row, transfer);
      }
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

// Raises the first fault, if there is any.
__attribute__((noinline)) void check_indices(const CopyArgs& args) {
  args.map.visit([count = args.checks](const auto map) {  // a copy stays in registers
    for (int64_t i = 0; i < count; ++i) map.check(i).raise();
  });
}

using TileFunction = void (*)(const CopyPart&, const Tile&);

// `bytes_per_element` counts the read and the write.
void move_tokens(const Launch& launch, const CopyArgs& args, int64_t bytes_per_element,
                 TileFunction move_tile) {
  check_indices(args);
  int64_t bytes = 0;
  for (const CopyPart& part : args.parts) {
    bytes += bytes_per_element * args.items * part.rows.count * part.rows.width;
  }
  if (bytes == 0) return;

  const int threads = threads_for(launch, bytes);
  const int64_t turns = std::clamp<int64_t>(args.items / (threads * kBlockTokens), 1, 4);
  const int64_t block = ceil_div(args.items, threads * turns);
  const bool whole_runs = std::all_of(args.parts, args.parts + args.part_count, has_joinable_runs);
  const int64_t longest_run = ceil_div(kRunBytes * args.items, bytes);
  const auto move_block = [&](int64_t first, int64_t end) {
    Run runs[kTileTokens];
    Tile tile;
    tile.streaming = should_stream(bytes), tile.prefetching = should_stream(2 * bytes);
    while (first < end) {
      Run* next = runs;
      args.map.visit([&](const auto& map) {
        for (int64_t room = kTileTokens; room > 0 && first < end;) {
          *next = locate_run(map, first, lesser(whole_runs ? longest_run : room, end - first));
          first += next->tokens, room -= whole_runs ? 1 : next->tokens;
          next += next->move.action != Move::kSkip;
        }
      });
      for (int p = 0; p < args.part_count && next > runs; ++p) {
        tile.fill(args.parts[p], runs, next);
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
void gather_short_rows(const Launch& launch, const CopyArgs& args, const GatherMap& map) {
  const CopyPart& part = args.parts[0];
  const auto* const index = reinterpret_cast<const Index*>(map.index.data[0]);
  const int64_t count = map.index.count, step = map.index.stride[0][0], table_rows = map.rows;
  const int64_t width = part.rows.width, row_bytes = width * sizeof(W);
  const int64_t bytes = 2 * count * std::max<int64_t>(row_bytes, kCacheLineBytes / 2);
  const bool streaming = should_stream(bytes);
  parallel_for(threads_for(launch, bytes), count, [=, &part, &args](int64_t begin, int64_t end) {
    const auto copy = [=, &args, to = part.rows.at<W>(part.kTo, {}),
                       from = part.rows.at<W>(part.kFrom, {}),
                       stride = part.from_stride.minor](int64_t elements) XFUSED_LAMBDA {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = index[i * step];
        if (__builtin_expect(!in_range(row, table_rows), 0)) check_indices(args);
        copy_bytes(to + i * elements, from + row * stride, elements * sizeof(W), streaming);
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
      (wide ? gather_short_rows<W, int64_t> : gather_short_rows<W, int32_t>)(launch, args, map);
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
