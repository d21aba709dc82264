// The forward pass of the elementwise ops and the gated activations.
#include "cuda/strip.cuh"

namespace xfused::pointwise {
namespace {

template <class T, class S>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? kRoomyBlocks : 6)
    forward_kernel(const __grid_constant__ ElementwiseArgs<Working<T>> args,
                   const Stretches<S> stretches) {
  const Rows<3>& rows = args.rows;
  stretches.for_each_batch(rows, kX, kY, [&](const S strips, const auto at) {
    const auto x = strips.request(rows, kX, at.of[kX]), y = strips.request(rows, kY, at.of[kY]);
    strips.store(rows, kResult, at.of[kResult],
                 args.formula.forward(strips.load(rows, kX, at.of[kX], x),
                                      strips.load(rows, kY, at.of[kY], y, args.formula.number),
                                      Activator<false, T>{args.formula}));
  });
}

template <class T>
void elementwise(Arguments& in) {
  const ElementwiseArgs<Working<T>> args(in);
  with_strips<T>(args.rows, kY + 1, kX, kY + 1, [&](auto strips) {
    using S = decltype(strips);
    Stretches<S>(args.rows).launch(in.launch, forward_kernel<T, S>, args);
  });
}

XFUSED_REGISTER_KERNEL(elementwise, XFUSED_FLOATS, int8_t, uint8_t, int32_t, int64_t);

}  // namespace
}  // namespace xfused::pointwise
