"""Row lookup."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import Gradients, IndexTensor, Op
from xfused.dtypes import ALL_DTYPES, compute_dtype
from xfused.ops.checks import as_write_index, require_in_range, without_negatives


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` along dimension 0, bit for bit. A negative index is out of range."""
    return GatherRows.call(table, index)


def summed_rows(op: type[Op], grad: Tensor, *args: Any) -> Tensor:
    """A lookup's gradient. The CUDA kernel sums a repeated row in no fixed order."""
    if grad.is_cuda and torch.are_deterministic_algorithms_enabled():
        return op(grad, *args).decompose()  # type: ignore[call-arg]
    return op.call(grad, *args)


class GatherRows(Op, name="gather_rows"):
    table: Tensor
    index: IndexTensor

    dtypes = ALL_DTYPES
    moves_data = True
    differentiable = ("table",)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.index.shape, *self.table.shape[1:])

    def check(self) -> None:
        if self.table.ndim == 0:
            raise self.invalid("table to have at least one dimension", self.table)
        if self.table.shape[0] == 0 and self.index.numel() != 0:
            raise self.invalid("no index into a table with no rows", self.index, IndexError)

    def allocate(self) -> Tensor:
        return self.table.new_empty(self.shape)

    def decompose(self) -> Tensor:
        rows = self.table.shape[0]
        require_in_range(self, "index", self.index, rows)
        index = without_negatives(self.index, rows).reshape(-1)
        # Widened, a table sums the gradients of a repeated row before it rounds.
        table, dtype = self.table, self.table.dtype
        if table.requires_grad and torch.is_grad_enabled():
            table = table.to(compute_dtype(dtype))
        selected = table.index_select(0, index).reshape(self.shape).to(dtype)
        if table.device.type != "xla":
            return selected
        return torch.where(self.valid_rows(), selected, self.poison)

    def valid_rows(self) -> Tensor:
        """Which results are in range, shaped to broadcast. XLA clamps an index and cannot raise."""
        valid = (self.index >= 0) & (self.index < self.table.shape[0])
        return valid.reshape((*self.index.shape, *[1] * (self.table.ndim - 1)))

    @property
    def poison(self) -> float:
        """What XLA gives for a row out of range: NaN, or the nearest that the dtype has."""
        if self.table.is_floating_point():
            return torch.nan
        return self.table.dtype == torch.bool or torch.iinfo(self.table.dtype).max

    def save(self, result: Tensor) -> tuple[Tensor, int]:
        return self.index, self.table.shape[0]

    @staticmethod
    def backward(
        needed: frozenset[str], grads: Sequence[Tensor], index: Tensor, rows: int
    ) -> Gradients:
        return {"table": summed_rows(GatherRowsGrad, grads[0], index, rows)}


class GatherRowsGrad(Op, name="gather_rows_grad"):
    grad: Tensor
    index: IndexTensor
    rows: int

    @property
    def row_shape(self) -> torch.Size:
        return self.grad.shape[self.index.ndim :]

    def check(self) -> None:
        if self.grad.shape[: self.index.ndim] != self.index.shape:
            raise self.invalid(
                f"grad to start with index's shape {list(self.index.shape)}", self.grad
            )
        if self.rows < 0:
            raise self.invalid("rows to be at least 0", self.rows)

    def allocate(self) -> Tensor:
        return self.grad.new_empty((self.rows, *self.row_shape))

    def decompose(self) -> Tensor:
        require_in_range(self, "index", self.index, self.rows)
        # XLA drops a write that is out of range, but first cuts the index to 32 bits.
        index = without_negatives(self.index, self.rows).clamp(max=self.rows).reshape(-1)
        terms = self.grad.to(compute_dtype(self.grad.dtype)).reshape(
            (index.shape[0], *self.row_shape)
        )
        sums = terms.new_zeros((self.rows, *self.row_shape)).index_add(
            0, as_write_index(index), terms
        )
        return sums.to(self.grad.dtype)
