"""Writes to a KV cache."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xfused.dispatch import FloatTensor, IndexTensor, Op
from xfused.dispatch.watchers import needing_gradients
from xfused.dtypes import FLOATS, compute_dtype, dtype_name
from xfused.ops.checks import as_write_index, require_positive, require_same_dtype
from xfused.ops.packing import lengths_in_range, require_all, require_per_sequence

FLOAT8 = torch.float8_e4m3fn
PACKED_K_BYTES = 16


def write_cache_kv(
    k: Tensor,
    v: Tensor,
    cache_kv: Tensor,
    seq_lens: Tensor,
    *,
    start: Tensor | int | None = None,
    packed_k: bool = False,
) -> None:
    """Writes `seq_lens[b]` rows of k and v `[B, H, S, D]` to `cache_kv [2, Bc, H, M, D]`.

    Args:
        start: where each sequence's rows go: `[B]`, or one position for all. The default is 0.
        packed_k: store each `[M, D]` block of K as Paddle does: `[D / x, M, x]`, x being 16 bytes.
    """
    starts = [start] if isinstance(start, int) else start
    WriteCacheKv.call(k, v, cache_kv, seq_lens, starts, packed_k)


def write_paged_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes k and v `[T, H, D]` to caches `[blocks, block_size, H, D]`.

    Args:
        slot_mapping: `[T]`: `block * block_size + offset`, or a negative number to skip the token.
        k_scale, v_scale: a float8_e4m3fn cache stores `value / scale`, saturated. A number, or a
            tensor with one element or one per head.
    """
    WritePagedKv.call(k, v, k_cache, v_cache, slot_mapping, *scale_fields(k_scale, v_scale))


def scale_fields(k_scale: Any, v_scale: Any) -> tuple[Any, ...]:
    """The last four fields of `Paged`: an op's field is a number or a tensor, never either."""
    if k_scale is None and v_scale is None:
        return None, None, None, None
    k, v = ((None, s) if hasattr(s, "__len__") else (s, None) for s in (k_scale, v_scale))
    return *k, *v


def put_rows(cache: Tensor, indices: Sequence[Tensor], rows: Tensor, kept: Tensor) -> None:
    """`cache[indices] = rows` where `kept`, with static shapes. All three broadcast."""
    if rows.numel() == 0 or cache.numel() == 0:
        return
    shape = rows.shape[: rows.ndim - cache.ndim + len(indices)]
    kept, rows = kept.expand(shape).flatten(), rows.flatten(0, len(shape) - 1)
    places = [torch.where(kept, index.expand(shape).flatten(), 0) for index in indices]
    by_row = (-1, *[1] * (rows.ndim - 1))
    if cache.device.type == "xla":  # it drops a write that is out of range, but not its gradient
        rows = torch.where(kept.view(by_row), rows, 0) if rows.requires_grad else rows
        places[0] = torch.where(kept, places[0], cache.shape[0])
        cache.index_put_(tuple(map(as_write_index, places)), rows)
        return
    # A skipped row repeats a kept one. If none is kept, the cache's first row is written back.
    rows = torch.where(kept.view(by_row), rows, cache[(0,) * len(indices)])
    chosen = kept.int().argmax(0, keepdim=True)
    own = kept | (torch.arange(kept.shape[0], device=kept.device) == chosen)
    places = [torch.where(own, place, place[chosen]) for place in places]
    repeated = rows.detach().index_select(0, chosen)  # torch 2.9 cannot index float8
    cache.index_put_(tuple(places), torch.where(own.view(by_row), rows, repeated))


class WriteCacheKv(Op, name="write_cache_kv"):
    k: Tensor
    v: Tensor
    cache_kv: Tensor
    seq_lens: IndexTensor
    start: IndexTensor | None
    packed_k: bool

    moves_data = True
    mutates = ("cache_kv",)

    @property
    def pack_width(self) -> int:
        return PACKED_K_BYTES // self.k.element_size()

    def check(self) -> None:
        require_same_dtype(self, "v", "cache_kv")
        if self.k.ndim != 4:
            raise self.invalid("k of shape [B, H, S, D]", self.k)
        if self.v.shape != self.k.shape:
            raise self.invalid(f"v to have k's shape {list(self.k.shape)}", self.v)
        (batches, heads, _, head_dim), shape = self.k.shape, self.cache_kv.shape
        if len(shape) != 5 or shape[::2] != (2, heads, head_dim) or shape[1] < batches:
            expected = f"cache_kv of shape [2, at least {batches}, {heads}, M, {head_dim}]"
            raise self.invalid(expected, self.cache_kv)
        require_per_sequence(self, "seq_lens", batches)
        if self.start is not None and self.start.numel() != 1:
            require_per_sequence(self, "start", batches)
        if self.packed_k and head_dim % self.pack_width != 0:
            expected = f"a head size that is a multiple of {self.pack_width} for packed_k"
            raise self.invalid(expected, head_dim)

    def allocate(self) -> None:
        return None

    def decompose(self) -> None:
        batches, heads, padded, head_dim = self.k.shape
        cache, capacity = self.cache_kv, self.cache_kv.shape[3]
        lengths = self.seq_lens.flatten().long()
        start = lengths.new_zeros(1) if self.start is None else self.start.flatten().long()
        start = torch.where(lengths == 0, 0, start)
        right = lengths_in_range(self, lengths, padded)
        for values, expected in (
            (start, "start from 0 to"),
            (start + lengths, "start + seq_lens of at most"),
        ):
            fits = (values >= 0) & (values <= capacity)
            require_all(self, fits, f"{expected} the cache's length {capacity}", values)
            right = right & fits

        def along(dim: int, size: int) -> Tensor:
            return torch.arange(size, device=cache.device).view(size, *[1] * (3 - dim))

        # Rows are [k or v, batch, head, token].
        start, lengths, right = (each.view(batches, 1, 1) for each in (start, lengths, right))
        position, kept = start + along(3, padded), along(3, padded) < lengths
        if cache.device.type == "xla":
            kept = kept & right
        else:  # a bad length fails PyTorch's own check of the index
            position, kept = torch.where(right, position, capacity), kept | ~right
        indices = [along(0, 2), along(1, batches), along(2, heads), position]
        rows = torch.stack([self.k, self.v])
        if self.packed_k and head_dim:
            split = (head_dim // self.pack_width, self.pack_width)
            which, batch, head, position, kept = (each[..., None] for each in (*indices, kept))
            pack = along(3, split[0])
            at = torch.where(which == 0, pack * capacity + position, position * split[0] + pack)
            indices = [which, batch, head, at // split[0], at % split[0]]
            cache, rows = cache.unflatten(-1, split), rows.unflatten(-1, split)
        put_rows(cache, indices, rows, kept)


class Paged:
    """Mixin for an Op with these fields, which say where k and v are cached."""

    k_cache: Tensor | None
    v_cache: Tensor | None
    slot_mapping: Tensor | None
    k_scale: float | None
    k_scales: Tensor | None
    v_scale: float | None
    v_scales: Tensor | None

    mutates: ClassVar[tuple[str, ...]] = ("k_cache", "v_cache")

    def caches(self) -> list[tuple[Tensor, float, Tensor | None]]:
        """K's and V's: the cache, its scale, and the scale of each head if a tensor gives them."""
        given = (
            (self.k_cache, self.k_scale, self.k_scales),
            (self.v_cache, self.v_scale, self.v_scales),
        )
        return [
            (
                cache,
                scale or 1.0,
                None if scales is None else scales.flatten().expand(cache.shape[2]),
            )
            for cache, scale, scales in given
            if cache is not None
        ]

    def check_caches(self, k_shape: Sequence[int], v_shape: Sequence[int]) -> None:
        assert isinstance(self, Op)
        names = ("k_cache", "v_cache", "slot_mapping")
        given = [name for name in names if getattr(self, name) is not None]
        if 0 < len(given) < len(names):
            raise self.invalid("k_cache, v_cache and slot_mapping together", " and ".join(given))
        for name in ("k_scale", "v_scale"):
            self._check_scale(name, k_shape[1])
        if self.k_cache is None or self.v_cache is None or self.slot_mapping is None:
            return
        dtype = self.k_cache.dtype
        if dtype not in (self.main.dtype, FLOAT8) or self.v_cache.dtype != dtype:
            expected = f"both caches to be {dtype_name(self.main.dtype)}, or both float8_e4m3fn"
            got = f"{dtype_name(dtype)} and {dtype_name(self.v_cache.dtype)}"
            raise self.invalid(expected, got, TypeError)
        for name, (_, heads, head_dim) in (("k_cache", k_shape), ("v_cache", v_shape)):
            cache = getattr(self, name)
            if cache.shape[2:] != (heads, head_dim):
                expected = f"{name} of shape [blocks, block_size, {heads}, {head_dim}]"
                raise self.invalid(expected, cache)
        if self.v_cache.shape[:2] != self.k_cache.shape[:2]:
            expected = f"v_cache to have k_cache's blocks {list(self.k_cache.shape[:2])}"
            raise self.invalid(expected, self.v_cache)
        if self.slot_mapping.shape != (k_shape[0],):
            raise self.invalid(f"slot_mapping of shape [{k_shape[0]}]", self.slot_mapping)
        if dtype == FLOAT8 and (needed := needing_gradients(self.tensors())):
            expected = "torch.no_grad() or detached inputs, since a float8 cache has no gradient"
            raise self.invalid(expected, f"{min(needed)} that requires one")

    def _check_scale(self, name: str, heads: int) -> None:
        assert isinstance(self, Op)
        scale, scales = getattr(self, name), getattr(self, f"{name}s")
        if scale is None and scales is None:
            return
        if self.k_cache is None or self.k_cache.dtype != FLOAT8:
            got = "no cache" if self.k_cache is None else dtype_name(self.k_cache.dtype)
            raise self.invalid(f"a float8_e4m3fn cache with {name}", got)
        if scales is None:
            require_positive(self, name)
        elif scales.numel() != 1 and scales.shape != (heads,):
            raise self.invalid(f"{name} to have one element, or the shape [{heads}]", scales)

    def write_caches(self, k: Tensor, v: Tensor) -> None:
        assert isinstance(self, Op)
        if self.k_cache is None or self.slot_mapping is None:
            return
        slots, (blocks, block_size) = self.slot_mapping.long(), self.k_cache.shape[:2]
        fits = slots < blocks * block_size
        require_all(
            self, fits, f"slot_mapping below the cache's {blocks * block_size} slots", slots
        )
        kept = (slots >= 0) & fits if slots.device.type == "xla" else slots >= 0
        indices = [slots // max(block_size, 1), slots % max(block_size, 1)]
        for rows, (cache, scale, scales) in zip((k, v), self.caches(), strict=True):
            stored = _quantized(rows, scale, scales) if cache.dtype == FLOAT8 else rows
            put_rows(cache, indices, stored, kept)


def _quantized(rows: Tensor, scale: float, head_scales: Tensor | None) -> Tensor:
    wide, largest = rows.to(compute_dtype(rows.dtype)), torch.finfo(FLOAT8).max
    # A tensor, because PyTorch may multiply by the reciprocal of a number.
    divisor = wide.new_full((), scale) if head_scales is None else head_scales[:, None]
    scaled = (wide / divisor.to(wide.dtype)).float()
    # XLA's clamp would turn NaN into a number.
    return torch.where(scaled.isnan(), scaled, scaled.clamp(-largest, largest)).to(FLOAT8)


class WritePagedKv(Paged, Op, name="write_paged_kv"):
    k: FloatTensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slot_mapping: IndexTensor
    k_scale: float | None
    k_scales: FloatTensor | None
    v_scale: float | None
    v_scales: FloatTensor | None

    dtypes = (*FLOATS, FLOAT8)
    moves_data = True

    @property
    def kernel_dtype(self) -> torch.dtype:
        """float8 has a kernel of its own, since it does arithmetic."""
        return FLOAT8 if self.k_cache.dtype == FLOAT8 else self.k.dtype

    def check(self) -> None:
        require_same_dtype(self, "v")
        if self.k.ndim != 3:
            raise self.invalid("k of shape [T, H, D]", self.k)
        if self.v.ndim != 3 or self.v.shape[:2] != self.k.shape[:2]:
            raise self.invalid(f"v to have k's tokens and heads {list(self.k.shape[:2])}", self.v)
        self.check_caches(self.k.shape, self.v.shape)

    def allocate(self) -> None:
        return None

    def decompose(self) -> None:
        self.write_caches(self.k, self.v)
