import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import xfused
from xfused.dtypes import INDICES
from xfused.testing.case import BadCall, Draw, OnnxGraph, OnnxNode, OpCases, Sample, Workload

OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}

# Each takes z, and optionally alpha and beta.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda z, **_: z,
    "abs": lambda z, **_: z.abs(),
    "clip": lambda z, a=-torch.inf, b=torch.inf: functional.hardtanh(z, a, b),
    "gelu": lambda z, **_: functional.gelu(z),
    "gelu_erf": lambda z, **_: functional.gelu(z),
    "gelu_tanh": lambda z, **_: functional.gelu(z, approximate="tanh"),
    "hard_sigmoid": lambda z, a=1 / 6, b=0.5: functional.hardtanh(a * z + b, 0, 1),
    "hard_swish": lambda z, a=1 / 6, b=0.5: z * functional.hardtanh(a * z + b, 0, 1),
    "leaky_relu": lambda z, a=0.01, **_: functional.leaky_relu(z, a),
    "mish": lambda z, **_: functional.mish(z),
    "relu": lambda z, a=0, **_: functional.leaky_relu(z, a) if a else z.relu(),
    "relu6": lambda z, a=0, b=6: functional.hardtanh(z, a, b),
    "sigmoid": lambda z, **_: z.sigmoid(),
    "silu": lambda z, **_: functional.silu(z),
    "sqrt": lambda z, **_: z.sqrt(),
    "swish": lambda z, a=1, **_: z * (a * z).sigmoid(),
    "tanh": lambda z, **_: z.tanh(),
}


def _at_axis(low: Tensor, high: Tensor, axis: int) -> Tensor:
    trailing = high.ndim - low.ndim - axis
    return low if axis == -1 or trailing <= 0 else low[(..., *[None] * trailing)]


def reference(
    name: str,
    x: Tensor,
    y: Tensor | float,
    *,
    axis: int = -1,
    fuse_activation: str = "",
    fuse_alpha: float | None = None,
    fuse_beta: float | None = None,
    fused_output_scale: float = 1.0,
    fused_unsqueeze2_axes: Sequence[int] = (),
    scale_x: float = 1.0,
    scale_y: float = 1.0,
    scale_out: float = 1.0,
) -> Tensor:
    dtype = x.dtype
    y = torch.as_tensor(y, dtype=dtype if dtype in INDICES else torch.float64)
    x, y = _at_axis(x, y, axis), _at_axis(y, x, axis)
    if dtype in INDICES:
        z = torch.div(x, y, rounding_mode="trunc") if name == "div" else OPERATORS[name](x, y)
    else:
        z = scale_out * OPERATORS[name](x.double() / scale_x, y / scale_y)
        given = {"a": fuse_alpha, "b": fuse_beta}
        parameters = {key: value for key, value in given.items() if value is not None}
        z = ACTIVATIONS[fuse_activation](z, **parameters) * fused_output_scale
        if not dtype.is_floating_point:
            z = z.nan_to_num(0).round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    rank = z.ndim + len(fused_unsqueeze2_axes)
    for dim in sorted(dim % rank for dim in fused_unsqueeze2_axes):
        z = z.unsqueeze(dim)
    return z.to(dtype)


def _operand(name: str, draw: Draw, *shape: int) -> Tensor:
    """A right-hand operand. Divisors keep clear of 0."""
    y = draw(*shape)
    return torch.where(y.double().abs() < 0.5, 3, y).to(y.dtype) if name == "div" else y


def samples(name: str, draw: Draw) -> Iterator[Sample]:
    """Each operator takes different activations. Integers take those that leave no near ties."""
    y = partial(_operand, name, draw)

    def fused(activations: str, **attributes: Any) -> dict[str, Any]:
        if draw.dtype in INDICES:
            return {}
        chosen = activations.split()[list(OPERATORS).index(name)]
        return {"fuse_activation": chosen if draw.dtype.is_floating_point else "relu", **attributes}

    yield Sample("bias", x=draw(3, 72), y=y(72), **fused("gelu sigmoid tanh silu"))
    yield Sample("same shape", x=draw(2, 67), y=y(2, 67))
    scales = {"scale_x": 2.0, "scale_y": 4.0, "scale_out": 0.5, "fused_output_scale": -2.0}
    attributes = fused("relu mish gelu_tanh leaky_relu", **scales)
    yield Sample("per channel", x=draw(2, 3, 5, 14), y=y(3), axis=1, **attributes)
    attributes = fused("hard_swish relu6 abs swish")
    yield Sample(
        "both broadcast", x=draw(5, 1), y=y(2, 1, 9), fused_unsqueeze2_axes=[-1, 0], **attributes
    )
    yield Sample("number", x=draw(9, 4).T, y=3)
    yield Sample("empty", x=draw(0, 4), y=y(4))


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        return BadCall(Sample(match, **{"x": draw(2, 3), "y": draw(3), **changes}), error, match)

    whole: dict[str, Any] = {"x": draw.integers(9, 3), "y": 2}
    yield bad("one of abs, clip, gelu, ", fuse_activation="softplus")
    yield bad("broadcast at axis -1, got x [2, 3] and y [2]", y=draw(2))
    yield bad("axis to be from -1 to 1", axis=2)
    yield bad("fuse_alpha to be at most fuse_beta", fuse_activation="relu6", fuse_alpha=7)
    yield bad("scale_y to be finite and not 0", scale_y=0)
    yield bad("distinct dimensions", fused_unsqueeze2_axes=[0, -4])
    yield bad("y to be a tensor or a number", TypeError, y=None)
    yield bad("y to be float32, like x, got int64", TypeError, y=draw.integers(9, 3))
    yield bad("no fuse_activation with int64", fuse_activation="relu", **whole)
    yield bad("scale_out to be 1 with int64", scale_out=2, **whole)
    yield bad("y to be an int", TypeError, x=whole["x"], y=0.5)
    yield bad("out to be float32 [2, 3]", out=draw(3))


def _workload(name: str, title: str, x: Tensor, y: Tensor, axis: int, activation: str) -> Workload:
    combine, activate = OPERATORS[name], ACTIVATIONS[activation]

    def form(x: Tensor, y: Tensor, axis: int, fuse_activation: str) -> Tensor:
        return activate(combine(x, _at_axis(y, x, axis)))

    nodes = [
        OnnxNode(name.title(), ["x", "y"], ["z"]),
        OnnxNode(activation.title(), ["z"], ["out"]),
    ]
    return Workload(
        Sample(f"{title}, {activation}", x=x, y=y, axis=axis, fuse_activation=activation),
        {f"{name}, {activation}": form},
        OnnxGraph(nodes, {"x": x, "y": _at_axis(y, x, axis)}),
    )


def workloads(name: str, draw: Draw, tokens: int) -> Iterator[Workload]:
    if not draw.dtype.is_floating_point:
        return
    y = partial(_operand, name, draw)
    if name == "add":
        yield _workload(name, "bias of 4096", draw(tokens, 4096), y(4096), -1, "gelu")
    if name in ("add", "mul"):
        x = draw(max(tokens // 16, 1), 4 * min(tokens, 16), 32, 32)
        yield _workload(name, "NCHW channels", x, y(x.shape[1]), 1, "relu")
    else:
        activation = "tanh" if name == "sub" else "sigmoid"
        yield _workload(name, "3420 columns", draw(tokens, 3420), y(tokens, 3420), -1, activation)


CASES = [
    OpCases(
        f"fused_elementwise_{name}",
        getattr(xfused, f"fused_elementwise_{name}"),
        partial(reference, name),
        partial(samples, name),
        bad_calls,
        partial(workloads, name),
        grad_ops=(f"fused_elementwise_{name}_grad",),
        backward_reads=("x", "y"),
    )
    for name in OPERATORS
]
