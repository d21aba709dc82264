from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xfused import write_cache_kv, write_paged_kv
from xfused.testing.case import BadCall, Draw, OpCases, Sample, Workload
from xfused.testing.cases.padding import ragged_lengths

FLOAT8 = torch.float8_e4m3fn


def append_reference(
    k: Tensor, v: Tensor, cache_kv: Tensor, seq_lens: Tensor, *, start: Tensor | None = None
) -> None:
    for batch, length in enumerate(seq_lens.flatten().tolist()):
        first = 0 if start is None else int(start.flatten()[batch % start.numel()])
        cache_kv[0, batch, :, first : first + length] = k[batch, :, :length]
        cache_kv[1, batch, :, first : first + length] = v[batch, :, :length]


def append_call(draw: Draw, lengths: Any, padded: int, head_dim: int = 16) -> dict[str, Any]:
    batches = len(lengths)
    return {
        "k": draw(batches, 2, padded, head_dim),
        "v": draw(batches, padded, 2, head_dim).transpose(1, 2),
        "cache_kv": draw(2, batches + 1, 2, padded + 3, head_dim),
        "seq_lens": torch.as_tensor(lengths),
    }


def append_samples(draw: Draw) -> Iterator[Sample]:
    yield Sample("prefill", **append_call(draw, [2, 0, 4], 4))
    start = torch.tensor([[3], [-1], [0]], dtype=torch.int32)
    yield Sample("decode, odd head", **append_call(draw, [[1], [0], [1]], 1, 7), start=start)
    yield Sample("one start", **append_call(draw, [40, 21], 40, 136), start=torch.tensor(3))
    yield Sample("nothing to write", **append_call(draw, [0, 0], 2))


def append_bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        return BadCall(Sample(match, **append_call(draw, [2, 1], 3, 6) | changes), error, match)

    yield bad("k of shape [B, H, S, D]", k=draw(2, 3, 6))
    yield bad("v to have k's shape", v=draw(2, 2, 4, 6))
    yield bad("cache_kv of shape [2, at least 2, 2, M, 6]", cache_kv=draw(2, 1, 2, 5, 6))
    yield bad("cache_kv to be", TypeError, cache_kv=draw(2, 2, 2, 5, 6, dtype=torch.int32))
    yield bad("seq_lens of shape [2]", seq_lens=torch.tensor([1]))
    yield bad("start of shape [2]", start=torch.tensor([1, 1, 1]))
    yield bad("multiple of 4 for packed_k, got 6", packed_k=True)


def append_index_errors(draw: Draw) -> Iterator[Sample]:
    for bad in (-1, 4):
        yield Sample(f"length {bad}", **append_call(draw, [2, bad], 3))
    for bad in (-1, 5, 2**63 - 1):
        yield Sample(f"start {bad}", **append_call(draw, [2, 2], 3), start=torch.tensor([0, bad]))
    yield Sample("short cache", **append_call(draw, [1, 3], 3) | {"cache_kv": draw(2, 2, 2, 2, 16)})


def masked_append(k: Tensor, v: Tensor, cache_kv: Tensor, seq_lens: Tensor, start: Tensor) -> None:
    column = torch.arange(k.shape[2], device=k.device)
    batch, token = (column < seq_lens[:, None]).nonzero(as_tuple=True)
    position = start[batch] + token
    cache_kv[0, batch, :, position] = k[batch, :, token]
    cache_kv[1, batch, :, position] = v[batch, :, token]


def append_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    lengths = ragged_lengths(tokens)
    batches, padded = len(lengths), int(lengths.max())
    k, v = draw(batches, 8, padded, 128), draw(batches, 8, padded, 128)
    cache, start = draw(2, batches, 8, padded + 64, 128), draw.integers(64, batches)
    sample = Sample("8 heads of 128", k=k, v=v, cache_kv=cache, seq_lens=lengths, start=start)
    yield Workload(
        sample, {"indexing": masked_append}, forward_bytes=4 * tokens * 1024 * k.itemsize
    )


def paged_reference(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
) -> None:
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        divisor = torch.as_tensor(scale, dtype=x.dtype).reshape(-1, 1)
        stored = (x / divisor).clamp(-448, 448).to(FLOAT8) if cache.dtype == FLOAT8 else x
        for token, slot in enumerate(slot_mapping.tolist()):
            if slot >= 0:
                cache[divmod(slot, cache.shape[1])] = stored[token]


def paged_call(
    draw: Draw, slots: Any, shape: tuple[int, ...] = (3, 4, 2, 16), source: Any = torch.bfloat16
) -> dict[str, Any]:
    """`source` is the dtype of k and v when the dtype under test is the cache's float8."""
    dtype = source if draw.dtype == FLOAT8 else draw.dtype
    k, v = (draw(len(slots), *shape[2:], dtype=dtype) for _ in "kv")
    caches = {"k_cache": draw(*shape), "v_cache": draw(*shape)}
    return {"k": k, "v": v, **caches, "slot_mapping": torch.as_tensor(slots)}


def paged_samples(draw: Draw) -> Iterator[Sample]:
    def scales(k_scale: Any, v_scale: Any) -> dict[str, Any]:
        return {"k_scale": k_scale, "v_scale": v_scale} if draw.dtype == FLOAT8 else {}

    yield Sample("plain", **paged_call(draw, [5, -1, 0, 11]))
    slots = torch.tensor([-7, 2, 1], dtype=torch.int32)
    odd = paged_call(draw, slots, (2, 3, 3, 7), torch.float64)
    yield Sample("odd head", **odd, **scales(0.003, torch.tensor(0.3)))
    heads_first = paged_call(draw, torch.arange(44, 0, -1), (3, 16, 3, 136), torch.float16)
    heads_first["k_cache"] = draw(3, 3, 16, 136).transpose(1, 2)
    yield Sample("heads first", **heads_first, **scales(torch.tensor([0.3, 2, 70]).half(), 0.7))
    narrow = paged_call(draw, [1, 7], source=torch.float32)
    narrow |= {name: narrow[name][..., :8] for name in ("v", "v_cache")}
    yield Sample("narrower v", **narrow, **scales(0.1, torch.tensor([0.1, 3]).double()))
    yield Sample("all skipped", **paged_call(draw, [-1, -1]))


def paged_bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        return BadCall(Sample(match, **paged_call(draw, [0, 1]) | changes), error, match)

    float8: dict[str, Any] = {
        name: draw(3, 4, 2, 16, dtype=FLOAT8) for name in ("k_cache", "v_cache")
    }
    yield bad("k of shape [T, H, D]", k=draw(2, 32))
    yield bad("v to have k's tokens and heads", v=draw(3, 2, 16))
    yield bad("k_cache of shape [blocks, block_size, 2, 16]", k_cache=draw(12, 2, 16))
    yield bad("v_cache to have k_cache's blocks", v_cache=draw(4, 3, 2, 16))
    yield bad("or both float8_e4m3fn", TypeError, v_cache=float8["v_cache"])
    yield bad("slot_mapping of shape [2]", slot_mapping=torch.tensor([0]))
    yield bad("a float8_e4m3fn cache with k_scale", k_scale=2.0)
    yield bad("v_scale to be positive", v_scale=0, **float8)
    yield bad("k_scale to have one element, or the shape [2]", k_scale=torch.ones(3), **float8)


def paged_index_errors(draw: Draw) -> Iterator[Sample]:
    for bad in (12, 2**32 + 1):
        yield Sample(f"slot {bad}", **paged_call(draw, [0, bad]))
    yield Sample("no blocks", **paged_call(draw, [0], (0, 4, 2, 16)))


def indexed_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor
) -> None:
    for x, cache in ((k, k_cache), (v, v_cache)):
        stored = x.clamp(-448, 448).to(FLOAT8) if cache.dtype == FLOAT8 else x
        cache.flatten(0, 1)[slot_mapping] = stored


def scattered_slots(draw: Draw, tokens: int) -> tuple[int, Tensor]:
    """A number of blocks of 16, and slots that fill some of them in a random order."""
    blocks = tokens // 16 + 8
    order = torch.randperm(blocks, generator=draw.generator)
    return blocks, (order[:, None] * 16 + torch.arange(16)).flatten()[:tokens]


def paged_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    blocks, slots = scattered_slots(draw, tokens)
    given = paged_call(draw, slots, (blocks, 16, 8, 128))
    moved = 2 * given["k"].numel() * (given["k"].itemsize + draw.dtype.itemsize)
    yield Workload(
        Sample("8 heads of 128", **given), {"indexing": indexed_write}, forward_bytes=moved
    )


CASES = [
    OpCases(
        "write_cache_kv",
        write_cache_kv,
        append_reference,
        append_samples,
        append_bad_calls,
        append_workloads,
        mutated=("cache_kv",),
        index_errors=append_index_errors,
    ),
    OpCases(
        "write_paged_kv",
        write_paged_kv,
        paged_reference,
        paged_samples,
        paged_bad_calls,
        paged_workloads,
        mutated=("k_cache", "v_cache"),
        index_errors=paged_index_errors,
    ),
]
