"""SiLU, and the gated activations of transformer MLPs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xfused.dispatch import Gradients, Op
from xfused.dtypes import rounding_once
from xfused.ops.activations import NAMED, Activation
from xfused.ops.checks import require_same_dtype


def silu(x: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return Silu.call_into((x,), x) if inplace else Silu.call(x)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, they are the two halves of `gate`'s last dimension."""
    return Swiglu.call(gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`. Without `up`, they are the two halves of `gate`'s last dimension.

    Args:
        approximate: "none" or "tanh", as in `torch.nn.functional.gelu`.
    """
    return Geglu.call(gate, up, approximate)


def _require_like(call: Op, name: str, model: Tensor) -> None:
    require_same_dtype(call, name)
    if getattr(call, name).shape != model.shape:
        raise call.invalid(f"{name} to have shape {list(model.shape)}", getattr(call, name))


class Silu(Op, name="silu"):
    x: Tensor

    activation: ClassVar[Activation] = NAMED["silu"]
    overwritable = ("x",)
    differentiable: ClassVar[tuple[str, ...]] = ("x",)

    def allocate(self) -> Tensor:
        return torch.empty_like(self.x)

    def decompose(self) -> Tensor:
        return rounding_once(self.activation.apply, self.x)

    @staticmethod
    def backward(needed: frozenset[str], grads: Sequence[Tensor], x: Tensor) -> Gradients:
        return {"x": SiluGrad.call(x, grads[0])}


class SiluGrad(Silu, name="silu_grad"):
    grad: Tensor

    differentiable = ()

    def check(self) -> None:
        _require_like(self, "grad", self.x)

    def decompose(self) -> Tensor:
        return rounding_once(self.activation.pull_back, self.x, self.grad)


class Gated(Op):
    gate: Tensor
    up: Tensor | None

    differentiable: ClassVar[tuple[str, ...]] = ("gate", "up")
    gradient_op: ClassVar[type[Op]]

    @property
    def activation(self) -> Activation:
        return NAMED["silu"]

    def halves(self) -> tuple[Tensor, Tensor]:
        return halves_of(self.gate) if self.up is None else (self.gate, self.up)

    def check(self) -> None:
        if self.up is not None:
            _require_like(self, "up", self.gate)
        elif self.gate.ndim == 0 or self.gate.shape[-1] % 2:
            raise self.invalid("an even last dimension to split into gate and up", self.gate)

    def allocate(self) -> Any:
        return torch.empty_like(self.halves()[0])

    def decompose(self) -> Tensor:
        return rounding_once(lambda gate, up: self.activation.apply(gate) * up, *self.halves())

    @classmethod
    def backward(cls, needed: frozenset[str], grads: Sequence[Tensor], *saved: Any) -> Gradients:
        results = cls.gradient_op.call(*saved, grads[0])
        return {"gate": results[0], "up": results[-1]}


def halves_of(packed: Tensor) -> tuple[Tensor, Tensor]:
    width = packed.shape[-1] // 2
    return packed[..., :width], packed[..., width:]


class GatedGrad(Gated):
    """Gives a gradient for each input tensor. Subclasses add `grad` as their last field."""

    differentiable = ()

    @property
    def incoming(self) -> Tensor:
        grad: Tensor = self.arguments()[-1]
        return grad

    def check(self) -> None:
        super().check()
        _require_like(self, "grad", self.halves()[0])

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(self.gate) for x in (self.gate, self.up) if x is not None)

    def decompose(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        (gate, up), grad, activation = self.halves(), self.incoming, self.activation
        both = (
            rounding_once(lambda z, u, g: activation.pull_back(z, g * u), gate, up, grad),
            rounding_once(lambda z, g: g * activation.apply(z), gate, grad),
        )
        return (torch.cat(both, -1),) if self.up is None else both


class Gelu(Gated):
    approximate: str

    @property
    def activation(self) -> Activation:
        return NAMED["gelu_tanh" if self.approximate == "tanh" else "gelu_erf"]

    def check(self) -> None:
        if self.approximate not in ("none", "tanh"):
            raise self.invalid("approximate to be 'none' or 'tanh'", repr(self.approximate))
        super().check()


class SwigluGrad(GatedGrad, name="swiglu_grad"):
    grad: Tensor


class GegluGrad(Gelu, GatedGrad, name="geglu_grad"):
    grad: Tensor


class Swiglu(Gated, name="swiglu"):
    gradient_op = SwigluGrad


class Geglu(Gelu, name="geglu"):
    gradient_op = GegluGrad
