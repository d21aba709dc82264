// batch_norm and its gradient. A row lies in one channel, or runs `Across` the channels.
#include "cpu/tiles.h"
// After the vectors' mul_add.
#include "native/norm.h"

namespace xfused {
namespace {

// The elements of a row are adjacent. kChannel is never read: its offsets number the channels.
enum { kOut, kX, kGrad, kChannel };

struct BatchNormArgs {
  Rows<4> rows;
  View<1> running_mean, running_var, weight, bias, weight_grad, bias_grad;
  View<3> partials;  // [chunk of rows, sum, channel], in double; absent if nothing is summed
  int64_t channels;
  bool training;
  double momentum, eps;

  explicit BatchNormArgs(Arguments& in)
      : rows(in.rows<4>()),
        running_mean(in.view<1>()),
        running_var(in.view<1>()),
        weight(in.view<1>()),
        bias(in.view<1>()),
        weight_grad(in.view<1>()),
        bias_grad(in.view<1>()),
        partials(in.view<3>()),
        channels(in.integer()),
        training(in.flag()),
        momentum(in.real()),
        eps(in.real()) {}
};

double read(const View<1>& view, int64_t channel) {
  return first_as<double>({view.data, view.dtype, view.offset(channel), 1});
}

void write(const View<1>& view, int64_t channel, double value) {
  if (view) store_one(view.data, view.dtype, view.offset(channel), value);
}

// Visits rows in order. Rows are often so short that a division for each would show.
template <class T>
class RowCursor {
 public:
  T* out;
  const T *x, *grad;
  int64_t channel;

  XFUSED_INLINE RowCursor(const Rows<4>& rows, int64_t row) : rows_(rows) {
    for (int k = 0; k < 4; ++k) stride_[k] = rows.stride[std::max(rows.outer_rank - 1, 0)][k];
    seek(row);
  }

  XFUSED_INLINE void advance() {
    if (--left_ == 0) return seek(run_end_);
    out += stride_[kOut], x += stride_[kX], grad += stride_[kGrad], channel += stride_[kChannel];
  }

 private:
  XFUSED_INLINE void seek(int64_t row) {
    const auto at = rows_.offsets(row);
    out = rows_.at<T>(kOut, at), x = rows_.at<T>(kX, at), grad = rows_.at<T>(kGrad, at);
    channel = at.of[kChannel];
    const int64_t run = rows_.outer_rank ? rows_.shape[rows_.outer_rank - 1] : 1;
    left_ = run - row % run, run_end_ = row + left_;
  }

  const Rows<4>& rows_;
  int64_t stride_[4], left_, run_end_;
};

// A value per channel. With d = x * unit - mean, where unit keeps the squares finite, the result is
// d * gain + shift, and the normalised value d * scale - drift.
enum Table { kUnit, kMean, kGain, kShift, kScale, kDrift, kMeanGradient, kProjection, kTables };

template <class T, bool Across, bool Backward>
class ChannelNorm {
  using A = Compute<T>;
  using Sums = NormSums<true, Backward>;

 public:
  ChannelNorm(const Launch& launch, const BatchNormArgs& args)
      : args_(args),
        rows_(args.rows),
        per_channel_(rows_.count * rows_.width / args.channels),
        bytes_((2 + Backward) * sizeof(T) * rows_.count * rows_.width),
        threads_(threads_for(launch, bytes_)),
        pitch_((ceil_div(args.channels, kLanes<A>) + 1) * kLanes<A>),
        tables_(scratch<A>(kTables * pitch_)) {}

  void run() {
    fill(kUnit, {}, 1), fill(kGain, args_.weight, 1), fill(kShift, args_.bias, -A(0));
    if (args_.training) measure_batch();
    else use_running_statistics();
    const auto apply = with_head_width<T>(rows_.width, [&](auto fixed) {
      constexpr int width = decltype(fixed)::value;
      return args_.training ? &ChannelNorm::apply<Backward, width>
                            : &ChannelNorm::apply<false, width>;
    });
    parallel_for(threads_, rows_.count,
                 [&](int64_t begin, int64_t end) { (this->*apply)(begin, end); });
  }

 private:
  static constexpr int kSampledValues = 128;  // enough to land near the mean
  static constexpr int kMostRounds = 3;
  static constexpr A kShrunk = 0x1p-80;

  XFUSED_INLINE A* table(Table which) const { return tables_ + which * pitch_; }

  // A function of lanes, which gives their channels' entries.
  XFUSED_INLINE auto entries(Table which, [[maybe_unused]] int64_t channel) const {
    if constexpr (Across) {
      return [span = Span<const A>{table(which)}](auto lanes)
                 XFUSED_LAMBDA { return load(span, lanes); };
    } else {
      return [entry = splat<Vec<A>>(table(which)[channel])](auto) XFUSED_LAMBDA { return entry; };
    }
  }

  XFUSED_INLINE auto deviations(int64_t channel) const {
    return [unit = entries(kUnit, channel), mean = entries(kMean, channel)](const T* x, auto lanes)
               XFUSED_LAMBDA {
                 return mul_add(load(Span<const T>{x}, lanes), unit(lanes), -mean(lanes));
               };
  }

  XFUSED_INLINE void fill(Table which, const View<1>& view, A if_absent) {
    const AnySpan from{view.data, view.dtype, 0, view.stride[0]};
    for_each_vector<A>(args_.channels, !view || from.step == 1, [&](auto lanes) XFUSED_LAMBDA {
      const Vec<A> values = view ? load_as<A>(from, lanes) : splat<Vec<A>>(if_absent);
      store(Span<A>{table(which)}, Whole{lanes.at}, values);
    });
  }

  void use_running_statistics() {
    fill(kMean, args_.running_mean, 0), fill(kScale, args_.running_var, 1);
    const Span<A> scale{table(kScale)}, gain{table(kGain)};
    for (Whole lanes{0}; lanes.at < args_.channels; lanes.at += kLanes<A>) {
      store(scale, lanes, A(1) / square_root(load(scale, lanes) + A(args_.eps)));
      store(gain, lanes, load(gain, lanes) * load(scale, lanes));
    }
    if constexpr (Backward) {
      if (!args_.partials) return;
      sum(rows_.count);
      for (int64_t c = 0; c < args_.channels; ++c) {
        write(args_.weight_grad, c, total(Sums::kProducts, c) * scale.data[c]);
        write(args_.bias_grad, c, total(Sums::kGradients, c));
      }
    }
  }

  void measure_batch() {
    // A few of the outermost slices hold every channel equally often.
    const bool sliced = rows_.outer_rank > 0 && rows_.stride[0][kChannel] == 0;
    const int64_t slices = sliced ? rows_.shape[0] : 1, per_slice = per_channel_ / slices;
    const int64_t taken = lesser(ceil_div(kSampledValues, per_slice), slices);
    fill(kMean, {}, 0);
    sum(rows_.count / slices * taken);
    for (int64_t c = 0; c < args_.channels; ++c) {
      table(kMean)[c] = total(Sums::kDeviations, c) / (taken * per_slice);
    }
    int round = 0;
    do sum(rows_.count);
    while (++round < kMostRounds && recentre());
    for (int64_t c = 0; c < args_.channels; ++c) finish(c);
  }

  // Whether any channel's squares overflowed, or its mean was far enough off to cost them a bit.
  bool recentre() {
    bool changed = false;
    for (int64_t c = 0; c < args_.channels; ++c) {
      const double squares = total(Sums::kSquares, c);
      const double drift = total(Sums::kDeviations, c) / per_channel_;
      A &unit = table(kUnit)[c], &mean = table(kMean)[c];
      if (!std::isfinite(squares) && unit == 1) {
        unit = kShrunk, mean = std::isfinite(mean) ? mean * kShrunk : 0, changed = true;
      } else if (4 * per_channel_ * drift * drift > squares && A(mean + drift) != mean) {
        mean += drift, changed = true;
      }
    }
    return changed;
  }

  void finish(int64_t c) {
    double sums[Sums::kCount];
    for (int k = 0; k < Sums::kCount; ++k) sums[k] = total(k, c);
    const double unit = table(kUnit)[c];
    RowStatistics<double, true, Backward> found;
    found.finish(sums, per_channel_, args_.eps * unit * unit);
    const double gain = table(kGain)[c] * found.scale;
    if constexpr (Backward) {
      table(kGain)[c] = gain * unit;
      table(kScale)[c] = found.scale, table(kDrift)[c] = found.drift * found.scale;
      table(kMeanGradient)[c] = found.mean_gradient, table(kProjection)[c] = found.projection;
      write(args_.weight_grad, c, found.projection * per_channel_);
      write(args_.bias_grad, c, sums[Sums::kGradients]);
    } else {
      table(kGain)[c] = gain, table(kShift)[c] -= found.drift * gain;
      if (!args_.running_mean) return;
      const auto update = [&](const View<1>& running, double value) {
        write(running, c, (1 - args_.momentum) * read(running, c) + args_.momentum * value);
      };
      const double squares = sums[Sums::kSquares] - found.drift * sums[Sums::kDeviations];
      update(args_.running_mean, (table(kMean)[c] + found.drift) / unit);
      update(args_.running_var, at_least(squares, 0) / (per_channel_ - 1) / (unit * unit));
    }
  }

  XFUSED_INLINE double total(int k, int64_t channel) const {
    return *args_.partials.template at<double>(0, k, channel);
  }

  // Over the first `count` rows. The order of the additions depends on the shape alone.
  void sum(int64_t count) {
    const View<3>& partials = args_.partials;
    const int64_t chunks = ceil_div(partials.shape[0] * count, rows_.count);
    const int64_t size = partials.stride[0];
    const auto add_up = with_head_width<T>(rows_.width, [](auto fixed) {
      return &ChannelNorm::sum_rows < Across ? 0 : decltype(fixed)::value > ;
    });
    parallel_for(threads_, chunks, [&](int64_t chunk, int64_t last) {
      for (; chunk < last; ++chunk) {
        std::fill_n(partials.at<double>(chunk), size, 0.0);
        (this->*add_up)(count * chunk / chunks, count * (chunk + 1) / chunks,
                        partials.at<double>(chunk));
      }
    });
    double* const totals = partials.at<double>();
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      for (int64_t at = 0; at < size; ++at) totals[at] += totals[chunk * size + at];
    }
  }

  template <int FixedWidth>
  void sum_rows(int64_t begin, int64_t end, double* totals) const {
    const int64_t width = FixedWidth ? FixedWidth : rows_.width, channels = args_.channels;
    RowCursor<T> row(rows_, begin);
    TileReduction<A, Sums::kCount> reduction;
    for (; begin < end; begin += kMaxTileRows<T>) {
      const int count = lesser<int64_t>(kMaxTileRows<T>, end - begin);
      const T *x[kMaxTileRows<T>], *grad[kMaxTileRows<T>];
      int64_t channel[kMaxTileRows<T>];
      for (int i = 0; i < count; ++i, row.advance()) {
        x[i] = row.x, grad[i] = row.grad, channel[i] = row.channel;
      }
      const auto add = [&](int i, auto lanes, Vec<A> d, auto& sums) XFUSED_LAMBDA {
        Sums::add(sums, d, Backward ? load(Span<const T>{grad[i]}, lanes) : Vec<A>{});
      };
      if constexpr (Across) {
        const auto deviation = deviations(0);
        for_each_vector<A>(width, true, [&](auto lanes) XFUSED_LAMBDA {
          Vec<A> sums[Sums::kCount] = {};
          for (int i = 0; i < count; ++i) add(i, lanes, deviation(x[i], lanes), sums);
          XFUSED_UNROLL
          for (int k = 0; k < Sums::kCount; ++k) {
            add_widened(totals + k * channels + lanes.at, sums[k], width - lanes.at);
          }
        });
      } else {
        for (int i = 0; i < count; ++i) {
          const auto deviation = deviations(channel[i]);
          reduction.sum_row(
              i, width,
              [&](auto lanes) XFUSED_LAMBDA { return padded(deviation(x[i], lanes), lanes, 0); },
              [&](auto lanes, Vec<A> d, auto& sums) XFUSED_LAMBDA { add(i, lanes, d, sums); });
        }
        const auto sums = reduction.sums();
        for (int k = 0; k < Sums::kCount; ++k) {
          for (int i = 0; i < count; ++i) totals[k * channels + channel[i]] += sums[k][i];
        }
      }
    }
  }

  // Takes no more lanes than there is `room` for.
  static XFUSED_INLINE void add_widened(double* totals, Vec<A> terms, int64_t room) {
    typedef Vector<double, kLanes<A>> Wide __attribute__((aligned(sizeof(double))));
    if (room >= kLanes<A>) *reinterpret_cast<Wide*>(totals) += __builtin_convertvector(terms, Wide);
    else
      for (int lane = 0; lane < room; ++lane) totals[lane] += terms[lane];
  }

  template <bool Training, int FixedWidth>
  void apply(int64_t begin, int64_t end) const {
    const ChannelNorm local = *this;  // a copy, which no store can change
    const int64_t width = FixedWidth ? FixedWidth : rows_.width;
    const bool streaming = should_stream(bytes_);
    RowCursor<T> row(rows_, begin);
    for (; begin < end; ++begin, row.advance()) {
      const auto of = [&](Table which) XFUSED_LAMBDA { return local.entries(which, row.channel); };
      const auto deviation = local.deviations(row.channel);
      const auto gain = of(kGain), shift = of(kShift), scale = of(kScale), drift = of(kDrift);
      const auto mean_gradient = of(kMeanGradient), projection = of(kProjection);
      const Span<const T> grad{row.grad};
      write_row(row.out, width, streaming, [&](auto lanes) XFUSED_LAMBDA {
        if constexpr (!Backward) return mul_add(deviation(row.x, lanes), gain(lanes), shift(lanes));
        if constexpr (!Training) return load(grad, lanes) * gain(lanes);
        const Vec<A> normalised = mul_add(deviation(row.x, lanes), scale(lanes), -drift(lanes));
        const Vec<A> centred = load(grad, lanes) - mean_gradient(lanes);
        return mul_add(normalised, -projection(lanes), centred) * gain(lanes);
      });
    }
  }

  const BatchNormArgs& args_;
  const Rows<4>& rows_;
  const int64_t per_channel_, bytes_;
  const int threads_;
  const int64_t pitch_;
  A* const tables_;
};

template <class T>
void batch_norm(Arguments& in) {
  const BatchNormArgs args(in);
  with_flag(args.rows.step[kChannel] == 1, [&](auto across) {
    with_flag(args.rows.has(kGrad), [&](auto backward) {
      ChannelNorm<T, decltype(across)::value, decltype(backward)::value>(in.launch, args).run();
    });
  });
}

XFUSED_REGISTER_KERNEL(batch_norm, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
