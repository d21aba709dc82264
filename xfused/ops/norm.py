"""RMS norm and layer norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Op
from xfused.dtypes import compute_dtype
from xfused.ops.autocast import autocasts_to_float32, has_cuda_rule, is_any_autocast_enabled
from xfused.ops.checks import require_same_dtype
from xfused.ops.normalisation import (
    NormGrad,
    affine,
    deviations,
    inverse_rms,
    require_shape,
    rounded,
    widened,
)

_RMS_NORM_AUTOCASTS = has_cuda_rule("rms_norm")


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)`, over the trailing dimensions.

    Args:
        eps: by default float32's machine epsilon, or float64's for float64.
        weight_offset: 1.0 gives Gemma's `1 + weight`. Without a weight it has no effect.
    """
    if is_any_autocast_enabled() and _RMS_NORM_AUTOCASTS and autocasts_to_float32(x):
        x = x.float()
    return RmsNorm.call(x, normalized_shape, weight, eps, weight_offset)


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual` over the last dimension, and that sum.

    The norm is of the rounded sum. Under autocast, inputs of two dtypes are promoted.
    """
    if is_any_autocast_enabled() and isinstance(x, Tensor) and isinstance(residual, Tensor):
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    return FusedAddRmsNorm.call(x, residual, weight, eps, weight_offset)


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the trailing dimensions."""
    if is_any_autocast_enabled() and autocasts_to_float32(x):
        x = x.float()
    return LayerNorm.call(x, normalized_shape, weight, bias, eps)


def rms_eps(eps: float | None, dtype: torch.dtype) -> float:
    return torch.finfo(compute_dtype(dtype)).eps if eps is None else eps


class RmsNormGrad(NormGrad, name="rms_norm_grad"):
    pass


class FusedAddRmsNormGrad(NormGrad, name="fused_add_rms_norm_grad"):
    """x is the sum."""


class LayerNormGrad(NormGrad, name="layer_norm_grad"):
    centred = True


class TrailingNorm(Op):
    x: Tensor
    normalized_shape: tuple[int, ...]
    weight: FloatTensor | None

    @property
    def dims(self) -> range:
        return range(-len(self.normalized_shape), 0)

    def check(self) -> None:
        shape = list(self.normalized_shape)
        if not shape:
            raise self.invalid("normalized_shape to have at least one dimension", shape)
        if list(self.x.shape[-len(shape) :]) != shape:
            raise self.invalid(f"x to end in normalized_shape {shape}", self.x)
        require_shape(self, shape, *list(self.tensors())[1:])

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)


class RmsNorm(TrailingNorm, name="rms_norm"):
    eps: float | None
    weight_offset: float

    differentiable = ("x", "weight")
    backward = RmsNormGrad.gradients

    def decompose(self) -> Tensor:
        x = widened(self.x)
        normalised = x * inverse_rms(x, self.dims, rms_eps(self.eps, x.dtype))
        return rounded(affine(normalised, self.weight, None, self.weight_offset), self.x.dtype)

    def save(self, result: Tensor) -> tuple[Any, ...]:
        eps = rms_eps(self.eps, self.x.dtype)
        return self.x, self.weight, len(self.normalized_shape), eps, self.weight_offset


class LayerNorm(TrailingNorm, name="layer_norm"):
    bias: FloatTensor | None
    eps: float

    differentiable = ("x", "weight", "bias")
    backward = LayerNormGrad.gradients

    def with_statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the mean and the inverse standard deviation."""
        centred, mean = deviations(widened(self.x), self.dims)
        scale = inverse_rms(centred, self.dims, self.eps)
        return rounded(affine(centred * scale, self.weight, self.bias), self.x.dtype), mean, scale

    def decompose(self) -> Tensor:
        return self.with_statistics()[0]

    def save(self, result: Tensor) -> tuple[Any, ...]:
        bias_dtype = None if self.bias is None else self.bias.dtype
        return self.x, self.weight, len(self.normalized_shape), self.eps, 0.0, bias_dtype


class FusedAddRmsNorm(Op, name="fused_add_rms_norm"):
    x: Tensor
    residual: Tensor
    weight: FloatTensor | None
    eps: float | None
    weight_offset: float

    differentiable = ("x", "residual", "weight")
    backward = FusedAddRmsNormGrad.gradients

    def check(self) -> None:
        if self.x.ndim == 0:
            raise self.invalid("x to have at least one dimension", self.x)
        require_same_dtype(self, "residual")
        require_shape(self, self.x.shape, "residual")
        require_shape(self, self.x.shape[-1:], "weight")

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.x.new_empty(self.x.shape), self.x.new_empty(self.x.shape)

    def decompose(self) -> tuple[Tensor, Tensor]:
        exact = widened(self.x) + widened(self.residual)
        total = rounded(exact, self.x.dtype)
        wide = widened(total)
        if exact.requires_grad and exact.dtype != total.dtype:
            # The same values, but the two outputs' gradients meet before they are rounded.
            wide = exact + torch.where(wide == exact, 0, wide - exact).detach()
        norm = RmsNorm(wide, tuple(wide.shape[-1:]), self.weight, self.eps, self.weight_offset)
        return norm.decompose().to(total.dtype), total

    def save(self, result: Sequence[Tensor]) -> tuple[Any, ...]:
        return result[1], self.weight, 1, rms_eps(self.eps, self.x.dtype), self.weight_offset

    def constant_outputs(self, result: Sequence[Tensor], needed: frozenset[str]) -> list[Tensor]:
        return [result[1]] if needed == {"weight"} else []
