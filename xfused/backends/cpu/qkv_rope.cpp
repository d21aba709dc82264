// fused_qkv_rope and its gradient.
#include <algorithm>

#include "cpu/bytes.h"
#include "cpu/float8.h"
#include "cpu/reduce.h"
#include "cpu/rotation.h"
#include "cpu/tiles.h"
// After the vectors' mul_add.
#include "native/qkv_rope.h"

namespace xfused {
namespace {

// The statistics of this many heads are gathered together, so that their long chains overlap.
constexpr int kNormHeads = 8;

// A thread's scratch memory: one token's rotation, and two rows in the working type.
template <class A>
struct Workspace {
  Rotation<Vec<A>>* rotation;
  A* rows[2];

  Workspace(int64_t pairs, int64_t width) {
    const int64_t vectors = ceil_div(pairs, kLanes<A>), row = padded_to_vectors(width);
    const size_t bytes = vectors * sizeof(*rotation) + 2 * row * sizeof(A);
    rotation = static_cast<Rotation<Vec<A>>*>(scratch_bytes(bytes));
    rows[0] = reinterpret_cast<A*>(rotation + vectors);
    rows[1] = rows[0] + row;
  }

  const A* widened(const View<1>& weight, int row) const {
    if (!weight) return nullptr;
    const AnySpan from{weight.data, weight.dtype, 0, 1};
    for_each_vector<A>(weight.shape[0], true, [&](auto lanes) XFUSED_LAMBDA {
      store(Span<A>{rows[row]}, lanes, load_as<A>(from, lanes));
    });
    return rows[row];
  }
};

template <class A>
struct TokenWork {
  int64_t token, pairs;
  const Rotation<Vec<A>>* rotation;
  const A* weight;
  A eps;
  bool from_memory, streaming;
};

// A FixedPairs other than 0 promises that many pairs, and that they are the whole head.
template <class T, bool Interleaved, int FixedPairs, bool Normed, class A = Compute<T>>
void rotate_heads(const HeadStream& stream, const TokenWork<A>& work) {
  const int64_t pairs = FixedPairs ? FixedPairs : work.pairs;
  const int64_t width = FixedPairs ? 2 * FixedPairs : stream.head_dim(), heads = stream.heads();
  const int64_t x_head = stream.x.stride[1], y_head = stream.y.stride[1];
  constexpr int held_vectors = ceil_div(FixedPairs ? FixedPairs : 1, kLanes<A>);
  Rotation<Vec<A>> held[held_vectors];
  XFUSED_UNROLL
  for (int i = 0; i < held_vectors; ++i) held[i] = work.rotation[i];
  const Rotation<Vec<A>>* rotation = FixedPairs ? held : work.rotation;
  const Span<const A> weight{work.weight};
  const bool streaming = work.streaming && pairs % kLanes<A> == 0 && 2 * pairs == width &&
                         y_head * sizeof(T) % kCacheLineBytes == 0;
  const bool staged = work.streaming && !streaming && HeadRun<T>::serves(width, y_head, 1);
  HeadRun<T> run;
  const int64_t x_token = stream.x.stride[0], y_token = stream.y.stride[0];

  Span<const T> in{stream.x.at<T>(work.token)};
  Span<T> out = output_span(stream.y.at<T>(work.token), 1, width, streaming);
  for (int64_t first = 0; first < heads; first += kLanes<A>) {
    const int count = lesser<int64_t>(kLanes<A>, heads - first);
    if (staged) out.data = run.data;
    Vec<A> scales;
    if constexpr (Normed) {
      TileReduction<A, 1> squares;
      for (int i = 0; i < count; ++i) {
        const Span<const T> head{in.data + i * x_head};
        squares.sum_row(
            i, width, [&](auto lanes) XFUSED_LAMBDA { return load(head, lanes); },
            [](auto, Vec<A> x, auto& sums) XFUSED_LAMBDA { NormSums<false, false>::add(sums, x); });
      }
      scales = inverse_rms(squares.sums()[0], width, work.eps);
    }
    for (int i = 0; i < count; ++i, in.data += x_head, out.data += y_head) {
      if (work.from_memory) {
        prefetch(in.data + x_token, width);
        if (!out.streaming && !staged) prefetch(out.data + y_token, width);
      }
      const A scale = Normed ? scales[i] : A(1);
      const auto read = [&](auto lanes) XFUSED_LAMBDA {
        if constexpr (Normed) return load(in, lanes) * scale * load(weight, lanes);
        else return load(in, lanes);
      };
      rotate_head<Interleaved, FixedPairs>(rotation, pairs, true, read, out);
      if constexpr (FixedPairs == 0) {
        for_each_vector<A>(width - 2 * pairs, true, [&](auto kept) XFUSED_LAMBDA {
          const auto lanes = kept.shifted(2 * pairs);
          if constexpr (Normed) store(out, lanes, read(lanes));
          else store_stored(out, lanes, load_stored<Stored<T>>(in, lanes));
        });
      }
    }
    if (staged) run.stream_to(stream.y.at<T>(work.token, first), count * width);
  }
}

template <class T, bool Interleaved, bool Normed>
auto rotation_for(int64_t pairs, int64_t width) {
  return with_usual_pairs<T>(2 * pairs == width ? pairs : 0, [](auto fixed) {
    return rotate_heads<T, Interleaved, decltype(fixed)::value, Normed>;
  });
}

// Copies a token's heads, as one run if both sides allow it.
template <class T>
void copy_heads(const View<3>& from, int64_t token, T* to, int64_t to_head, int64_t to_step,
                bool streaming) {
  const bool one_run = from.stride[1] == from.shape[2] && to_head == from.shape[2] && to_step == 1;
  const int64_t width = from.shape[2] * (one_run ? from.shape[1] : 1);
  for (int64_t head = 0; head < (one_run ? 1 : from.shape[1]); ++head) {
    const T* const source = from.at<T>(token, head);
    if (to_step == 1) copy_bytes(to + head * to_head, source, width * sizeof(T), streaming);
    else copy_span<T>({source}, {to + head * to_head, to_step}, width);
  }
}

template <class T>
void write_cache(const HeadStream& stream, const View<3>& from, int64_t token, Site to,
                 bool streaming) {
  const View<4>& cache = stream.cache;
  if (cache.dtype != DType::kFloat8) {
    return copy_heads(from, token, cache.at<T>(to.major, to.minor), cache.stride[2],
                      cache.stride[3], streaming);
  }
  for (int64_t head = 0; head < stream.heads(); ++head) {
    quantize_span<T>({from.at<T>(token, head)},
                     {cache.at<Float8>(to.major, to.minor, head), cache.stride[3]},
                     stream.head_dim(), stream.scale.of<Compute<T>>(head));
  }
}

template <class T>
void qkv_rope(Arguments& in) {
  using A = Compute<T>;
  const QkvRopeArgs args(in);
  const Angles& angles = args.angles;
  const HeadStream &q = args.streams[args.kQ], &k = args.streams[args.kK],
                   &v = args.streams[args.kV];
  check_positions(angles);
  for (int64_t i = 0; i < args.slots.checks(); ++i) args.slots.check(i).raise();

  const int64_t width = v.head_dim(), cached_heads = k.cache ? k.heads() + v.heads() : 0;
  const int64_t rows = 2 * (q.heads() + k.heads() + v.heads()) + cached_heads;
  const int64_t bytes = sizeof(T) * args.tokens() * rows * width;
  const bool from_memory = should_stream(bytes);
  const double* frequencies = angles.cos ? nullptr : default_frequencies(angles.base, angles.pairs);
  void (*rotate[2])(const HeadStream&, const TokenWork<A>&);
  with_flag(angles.interleaved, [&](auto interleaved) {
    for (int i : {args.kQ, args.kK}) {
      with_flag(bool(args.streams[i].weight), [&](auto normed) {
        rotate[i] = rotation_for<T, decltype(interleaved)::value, decltype(normed)::value>(
            angles.pairs, width);
      });
    }
  });

  parallel_for(threads_for(in.launch, bytes), args.tokens(), [&](int64_t begin, int64_t end) {
    const Workspace<A> space(angles.pairs, width);
    const A* const weights[] = {space.widened(q.weight, 0), space.widened(k.weight, 1)};
    for (int64_t token = begin; token < end; ++token) {
      if (q.x || k.x) {
        make_rotation<A>(angles, frequencies, 0, token, args.transposed, space.rotation);
      }
      for (int i : {args.kQ, args.kK}) {
        const HeadStream& stream = args.streams[i];
        if (!stream.x) continue;
        // A k that goes to the cache is read back from its output, so that is not streamed.
        rotate[i](stream, {token, angles.pairs, space.rotation, weights[i], A(args.eps),
                           from_memory, from_memory && !stream.cache});
      }
      if (v.x.data != v.y.data)
        copy_heads(v.x, token, v.y.at<T>(token), v.y.stride[1], 1, from_memory);
      if (const Move move = args.destination(token); move.action == Move::kCopy) {
        write_cache<T>(k, k.y, token, move.to, from_memory);
        write_cache<T>(v, v.x, token, move.to, from_memory);
      }
    }
  });
}

template <class T, bool Interleaved, class A = Compute<T>>
void differentiate_token(const NormedRopeGradArgs& args, int64_t token, const Workspace<A>& space,
                         Span<const A> weight, Span<A> sums, bool from_memory) {
  using Statistics = RowStatistics<A, false, true>;
  const int64_t pairs = args.angles.pairs, heads = args.x.shape[1], width = args.x.shape[2];
  for (int64_t first = 0; first < heads; first += kNormHeads) {
    const int count = lesser<int64_t>(kNormHeads, heads - first);
    Statistics statistics[kNormHeads];
    // These heads' terms are added up first: one long running sum would lose accuracy.
    const Span<A> terms{space.rows[1] + kNormHeads * width};
    std::fill_n(terms.data, width, A(0));
    for (int i = 0; i < count; ++i) {
      const Span<const T> x{args.x.at<T>(token, first + i)},
          grad{args.grad.at<T>(token, first + i)};
      const Span<A> unrotated{space.rows[1] + i * width};
      if (from_memory) {
        prefetch(x.data + args.x.stride[0], width);
        prefetch(grad.data + args.grad.stride[0], width);
      }
      const auto read = [&](auto lanes) XFUSED_LAMBDA { return load(grad, lanes); };
      rotate_head<Interleaved, 0>(space.rotation, pairs, true, read, unrotated);
      for_each_vector<A>(width - 2 * pairs, true, [&](auto kept) XFUSED_LAMBDA {
        store(unrotated, kept.shifted(2 * pairs), read(kept.shifted(2 * pairs)));
      });
      const auto add = [&](auto lanes, auto& totals) XFUSED_LAMBDA {
        Statistics::Sums::add(totals, load(x, lanes), load(unrotated, lanes) * load(weight, lanes));
      };
      statistics[i].finish(row_sums<A, 2>(width, add), width, A(args.eps));
    }
    for (int i = 0; i < count; ++i) {
      const Span<const T> x{args.x.at<T>(token, first + i)};
      const Span<const A> unrotated{space.rows[1] + i * width};
      const Statistics head = statistics[i];
      const auto gradient = [&](auto lanes) XFUSED_LAMBDA {
        const Vec<A> normalised = head.normalised(load(x, lanes)), dy = load(unrotated, lanes);
        store(terms, lanes, mul_add(dy, normalised, load(terms, lanes)));
        return head.input_gradient(normalised, dy * load(weight, lanes));
      };
      write_row(args.out.at<T>(token, first + i), width, from_memory, gradient,
                [](int64_t, int) {});
    }
    for_each_vector<A>(width, true, [&](auto lanes) XFUSED_LAMBDA {
      store(sums, lanes, load(sums, lanes) + load(terms, lanes));
    });
  }
}

// A token's heads are one group here.
template <class T>
void normed_rope_grad(Arguments& in) {
  using A = Compute<T>;
  const NormedRopeGradArgs args(in);
  const Angles& angles = args.angles;
  check_positions(angles);
  const int64_t tokens = args.x.shape[0], width = args.x.shape[2];
  const int64_t bytes = 3 * sizeof(T) * tokens * args.x.shape[1] * width;
  const double* frequencies = angles.cos ? nullptr : default_frequencies(angles.base, angles.pairs);
  const auto differentiate =
      angles.interleaved ? differentiate_token<T, true> : differentiate_token<T, false>;
  const bool from_memory = should_stream(bytes);
  const int64_t chunks = args.partials.shape[0];
  parallel_for(threads_for(in.launch, bytes), chunks, [&](int64_t begin, int64_t end) {
    const Workspace<A> space(angles.pairs, (kNormHeads + 1) * width);
    const Span<const A> weight{space.widened(args.weight, 0)};
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const Span<A> sums{args.partials.at<A>(chunk)};
      std::fill_n(sums.data, width, A(0));
      const int64_t last = lesser((chunk + 1) * args.chunk_tokens, tokens);
      for (int64_t token = chunk * args.chunk_tokens; token < last; ++token) {
        make_rotation<A>(angles, frequencies, 0, token, true, space.rotation);
        differentiate(args, token, space, weight, sums, from_memory);
      }
    }
  });
}

XFUSED_REGISTER_KERNEL(qkv_rope, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(normed_rope_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
