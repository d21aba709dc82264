from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xfused import batch_norm, mean, sqrt
from xfused.testing.case import BadCall, Draw, OpCases, Sample, Workload


def mean_reference(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return torch.mean(x, dim, keepdim)


def mean_samples(draw: Draw) -> Iterator[Sample]:
    # Shifted, since a mean near 0 is all cancellation.
    yield Sample("last dimension", x=draw(3, 4, 37) + 2, dim=-1)
    yield Sample("everything", x=draw(5, 301) + 2)
    yield Sample("two dimensions", x=draw(3, 4, 5) + 2, dim=[0, -1], keepdim=True)
    yield Sample(
        "short rows, transposed", x=(draw(5, 19, 3) + 2).transpose(0, 1), dim=2, keepdim=True
    )
    yield Sample("scalar", x=draw(), dim=0, keepdim=True)
    yield Sample("nothing", x=draw(0, 3), dim=(0,))


def mean_bad_calls(draw: Draw) -> Iterator[BadCall]:
    yield BadCall(Sample("repeated", x=draw(2, 3), dim=[1, -1]), ValueError, "each dim once")
    yield BadCall(Sample("no such dim", x=draw(2, 3), dim=-3), ValueError, "from -2 to 1, got -3")
    yield BadCall(Sample("integers", x=draw.integers(2, 3)), TypeError, "got int64")


def mean_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    sample = Sample("4096 columns", x=draw(tokens, 4096) + 2, dim=-1)
    yield Workload(sample, {"torch.mean": mean_reference})


def sqrt_reference(x: Tensor) -> Tensor:
    return x.double().sqrt()


def sqrt_samples(draw: Draw) -> Iterator[Sample]:
    result_dtype = None if draw.dtype.is_floating_point else torch.float32
    for name, shape in (("plain", (3, 37)), ("scalar", ()), ("empty", (0, 2))):
        x = (draw(*shape).double().abs() + 0.25).to(draw.dtype)
        yield Sample(name, x=x, result_dtype=result_dtype)


def sqrt_bad_calls(draw: Draw) -> Iterator[BadCall]:
    yield BadCall(Sample("list", x=[4.0]), TypeError, "x to be a tensor, got list")


def sqrt_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    sample = Sample("4096 columns", x=draw(tokens, 4096).abs())
    yield Workload(sample, {"torch.sqrt": lambda x: x.sqrt()})


def batch_norm_reference(x: Tensor, **options: Any) -> Tensor:
    return functional.batch_norm(x, **options)


def _channels(draw: Draw, count: int, dtype: torch.dtype | None = None) -> dict[str, Any]:
    tensors = {name: draw(count, dtype=dtype) for name in ("running_mean", "weight", "bias")}
    return tensors | {"running_var": draw(count, dtype=dtype).abs() + 0.5}


def batch_norm_samples(draw: Draw) -> Iterator[Sample]:
    untracked: dict[str, Any] = {"running_mean": None, "running_var": None, "training": True}
    yield Sample("inference", x=draw(2, 5, 3, 4), **_channels(draw, 5))
    yield Sample("training", x=draw(4, 6, 5), **_channels(draw, 6), training=True, momentum=0.25)
    yield Sample("float32 parameters", x=draw(9, 7), **_channels(draw, 7, torch.float32))
    yield Sample("batch statistics alone", x=draw(9, 3), **untracked)
    last = draw(3, 5, 2, 37).permute(0, 3, 1, 2)
    yield Sample("channels last", x=last, **_channels(draw, 37), training=True)
    yield Sample("one channel", x=draw(3, 1, 50), **_channels(draw, 1), training=True)
    yield Sample("empty batch", x=draw(0, 3), **_channels(draw, 3), training=True)


def batch_norm_bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, **changes: Any) -> BadCall:
        good = {"x": draw(2, 3), "training": True, **_channels(draw, 3)}
        return BadCall(Sample(match, **(good | changes)), ValueError, match)

    yield bad("a batch and a channel dimension", x=draw(3))
    yield bad("bias to have shape [3], got [2]", bias=draw(2))
    yield bad("together, got only running_mean", running_var=None)
    yield bad("since training is False", running_mean=None, running_var=None, training=False)
    yield bad("more than one value per channel", x=draw(1, 3))
    yield bad("eps to be positive", eps=0)


def _batch_norm_peer(x: Tensor, **channels: Tensor) -> Tensor:
    if x.device.type != "xla":
        return batch_norm_reference(x, **channels)
    # torch-xla's own has no backward pass outside training.
    each = {name: values[:, None, None] for name, values in channels.items()}
    normalised = (x - each["running_mean"]) * (each["running_var"] + 1e-5).rsqrt()
    return normalised * each["weight"] + each["bias"]


def batch_norm_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    sample = Sample("64 channels of 8 x 8", x=draw(tokens, 64, 8, 8), **_channels(draw, 64))
    yield Workload(sample, {"F.batch_norm": _batch_norm_peer})
    x = draw(tokens, 8, 8, 64).permute(0, 3, 1, 2)
    sample = Sample("training, channels last", x=x, **_channels(draw, 64), training=True)
    yield Workload(sample, {"F.batch_norm": batch_norm_reference})


CASES = [
    OpCases(
        "mean", mean, mean_reference, mean_samples, mean_bad_calls, mean_workloads, multi_step=False
    ),
    OpCases(
        "sqrt",
        sqrt,
        sqrt_reference,
        sqrt_samples,
        sqrt_bad_calls,
        sqrt_workloads,
        grad_ops=("sqrt_grad",),
        backward_reads=("x",),
        multi_step=False,
    ),
    OpCases(
        "batch_norm",
        batch_norm,
        batch_norm_reference,
        batch_norm_samples,
        batch_norm_bad_calls,
        batch_norm_workloads,
        grad_ops=("batch_norm_grad",),
        constants=("running_mean", "running_var"),
        mutated=("running_mean", "running_var"),
        backward_reads=("x",),
        multi_step=False,
    ),
]
