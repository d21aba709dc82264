"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Gradients, IndexTensor, Op
from xfused.ops.checks import require_same_dtype
from xfused.ops.rotation import Angles, rotate

LAYOUTS = ("bshd", "bhsd", "sbhd", "thd")


def fused_rope(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    interleaved: bool = False,
    layout: str = "bshd",
    rotary_dim: int | None = None,
    base: float = 10000.0,
    inplace: bool = False,
) -> Any:
    """Rotates q, and k and v if given, in one launch. Returns a tensor or a tuple, to match.

    Args:
        sin, cos: `[P, W]` or `[1, P, 1, W]`, read at `position_ids` or else at the sequence index;
            or per token, `[B, S, W]`. Without them the angles are computed from `base`.
        position_ids: `[B, S]`, `[1, S]` or `[S]`; `[T]` for the packed layout.
        interleaved: pair adjacent elements, rather than the two halves of a head.
        layout: "bshd", "bhsd", "sbhd", or "thd" for packed tokens.
        rotary_dim: how many leading elements of a head to rotate. W is this or half of it.
    """
    if inplace:
        given = tuple([x for x in (q, k, v) if x is not None])
        rotated = FusedRope.call_into(
            given, q, k, v, sin, cos, position_ids, interleaved, layout, rotary_dim, base
        )
    else:
        rotated = FusedRope.call(
            q, k, v, sin, cos, position_ids, interleaved, layout, rotary_dim, base
        )
    return rotated[0] if len(rotated) == 1 else tuple(rotated)


class FusedRope(Op, Angles, name="fused_rope"):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    sin: FloatTensor | None
    cos: FloatTensor | None
    position_ids: IndexTensor | None
    interleaved: bool
    layout: str
    rotary_dim: int | None
    base: float

    overwritable = ("q", "k", "v")
    differentiable: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    transposed: ClassVar[bool] = False

    def inputs(self) -> dict[str, Tensor]:
        named = (("q", self.q), ("k", self.k), ("v", self.v))
        return {name: x for name, x in named if x is not None}

    def as_bshd(self, x: Tensor) -> Tensor:
        if self.layout == "thd":
            return x.unsqueeze(0)
        return x.permute([self.layout.index(dim) for dim in "bshd"])

    def _from_bshd(self, x: Tensor) -> Tensor:
        if self.layout == "thd":
            return x.squeeze(0)
        return x.permute(["bshd".index(dim) for dim in self.layout])

    def check(self) -> None:
        if self.layout not in LAYOUTS:
            raise self.invalid(f"layout to be one of {', '.join(LAYOUTS)}", repr(self.layout))
        require_same_dtype(self, "k", "v")
        heads = self.layout.index("h")
        for name, x in self.inputs().items():
            if x.ndim != len(self.layout):
                expected = f"{name} to have {len(self.layout)} dimensions in layout {self.layout!r}"
                raise self.invalid(expected, x)
            if any(x.shape[dim] != self.q.shape[dim] for dim in range(x.ndim) if dim != heads):
                raise self.invalid(f"{name} to match q's {list(self.q.shape)} but for the heads", x)
        batches, tokens, _, head_dim = self.as_bshd(self.q).shape
        self.check_angles(batches, tokens, head_dim, packed=self.layout == "thd")

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(x) for x in self.inputs().values())

    def decompose(self) -> tuple[Tensor, ...]:
        cos, sin = (
            (self._from_bshd(first.unsqueeze(2)), self._from_bshd(second.unsqueeze(2)))
            for first, second in self.factors(self.q, self.as_bshd(self.q).shape[1])
        )
        if self.transposed:  # each element's gradient takes its partner's sine
            sin = (-sin[1], -sin[0])
        return tuple(rotate(x, cos, sin, self.interleaved) for x in self.inputs().values())

    def inline_below(self) -> int:
        # Fused into its consumers, an angle's float64 sine could be computed again for every head.
        return 0 if self.cos is None else super().inline_below()

    def save(self, result: Sequence[Tensor]) -> tuple[Any, ...]:
        return (tuple(self.inputs()), *self.arguments()[3:])

    def constant_outputs(self, result: Sequence[Tensor], needed: frozenset[str]) -> list[Tensor]:
        return [y for name, y in zip(self.inputs(), result, strict=True) if name not in needed]

    def backward_reads_inputs(self, needed: frozenset[str]) -> bool:
        return "sin" in needed or "cos" in needed

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor | None], names: Sequence[str], *angles: Any
    ) -> Gradients:
        wanted = {
            name: grad
            for name, grad in zip(names, grads, strict=True)
            if grad is not None and name in needed
        }
        padding = [None] * (3 - len(wanted))
        rotated = FusedRopeGrad.call(*wanted.values(), *padding, *angles) if wanted else ()
        return dict.fromkeys(names) | dict(zip(wanted, rotated, strict=True))


class FusedRopeGrad(FusedRope, name="fused_rope_grad"):
    """q, k and v are the incoming gradients."""

    differentiable = ()
    transposed = True
