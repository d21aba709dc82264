"""mean, sqrt and batch_norm."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Gradients, Op
from xfused.dtypes import ALL_DTYPES, rounding_once
from xfused.ops.activations import NAMED
from xfused.ops.checks import require_same_dtype
from xfused.ops.elementwise import fused_elementwise_mul
from xfused.ops.normalisation import (
    affine,
    average,
    deviations,
    require_dims,
    require_shape,
    widened,
)


def mean(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """The mean over `dim`. None or an empty list means every dimension."""
    return Mean.call(x, dim, keepdim)


def sqrt(x: Tensor) -> Tensor:
    """The square root of each element. Integers give the default float dtype."""
    return Sqrt.call(x)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel, which is dimension 1.

    In training it uses the batch's statistics, and moves the running ones towards them in place:
    `running = (1 - momentum) * running + momentum * statistic`, with the unbiased variance.
    """
    return BatchNorm.call(x, running_mean, running_var, weight, bias, training, momentum, eps)


class Mean(Op, name="mean"):
    x: Tensor
    dim: tuple[int, ...] | None
    keepdim: bool

    differentiable = ("x",)

    @property
    def dims(self) -> list[int]:
        rank = self.x.ndim
        return [int(dim) % rank for dim in self.dim] if self.dim and rank else list(range(rank))

    def check(self) -> None:
        require_dims(self, self.dim or ())

    def allocate(self) -> Tensor:
        sizes = [(dim in self.dims, size) for dim, size in enumerate(self.x.shape)]
        kept = [1 if reduced else size for reduced, size in sizes if self.keepdim or not reduced]
        return self.x.new_empty(kept)

    def decompose(self) -> Tensor:
        return average(widened(self.x), self.dims, self.keepdim).to(self.x.dtype)

    def inline_below(self) -> int:
        return sys.maxsize

    def save(self, result: Tensor) -> tuple[Any, ...]:
        shape, dims = self.x.shape, self.dims
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        return shape, kept, math.prod([shape[dim] for dim in dims])

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor], shape: Any, kept: Any, count: int
    ) -> Gradients:
        spread = (grads[0] / count).reshape(kept).expand(shape)
        return {"x": fused_elementwise_mul(spread, 1)}  # a copy, since users may write to it


class Sqrt(Op, name="sqrt"):
    x: Tensor

    dtypes = ALL_DTYPES
    differentiable = ("x",)

    @property
    def result_dtype(self) -> torch.dtype:
        return self.x.dtype if self.x.is_floating_point() else torch.get_default_dtype()

    def allocate(self) -> Tensor:
        return torch.empty_like(self.x, dtype=self.result_dtype)

    def decompose(self) -> Tensor:
        x = widened(self.x.to(self.result_dtype))
        # C's pow gives inf for -inf, where a square root is NaN.
        return (x + torch.where(x < 0, math.nan, -0.0)).pow(0.5).to(self.result_dtype)

    def by_pytorch(self) -> Tensor:
        x = self.x
        if x.requires_grad and x.itemsize == 2:  # or the gradient would be rounded twice
            return x.float().sqrt().to(x.dtype)
        return (
            x.to(self.result_dtype) if x.dtype == torch.bool else x
        ).sqrt()  # XLA's takes no bool

    def inline_below(self) -> int:
        return sys.maxsize

    @staticmethod
    def backward(needed: frozenset[str], grads: Sequence[Tensor], x: Tensor) -> Gradients:
        return {"x": SqrtGrad.call(x, grads[0])}


class SqrtGrad(Op, name="sqrt_grad"):
    x: Tensor
    grad: Tensor

    def check(self) -> None:
        require_same_dtype(self, "grad")
        require_shape(self, self.x.shape, "grad")

    def allocate(self) -> Tensor:
        return torch.empty_like(self.x)

    def decompose(self) -> Tensor:
        return rounding_once(NAMED["sqrt"].pull_back, self.x, self.grad)


class BatchNorm(Op, name="batch_norm"):
    x: Tensor
    running_mean: FloatTensor | None
    running_var: FloatTensor | None
    weight: FloatTensor | None
    bias: FloatTensor | None
    training: bool
    momentum: float
    eps: float

    mutates = ("running_mean", "running_var")

    def __post_init__(self) -> None:
        if not self.training:
            self.mutates = ()  # type: ignore[assignment, misc]

    @property
    def values_per_channel(self) -> int:
        return self.x.shape[0] * math.prod(self.x.shape[2:])

    def check(self) -> None:
        if self.x.ndim < 2:
            raise self.invalid("x to have a batch and a channel dimension", self.x)
        require_shape(self, self.x.shape[1:2], "running_mean", "running_var", "weight", "bias")
        running = {name: x for name, x in self.tensors().items() if name.startswith("running")}
        if len(running) == 1:
            raise self.invalid("running_mean and running_var together", f"only {min(running)}")
        if not running and not self.training:
            raise self.invalid("running_mean and running_var, since training is False", None)
        if torch.is_grad_enabled() and any(x.requires_grad for x in running.values()):
            raise self.invalid("running statistics that take no gradient", "requires_grad=True")
        if self.training and self.values_per_channel == 1:
            raise self.invalid("more than one value per channel in training", self.x)
        if not (self.eps > 0 if self.training else self.eps >= 0):
            raise self.invalid("eps to be positive, or 0 outside training", self.eps)

    def allocate(self) -> Tensor:
        return torch.empty_like(self.x)

    def with_statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and the mean and the biased variance that it used. Nothing is written."""
        x = widened(self.x)

        def per_channel(values: Tensor) -> Tensor:
            return values.to(x.dtype).reshape(x.shape[1], *[1] * (x.ndim - 2))

        if self.training:
            dims = [0, *range(2, x.ndim)]
            centred, mean = deviations(x, dims)
            # An empty batch has no variance, but must give its weight a gradient of zeros.
            variance = average(centred * centred, dims) if x.numel() else torch.ones_like(mean)
        else:
            assert self.running_mean is not None
            assert self.running_var is not None
            mean, variance = per_channel(self.running_mean), per_channel(self.running_var)
            centred = x - mean
        weight, bias = (None if p is None else per_channel(p) for p in (self.weight, self.bias))
        out = affine(centred * torch.rsqrt(variance + self.eps), weight, bias)
        return out.to(self.x.dtype), mean.flatten(), variance.flatten()

    def updates(self, mean: Tensor, variance: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each running statistic that changes, with its new value."""
        count, momentum = self.values_per_channel, self.momentum
        if not self.training or count == 0:
            return []
        pairs = (self.running_mean, mean), (self.running_var, variance * (count / (count - 1)))
        return [
            (
                running,
                ((1 - momentum) * widened(running) + momentum * new.detach()).type_as(running),
            )
            for running, new in pairs
            if running is not None
        ]

    def decompose(self) -> Tensor:
        out, mean, variance = self.with_statistics()
        for running, value in self.updates(mean, variance):
            running.copy_(value)
        return out
