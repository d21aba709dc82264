from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xfused import fused_add_rms_norm, layer_norm, rms_norm
from xfused.testing.case import BadCall, Draw, OnnxGraph, OnnxNode, OpCases, Sample, Workload

EPS = 1e-6


def rms_reference(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float = EPS,
    weight_offset: float = 0.0,
) -> Tensor:
    gain = None if weight is None else weight + weight_offset
    return functional.rms_norm(x, list(normalized_shape), gain, eps)


def fused_add_reference(x: Tensor, residual: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return rms_reference(x + residual, x.shape[-1:], **options), x + residual


def layer_reference(x: Tensor, **options: Any) -> Tensor:
    return functional.layer_norm(x, **options)


def _other_dtype(draw: Draw) -> torch.dtype:
    return torch.bfloat16 if draw.dtype == torch.float32 else torch.float32


def _shapes(draw: Draw) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
    yield "plain", draw(2, 3, 32), (32,)
    yield "odd width", draw(37, 67), (67,)
    yield "wide rows", draw(3, 4108), (4108,)
    yield "heads of a packed tensor", draw(3, 48)[:, :32].unflatten(1, (4, 8)), (8,)
    yield "two dimensions", draw(4, 3, 5), (3, 5)
    yield "no rows", draw(0, 8), (8,)


def rms_samples(draw: Draw) -> Iterator[Sample]:
    for name, x, shape in _shapes(draw):
        yield Sample(name, x=x, normalized_shape=shape, weight=draw(*shape), eps=EPS)
    yield Sample("no weight", x=draw(40), normalized_shape=[40], eps=0.5)
    yield Sample(
        "offset weight in another dtype",
        x=draw(5, 24),
        normalized_shape=[24],
        weight=draw(24, dtype=_other_dtype(draw)),
        eps=EPS,
        weight_offset=1.0,
    )


def layer_samples(draw: Draw) -> Iterator[Sample]:
    for name, x, shape in _shapes(draw):
        yield Sample(name, x=x, normalized_shape=shape, weight=draw(*shape), bias=draw(*shape))
    yield Sample("no weight", x=draw(40), normalized_shape=[40], eps=0.5)
    bias = draw(24, dtype=_other_dtype(draw))
    yield Sample("bias in another dtype", x=draw(5, 24), normalized_shape=[24], bias=bias)


def _addends(draw: Draw, *shape: int) -> dict[str, Tensor]:
    """Their sum is exact in every dtype, so the reference need not round it."""
    x, residual = ((draw(*shape) * 32).round().clamp(-127, 127) / 32 for _ in range(2))
    return {"x": x, "residual": residual}


def fused_add_samples(draw: Draw) -> Iterator[Sample]:
    shapes = {"plain": (2, 3, 32), "odd width": (37, 67), "wide rows": (3, 4108), "no rows": (0, 8)}
    for name, shape in shapes.items():
        yield Sample(name, **_addends(draw, *shape), weight=draw(shape[-1]))
    yield Sample("no weight", **_addends(draw, 40), eps=0.5)
    weight = draw(24, dtype=_other_dtype(draw))
    yield Sample("offset weight", **_addends(draw, 5, 24), weight=weight, weight_offset=1.0)


def _bad(good: dict[str, Any], match: str, error: Any = ValueError, **changes: Any) -> BadCall:
    return BadCall(Sample(match, **(good | changes)), error, match)


def rms_bad_calls(draw: Draw) -> Iterator[BadCall]:
    good = {"x": draw(2, 4), "normalized_shape": [4]}
    yield _bad(good, "x to end in normalized_shape [2], got [2, 4]", normalized_shape=[2])
    yield _bad(good, "x to end in normalized_shape [4], got []", x=draw())
    yield _bad(good, "at least one dimension", normalized_shape=[])
    yield _bad(good, "weight to have shape [4], got [1, 4]", weight=draw(1, 4))
    yield _bad(good, "weight to be float16", TypeError, weight=draw.integers(2, 4))
    yield _bad(good, "float64, got int64", TypeError, x=draw.integers(2, 2, 4))
    yield _bad(good, "eps to be a number", TypeError, eps="small")


def layer_bad_calls(draw: Draw) -> Iterator[BadCall]:
    yield from rms_bad_calls(draw)
    good = {"x": draw(2, 4), "normalized_shape": [4]}
    yield _bad(good, "bias to have shape [4], got [3]", bias=draw(3))


def fused_add_bad_calls(draw: Draw) -> Iterator[BadCall]:
    good = _addends(draw, 2, 4)
    yield _bad(good, "residual to have shape [2, 4], got [4]", residual=draw(4))
    yield _bad(good, "like x, got float16", TypeError, residual=draw(2, 4, dtype=torch.float16))
    yield _bad(good, "weight to have shape [4], got [2]", weight=draw(2))
    yield _bad(good, "at least one dimension", x=draw(), residual=draw())


def _model_shapes(tokens: int) -> dict[str, tuple[int, ...]]:
    return {
        "4096 columns": (tokens, 4096),
        "3420 columns": (tokens, 3420),
        "32 heads of 64": (tokens, 32, 64),
    }


def transformers_form(x: Tensor, weight: Tensor, eps: float = EPS, **_: Any) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def _liger_rms(x: Tensor, weight: Tensor, eps: float, **_: Any) -> Any:
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(x, weight, eps, in_place=False)


def _liger_fused_add(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm

    return liger_fused_add_rms_norm(x, residual, weight, EPS, in_place=False)


def _liger_layer(x: Tensor, weight: Tensor, bias: Tensor, **_: Any) -> Any:
    from liger_kernel.transformers.functional import liger_layer_norm

    return liger_layer_norm(x, weight, bias, 1e-5)


def rms_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    def builtin(x: Tensor, **options: Any) -> Tensor:
        return functional.rms_norm(x, **options)

    node = OnnxNode("RMSNormalization", ["x", "weight"], ["y"], {"epsilon": EPS})
    for name, shape in _model_shapes(tokens).items():
        x, weight = draw(*shape), draw(shape[-1])
        yield Workload(
            Sample(name, x=x, normalized_shape=shape[-1:], weight=weight, eps=EPS),
            {"transformers": transformers_form, "F.rms_norm": builtin},
            OnnxGraph([node], {"x": x, "weight": weight}),
            _liger_rms,
        )


def fused_add_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    def by_formula(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return transformers_form(total, weight), total

    def builtin(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return functional.rms_norm(total, weight.shape, weight, EPS), total

    nodes = [
        OnnxNode("Add", ["x", "residual"], ["sum"]),
        OnnxNode("RMSNormalization", ["sum", "weight"], ["y"], {"epsilon": EPS}),
        OnnxNode("Identity", ["sum"], ["total"]),
    ]
    for width in (4096, 3420):
        tensors: dict[str, Any] = _addends(draw, tokens, width) | {"weight": draw(width)}
        yield Workload(
            Sample(f"{width} columns", **tensors),
            {"transformers": by_formula, "F.rms_norm": builtin},
            OnnxGraph(nodes, tensors),
            _liger_fused_add,
        )


def layer_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    node = OnnxNode("LayerNormalization", ["x", "weight", "bias"], ["y"])
    for name, shape in _model_shapes(tokens).items():
        x, weight, bias = draw(*shape), draw(shape[-1]), draw(shape[-1])
        yield Workload(
            Sample(name, x=x, normalized_shape=shape[-1:], weight=weight, bias=bias),
            {"F.layer_norm": layer_reference},
            OnnxGraph([node], {"x": x, "weight": weight, "bias": bias}),
            _liger_layer,
        )


CASES = [
    OpCases(
        "rms_norm",
        rms_norm,
        rms_reference,
        rms_samples,
        rms_bad_calls,
        rms_workloads,
        grad_ops=("rms_norm_grad",),
        backward_reads=("x", "weight"),
    ),
    OpCases(
        "fused_add_rms_norm",
        fused_add_rms_norm,
        fused_add_reference,
        fused_add_samples,
        fused_add_bad_calls,
        fused_add_workloads,
        grad_ops=("fused_add_rms_norm_grad",),
        backward_reads=("x", "weight"),  # x stands for the sum
    ),
    OpCases(
        "layer_norm",
        layer_norm,
        layer_reference,
        layer_samples,
        layer_bad_calls,
        layer_workloads,
        grad_ops=("layer_norm_grad",),
        backward_reads=("x", "weight"),
        multi_step=False,
    ),
]
