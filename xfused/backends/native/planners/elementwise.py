"""The elementwise ops and the gated activations, which share their kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.short_rows import Views, lengthened, repeats_to_lengthen
from xfused.backends.native.staging import sum_partials, turned_into
from xfused.dtypes import INDICES, compute_dtype
from xfused.ops import elementwise, gated, reductions
from xfused.ops.activations import FORMULAS, NAMED, Activation

OPERATORS = ("add", "sub", "mul", "div", "gate", "unary")  # Operator in elementwise.h
CUDA_THREADS = 1 << 17

Scalars = Sequence[float]


def _formula(
    operator: str, activation: Activation, number: float = 0, scales: Scalars = (1, 1, 1, 1)
) -> Scalars:
    """What the C++ struct Formula reads."""
    formula, alpha, beta = activation
    return OPERATORS.index(operator), list(FORMULAS).index(formula), number, alpha, beta, *scales


def _formula_of(call: elementwise.Elementwise) -> Scalars:
    number = 0 if call.number is None else call.number
    scales = [getattr(call, name) for name in elementwise.SCALES]
    number = number if call.kernel_dtype in INDICES else float(number)
    return _formula(call.operator, call.activation, number, scales)


def _copy(recorder: Recorder, out: Tensor, source: Tensor) -> None:
    """Unlike the staging kernel, this one takes integers."""
    formula = _formula("mul", Activation("identity"), 1)
    recorder.launch("elementwise", out.dtype, as_rows([out, source, None]), *formula)


def _forward(recorder: Recorder, formula: Scalars, out: Tensor, *operands: Tensor | None) -> None:
    if out.numel() == 0:
        return
    views = as_rows([out, *operands], any_order=True)
    launches: Sequence[Views] = [views]
    if repeats := repeats_to_lengthen(views, out.dtype):
        launches = [as_rows(part) for part in lengthened(recorder, views, repeats, _copy)]
    for each in launches:
        recorder.launch("elementwise", out.dtype, each, *formula)


class Tiling(NamedTuple):
    """How ElementwiseGradArgs cuts up the rows. It depends on shapes alone, and so do the sums."""

    group_rows: int
    rows: int
    columns: int


def _tiling(is_cuda: bool, grad: Tensor, sums: Tensor | None) -> Tiling:
    """Tiles keep each chain of additions to about 100 terms, and leave few partial sums."""
    width = grad.shape[-1]
    count, pack = grad.numel() // width, 32 // grad.itemsize  # a CUDA thread's elements
    if sums is None:
        return Tiling(1, 1, pack) if is_cuda else Tiling(count, max(4096 // width, 1), 4096)
    turns = grad.numel() // pack // CUDA_THREADS  # as many as still leave a large GPU full
    outer = zip(sums.shape[:-1], sums.stride()[:-1], strict=True)
    group = math.prod(size for size, stride in outer if stride == 0)
    if sums.stride(-1) == 0:
        # Rounding to a half type hides the error of a longer chain.
        elements = (
            32 * pack * min(max(turns, 1), 8) if is_cuda else 8192 if grad.itemsize == 2 else 2048
        )
        rows, columns = max(elements // max(width, pack if is_cuda else 64), 1), elements
    elif is_cuda:  # a block takes a tile
        across = min(1 << ((width - 1) // pack).bit_length(), 32)
        rows, columns = min(max(turns, 2), 32) * 128 // across, across * pack
    else:
        rows, columns = 64, 4096 if count >= 128 else 1024
    return Tiling(group, min(rows, group), columns)


def _sum_splits(recorder: Recorder, partials: Tensor, target: Tensor) -> None:
    sum_partials(recorder, target.as_strided((target.numel(),), (1,)), partials)


def _backward(
    recorder: Recorder,
    formula: Scalars,
    tensors: Sequence[Tensor | None],
    summed: Tensor | None = None,
    sums_x: bool = False,
) -> None:
    """`tensors` are grad, x, y, dx and dy. `summed` is the gradient of a broadcast operand."""
    grad = tensors[0]
    assert grad is not None
    if grad.numel() == 0:
        return
    guide = next(each for each in (*tensors[3:], grad) if each is not None)
    spread = None if summed is None else summed.expand(grad.shape)
    _, *views, sums = as_rows([guide, *tensors, spread], any_order=True)
    if not recorder.library.is_cuda:
        if repeats := repeats_to_lengthen(views, grad.dtype, sums):
            parts = lengthened(recorder, views, repeats, _copy)
            _backward_in_long_rows(recorder, formula, parts, sums, sums_x)
            return
        views[:3] = turned_into(recorder, views[3:], views[:3])
    if sums is not None:  # rows that share a sum become adjacent
        strides = sums.stride()
        outer = sorted(range(sums.ndim - 1), key=lambda dim: strides[dim] == 0)
        *views, sums = (None if v is None else v.permute(*outer, -1) for v in (*views, sums))
    assert views[0] is not None
    tiling = _tiling(recorder.library.is_cuda, views[0], sums)

    partials = None
    if sums is not None and summed is not None:
        splits = math.ceil(tiling.group_rows / tiling.rows)
        splits *= math.ceil(sums.shape[-1] / tiling.columns) if sums.stride(-1) == 0 else 1
        if splits > 1:
            partials = recorder.scratch((splits, summed.numel()), compute_dtype(grad.dtype))
            sums = partials.as_strided(sums.shape, sums.stride())
    scalars = (*formula, sums_x, *tiling, 0 if partials is None else partials.stride(0))
    recorder.launch("elementwise_grad", grad.dtype, [*views, sums], *scalars)
    if partials is not None and summed is not None:
        _sum_splits(recorder, partials, summed)


def _backward_in_long_rows(
    recorder: Recorder,
    formula: Scalars,
    parts: Sequence[Views],
    sums: Tensor | None,
    sums_x: bool,
) -> None:
    """Sums each column of the long rows, and then the columns that belong together."""
    if sums is None:
        for part in parts:
            _backward(recorder, formula, part)
        return
    grads = [part[0] for part in parts if part[0] is not None]
    sizes = [grad.shape[1] for grad in grads]
    columns = recorder.scratch((sum(sizes), *sums.shape[1:]), compute_dtype(grads[0].dtype))
    for part, share in zip(parts, columns.split(sizes), strict=True):
        _backward(recorder, formula, part, share, sums_x)
    summed = sums[tuple(slice(None if stride else 1) for stride in sums.stride())]
    total = _formula("add", Activation("identity"))
    _backward(recorder, total, [columns, None, None, None, None], summed, sums_x=True)


def _spread_operands(call: elementwise.Elementwise) -> list[Tensor | None]:
    return [None if x is None else call.aligned(x).expand(call.shape) for x in (call.x, call.y)]


@planner(*elementwise.FORWARD_OPS, kernel="elementwise")
def plan_elementwise(recorder: Recorder, call: elementwise.Elementwise, out: Tensor) -> None:
    _forward(recorder, _formula_of(call), out, *_spread_operands(call))


@planner(*elementwise.GRADIENT_OPS, kernel="elementwise_grad")
def plan_elementwise_grad(
    recorder: Recorder, call: elementwise.ElementwiseGrad, outputs: Sequence[Tensor]
) -> None:
    if call.grad.numel() == 0:
        for output in outputs:  # a sum of no terms
            _sum_splits(recorder, recorder.scratch((0, output.numel()), torch.float32), output)
        return
    targets = dict(zip(call.wanted(), map(call.aligned, outputs), strict=True))
    summed = [name for name, target in targets.items() if target.shape != call.grad.shape]
    whole = [None if name in summed else targets.get(name) for name in ("x", "y")]
    inputs = [call.grad, *([None, None] if call.is_linear else _spread_operands(call))]
    if not recorder.library.is_cuda and not call.fuse_activation and len(targets) == 1:
        if "x" in targets:
            inputs[1] = None  # every operator is linear in x, so its gradient need not read it
        elif call.operator == "mul":
            inputs[2] = None
    if not summed and targets:
        _backward(recorder, _formula_of(call), [*inputs, *whole])
    for name in summed:  # with two, each takes a pass
        _backward(recorder, _formula_of(call), [*inputs, *whole], targets[name], name == "x")


@planner(gated.Silu, kernel="elementwise")
def plan_silu(recorder: Recorder, call: gated.Silu, out: Tensor) -> None:
    _forward(recorder, _formula("unary", call.activation), out, call.x, None)


@planner(gated.SiluGrad, kernel="elementwise_grad")
def plan_silu_grad(recorder: Recorder, call: gated.SiluGrad, out: Tensor) -> None:
    _backward(recorder, _formula("unary", call.activation), [call.grad, call.x, None, out, None])


@planner(reductions.Sqrt, kernel="elementwise_grad")  # which, unlike "elementwise", has no integers
def plan_sqrt(recorder: Recorder, call: reductions.Sqrt, out: Tensor) -> None:
    _forward(recorder, _formula("unary", NAMED["sqrt"]), out, call.x, None)


@planner(reductions.SqrtGrad, kernel="elementwise_grad")
def plan_sqrt_grad(recorder: Recorder, call: reductions.SqrtGrad, out: Tensor) -> None:
    _backward(recorder, _formula("unary", NAMED["sqrt"]), [call.grad, call.x, None, out, None])


@planner(gated.Swiglu, gated.Geglu, kernel="elementwise")
def plan_gated(recorder: Recorder, call: gated.Gated, out: Tensor) -> None:
    _forward(recorder, _formula("gate", call.activation), out, *call.halves())


@planner(gated.SwigluGrad, gated.GegluGrad, kernel="elementwise_grad")
def plan_gated_grad(recorder: Recorder, call: gated.GatedGrad, outputs: Sequence[Tensor]) -> None:
    targets = gated.halves_of(outputs[0]) if call.up is None else outputs
    _backward(
        recorder, _formula("gate", call.activation), [call.incoming, *call.halves(), *targets]
    )
