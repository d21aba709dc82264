"""batch_norm and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Gradients, Op
from xfused.ops.checks import require_same_dtype
from xfused.ops.normalisation import affine, average, deviations, require_shape, widened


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


def _statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """x less the mean, the mean and the biased variance: the batch's, without running ones."""
    if running_mean is not None and running_var is not None:
        mean, variance = (_per_channel(each, x) for each in (running_mean, running_var))
        return x - mean, mean, variance
    centred, mean = deviations(x, _batch_dims(x))
    # An empty batch has no variance, but must give its weight a gradient of zeros.
    variance = average(centred * centred, _batch_dims(x)) if x.numel() else torch.ones_like(mean)
    return centred, mean, variance


def _batch_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _check_channels(call: Op, *names: str) -> None:
    x = call.main
    if x.ndim < 2:
        raise call.invalid("x to have a batch and a channel dimension", x)
    require_shape(call, x.shape[1:2], "running_mean", "running_var", *names)
    running = [name for name in call.tensors() if name.startswith("running")]
    if len(running) == 1:
        raise call.invalid("running_mean and running_var together", f"only {running[0]}")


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
    differentiable = ("x", "weight", "bias")

    def __post_init__(self) -> None:
        if not self.training:
            self.mutates = ()  # type: ignore[assignment, misc]

    @property
    def values_per_channel(self) -> int:
        return self.x.shape[0] * math.prod(self.x.shape[2:])

    def check(self) -> None:
        _check_channels(self, "weight", "bias")
        running = [x for x in (self.running_mean, self.running_var) if x is not None]
        if not running and not self.training:
            raise self.invalid("running_mean and running_var, since training is False", None)
        if torch.is_grad_enabled() and any(x.requires_grad for x in running):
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
        centred, mean, variance = _statistics(x, *self.read_statistics)
        weight, bias = (None if p is None else _per_channel(p, x) for p in (self.weight, self.bias))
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

    @property
    def read_statistics(self) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if self.training else (self.running_mean, self.running_var)

    def save(self, result: Tensor) -> tuple[Any, ...]:
        bias_dtype = None if self.bias is None else self.bias.dtype
        return self.x, *self.read_statistics, self.weight, self.eps, bias_dtype

    @staticmethod
    def backward(needed: frozenset[str], grads: Sequence[Tensor], *saved: Any) -> Gradients:
        x, mean, variance, weight, eps, bias_dtype = saved
        weight_dtype = weight.dtype if "weight" in needed else None
        bias_dtype = bias_dtype if "bias" in needed else None
        results = BatchNormGrad.call(
            x, grads[0], mean, variance, weight, eps, weight_dtype, bias_dtype
        )
        return {
            "x": results[0],
            "weight": results[1] if weight_dtype else None,
            "bias": results[-1],
        }


class BatchNormGrad(Op, name="batch_norm_grad"):
    """Gives the gradient of x, then those of the weight and the bias if their dtypes are given.

    Without running statistics it is a training step's, and measures the batch again.
    """

    x: Tensor
    grad: Tensor
    running_mean: FloatTensor | None
    running_var: FloatTensor | None
    weight: FloatTensor | None
    eps: float
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None

    def check(self) -> None:
        _check_channels(self, "weight")
        require_same_dtype(self, "grad")
        require_shape(self, self.x.shape, "grad")

    def allocate(self) -> tuple[Tensor, ...]:
        dtypes = filter(None, (self.weight_dtype, self.bias_dtype))
        sums = [self.x.new_empty(self.x.shape[1], dtype=dtype) for dtype in dtypes]
        return torch.empty_like(self.x), *sums

    def decompose(self) -> tuple[Tensor, ...]:
        grad, dims = widened(self.grad), _batch_dims(self.x)
        centred, _, variance = _statistics(widened(self.x), self.running_mean, self.running_var)
        scale = torch.rsqrt(variance + self.eps)
        normalised, of_x = centred * scale, grad
        if self.running_mean is None:
            of_x = grad - average(grad, dims) - normalised * average(grad * normalised, dims)
        gain = scale if self.weight is None else scale * _per_channel(self.weight, grad)
        wanted = ((grad * normalised, self.weight_dtype), (grad, self.bias_dtype))
        sums = [terms.sum(dims).to(dtype) for terms, dtype in wanted if dtype]
        return (of_x * gain).to(self.x.dtype), *sums
