import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xfused import softmax
from xfused.testing.case import BadCall, Draw, OnnxGraph, OnnxNode, OpCases, Sample, Workload

VOCABULARY = 151936


def reference(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """Along the last dimension, since PyTorch sums along the others with a growing error."""
    return torch.softmax(x.movedim(dim, -1), -1).movedim(-1, dim).contiguous()


def _pytorch(x: Tensor, dim: int = -1) -> Tensor:
    return torch.softmax(x, dim)


def samples(draw: Draw) -> Iterator[Sample]:
    yield Sample("plain", x=draw(2, 3, 32))
    yield Sample("odd width", x=draw(37, 67), dim=1)
    yield Sample("wide rows", x=draw(2, 16421))
    yield Sample("inner dimension", x=draw(3, 9, 4), dim=-2)
    yield Sample("many columns", x=draw(2, 19, 5, 7), dim=1)
    yield Sample("scalar", x=draw(), dim=0)
    yield Sample("empty rows", x=draw(3, 0))
    if draw.dtype != torch.float64:
        yield Sample("to float32", x=draw(5, 44), dtype=torch.float32, result_dtype=torch.float32)


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    for match, error, arguments in (
        ("dim to be from -2 to 1, got 2", ValueError, {"dim": 2}),
        ("dim to be an int, got None", TypeError, {"dim": None}),
        ("dtype to be a float, got int32", TypeError, {"dtype": torch.int32}),
        ("float64, got int64", TypeError, {"x": draw.integers(2, 3)}),
    ):
        given: dict[str, Any] = {"x": draw(2, 3), **arguments}
        yield BadCall(Sample(match, **given), error, match)


def _liger(x: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_softmax

    return liger_softmax(x)


def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    shapes = {
        "4096 columns": (tokens, 4096),
        "3420 columns": (tokens, 3420),
        "32 heads of 64": (tokens, 32, 64),
        "vocabulary, a row per 32 tokens": (math.ceil(tokens / 32), VOCABULARY),
    }
    for name, shape in shapes.items():
        x = draw(*shape)
        yield Workload(
            Sample(name, x=x),
            {"torch.softmax": _pytorch},
            OnnxGraph([OnnxNode("Softmax", ["x"], ["y"])], {"x": x}),
            _liger if shape[-1] < VOCABULARY else None,  # it refuses rows that wide
        )


CASES = [
    OpCases(
        "softmax",
        softmax,
        reference,
        samples,
        bad_calls,
        workloads,
        grad_ops=("softmax_grad",),
        backward_reads=("result",),
        multi_step=False,
    )
]
