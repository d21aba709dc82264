"""Moves tokens between a padded batch and a packed one."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xfused.dispatch import Gradients, IndexTensor, Op
from xfused.dtypes import ALL_DTYPES, FLOATS
from xfused.ops.checks import as_write_index, require_same_dtype
from xfused.ops.packing import Packing, require_all, rows_or_zeros


def _fields(op: str, packing: Packing) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    if not isinstance(packing, Packing):
        got = type(packing).__name__
        raise TypeError(f"{op}: expected a Packing from get_padding_offset, got {got}")
    return packing.padding_offset, packing.cu_seqlens, packing.padded_shape


def remove_padding(x: Tensor, packing: Packing) -> Tensor:
    """`[B, S, ...]` to `[T, ...]`."""
    return RemovePadding.call(x, *_fields("remove_padding", packing))


def restore_padding(x: Tensor, packing: Packing) -> Tensor:
    """`[T, ...]` to `[B, S, ...]`, with zeros in the gaps."""
    return RestorePadding.call(x, *_fields("restore_padding", packing))


def rebuild_padding(x: Tensor, packing: Packing) -> Tensor:
    """`[T, ...]` to `[B, ...]`: each sequence's last token, or zeros if it is empty."""
    return RebuildPadding.call(x, *_fields("rebuild_padding", packing))


def qkv_transpose_split(
    qkv: Tensor, packing: Packing, *, num_heads: int, head_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`[T, (Hq + 2 * Hkv) * D]` to q, k and v, each `[B, H, S, D]` with zeros in the gaps.

    A row holds `num_heads` heads of q, then those of k, then as many of v.
    """
    fields = _fields("qkv_transpose_split", packing)
    return QkvTransposeSplit.call(qkv, *fields, num_heads, head_dim)


def transpose_remove_padding(x: Tensor, packing: Packing) -> Tensor:
    """`[B, H, S, D]` to `[T, H * D]`."""
    return TransposeRemovePadding.call(x, *_fields("transpose_remove_padding", packing))


def merge_dims(x: Tensor, dim: int) -> Tensor:
    """`x.flatten(dim, dim + 1)`, which batched gradients have no rule for."""
    return x.reshape(*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :])


class FusedHeads:
    """Mixin for an Op whose `qkv` has a row per token: q's heads, then k's, then v's."""

    qkv: Tensor
    num_heads: int
    head_dim: int

    def head_counts(self) -> tuple[int, int, int]:
        kv_heads = (self.qkv.shape[1] // self.head_dim - self.num_heads) // 2
        return self.num_heads, kv_heads, kv_heads

    def split_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        """Views `[T, H, D]` of a tensor that has qkv's shape."""
        counts = self.head_counts()
        return qkv.unflatten(1, (sum(counts), self.head_dim)).split(counts, 1)

    def check_heads(self) -> None:
        assert isinstance(self, Op)
        for name in ("num_heads", "head_dim"):
            if getattr(self, name) < 1:
                raise self.invalid(f"{name} to be at least 1", getattr(self, name))
        if self.qkv.ndim != 2:
            raise self.invalid("qkv of shape [T, (num_heads + 2 * kv_heads) * head_dim]", self.qkv)
        counts, width = self.head_counts(), self.qkv.shape[1]
        if counts[1] < 1 or sum(counts) * self.head_dim != width:
            expected = f"qkv's width to be ({self.num_heads} + 2 * kv_heads) * {self.head_dim}"
            raise self.invalid(f"{expected}, for a whole kv_heads of at least 1", width)


class Packed:
    """Mixin for an Op with these fields of a Packing."""

    padding_offset: Tensor
    cu_seqlens: Tensor
    padded_shape: tuple[int, ...]

    dtypes: ClassVar[tuple[torch.dtype, ...]] = ALL_DTYPES
    moves_data: ClassVar[bool] = True

    @property
    def tokens(self) -> int:
        return self.padding_offset.shape[0]

    def packing_fields(self) -> tuple[Any, ...]:
        return self.padding_offset, self.cu_seqlens, self.padded_shape

    def check_packing(self, name: str, layout: str) -> None:
        """`layout` names the dimensions of the tensor `name`, such as "B, S, ..."."""
        assert isinstance(self, Op)
        if len(self.padded_shape) != 2 or any(size < 0 for size in self.padded_shape):
            raise self.invalid("packing.padded_shape to be (B, S)", self.padded_shape)
        batches, padded = self.padded_shape
        if self.padding_offset.ndim != 1:
            raise self.invalid("packing.padding_offset of shape [T]", self.padding_offset)
        if self.cu_seqlens.shape != (batches + 1,):
            raise self.invalid(f"packing.cu_seqlens of shape [{batches + 1}]", self.cu_seqlens)
        known = {"B": batches, "S": padded, "T": self.tokens}
        tensor, dims = getattr(self, name), layout.removesuffix(", ...").split(", ")
        ranked = tensor.ndim >= len(dims) if layout.endswith("...") else tensor.ndim == len(dims)
        sizes = zip(dims, tensor.shape, strict=False)
        if not ranked or any(dim in known and size != known[dim] for dim, size in sizes):
            shape = ", ".join(str(known.get(dim, dim)) for dim in layout.split(", "))
            raise self.invalid(f"{name} of shape [{shape}], to match the packing", tensor)

    def sequences_in_range(self) -> Tensor:
        """[B]"""
        assert isinstance(self, Op)
        starts = self.cu_seqlens
        rising = (starts[:-1] <= starts[1:]) & (starts[1:] <= self.tokens)
        expected = f"packing.cu_seqlens to rise from 0 to at most {self.tokens}"
        require_all(self, torch.cat([starts[:1] == 0, rising]), expected, starts)
        return rising & (starts[:1] == 0)

    def _places(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each token: its flat padded position, whether it is real, and whether it is right."""
        assert isinstance(self, Op)
        (batches, padded), offsets, starts = self.padded_shape, self.padding_offset, self.cu_seqlens
        token = torch.arange(self.tokens, device=offsets.device)
        flat, real = token + offsets, token < starts[-1:]
        batch = (flat // max(padded, 1)).clamp(0, batches)
        begin, end = (starts.index_select(0, (batch + i).clamp(max=batches)) for i in (0, 1))
        placed = (flat >= 0) & (flat < batches * padded) & (begin <= token) & (token < end)
        right = ~real | (placed & (torch.cat([offsets[:1], offsets[:-1]]) <= offsets))
        expected = f"to keep tokens in order, each in its own sequence of {padded}"
        require_all(self, right, f"packing.padding_offset {expected}", offsets)
        return flat, real, right

    def pack(self, padded: Tensor) -> Tensor:
        """[B, S, ...] to [T, ...]"""
        self.sequences_in_range()
        return rows_or_zeros(merge_dims(padded, 0), *self._places())

    def unpack(self, packed: Tensor) -> Tensor:
        """[T, ...] to [B, S, ...]"""
        in_range = self.sequences_in_range()
        flat, real, right = self._places()
        positions = self.padded_shape[0] * self.padded_shape[1]
        token = torch.arange(self.tokens, device=flat.device)
        source = token.new_full((positions + 1,), -1)
        source = source.scatter(
            0, as_write_index(torch.where(real & right, flat, positions)), token
        )
        source = source[:positions].reshape(self.padded_shape)
        return rows_or_zeros(packed, source, source >= 0, in_range[:, None] & right.all())


class PaddingOp(Packed, Op):
    x: Tensor
    padding_offset: IndexTensor
    cu_seqlens: IndexTensor
    padded_shape: tuple[int, ...]

    differentiable: ClassVar[tuple[str, ...]] = ("x",)

    def save(self, result: Tensor) -> tuple[Any, ...]:
        return self.packing_fields()


class RemovePadding(PaddingOp, name="remove_padding"):
    def check(self) -> None:
        self.check_packing("x", "B, S, ...")

    def allocate(self) -> Tensor:
        return self.x.new_empty((self.tokens, *self.x.shape[2:]))

    def decompose(self) -> Tensor:
        return self.pack(self.x)

    @staticmethod
    def backward(needed: frozenset[str], grads: Sequence[Tensor], *saved: Any) -> Gradients:
        return {"x": RemovePaddingGrad.call(grads[0], *saved)}


class RestorePadding(PaddingOp, name="restore_padding"):
    def check(self) -> None:
        self.check_packing("x", "T, ...")

    def allocate(self) -> Tensor:
        return self.x.new_empty((*self.padded_shape, *self.x.shape[1:]))

    def decompose(self) -> Tensor:
        return self.unpack(self.x)

    @staticmethod
    def backward(needed: frozenset[str], grads: Sequence[Tensor], *saved: Any) -> Gradients:
        return {"x": RestorePaddingGrad.call(grads[0], *saved)}


class RebuildPadding(PaddingOp, name="rebuild_padding"):
    def check(self) -> None:
        self.check_packing("x", "T, ...")

    def allocate(self) -> Tensor:
        return self.x.new_empty((self.padded_shape[0], *self.x.shape[1:]))

    def decompose(self) -> Tensor:
        starts, ends = self.cu_seqlens[:-1], self.cu_seqlens[1:]
        return rows_or_zeros(self.x, ends - 1, starts < ends, self.sequences_in_range())

    @staticmethod
    def backward(needed: frozenset[str], grads: Sequence[Tensor], *saved: Any) -> Gradients:
        return {"x": RebuildPaddingGrad.call(grads[0], *saved)}


class TransposeRemovePadding(PaddingOp, name="transpose_remove_padding"):
    def check(self) -> None:
        self.check_packing("x", "B, H, S, D")

    def allocate(self) -> Tensor:
        return self.x.new_empty((self.tokens, self.x.shape[1] * self.x.shape[3]))

    def decompose(self) -> Tensor:
        return self.pack(merge_dims(self.x.transpose(1, 2), 2))

    def save(self, result: Tensor) -> tuple[Any, ...]:
        return (self.x.shape[1], self.x.shape[3]), *self.packing_fields()

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor], heads: tuple[int, int], *saved: Any
    ) -> Gradients:
        grad = grads[0].reshape(grads[0].shape[0], *heads)
        return {"x": TransposeRemovePaddingGrad.call(grad, *saved)}


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format)


class QkvTransposeSplit(Packed, FusedHeads, Op, name="qkv_transpose_split"):
    qkv: Tensor
    padding_offset: IndexTensor
    cu_seqlens: IndexTensor
    padded_shape: tuple[int, ...]
    num_heads: int
    head_dim: int

    differentiable = ("qkv",)

    def check(self) -> None:
        self.check_heads()
        self.check_packing("qkv", "T, width")

    def shapes(self) -> list[tuple[int, ...]]:
        batches, padded = self.padded_shape
        return [(batches, heads, padded, self.head_dim) for heads in self.head_counts()]

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(map(self.qkv.new_empty, self.shapes()))

    def decompose(self) -> tuple[Tensor, Tensor, Tensor]:
        counts = self.head_counts()
        padded = self.unpack(self.qkv.unflatten(1, (sum(counts), self.head_dim)))
        q, k, v = map(_heads_first, padded.split(counts, 2))
        return q, k, v

    def save(self, result: Sequence[Tensor]) -> tuple[Any, ...]:
        return self.shapes(), *self.packing_fields()

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor | None], shapes: Sequence[Any], *saved: Any
    ) -> Gradients:
        return {"qkv": QkvTransposeSplitGrad.call(*zeros_for_unused(grads, shapes), *saved)}


def zeros_for_unused(grads: Sequence[Tensor | None], shapes: Sequence[Any]) -> list[Tensor]:
    """The incoming gradients, with one row of zeros, repeated, for an output that has none."""
    given = next(grad for grad in grads if grad is not None)
    return [
        given.new_zeros(shape[-1]).expand(shape) if grad is None else grad
        for grad, shape in zip(grads, shapes, strict=True)
    ]


# In these, x is the incoming gradient.


class RemovePaddingGrad(RestorePadding, name="remove_padding_grad"):
    dtypes = FLOATS


class RestorePaddingGrad(RemovePadding, name="restore_padding_grad"):
    dtypes = FLOATS


class RebuildPaddingGrad(PaddingOp, name="rebuild_padding_grad"):
    dtypes = FLOATS
    differentiable = ()

    def check(self) -> None:
        self.check_packing("x", "B, ...")

    def allocate(self) -> Tensor:
        return self.x.new_empty((self.tokens, *self.x.shape[1:]))

    def decompose(self) -> Tensor:
        starts, ends = self.cu_seqlens[:-1].long(), self.cu_seqlens[1:].long()
        last = torch.where(self.sequences_in_range() & (starts < ends), ends - 1, self.tokens)
        batch = torch.arange(self.padded_shape[0], device=last.device)
        source = batch.new_full((self.tokens + 1,), -1)
        source = source.scatter(0, as_write_index(last), batch)[: self.tokens]
        return rows_or_zeros(self.x, source, source >= 0, source.new_ones((), dtype=torch.bool))


class TransposeRemovePaddingGrad(PaddingOp, name="transpose_remove_padding_grad"):
    dtypes = FLOATS
    differentiable = ()

    def check(self) -> None:
        self.check_packing("x", "T, H, D")

    def allocate(self) -> Tensor:
        (batches, padded), (_, heads, head_dim) = self.padded_shape, self.x.shape
        return self.x.new_empty((batches, heads, padded, head_dim))

    def decompose(self) -> Tensor:
        return _heads_first(self.unpack(self.x))


class QkvTransposeSplitGrad(Packed, Op, name="qkv_transpose_split_grad"):
    q: Tensor
    k: Tensor
    v: Tensor
    padding_offset: IndexTensor
    cu_seqlens: IndexTensor
    padded_shape: tuple[int, ...]

    dtypes = FLOATS

    def check(self) -> None:
        require_same_dtype(self, "k", "v")
        for name in "qkv":
            self.check_packing(name, "B, H, S, D")
            if getattr(self, name).shape[3] != self.q.shape[3]:
                raise self.invalid(f"{name} to have q's head size", getattr(self, name))

    def allocate(self) -> Tensor:
        heads = self.q.shape[1] + self.k.shape[1] + self.v.shape[1]
        return self.q.new_empty((self.tokens, heads * self.q.shape[3]))

    def decompose(self) -> Tensor:
        return self.pack(merge_dims(torch.cat([self.q, self.k, self.v], 1).transpose(1, 2), 2))
