"""The parts of a rotary embedding that its decompositions share."""

import torch
from torch import Tensor

from xfused.dispatch import Op
from xfused.dtypes import compute_dtype
from xfused.ops.checks import require_in_range, require_positive
from xfused.ops.gather import gather_rows

Pair = tuple[Tensor, Tensor]


def split_pairs(x: Tensor, interleaved: bool, dtype: torch.dtype) -> Pair:
    # Widening after the split lets XLA read the halves where they lie.
    pairs = x.shape[-1] // 2
    if interleaved:
        first, second = x.unflatten(-1, (pairs, 2)).unbind(-1)
    else:
        first, second = x[..., :pairs], x[..., pairs:]
    return first.to(dtype), second.to(dtype)


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    # XLA fuses a stack into one kernel; a cat of the two halves takes three.
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def default_frequencies(base: float | Tensor, rotary_dim: int, device: torch.device) -> Tensor:
    """Radians per position for each pair, in float64."""
    columns = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device)
    # XLA would compile the base of `base ** x` into the program.
    return (torch.ones_like(columns) * base) ** (columns / -rotary_dim)


def angles_at(positions: Tensor, frequencies: Tensor) -> Tensor:
    """In float64: float32 would be 0.06 radians out by position 2^20."""
    return positions.to(torch.float64).unsqueeze(-1) * frequencies


def rotate(x: Tensor, cos: Pair, sin: Pair, interleaved: bool) -> Tensor:
    """Rotates as many leading columns of x as there are factors for, and copies the rest."""
    width = 2 * cos[0].shape[-1]
    first, second = split_pairs(x[..., :width], interleaved, compute_dtype(x.dtype))
    rotated = join_pairs(
        first * cos[0] - second * sin[0], second * cos[1] + first * sin[1], interleaved
    )
    # A view would keep its base alive as a second output of an XLA graph, computed twice.
    rotated = rotated.clone().to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


class Angles:
    """Mixin for an Op with these fields, which say where a token's angles come from."""

    sin: Tensor | None
    cos: Tensor | None
    position_ids: Tensor | None
    interleaved: bool
    rotary_dim: int | None
    base: float

    def rotated_width(self, head_dim: int) -> int:
        return head_dim if self.rotary_dim is None else self.rotary_dim

    def tables(self) -> Pair | None:
        """cos and sin as [1 or batch, position, column]."""
        if self.cos is None or self.sin is None:
            return None
        if self.cos.ndim == 2:
            return self.cos.unsqueeze(0), self.sin.unsqueeze(0)
        if self.cos.ndim == 4:
            return self.cos.squeeze(2), self.sin.squeeze(2)
        return self.cos, self.sin

    def check_angles(self, batches: int, tokens: int, head_dim: int, packed: bool) -> None:
        assert isinstance(self, Op)
        width = self.rotated_width(head_dim)
        if self.rotary_dim is None and width % 2 != 0:
            raise self.invalid("an even head size, or an even rotary_dim", head_dim)
        if self.rotary_dim is not None and not (0 < width <= head_dim and width % 2 == 0):
            raise self.invalid(f"rotary_dim to be even, from 2 to the head size {head_dim}", width)
        require_positive(self, "base")
        if self.position_ids is not None:
            shapes = [[tokens]] if packed else [[batches, tokens], [tokens]]
            shape = list(self.position_ids.shape)
            if shape not in shapes and shape != [1, tokens]:
                expected = " or ".join(map(str, shapes))
                raise self.invalid(f"position_ids of shape {expected}", self.position_ids)
        if (self.sin is None) != (self.cos is None):
            raise self.invalid(
                "sin and cos together", f"only {'cos' if self.sin is None else 'sin'}"
            )
        if self.cos is not None:
            self._check_tables(batches, tokens, head_dim, packed)
        elif packed and self.position_ids is None:
            raise self.invalid("position_ids or [T, W] tables for packed tokens", "neither")

    def _check_tables(self, batches: int, tokens: int, head_dim: int, packed: bool) -> None:
        assert isinstance(self, Op) and self.cos is not None and self.sin is not None
        table = self.cos
        if self.sin.shape != table.shape:
            raise self.invalid(f"sin to have cos's shape {list(table.shape)}", self.sin)
        if not (
            table.ndim in (2, 3) or (table.ndim == 4 and table.shape[0] == 1 == table.shape[2])
        ):
            raise self.invalid("tables of shape [P, W], [1, P, 1, W] or [B, S, W]", table)

        rows, columns = table.shape[0 if table.ndim == 2 else 1], table.shape[-1]
        if table.ndim == 3:
            if self.position_ids is not None:
                raise self.invalid("no position_ids with per-token [B, S, W] tables", "both")
            if rows != tokens or (table.shape[0] != batches and table.shape[0] != 1):
                raise self.invalid(
                    f"per-token tables of shape [{batches} or 1, {tokens}, W]", table
                )
        elif self.position_ids is not None:
            if rows == 0 and self.position_ids.numel() != 0:
                raise self.invalid("tables with rows for position_ids to read", table, IndexError)
        elif packed and rows != tokens:
            raise self.invalid(f"position_ids, or a table row for each of {tokens} tokens", table)
        elif rows < tokens:
            raise self.invalid(f"tables with at least {tokens} rows, one per token", table)

        width = self.rotated_width(head_dim)
        if self.rotary_dim is None and columns < head_dim:
            raise self.invalid(
                f"an explicit rotary_dim with tables narrower than the head of {head_dim}, since "
                "they could have a column per pair or rotate part of the head",
                f"{columns} columns",
            )
        if columns != width and 2 * columns != width:
            raise self.invalid(f"tables with {width} or {width // 2} columns", table)

    def factors(self, x: Tensor, tokens: int) -> tuple[Pair, Pair]:
        """cos and sin for each pair's two elements: [1 or batch, token, pair], for rotating x."""
        assert isinstance(self, Op)
        width, dtype = self.rotated_width(x.shape[-1]), compute_dtype(x.dtype)
        positions = self.position_ids
        if positions is not None and positions.ndim == 1:
            positions = positions.unsqueeze(0)
        if (tables := self.tables()) is None:
            if positions is None:
                positions = torch.arange(tokens, device=x.device).unsqueeze(0)
            angles = angles_at(positions, default_frequencies(self.base, width, x.device))
            cos, sin = angles.cos(), angles.sin()
        elif positions is None:
            cos, sin = (table[:, :tokens] for table in tables)
        else:
            require_in_range(self, "position_ids", positions, tables[0].shape[1])
            # Widened first, a table sums the gradients of a repeated position before it rounds.
            wide = (table.to(dtype) if table.requires_grad else table for table in tables)
            cos, sin = (gather_rows(table.squeeze(0), positions) for table in wide)
        if cos.shape[-1] != width:
            cos, sin = cos.to(dtype), sin.to(dtype)
            return (cos, cos), (sin, sin)
        return split_pairs(cos, self.interleaved, dtype), split_pairs(sin, self.interleaved, dtype)
