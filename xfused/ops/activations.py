"""Activation functions and their derivatives, in PyTorch primitives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# With alpha and beta.
Function = Callable[[Tensor, float, float], Tensor]
Pullback = Callable[[Tensor, Tensor, float, float], Tensor]


def _clip(z: Tensor, low: float, high: float) -> Tensor:
    """Unlike clamp's, its gradient is 0 at the bounds on every device."""
    return torch.where(z <= low, low, torch.where(z >= high, high, z))


def _clip_grad(z: Tensor, grad: Tensor, low: float, high: float) -> Tensor:
    return torch.where((z <= low) | (z >= high), 0, grad)


def _sigmoid(u: Tensor) -> Tensor:
    """Autograd's derivative of a sigmoid cancels near 1, so it is shown only the lower half."""
    if not u.requires_grad:
        return u.sigmoid()
    lower = torch.where(u > 0, -u, u).sigmoid()
    return torch.where(u > 0, 1 - lower, lower)


def _self_gated_slope(u: Tensor, z_slope: Tensor) -> Tensor:
    """The derivative of z * sigmoid(u), from z * du/dz."""
    return u.sigmoid() * (1 + z_slope * (-u).sigmoid())


def _normal_cdf(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(z * -math.sqrt(0.5))


def _gelu_grad(z: Tensor, grad: Tensor, *_: float) -> Tensor:
    return grad * (_normal_cdf(z) + z * torch.exp(-0.5 * z * z) * math.tau**-0.5)


def _cubic(z: Tensor, weight: float = 1.0) -> Tensor:
    """Twice the argument of gelu_tanh's tanh. The bound is past saturation, and keeps it finite."""
    near = z.clamp(-100, 100)
    return near * (1 + weight * 0.044715 * near * near) * math.sqrt(8 / math.pi)


def _mish_gate(z: Tensor) -> Tensor:
    e = z.clamp(max=40).exp()
    n = e * (e + 2)
    return torch.where(z > 0, 1 - 2 / (n + 2), n / (n + 2))  # each half has a stable derivative


def _mish_grad(z: Tensor, grad: Tensor, *_: float) -> Tensor:
    near = z.clamp(max=40)
    e = near.exp()
    divisor = e * (e + 2) + 2
    return grad * (_mish_gate(z) + 4 * near * (e / divisor) * ((e + 1) / divisor))


# In the order of Activation in native/activation.h.
FORMULAS: dict[str, tuple[Function, Pullback]] = {
    "identity": (lambda z, a, b: z, lambda z, g, a, b: g),
    "relu": (lambda z, a, b: z.relu(), lambda z, g, a, b: torch.where(z <= 0, 0, g)),
    "silu": (lambda z, a, b: z * _sigmoid(z), lambda z, g, a, b: g * _self_gated_slope(z, z)),
    "gelu_erf": (lambda z, a, b: z * _normal_cdf(z), _gelu_grad),
    "gelu_tanh": (
        lambda z, a, b: z * _sigmoid(_cubic(z)),
        lambda z, g, a, b: g * _self_gated_slope(_cubic(z), _cubic(z, 3)),
    ),
    "leaky_relu": (
        lambda z, a, b: functional.leaky_relu(z, a),
        lambda z, g, a, b: torch.where(z > 0, g, g * a),
    ),
    "clip": (_clip, _clip_grad),
    "hard_sigmoid": (
        lambda z, a, b: _clip(z * a + b, 0, 1),
        lambda z, g, a, b: _clip_grad(z * a + b, g * a, 0, 1),
    ),
    "hard_swish": (
        lambda z, a, b: z * _clip(z * a + b, 0, 1),
        lambda z, g, a, b: g * (_clip(z * a + b, 0, 1) + _clip_grad(z * a + b, z * a, 0, 1)),
    ),
    "swish": (
        lambda z, a, b: z * _sigmoid(z * a),
        lambda z, g, a, b: g * _self_gated_slope(z * a, z * a),
    ),
    "mish": (lambda z, a, b: z * _mish_gate(z), _mish_grad),
    "abs": (lambda z, a, b: z.abs(), lambda z, g, a, b: g * z.sign()),
    "sigmoid": (lambda z, a, b: z.sigmoid(), lambda z, g, a, b: g * z.sigmoid() * (-z).sigmoid()),
    "sqrt": (lambda z, a, b: z.sqrt(), lambda z, g, a, b: 0.5 * g / z.sqrt()),
    "tanh": (lambda z, a, b: z.tanh(), lambda z, g, a, b: g * (1 - z.tanh().square())),
}


class Activation(NamedTuple):
    formula: str
    alpha: float = 0.0
    beta: float = 0.0

    def apply(self, z: Tensor) -> Tensor:
        return FORMULAS[self.formula][0](z, self.alpha, self.beta)

    def pull_back(self, z: Tensor, grad: Tensor) -> Tensor:
        """`grad` times the derivative at `z`."""
        return FORMULAS[self.formula][1](z, grad, self.alpha, self.beta)

    def with_parameters(self, alpha: float | None, beta: float | None) -> "Activation":
        alpha, beta = self.alpha if alpha is None else alpha, self.beta if beta is None else beta
        if self.formula == "leaky_relu" and alpha == 0:  # 0 * -inf would be NaN
            return Activation("relu")
        if self.formula == "swish" and alpha == 1:
            return Activation("silu")
        return Activation(self.formula, alpha, beta)


# The values of `fuse_activation`, with their textbook parameters.
NAMED = {
    "": Activation("identity"),
    "abs": Activation("abs"),
    "clip": Activation("clip", -math.inf, math.inf),
    "gelu": Activation("gelu_erf"),
    "gelu_erf": Activation("gelu_erf"),
    "gelu_tanh": Activation("gelu_tanh"),
    "hard_sigmoid": Activation("hard_sigmoid", 1 / 6, 0.5),
    "hard_swish": Activation("hard_swish", 1 / 6, 0.5),
    "leaky_relu": Activation("leaky_relu", 0.01),
    "mish": Activation("mish"),
    "relu": Activation("leaky_relu", 0.0),
    "relu6": Activation("clip", 0.0, 6.0),
    "sigmoid": Activation("sigmoid"),
    "silu": Activation("silu"),
    "sqrt": Activation("sqrt"),
    "swish": Activation("swish", 1.0),
    "tanh": Activation("tanh"),
}
