"""Softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Gradients, Op
from xfused.dtypes import FLOATS, HALVES, compute_dtype, dtype_name
from xfused.ops.autocast import autocasts_to_float32, is_any_autocast_enabled
from xfused.ops.normalisation import require_dims, require_shape, rounded, widened


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`. With `dtype`, x is first cast to it."""
    if dtype is None:
        if is_any_autocast_enabled() and autocasts_to_float32(x):
            dtype = torch.float32
    elif isinstance(x, Tensor) and dtype in FLOATS and not is_one_pass(x.dtype, dtype):
        x = x.to(dtype)
    return Softmax.call(x, dim, dtype)


def is_one_pass(source: torch.dtype, result: torch.dtype) -> bool:
    """Whether the kernels make this cast as they go."""
    return source == result or (source in HALVES and result == torch.float32)


def softmax_in_primitives(x: Tensor, dim: int) -> Tensor:
    if x.numel() == 0:
        return x.clone()
    if x.ndim == 0:  # XLA reduces no scalar
        return softmax_in_primitives(x[None], 0).sum()
    exponentials = torch.exp(x - x.detach().amax(dim, keepdim=True))
    return exponentials / exponentials.sum(dim, keepdim=True)


class Softmax(Op, name="softmax"):
    x: Tensor
    dim: int
    dtype: torch.dtype | None

    differentiable = ("x",)

    @property
    def result_dtype(self) -> torch.dtype:
        return self.dtype or self.x.dtype

    def check(self) -> None:
        require_dims(self, [self.dim])
        if self.result_dtype not in FLOATS:
            raise self.invalid("dtype to be a float", dtype_name(self.dtype), TypeError)

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape, dtype=self.result_dtype)

    def decompose(self) -> Tensor:
        x = widened(self.x.to(self.result_dtype))
        return rounded(softmax_in_primitives(x, self.dim), self.result_dtype)

    def backward_objection(self, needed: frozenset[str]) -> str:
        casts = not is_one_pass(self.x.dtype, self.result_dtype)
        return "no kernel makes this cast" if casts else ""

    def save(self, result: Tensor) -> tuple[Any, ...]:
        return self.x if self.x.dtype in HALVES else result, self.dim

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor], saved: Tensor, dim: int
    ) -> Gradients:
        return {"x": SoftmaxGrad.call(saved, grads[0], dim)}


class SoftmaxGrad(Op, name="softmax_grad"):
    saved: Tensor  # the result; for a half type x, since its rounded result is too coarse
    grad: FloatTensor
    dim: int

    def check(self) -> None:
        require_dims(self, [self.dim])
        require_shape(self, self.saved.shape, "grad")
        if not is_one_pass(self.saved.dtype, self.grad.dtype):
            expected = f"grad to be like saved, or {dtype_name(compute_dtype(self.saved.dtype))}"
            raise self.invalid(expected, dtype_name(self.grad.dtype), TypeError)

    def allocate(self) -> Tensor:
        return self.saved.new_empty(self.saved.shape)

    def decompose(self) -> Tensor:
        y, grad = widened(self.saved), widened(self.grad)
        if self.saved.dtype in HALVES:
            y = softmax_in_primitives(y, self.dim)
        mean_grad = (y * grad).sum(self.dim, keepdim=True) if y.ndim else y * grad
        return (y * (grad - mean_grad)).to(self.saved.dtype)
