"""Lookup in one shard of a vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xfused.dispatch import Gradients, IndexTensor, Op
from xfused.dispatch.watchers import has_host_values
from xfused.dtypes import compute_dtype
from xfused.ops.checks import as_write_index, require_in_range
from xfused.ops.gather import gather_rows, summed_rows


def c_embedding(weight: Tensor, ids: Tensor, start_index: int = 0, vocab_size: int = -1) -> Tensor:
    """Looks `ids` up in the shard `weight`, and gives zeros for those that other shards hold.

    Args:
        weight: `[N, E]`, the rows for ids from `start_index` up to `start_index + N`.
        vocab_size: of all shards together. An id at or past it is out of range, as a negative id
            is. A negative size sets no upper limit.
    """
    return CEmbedding.call(weight, ids, start_index, vocab_size)


class Shard:
    """Mixin for an Op with these fields, which say which ids a shard holds."""

    ids: Tensor
    start_index: int
    vocab_size: int

    def check_start(self) -> None:
        assert isinstance(self, Op)
        if self.start_index < 0:
            raise self.invalid("start_index to be at least 0", self.start_index)

    def locate(self, rows: int) -> tuple[Tensor, Tensor]:
        """Each id's row, and whether another shard holds it. A bad id gets a row past the end."""
        assert isinstance(self, Op)
        ids = self.ids.long()
        valid = ids >= 0
        if self.vocab_size >= 0:
            require_in_range(self, "ids", ids, self.vocab_size)
            valid = valid & (ids < self.vocab_size)
        elif has_host_values(ids) and not valid.all():
            raise self.invalid("ids to be at least 0", int(ids[~valid][0]), IndexError)
        local = ids - self.start_index
        elsewhere = valid & ((local < 0) | (local >= rows))
        return torch.where(valid, torch.where(elsewhere, 0, local), max(rows, 1)), elsewhere


class CEmbedding(Op, Shard, name="c_embedding"):
    weight: Tensor
    ids: IndexTensor
    start_index: int
    vocab_size: int

    moves_data = True
    differentiable = ("weight",)

    def check(self) -> None:
        if self.weight.ndim != 2:
            raise self.invalid("weight of shape [N, E]", self.weight)
        self.check_start()

    def allocate(self) -> Tensor:
        return self.weight.new_empty((*self.ids.shape, self.weight.shape[1]))

    def lookup(self) -> tuple[Tensor, Tensor]:
        """A row for every id, and which of those rows should be zeros."""
        rows, elsewhere = self.locate(self.weight.shape[0])
        # An empty shard still needs a row 0 for the ids that it does not hold.
        table = self.weight if self.weight.shape[0] else self.weight.sum(0, keepdim=True)
        return gather_rows(table, rows), elsewhere.unsqueeze(-1)

    def decompose(self) -> Tensor:
        found, elsewhere = self.lookup()
        return torch.where(elsewhere, 0, found)

    def save(self, result: Tensor) -> tuple[Tensor, int, int, int]:
        return self.ids, self.weight.shape[0], self.start_index, self.vocab_size

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor], ids: Tensor, *shard: int
    ) -> Gradients:
        return {"weight": summed_rows(CEmbeddingGrad, grads[0], ids, *shard)}


class CEmbeddingGrad(Op, Shard, name="c_embedding_grad"):
    grad: Tensor
    ids: IndexTensor
    rows: int
    start_index: int
    vocab_size: int

    def check(self) -> None:
        if self.grad.ndim == 0 or self.grad.shape[:-1] != self.ids.shape:
            raise self.invalid(f"grad to have a row for each of {list(self.ids.shape)}", self.grad)
        if self.rows < 0:
            raise self.invalid("rows to be at least 0", self.rows)
        self.check_start()

    def allocate(self) -> Tensor:
        return self.grad.new_empty((self.rows, self.grad.shape[-1]))

    def decompose(self) -> Tensor:
        rows, elsewhere = self.locate(self.rows)
        width = self.grad.shape[-1]
        terms = torch.where(
            elsewhere.unsqueeze(-1), 0, self.grad.to(compute_dtype(self.grad.dtype))
        )
        sums = terms.new_zeros((max(self.rows, 1), width))
        sums = sums.index_add(
            0, as_write_index(rows.reshape(-1)), terms.reshape(rows.numel(), width)
        )
        return sums[: self.rows].to(self.grad.dtype, copy=True)
