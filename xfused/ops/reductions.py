"""mean and sqrt."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import Gradients, Op
from xfused.dtypes import ALL_DTYPES, rounding_once
from xfused.ops.activations import NAMED
from xfused.ops.checks import require_same_dtype
from xfused.ops.elementwise import fused_elementwise_mul
from xfused.ops.normalisation import (
    average,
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
