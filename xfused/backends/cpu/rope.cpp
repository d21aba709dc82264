// fused_rope, its gradient, and the tables of fused_get_rotary_embedding.
#include <algorithm>

#include "cpu/rotation.h"

namespace xfused {
namespace {

// A tile of tokens shares this much L1 for its rotations.
constexpr int64_t kTileBytes = 16 << 10;

// Where each head's tokens are adjacent, this many heads are walked side by side.
constexpr int64_t kHeadStreams = 4;

// A FixedPairs other than 0 promises that many pairs, in adjacent elements. A head is only a few
// vectors long, so this unrolls it, and keeps a token's rotation in registers across heads.
template <class T, bool Interleaved, int FixedPairs>
void rotate_tile(const View<4>& x, const View<4>& y, int64_t batch, int64_t first, int64_t tokens,
                 const Rotation<Vec<Compute<T>>>* rotations, int64_t any_pairs, bool from_memory) {
  using A = Compute<T>;
  const int64_t pairs = FixedPairs ? FixedPairs : any_pairs, vectors = ceil_div(pairs, kLanes<A>);
  const int64_t x_step = FixedPairs ? 1 : x.stride[3], y_step = FixedPairs ? 1 : y.stride[3];
  const int64_t heads = x.shape[2], x_head = x.stride[2], y_head = y.stride[2];
  const int64_t copied = x.data == y.data ? 0 : x.shape[3] - 2 * pairs;
  const bool streaming = from_memory && x.data != y.data && pairs % kLanes<A> == 0 && copied == 0 &&
                         y_head * sizeof(T) % kCacheLineBytes == 0;
  const bool staged = from_memory && x.data != y.data && !streaming &&
                      HeadRun<T>::serves(x.shape[3], y_head, y_step);
  const int64_t group = x.stride[1] < x_head && tokens > 1 ? kHeadStreams
                        : staged                           ? kLanes<A>
                                                           : heads;
  HeadRun<T> run;

  for (int64_t head = 0; head < heads; head += group) {
    const int64_t count = lesser(group, heads - head);
    for (int64_t token = 0; token < tokens; ++token) {
      const T* const source = x.at<T>(batch, first + token, head);
      T* const target = staged ? run.data : y.at<T>(batch, first + token, head);
      constexpr int held_vectors = ceil_div(FixedPairs ? FixedPairs : 1, kLanes<A>);
      Rotation<Vec<A>> held[held_vectors];
      XFUSED_UNROLL
      for (int i = 0; i < held_vectors; ++i) held[i] = rotations[token * vectors + i];
      const Rotation<Vec<A>>* rotation = FixedPairs ? held : rotations + token * vectors;

      Span<const T> in{source, x_step};
      Span<T> out = output_span(target, y_step, 2 * pairs, streaming);
      for (int64_t i = 0; i < count; ++i, in.data += x_head, out.data += y_head) {
        if (FixedPairs && from_memory) {  // the hardware loses track at each jump between q and k
          prefetch(in.data + x.stride[1], 2 * FixedPairs);
          if (!out.streaming && !staged) prefetch(out.data + y.stride[1], 2 * FixedPairs);
        }
        const auto read = [&](auto lanes) XFUSED_LAMBDA { return load(in, lanes); };
        rotate_head<Interleaved, FixedPairs>(rotation, pairs, x_step == 1 && y_step == 1, read,
                                             out);
      }
      for (int64_t i = 0; copied > 0 && i < count; ++i) {
        copy_span<T>({source + i * x_head + 2 * pairs * x_step, x_step},
                     {target + i * y_head + 2 * pairs * y_step, y_step}, copied);
      }
      if (staged) run.stream_to(y.at<T>(batch, first + token, head), count * y_head);
    }
  }
}

template <class T>
void rope(Arguments& in) {
  using R = Rotation<Vec<Compute<T>>>;
  const RopeArgs args(in);
  const Angles& angles = args.angles;
  check_positions(angles);

  const int64_t tokens = args.batches() * args.tokens();
  const int64_t heads = args.x[0].shape[2] + args.x[1].shape[2] + args.x[2].shape[2];
  const int64_t bytes = 2 * sizeof(T) * tokens * heads * args.head_dim();
  const bool from_memory = should_stream(bytes);
  const int64_t vectors = ceil_div(angles.pairs, kLanes<Compute<T>>);
  const int64_t tile = ceil_div(kTileBytes, vectors * sizeof(R));
  const double* frequencies = angles.cos ? nullptr : default_frequencies(angles.base, angles.pairs);
  bool adjacent = true;
  for (int i = 0; i < RopeArgs::kInputs; ++i) {
    adjacent = adjacent && (!args.x[i] || (args.x[i].stride[3] == 1 && args.y[i].stride[3] == 1));
  }
  const auto rotate = with_usual_pairs<T>(adjacent ? angles.pairs : 0, [&](auto fixed) {
    constexpr int pairs = decltype(fixed)::value;
    return angles.interleaved ? rotate_tile<T, true, pairs> : rotate_tile<T, false, pairs>;
  });

  parallel_for(threads_for(in.launch, bytes), tokens, [&](int64_t begin, int64_t end) {
    R* const rotations = scratch<R>(tile * vectors);
    while (begin < end) {
      const int64_t batch = begin / args.tokens(), first = begin % args.tokens();
      const int64_t count = std::min({tile, end - begin, args.tokens() - first});
      for (int64_t token = 0; token < count; ++token) {
        make_rotation<Compute<T>>(angles, frequencies, batch, first + token, args.transposed,
                                  rotations + token * vectors);
      }
      for (int i = 0; i < RopeArgs::kInputs; ++i) {
        rotate(args.x[i], args.y[i], batch, first, count, rotations, angles.pairs, from_memory);
      }
      begin += count;
    }
  });
}

template <class T>
void rotary_tables(Arguments& in) {
  using A = Compute<T>;
  using Args = RotaryTableArgs;
  const Args args(in);
  const Rows<3>& rows = args.rows;
  const int64_t pairs = rows.width / 2;
  const double* frequencies;
  if (args.frequencies) {
    double* given = scratch<double>(padded_to_vectors(pairs));
    for (int64_t pair = 0; pair < padded_to_vectors(pairs); ++pair) {
      given[pair] = pair < pairs ? *args.frequencies.at<double>(pair) / kQuarterTurn : 0.0;
    }
    frequencies = given;
  } else {
    frequencies = default_frequencies(args.base, pairs);
  }

  const A gain = static_cast<A>(args.gain);
  const int threads = threads_for(in.launch, 4 * sizeof(A) * rows.count * rows.width);
  with_flag(args.interleaved, [&](auto interleaved) {
    parallel_for(threads, rows.count, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto at = rows.offsets(row);
        const int64_t position = args.position(at);
        const Span<T> cos{rows.at<T>(Args::kCos, at)}, sin{rows.at<T>(Args::kSin, at)};
        for_each_vector<A>(pairs, true, [&](auto lanes) XFUSED_LAMBDA {
          const auto angle = angles_at<A>(position, frequencies + lanes.at);
          const auto factors = Rotation<Vec<A>>::by({angle.sin * gain, angle.cos * gain});
          store_pairs<decltype(interleaved)::value>(cos, lanes, pairs, factors.cos);
          store_pairs<decltype(interleaved)::value>(sin, lanes, pairs, factors.sin);
        });
      }
    });
  });
}

XFUSED_REGISTER_KERNEL(rope, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(rotary_tables, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
