#include "cpu/rotation.h"

#include <vector>

namespace xfused {

const double* default_frequencies(double base, int64_t pairs) {
  // A model asks for the same ones in every layer, and pow would dominate a one-token call.
  thread_local struct {
    double base = 0;
    int64_t pairs = 0;
    std::vector<double> values;
  } last;
  if (last.base != base || last.pairs != pairs) {
    last.values.assign(padded_to_vectors(pairs), 0.0);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      last.values[pair] = std::pow(base, -static_cast<double>(pair) / pairs) / kQuarterTurn;
    }
    last.base = base;
    last.pairs = pairs;
  }
  return last.values.data();
}

void check_positions(const Angles& angles) {
  if (!angles.cos || !angles.positions) return;
  for (int64_t batch = 0; batch < angles.positions.shape[0]; ++batch) {
    for (int64_t token = 0; token < angles.positions.shape[1]; ++token) {
      require_in_range("position_ids", angles.position(batch, token), angles.cos.shape[1]);
    }
  }
}

template <class A>
void make_rotation(const Angles& angles, const double* frequencies, int64_t batch, int64_t token,
                   bool transposed, Rotation<Vec<A>>* rotation) {
  using R = Rotation<Vec<A>>;
  const int64_t position = angles.position(batch, token), pairs = angles.pairs;
  const auto emit = [&](R next)
                        XFUSED_LAMBDA { *rotation++ = transposed ? next.transposed() : next; };
  if (!angles.cos) {
    for (int64_t pair = 0; pair < pairs; pair += kLanes<A>) {
      emit(R::by(angles_at<A>(position, frequencies + pair)));
    }
    return;
  }
  const auto row_of = [&](const View<3>& table) {
    return AnySpan{table.data, table.dtype, table.offset(batch, position), table.stride[2]};
  };
  const AnySpan cos = row_of(angles.cos), sin = row_of(angles.sin);
  for_each_vector<A>(pairs, cos.step == 1 && sin.step == 1, [&](auto lanes) XFUSED_LAMBDA {
    const auto factors = [&](const AnySpan& row) XFUSED_LAMBDA -> Pair<Vec<A>> {
      const auto read = [&](auto columns) XFUSED_LAMBDA { return load_as<A>(row, columns); };
      if (angles.column_per_pair()) return {read(lanes), read(lanes)};
      return angles.interleaved ? load_pairs<true, A>(lanes, pairs, read)
                                : load_pairs<false, A>(lanes, pairs, read);
    };
    emit({factors(cos), factors(sin)});
  });
}

template void make_rotation<float>(const Angles&, const double*, int64_t, int64_t, bool,
                                   Rotation<Vec<float>>*);
template void make_rotation<double>(const Angles&, const double*, int64_t, int64_t, bool,
                                    Rotation<Vec<double>>*);

}  // namespace xfused
