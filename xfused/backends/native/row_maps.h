// The ways in which the row copy pairs tokens of its source with tokens of its target.
//
// A map has items() to place and checks() to make. `locate` stays inside the tensors whatever the
// index values are, because CUDA checks while it copies. kKeepsOrder says that, once the checks
// pass, consecutive items in one sequence keep their order on both sides.
#pragma once

#include "native/indices.h"

namespace xfused {

// A token's place in the two leading dimensions of a tensor. Flat tensors use only `minor`.
struct Site {
  int64_t major, minor;
};

struct Move {
  enum Action { kSkip, kZero, kCopy } action;
  Site to, from;
};

XFUSED_INLINE Move copy_or(Move::Action otherwise, bool copy, Site to, Site from) {
  return copy ? Move{Move::kCopy, to, from} : Move{otherwise, to, {0, 0}};
}

XFUSED_INLINE Site split_site(int64_t flat, int64_t minors) {
  const int64_t major = static_cast<uint64_t>(flat) / static_cast<uint64_t>(minors);
  return {major, flat - major * minors};
}

// target[i] = source[index[i]]
struct GatherMap {
  static constexpr bool kKeepsOrder = false;

  Rows<1> index;
  int64_t rows;

  explicit GatherMap(Arguments& in) : index(in.rows<1>()), rows(in.integer()) {}

  XFUSED_INLINE int64_t row(int64_t i) const {
    return load_index(index.data[0], index.dtype[0], index.offsets(i).of[0]);
  }
  XFUSED_INLINE int64_t items() const { return index.count; }
  XFUSED_INLINE int64_t checks() const { return index.count; }
  XFUSED_INLINE Fault check(int64_t i) const {
    const int64_t from = row(i);
    return unless(in_range(from, rows), "expected index in [0, %lld), got %lld", rows, from);
  }
  XFUSED_INLINE Move locate(int64_t i) const {
    const int64_t from = row(i);
    return copy_or(Move::kSkip, in_range(from, rows), {0, i}, {0, from});
  }
};

// The sequences of a Packing.
struct Sequences {
  static constexpr bool kKeepsOrder = false;

  Indices offsets;  // padding_offset
  Indices starts;   // cu_seqlens
  int64_t padded;

  explicit Sequences(Arguments& in) : offsets(in), starts(in), padded(in.integer()) {}

  XFUSED_INLINE int64_t batches() const { return starts.size() - 1; }
  XFUSED_INLINE int64_t tokens() const { return offsets.size(); }

  XFUSED_INLINE int64_t checks() const { return starts.size(); }
  XFUSED_INLINE Fault check(int64_t i) const {
    const int64_t start = starts[i];
    return unless(i == 0 ? start == 0 : starts[i - 1] <= start && start <= tokens(),
                  "expected packing.cu_seqlens to rise from 0 to at most %lld, got %lld", tokens(),
                  start);
  }
};

// target[b] = the last token of sequence b
struct LastTokenMap : Sequences {
  using Sequences::Sequences;

  XFUSED_INLINE int64_t items() const { return batches(); }
  XFUSED_INLINE Move locate(int64_t batch) const {
    const int64_t last = starts[batch + 1] - 1;
    return copy_or(Move::kZero, starts[batch] <= last && in_range(last, tokens()), {0, batch},
                   {0, last});
  }
};

// target[t] = source[b] if t is the last token of sequence b
struct LastTokenGradMap : Sequences {
  using Sequences::Sequences;

  XFUSED_INLINE int64_t items() const { return tokens(); }
  XFUSED_INLINE Move locate(int64_t token) const {
    int64_t low = 0, high = batches();
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (starts[middle + 1] <= token) low = middle + 1;
      else high = middle;
    }
    return copy_or(Move::kZero, low < batches() && starts[low + 1] == token + 1, {0, token},
                   {0, low});
  }
};

// The sequences of a Packing, and where each token sits in the padded batch.
struct PaddedSequences : Sequences {
  static constexpr bool kKeepsOrder = true;

  using Sequences::Sequences;

  XFUSED_INLINE bool is_real(int64_t token) const { return token < starts[batches()]; }
  XFUSED_INLINE int64_t position(int64_t token) const {
    return static_cast<uint64_t>(token) + offsets[token];
  }

  // Offsets never fall, so a sequence's tokens are all in place if its first and last are.
  XFUSED_INLINE int64_t checks() const { return starts.size() + 2 * batches() + tokens(); }
  XFUSED_INLINE Fault check(int64_t i) const {
    if (const int64_t token = i - starts.size() - 2 * batches(); token >= 0) {
      return misplaced(token == 0 || offsets[token - 1] <= offsets[token] || !is_real(token),
                       token);
    }
    if (i < starts.size()) return Sequences::check(i);
    const int64_t batch = (i - starts.size()) / 2, first = starts[batch], end = starts[batch + 1];
    if (first < 0 || first >= end || end > tokens()) return {};
    const int64_t token = (i - starts.size()) % 2 ? end - 1 : first;
    return misplaced(in_range(static_cast<uint64_t>(position(token)) - batch * padded, padded),
                     token);
  }

 private:
  XFUSED_INLINE Fault misplaced(bool right, int64_t token) const {
    return unless(right,
                  "expected packing.padding_offset to keep tokens in order, each in its own "
                  "sequence of %lld, got %lld",
                  padded, offsets[token]);
  }
};

// target[t] = source[b, s]
struct PackMap : PaddedSequences {
  using PaddedSequences::PaddedSequences;

  XFUSED_INLINE int64_t items() const { return tokens(); }
  XFUSED_INLINE Move locate(int64_t token) const {
    const int64_t flat = position(token);
    if (!is_real(token) || !in_range(flat, batches() * padded))
      return {Move::kZero, {0, token}, {}};
    return {Move::kCopy, {0, token}, split_site(flat, padded)};
  }
};

// target[b, s] = source[t]
struct UnpackMap : PaddedSequences {
  using PaddedSequences::PaddedSequences;

  XFUSED_INLINE int64_t items() const { return batches() * padded; }
  XFUSED_INLINE Move locate(int64_t flat) const {
    const Site to = split_site(flat, padded);
    int64_t low = starts[to.major], high = starts[to.major + 1] - 1;
    if (low < 0 || low > high || high >= tokens()) return {Move::kZero, to, {}};
    // Offsets never fall, so the ends bound the search. A sequence with no holes needs none.
    const int64_t least = flat - offsets[high], most = flat - offsets[low];
    low = least > low ? least : low;
    high = lesser(most, high);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (position(middle) < flat) low = middle + 1;
      else high = middle;
    }
    return copy_or(Move::kZero, low == high && position(low) == flat, to, {0, low});
  }
};

// target[b, start[b] + s] = source[b, s], for s below lengths[b]
struct AppendMap {
  static constexpr bool kKeepsOrder = true;

  Indices lengths, starts;  // absent starts are 0
  int64_t padded, capacity;

  explicit AppendMap(Arguments& in)
      : lengths(in), starts(in), padded(in.integer()), capacity(in.integer()) {}

  XFUSED_INLINE int64_t start(int64_t batch) const { return starts ? starts[batch] : 0; }
  XFUSED_INLINE int64_t items() const { return lengths.size() * padded; }
  XFUSED_INLINE int64_t checks() const { return lengths.size(); }
  XFUSED_INLINE Fault check(int64_t batch) const {
    const int64_t length = lengths[batch], first = start(batch);
    if (const Fault fault = check_length(length, padded); fault || length == 0) return fault;
    if (!in_range(first, capacity + 1)) {
      return {"expected start from 0 to the cache's length %lld, got %lld", capacity, first};
    }
    return unless(first + length <= capacity,
                  "expected start + seq_lens of at most the cache's length %lld, got %lld",
                  capacity, first + length);
  }
  XFUSED_INLINE Move locate(int64_t flat) const {
    const Site from = split_site(flat, padded);
    if (from.minor >= lengths[from.major] || check(from.major)) return {};
    return {Move::kCopy, {from.major, start(from.major) + from.minor}, from};
  }
};

// target[slot / block_size, slot % block_size] = source[t], unless the slot is negative
struct SlotMap {
  static constexpr bool kKeepsOrder = false;

  Indices slots;
  int64_t capacity, block_size;

  explicit SlotMap(Arguments& in) : slots(in), capacity(in.integer()), block_size(in.integer()) {}

  XFUSED_INLINE int64_t items() const { return slots.size(); }
  XFUSED_INLINE int64_t checks() const { return slots.size(); }
  XFUSED_INLINE Fault check(int64_t token) const {
    return unless(slots[token] < capacity,
                  "expected slot_mapping below the cache's %lld slots, got %lld", capacity,
                  slots[token]);
  }
  XFUSED_INLINE Move locate(int64_t token) const {
    const int64_t slot = slots[token];
    if (!in_range(slot, capacity)) return {};
    return {Move::kCopy, split_site(slot, block_size), {0, token}};
  }
};

// Any one of the maps, so that a single kernel serves them all.
class RowMap {
 public:
  explicit RowMap(Arguments& in) : kind_(static_cast<Kind>(in.integer())) {
    visit([&](const auto& map) {
      using Map = std::decay_t<decltype(map)>;
      new (const_cast<Map*>(&map)) Map(in);
    });
  }

  template <class Body>
  XFUSED_INLINE auto visit(Body&& body) const -> decltype(body(std::declval<const SlotMap&>())) {
    switch (kind_) {
      case kGather:
        return body(gather_);
      case kPack:
        return body(pack_);
      case kUnpack:
        return body(unpack_);
      case kLastToken:
        return body(last_token_);
      case kLastTokenGrad:
        return body(last_token_grad_);
      case kAppend:
        return body(append_);
      default:
        return body(slots_);
    }
  }

 private:
  // Keep in step with RowMap in row_copy.py.
  enum Kind { kGather, kPack, kUnpack, kLastToken, kLastTokenGrad, kAppend, kSlots } kind_;
  union {
    GatherMap gather_;
    PackMap pack_;
    UnpackMap unpack_;
    LastTokenMap last_token_;
    LastTokenGradMap last_token_grad_;
    AppendMap append_;
    SlotMap slots_;
  };
};

}  // namespace xfused
