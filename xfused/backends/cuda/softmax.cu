// softmax along a row, and its gradient.
#include "cuda/row_group.cuh"
// After the scalars' mul_add.
#include "native/softmax.h"

namespace xfused {
namespace {

// What a thread holds of a row. The backward pass holds the gradients too.
constexpr int kForwardBytes = 64, kBackwardBytes = 32;

// What a stretch of a row adds up to, with its exponentials taken from its own maximum.
template <class A>
struct Totals {
  A maximum = kNoMaximum<A>, weights = 0, products = 0;
};

// A block for each row would leave most of a GPU idle on a few wide rows. So those are cut into
// pieces: one launch finds each piece's totals, and a second joins them and writes.
template <class A>
struct Pieces {
  enum Pass { kBoth, kTotal, kWrite } pass;
  Radix count;
  int64_t width;
  Totals<A>* totals;  // [row, piece]

  explicit Pieces(Arguments& in) : pass(kBoth), width(in.integer()) {
    const View<3> view = in.view<3>();
    count = Radix(view ? view.shape[1] : 1), totals = reinterpret_cast<Totals<A>*>(view.data);
  }

  template <class Group, class Kernel, class Args>
  void launch(const Launch& launch, const Group& group, Kernel kernel, const Args& args) {
    const int64_t items = args.rows.count * count.size;
    pass = totals ? kTotal : kBoth;
    group.launch(launch, kernel, items, args, *this);
    pass = kWrite;
    if (totals) group.launch(launch, kernel, items, args, *this);
  }

  // Narrows the group to its piece. Returns the row, and sets the piece's first column.
  template <class Group>
  XFUSED_DEVICE int64_t locate(Group& group, int64_t row_width, int64_t& column) const {
    // The second launch goes backwards, to start with what L2 still holds.
    int64_t row = pass == kWrite ? gridDim.x - 1 - blockIdx.x : group.item();
    column = pass == kBoth ? 0 : take_digit(row, count) * width;
    group.width = lesser(width, row_width - column);
    return row;
  }

  // Every warp works out the whole row's totals for itself.
  XFUSED_DEVICE Totals<A> joined(int64_t row) const {
    const Totals<A>* const first = totals + row * count.size + threadIdx.x % kWarpSize;
    const Totals<A>* const end = totals + (row + 1) * count.size;
    A maximum = kNoMaximum<A>;
    for (auto* piece = first; piece < end; piece += kWarpSize)
      maximum = Max{}(maximum, piece->maximum);
    maximum = group_reduce(maximum, kWarpSize, Max{});
    Pack<A, 2> sums{};
    for (auto* piece = first; piece < end; piece += kWarpSize) {
      const A factor = exp_of_nonpositive(piece->maximum - maximum);
      sums[0] += factor * piece->weights, sums[1] += factor * piece->products;
    }
    sums = warp_reduce(sums, kWarpSize, Sum{});
    return {maximum, sums[0], sums[1]};
  }
};

// A thread's share of a slab, widened: first the elements, and then their exponentials.
template <class T, int N, int P, class A = Compute<T>>
struct Slab {
  Pack<A, N> packs[P];

  template <bool Regular>
  XFUSED_DEVICE void load(const RowGroup<N, P, Regular>& group, const T* row, int64_t start,
                          bool present, A padding) {
    Held<T, N> held[P];
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      held[p] = Held<T, N>::load(row, place);
    });
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      packs[p] = held[p].values();
      if (place.count >= N) return;
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) packs[p][i] = i < place.count ? packs[p][i] : padding;
    });
  }

  // Raises `maximum` to the group's. Returns the factor that brings earlier sums to the new one.
  XFUSED_DEVICE A raise(A& maximum, int threads) const {
    const A earlier = maximum;
    XFUSED_UNROLL
    for (int i = 0; i < P * N; ++i) maximum = Max{}(maximum, packs[i / N][i % N]);
    maximum = group_reduce(maximum, threads, Max{});
    return exp_of_nonpositive(earlier - maximum);
  }

  // Returns the thread's sum.
  template <class Out>
  XFUSED_DEVICE A exponentiate(A maximum) {
    A total = 0;
    XFUSED_UNROLL
    for (int p = 0; p < P; ++p) {
      A sum = 0;
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i)
        sum += packs[p][i] = softmax_weight<sizeof(Out) == 2>(packs[p][i] - maximum);
      total += sum;
    }
    return total;
  }
};

template <class T, class Out, int N, int P, bool Regular, class A = Compute<T>>
__global__ void __launch_bounds__(kMaxGroupThreads, Regular ? 2 : 1)
    softmax_kernel(const __grid_constant__ SoftmaxArgs args, const Pieces<A> pieces,
                   RowGroup<N, P, Regular> group) {
  const Rows<2>& rows = args.rows;
  int64_t column;
  const int64_t row = pieces.locate(group, rows.width, column);
  const bool present = row < rows.count, is_second = pieces.pass == pieces.kWrite;
  const auto at = rows.offsets(row);
  const T* x = rows.at<T>(SoftmaxArgs::kX, at) + column;
  Slab<T, N, P> slab;
  Totals<A> totals;
  if (is_second) {
    if (!group.is_wide()) slab.load(group, x, 0, present, kMasked<A>);
    totals = pieces.joined(row);
    if (!group.is_wide()) slab.template exponentiate<Out>(totals.maximum);
  } else {
    group.for_each_slab([&](int64_t start) {
      slab.load(group, x, start, present, kMasked<A>);
      const A factor = slab.raise(totals.maximum, group.threads);
      if (start > 0) totals.weights *= factor;
      totals.weights += slab.template exponentiate<Out>(totals.maximum);
    });
    totals.weights = group_reduce(totals.weights, group.threads, Sum{});
    if (pieces.pass == pieces.kTotal) {
      if (threadIdx.x == 0) pieces.totals[blockIdx.x] = totals;
      return;
    }
  }
  const A scale = 1 / totals.weights;
  group.for_each_slab([&](int64_t start) {
    if (group.is_wide()) {
      slab.load(group, x, start, present, kMasked<A>);
      slab.template exponentiate<Out>(totals.maximum);
    }
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i) slab.packs[p][i] *= scale;
      Held<Out, N>::rounded(slab.packs[p])
          .store(rows.at<Out>(SoftmaxArgs::kOut, at) + column, place);
    });
  });
}

template <class T, class Grad, int N, int P, bool Regular, class A = Compute<T>>
__global__ void __launch_bounds__(kMaxGroupThreads, Regular ? 2 : 1)
    softmax_grad_kernel(const __grid_constant__ SoftmaxGradArgs args, const Pieces<A> pieces,
                        RowGroup<N, P, Regular> group) {
  using Args = SoftmaxGradArgs;
  constexpr bool recomputing = kRecomputesSoftmax<T>;
  const Rows<3>& rows = args.rows;
  int64_t column;
  const int64_t row = pieces.locate(group, rows.width, column);
  const bool present = row < rows.count, is_second = pieces.pass == pieces.kWrite;
  const auto at = rows.offsets(row);
  Slab<T, N, P> slab;
  Held<Grad, N> grad[P];
  const auto fetch = [&](int64_t start) {
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      grad[p] = Held<Grad, N>::load(rows.at<Grad>(Args::kGrad, at) + column, place);
    });
    slab.load(group, rows.at<T>(Args::kSaved, at) + column, start, present,
              recomputing ? kMasked<A> : 0);
  };
  Totals<A> totals;
  if (is_second) {
    if (!group.is_wide()) fetch(0);
    totals = pieces.joined(row);
    if (recomputing && !group.is_wide()) slab.template exponentiate<T>(totals.maximum);
  } else {
    group.for_each_slab([&](int64_t start) {
      fetch(start);
      if constexpr (recomputing) {
        const A factor = slab.raise(totals.maximum, group.threads);
        if (start > 0) totals.products *= factor, totals.weights *= factor;
        totals.weights += slab.template exponentiate<T>(totals.maximum);
      }
      A sum = 0;
      XFUSED_UNROLL
      for (int p = 0; p < P; ++p) {
        const auto dy = grad[p].values();
        XFUSED_UNROLL
        for (int i = 0; i < N; ++i) sum = mul_add(slab.packs[p][i], dy[i], sum);
      }
      totals.products += sum;
    });
    const auto sums =
        group_reduce(Pack<A, 2>{{totals.weights, totals.products}}, group.threads, Sum{});
    totals.weights = sums[0], totals.products = sums[1];
    if (pieces.pass == pieces.kTotal) {
      if (threadIdx.x == 0) pieces.totals[blockIdx.x] = totals;
      return;
    }
  }
  const A scale = recomputing ? 1 / totals.weights : 1;
  const A mean_grad = recomputing ? totals.products / totals.weights : totals.products;
  group.for_each_slab([&](int64_t start) {
    if (group.is_wide()) {
      fetch(start);
      if constexpr (recomputing) slab.template exponentiate<T>(totals.maximum);
    }
    group.for_each_pack(start, present, [&](int p, Place<Regular> place) {
      auto dx = grad[p].values();
      XFUSED_UNROLL
      for (int i = 0; i < N; ++i)
        dx[i] = softmax_gradient(slab.packs[p][i], scale, dx[i], mean_grad);
      Held<T, N>::rounded(dx).store(rows.at<T>(Args::kOut, at) + column, place);
    });
  });
}

template <class T>
void softmax(Arguments& in) {
  const SoftmaxArgs args(in);
  Pieces<Compute<T>> pieces(in);
  const bool same = args.rows.dtype[SoftmaxArgs::kOut] == kDTypeOf<T>;
  with_row_group<T, kForwardBytes, 2>(pieces.width, args.rows, [&](auto group) {
    using G = decltype(group);
    const auto kernel = same ? softmax_kernel<T, T, G::kPack, G::kPacks, G::kRegular>
                             : softmax_kernel<T, Compute<T>, G::kPack, G::kPacks, G::kRegular>;
    pieces.launch(in.launch, group, kernel, args);
  });
}

template <class T>
void softmax_grad(Arguments& in) {
  const SoftmaxGradArgs args(in);
  Pieces<Compute<T>> pieces(in);
  const bool same = args.rows.dtype[SoftmaxGradArgs::kGrad] == kDTypeOf<T>;
  with_row_group<T, kBackwardBytes, 2>(pieces.width, args.rows, [&](auto group) {
    using G = decltype(group);
    const auto kernel = same ? softmax_grad_kernel<T, T, G::kPack, G::kPacks, G::kRegular>
                             : softmax_grad_kernel<T, Compute<T>, G::kPack, G::kPacks, G::kRegular>;
    pieces.launch(in.launch, group, kernel, args);
  });
}

XFUSED_REGISTER_KERNEL(softmax, XFUSED_FLOATS);
XFUSED_REGISTER_KERNEL(softmax_grad, XFUSED_FLOATS);

}  // namespace
}  // namespace xfused
