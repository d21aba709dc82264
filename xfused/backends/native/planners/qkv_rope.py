import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.planners.kv_cache import slot_sizes
from xfused.backends.native.planners.rope import angle_arguments
from xfused.backends.native.staging import (
    Staging,
    copy,
    flat_parameter,
    has_adjacent_rows,
    sum_partials,
)
from xfused.dtypes import compute_dtype
from xfused.ops.qkv_rope import FusedQkvRope, FusedQkvRopeGrad, NormedAngles

# How much of a weight's gradient one running sum holds.
CPU_CHUNK_TOKENS, CUDA_GROUP_HEADS = 4, 8
CUDA_FEW_TOKENS = 256


class Stream(NamedTuple):
    """What the C++ struct HeadStream reads."""

    x: Tensor | None = None
    y: Tensor | None = None
    weight: Tensor | None = None
    cache: Tensor | None = None
    scale: float = 1.0
    head_scales: Tensor | None = None


def _streams(
    recorder: Recorder, xs: Sequence[Tensor], ys: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> list[Stream]:
    """Heads whose elements are not adjacent are copied to their output, and worked on there."""
    return [
        Stream(x if len(x) == 0 or has_adjacent_rows(x, 1) else copy(recorder, y, x), y, weight)
        for x, y, weight in zip(xs, ys, weights, strict=True)
    ]


def _launch(
    recorder: Recorder,
    call: NormedAngles,
    streams: Sequence[Stream],
    slots: Tensor | None,
    sizes: Sequence[int],
    transposed: bool,
) -> None:
    v = streams[-1].x
    assert v is not None
    angle_tensors, angle_scalars = angle_arguments(call, 1, len(v), v.shape[2])
    tensors = [x for s in streams for x in (s.x, s.y, s.weight, s.cache, s.head_scales)]
    scalars = [*(s.scale for s in streams), *angle_scalars, *sizes, transposed, call.eps]
    recorder.launch("qkv_rope", v.dtype, [*tensors, *angle_tensors, slots], *scalars)


@planner(FusedQkvRope, kernel="qkv_rope")
def plan_qkv_rope(recorder: Recorder, call: FusedQkvRope, outputs: Sequence[Tensor]) -> None:
    if len(call.qkv) == 0:
        return
    weights = [flat_parameter(recorder, each, call.qkv.dtype) for each in (*call.weights(), None)]
    streams = _streams(recorder, call.split_heads(call.qkv), outputs, weights)
    for at, (cache, scale, head_scales) in enumerate(call.caches(), start=1):
        streams[at] = streams[at]._replace(cache=cache, scale=scale, head_scales=head_scales)
    _launch(recorder, call, streams, call.slot_mapping, slot_sizes(call), False)


def _launch_normed_grad(
    recorder: Recorder, call: NormedAngles, stream: Stream, x: Tensor, total: Tensor
) -> None:
    tokens, heads, head_dim = x.shape
    chunk, group = CPU_CHUNK_TOKENS, heads
    if recorder.library.is_cuda:  # a thread takes its heads in turn, which a short call would feel
        chunk, group = 1, CUDA_GROUP_HEADS if tokens > CUDA_FEW_TOKENS else 2
    assert stream.y is not None
    # The output may hold the gradient already, so x cannot borrow it.
    staging = Staging(
        recorder,
        [stream.y],
        [stream.x, x] if tokens else [],
        1,
        along=1,
        most=math.ceil(heads / CUDA_GROUP_HEADS),
        borrow=False,
    )
    groups = [math.ceil(piece.shape[1] / group) for piece in staging.pieces(x)]
    shape = math.ceil(tokens / chunk), sum(groups), head_dim
    partials = recorder.scratch(shape, compute_dtype(x.dtype))
    if tokens:
        angle_tensors, angle_scalars = angle_arguments(call, 1, tokens, head_dim)
        weight = flat_parameter(recorder, stream.weight, x.dtype)
        for share, ((out,), (grad, piece)) in zip(partials.split(groups, 1), staging, strict=True):
            tensors = [piece, grad, out, weight, share, *angle_tensors]
            scalars = [*angle_scalars, call.eps, chunk, min(group, out.shape[1])]
            recorder.launch("normed_rope_grad", x.dtype, tensors, *scalars)
    sum_partials(recorder, total, partials.flatten(0, 1))


@planner(FusedQkvRopeGrad, kernel="normed_rope_grad")
def plan_qkv_rope_grad(
    recorder: Recorder, call: FusedQkvRopeGrad, outputs: Sequence[Tensor]
) -> None:
    out, *sums = outputs
    qkv, grads = call.qkv, (call.q, call.k, call.v)
    streams = _streams(recorder, grads, call.split_heads(out), (*call.weights(), None))
    for at, stream in enumerate(streams):
        if stream.weight is not None and qkv is not None:
            _launch_normed_grad(recorder, call, stream, call.split_heads(qkv)[at], sums.pop(0))
            streams[at] = Stream()
    if len(out):
        _launch(recorder, call, streams, None, (0, 0), True)
