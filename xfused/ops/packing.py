"""Where the tokens of a padded batch go when the padding is taken out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from xfused.dispatch import IndexTensor, Op
from xfused.dispatch.watchers import has_host_values
from xfused.dtypes import ALL_DTYPES, dtype_name
from xfused.ops.checks import as_write_index
from xfused.ops.gather import gather_rows

INT32_MAX = 2**31 - 1


class Packing(NamedTuple):
    """B sequences padded to length S, laid end to end as T tokens.

    If T is more than the real count, `cu_seqlens[-1]`, the rows past that are zeros.
    """

    x_remove_padding: Tensor  # [T]: the ids
    padding_offset: Tensor  # [T] int32: token t sits at flat padded position t + padding_offset[t]
    cum_offsets: Tensor  # [B] int32: the padding in all earlier sequences
    cu_seqlens: Tensor  # [B + 1] int32: each sequence's first token, then the count
    seq_lens: Tensor  # [B] int32
    position_ids: Tensor  # [T] int64: 0, 1, ... within each sequence
    padded_shape: tuple[int, ...]  # (B, S)

    def to(self, device: torch.device | str) -> "Packing":
        moved: Packing = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), self)
        return moved


pytree._register_namedtuple(Packing, serialized_type_name="xfused.Packing")
torch.serialization.add_safe_globals([Packing])  # an exported program saves its example inputs


def get_padding_offset(
    input_ids: Tensor,
    seq_lens: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    token_num: int | None = None,
) -> Packing:
    """Describes `input_ids [B, S]` without its padding.

    Args:
        seq_lens: `[B]` or `[B, 1]`, for a batch that is padded on the right.
        attention_mask: in place of `seq_lens`: `[B, S]`, non-zero at tokens, for any padding.
        token_num: fixes T, which otherwise has to be read back from the device.
    """
    if isinstance(attention_mask, (list, tuple)):
        attention_mask = torch.tensor(attention_mask, device=getattr(input_ids, "device", None))
    if token_num is None:
        token_num = _count_tokens(input_ids, seq_lens, attention_mask)
    tensors = GetPaddingOffset.call(input_ids, seq_lens, attention_mask, token_num)
    return Packing(*tensors, tuple(input_ids.shape))  # type: ignore[call-arg, arg-type]


def _count_tokens(input_ids: Any, seq_lens: Any, attention_mask: Any) -> Any:
    """For bad arguments, any count that is safe to allocate: the op then names the fault."""
    try:
        batches, padded = input_ids.shape
        given = torch.as_tensor(attention_mask if seq_lens is None else seq_lens)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return 0
    if given.is_floating_point():
        return 0
    if given.is_meta:
        raise ValueError("get_padding_offset: expected token_num with meta tensors, got None")
    count = (given != 0 if seq_lens is None else given).sum().item()
    return torch.sym_max(torch.sym_min(count, batches * padded), 0)


def require_all(call: Op, right: Tensor, expected: str, values: Tensor) -> None:
    """For decompositions: raises as the CPU kernels do, wherever that needs no sync."""
    if has_host_values(right) and not right.all():
        raise call.invalid(expected, int(values[~right][0]), IndexError)


def require_per_sequence(call: Op, name: str, batches: int) -> None:
    tensor = getattr(call, name)
    if tensor.shape != (batches,) and tensor.shape != (batches, 1):
        raise call.invalid(f"{name} of shape [{batches}] or [{batches}, 1]", tensor)


def lengths_in_range(call: Op, lengths: Tensor, padded: int) -> Tensor:
    right = (lengths >= 0) & (lengths <= padded)
    require_all(call, right, f"seq_lens from 0 to {padded}", lengths)
    return right


def rows_or_zeros(table: Tensor, index: Tensor, present: Tensor, right: Tensor) -> Tensor:
    """`table[index]` where `present`, else zeros. Rows that are not `right` are out of range."""
    if table.shape[0] == 0:
        table = torch.cat([table, table.new_zeros((1, *table.shape[1:]))])
    rows = gather_rows(table, torch.where(right, torch.where(present, index, 0), -1))
    kept = (present | ~right).reshape((*index.shape, *[1] * (table.ndim - 1)))
    return torch.where(kept, rows, rows.new_zeros(()))


class GetPaddingOffset(Op, name="get_padding_offset"):
    input_ids: Tensor
    seq_lens: IndexTensor | None
    attention_mask: Tensor | None
    token_num: int

    dtypes = ALL_DTYPES
    moves_data = True

    def check(self) -> None:
        ids, mask = self.input_ids, self.attention_mask
        if ids.ndim != 2:
            raise self.invalid("input_ids of shape [B, S]", ids)
        if ids.numel() > INT32_MAX:
            raise self.invalid("fewer than 2^31 positions, since offsets are int32", ids)
        if (self.seq_lens is None) == (mask is None):
            raise self.invalid("seq_lens or attention_mask", "neither" if mask is None else "both")
        if mask is None:
            require_per_sequence(self, "seq_lens", ids.shape[0])
        elif mask.is_floating_point() or mask.is_complex():
            expected = "attention_mask to be bool or integer"
            raise self.invalid(expected, dtype_name(mask.dtype), TypeError)
        elif mask.shape != ids.shape:
            raise self.invalid(f"attention_mask of input_ids' shape {list(ids.shape)}", mask)
        if self.token_num < 0:
            raise self.invalid("token_num to be at least 0", self.token_num)

    def allocate(self) -> tuple[Tensor, ...]:
        ids, tokens, batches = self.input_ids, self.token_num, self.input_ids.shape[0]
        sizes = (tokens, batches, batches + 1, batches)
        counts = (ids.new_empty(size, dtype=torch.int32) for size in sizes)
        return ids.new_empty(tokens), *counts, ids.new_empty(tokens, dtype=torch.int64)

    def _mask(self) -> tuple[Tensor, Tensor]:
        """Which positions hold tokens, and whether the lengths are in range."""
        if self.attention_mask is not None:
            mask = self.attention_mask != 0
            return mask, mask.new_ones(())
        assert self.seq_lens is not None
        lengths, padded = self.seq_lens.flatten(), self.input_ids.shape[1]
        right = lengths_in_range(self, lengths, padded).all()
        return torch.arange(padded, device=lengths.device) < lengths[:, None], right

    def decompose(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        (batches, padded), tokens = self.input_ids.shape, self.token_num
        device = self.input_ids.device
        mask, right = self._mask()
        lengths = mask.sum(1)
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        total = starts[-1:]
        require_all(self, total <= tokens, f"at most token_num = {tokens} tokens", total)
        if device.type != "xla":  # there, only the sequences that do not fit come out NaN
            right = right & (total[0] <= tokens)

        within = mask.long().cumsum(1) - 1
        target = torch.where(mask, starts[:-1, None] + within, tokens).clamp(max=tokens).flatten()

        def packed(values: Tensor) -> Tensor:
            return (
                values.new_zeros(tokens + 1)
                .scatter(0, as_write_index(target), values)[:tokens]
                .clone()
            )

        flat = packed(torch.arange(batches * padded, device=device))
        token = torch.arange(tokens, device=device)
        real = token < total
        # Where nothing can raise, a bad length leaves offsets that every op finds out of range.
        return (
            rows_or_zeros(self.input_ids.flatten(), flat, real, right),
            torch.where(right, torch.where(real, flat - token, 0), INT32_MAX).int(),
            (torch.arange(batches, device=device) * padded - starts[:-1]).int(),
            torch.where(right, starts, INT32_MAX).int(),
            lengths.int(),
            packed(within.flatten()),
        )
