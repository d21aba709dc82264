"""What the norms share: their formulas in primitives, and the op behind their gradients."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Gradients, Op
from xfused.dtypes import compute_dtype
from xfused.ops.checks import require_same_dtype


def average(x: Tensor, dims: Sequence[int], keepdim: bool = True) -> Tensor:
    return x.sum(list(dims), keepdim) / math.prod([x.shape[dim] for dim in dims])


def deviations(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """x less its mean, and the mean. The second step removes what rounding left of a large mean."""
    mean = average(x, dims)
    rough = x - mean
    return rough - average(rough, dims), mean


def inverse_rms(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    return torch.rsqrt(average(x * x, dims) + eps)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, offset: float = 0.0) -> Tensor:
    """x * (weight + offset) + bias, in x's dtype."""
    if weight is not None:
        x = x * (weight.to(x.dtype) + offset if offset else weight.to(x.dtype))
    return x if bias is None else x + bias.to(x.dtype)


def widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A result, laid out as the kernels lay it out."""
    return x.to(dtype).contiguous()


def require_shape(call: Op, shape: Sequence[int], *names: str) -> None:
    """The named tensors, where present, have this shape."""
    for name in names:
        tensor = getattr(call, name)
        if tensor is not None and tensor.shape != tuple(shape):
            raise call.invalid(f"{name} to have shape {list(shape)}", tensor)


def require_dims(call: Op, dims: Sequence[int]) -> None:
    """They are distinct dimensions of the main tensor. As in PyTorch, a scalar has one."""
    rank = max(call.main.ndim, 1)
    for dim in dims:
        if not -rank <= dim < rank:
            raise call.invalid(f"dim to be from {-rank} to {rank - 1}", dim)
    if len({int(dim) % rank for dim in dims}) < len(dims):
        raise call.invalid("each dim once", list(dims))


class NormGrad(Op):
    """Gives the gradient of x, then those of the weight and the bias if their dtypes are given."""

    grad: Tensor
    x: Tensor
    weight: FloatTensor | None
    sum_grad: Tensor | None  # what reaches x other than through the norm
    dims: int
    eps: float
    weight_offset: float
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None

    centred: ClassVar[bool] = False

    @classmethod
    def gradients(
        cls,
        needed: frozenset[str],
        grads: Sequence[Tensor | None],
        x: Tensor,
        weight: Tensor | None,
        dims: int,
        eps: float,
        weight_offset: float = 0.0,
        bias_dtype: torch.dtype | None = None,
    ) -> Gradients:
        """The `backward` of every norm."""
        grad, sum_grad = grads[0], grads[1] if len(grads) > 1 else None
        if grad is None:
            return {"x": sum_grad, "residual": sum_grad, "weight": None}
        weight_dtype = weight.dtype if weight is not None and "weight" in needed else None
        bias_dtype = bias_dtype if "bias" in needed else None
        results = cls.call(
            grad, x, weight, sum_grad, dims, eps, weight_offset, weight_dtype, bias_dtype
        )
        of_weight = results[1] if weight_dtype else None
        return {"x": results[0], "residual": results[0], "weight": of_weight, "bias": results[-1]}

    @property
    def row_shape(self) -> torch.Size:
        return self.x.shape[self.x.ndim - self.dims :]

    def check(self) -> None:
        if not 1 <= self.dims <= self.x.ndim:
            raise self.invalid(f"dims to be from 1 to {self.x.ndim}", self.dims)
        require_same_dtype(self, "x", "sum_grad")
        require_shape(self, self.x.shape, "grad", "sum_grad")
        require_shape(self, self.row_shape, "weight")
        name = "sum_grad" if self.centred else "bias_dtype"
        if getattr(self, name) is not None:
            raise self.invalid(f"no {name}", getattr(self, name))

    def allocate(self) -> tuple[Tensor, ...]:
        dtypes = filter(None, (self.weight_dtype, self.bias_dtype))
        sums = [self.x.new_empty(self.row_shape, dtype=dtype) for dtype in dtypes]
        return self.x.new_empty(self.x.shape), *sums

    def decompose(self) -> tuple[Tensor, ...]:
        dims = range(-self.dims, 0)
        x, grad = widened(self.x), widened(self.grad)
        if self.centred:
            x, _ = deviations(x, dims)
        scale = inverse_rms(x, dims, self.eps)
        normalised, weighted = x * scale, affine(grad, self.weight, None, self.weight_offset)
        of_x = weighted - normalised * average(weighted * normalised, dims)
        of_x = (of_x - average(weighted, dims) if self.centred else of_x) * scale
        if self.sum_grad is not None:
            of_x = of_x + self.sum_grad
        wanted = ((grad * normalised, self.weight_dtype), (grad, self.bias_dtype))
        outer = list(range(x.ndim - self.dims + 1))
        sums = [terms[None].sum(outer).to(dtype) for terms, dtype in wanted if dtype]
        return of_x.to(self.x.dtype), *sums
