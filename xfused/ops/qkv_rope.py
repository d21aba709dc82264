"""Everything between a layer's QKV projection and its attention, as one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, Gradients, IndexTensor, Op
from xfused.ops.checks import require_same_dtype
from xfused.ops.kv_cache import Paged, scale_fields
from xfused.ops.norm import RmsNormGrad
from xfused.ops.normalisation import affine, inverse_rms, require_shape, widened
from xfused.ops.padding import FusedHeads, zeros_for_unused
from xfused.ops.rotation import Angles, Pair, rotate

WEIGHTS = ("q_norm_weight", "k_norm_weight")


def fused_qkv_rope(
    qkv: Tensor,
    position_ids: Tensor | None,
    *,
    num_heads: int,
    head_dim: int,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `qkv [T, (Hq + 2 * Hkv) * D]` into q, k and v, each `[T, H, D]`, in one launch.

    On the way, each head of q and of k gets an RMS norm if its weight `[D]` is given, and is then
    rotated as by `fused_rope`. With caches, k and v are also stored as by `write_paged_kv`.
    """
    return FusedQkvRope.call(
        qkv,
        num_heads,
        head_dim,
        position_ids,
        sin,
        cos,
        interleaved,
        rotary_dim,
        base,
        q_norm_weight,
        k_norm_weight,
        eps,
        k_cache,
        v_cache,
        slot_mapping,
        *scale_fields(k_scale, v_scale),
    )


class NormedAngles(Angles):
    """Mixin for an Op that normalises packed heads and then rotates them."""

    q_norm_weight: Tensor | None
    k_norm_weight: Tensor | None
    eps: float

    def weights(self) -> tuple[Tensor | None, Tensor | None]:
        return self.q_norm_weight, self.k_norm_weight

    def check_steps(self, tokens: int, head_dim: int) -> None:
        assert isinstance(self, Op)
        self.check_angles(1, tokens, head_dim, packed=True)
        require_shape(self, (head_dim,), *WEIGHTS)
        if not self.eps >= 0:
            raise self.invalid("eps to be at least 0", self.eps)

    def head_factors(self, x: Tensor) -> tuple[Pair, Pair]:
        """cos and sin, shaped for `x [T, H, D]`."""
        cos, sin = ((a[0, :, None], b[0, :, None]) for a, b in self.factors(x, x.shape[0]))
        return cos, sin


class FusedQkvRope(Paged, FusedHeads, NormedAngles, Op, name="fused_qkv_rope"):
    qkv: Tensor
    num_heads: int
    head_dim: int
    position_ids: IndexTensor | None
    sin: FloatTensor | None
    cos: FloatTensor | None
    interleaved: bool
    rotary_dim: int | None
    base: float
    q_norm_weight: FloatTensor | None
    k_norm_weight: FloatTensor | None
    eps: float
    k_cache: Tensor | None
    v_cache: Tensor | None
    slot_mapping: IndexTensor | None
    k_scale: float | None
    k_scales: FloatTensor | None
    v_scale: float | None
    v_scales: FloatTensor | None

    differentiable = ("qkv", *WEIGHTS)

    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.qkv.shape[0], heads, self.head_dim) for heads in self.head_counts()]

    def check(self) -> None:
        self.check_heads()
        self.check_steps(self.qkv.shape[0], self.head_dim)
        self.check_caches(*self.shapes()[1:])

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(map(self.qkv.new_empty, self.shapes()))

    def decompose(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.split_heads(self.qkv)
        cos, sin = self.head_factors(q)

        def turned(x: Tensor, weight: Tensor | None) -> Tensor:
            if weight is not None:
                x = widened(x)
                x = affine(x * inverse_rms(x, [-1], self.eps), weight, None)
            return rotate(x, cos, sin, self.interleaved).to(v.dtype)

        q, k = turned(q, self.q_norm_weight), turned(k, self.k_norm_weight)
        self.write_caches(k, v)
        return q, k, v.clone(memory_format=torch.contiguous_format)

    def backward_objection(self, needed: frozenset[str]) -> str:
        if needed and self.k_cache is not None:
            return "no kernel gives a gradient through a cache"
        return super().backward_objection(needed)

    def constant_outputs(self, result: Sequence[Tensor], needed: frozenset[str]) -> list[Tensor]:
        pairs = zip((*WEIGHTS, "qkv"), result, strict=True)
        return [output for name, output in pairs if needed.isdisjoint((name, "qkv"))]

    def save(self, result: Sequence[Tensor]) -> tuple[Any, ...]:
        normed = self.q_norm_weight is not None or self.k_norm_weight is not None
        angles = self.position_ids, self.sin, self.cos, self.interleaved, self.rotary_dim, self.base
        return self.shapes(), self.qkv if normed else None, *self.weights(), self.eps, *angles

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor | None], shapes: Sequence[Any], *saved: Any
    ) -> Gradients:
        results = FusedQkvRopeGrad.call(*zeros_for_unused(grads, shapes), *saved)
        of_q_weight = None if saved[1] is None else results[1]
        return {"qkv": results[0], "q_norm_weight": of_q_weight, "k_norm_weight": results[-1]}


class FusedQkvRopeGrad(Op, NormedAngles, name="fused_qkv_rope_grad"):
    """q, k and v are the incoming gradients. Gives qkv's, then that of each weight given."""

    q: Tensor
    k: Tensor
    v: Tensor
    qkv: Tensor | None  # only a norm needs it
    q_norm_weight: FloatTensor | None
    k_norm_weight: FloatTensor | None
    eps: float
    position_ids: IndexTensor | None
    sin: FloatTensor | None
    cos: FloatTensor | None
    interleaved: bool
    rotary_dim: int | None
    base: float

    @property
    def shape(self) -> tuple[int, int]:
        tokens, heads, head_dim = self.q.shape
        return tokens, (heads + 2 * self.k.shape[1]) * head_dim

    def split_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        counts = [x.shape[1] for x in (self.q, self.k, self.v)]
        return qkv.unflatten(1, (sum(counts), self.q.shape[2])).split(counts, 1)

    def check(self) -> None:
        require_same_dtype(self, "k", "v", "qkv")
        for name, x in (("q", self.q), ("k", self.k)):
            if x.ndim != 3 or x.shape[::2] != self.q.shape[::2] or 0 in x.shape[1:]:
                raise self.invalid(f"{name} of shape [T, H, D], with q's T and D", x)
        require_shape(self, self.k.shape, "v")
        require_shape(self, self.shape, "qkv")
        self.check_steps(self.q.shape[0], self.q.shape[2])
        if self.qkv is None and any(weight is not None for weight in self.weights()):
            raise self.invalid("qkv with a norm weight", None)

    def allocate(self) -> tuple[Tensor, ...]:
        sums = [weight.new_empty(weight.shape) for weight in self.weights() if weight is not None]
        return self.q.new_empty(self.shape), *sums

    def decompose(self) -> tuple[Tensor, ...]:
        cos, sin = self.head_factors(self.q)
        sin = (-sin[1], -sin[0])  # each element's gradient takes its partner's sine
        parts, sums = [], []
        for at, (grad, weight) in enumerate(zip((self.q, self.k), self.weights(), strict=True)):
            part = rotate(widened(grad), cos, sin, self.interleaved)
            if weight is not None and self.qkv is not None:
                x = widened(self.split_heads(self.qkv)[at])
                norm = RmsNormGrad(part, x, weight, None, 1, self.eps, 0.0, weight.dtype, None)
                part, total = norm.decompose()
                sums.append(total)
            parts.append(part.to(grad.dtype))
        return torch.cat([*parts, self.v], 1).reshape(self.shape), *sums
