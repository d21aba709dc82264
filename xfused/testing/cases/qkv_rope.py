from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xfused import fused_qkv_rope
from xfused.testing.case import BadCall, Draw, OpCases, Sample, Workload
from xfused.testing.cases import rope
from xfused.testing.cases.kv_cache import indexed_write, paged_reference, scattered_slots


def _split(qkv: Tensor, num_heads: int, head_dim: int) -> tuple[Tensor, ...]:
    heads = qkv.unflatten(1, (qkv.shape[1] // head_dim, head_dim))
    return heads[:, :num_heads], *heads[:, num_heads:].chunk(2, 1)


def reference(
    qkv: Tensor,
    position_ids: Tensor | None,
    *,
    num_heads: int,
    head_dim: int,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    k_cache: Any = None,
    v_cache: Any = None,
    slot_mapping: Tensor | None = None,
    **angles: Any,
) -> tuple[Tensor, ...]:
    q, k, v = _split(qkv, num_heads, head_dim)
    q, k = (
        x if weight is None else weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
        for x, weight in ((q, q_norm_weight), (k, k_norm_weight))
    )
    q, k = rope.reference(q, k, position_ids=position_ids, layout="thd", **angles)
    if slot_mapping is not None:
        paged_reference(k, v, k_cache, v_cache, slot_mapping)
    return q, k, v


def call(draw: Draw, tokens: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "qkv": draw(tokens, (heads + 2 * kv_heads) * head_dim),
        "position_ids": draw.integers(6, tokens),
        "num_heads": heads,
        "head_dim": head_dim,
    }


def tables(draw: Draw, *shape: int, dtype: torch.dtype | None = None) -> dict[str, Any]:
    return {"cos": draw(*shape, dtype=dtype), "sin": draw(*shape, dtype=dtype)}


def norms(draw: Draw, head_dim: int) -> dict[str, Any]:
    return {"q_norm_weight": draw(head_dim), "k_norm_weight": draw(head_dim)}


def caches(draw: Draw, slots: Any, *shape: int) -> dict[str, Any]:
    slot_mapping = torch.as_tensor(slots)
    return {"k_cache": draw(*shape), "v_cache": draw(*shape), "slot_mapping": slot_mapping}


def samples(draw: Draw) -> Iterator[Sample]:
    computed: dict[str, Any] = {"base": 500.0, "condition": rope.far_condition(draw, 6)}
    yield Sample("normed", **call(draw, 3, 4, 2, 32), **tables(draw, 6, 32), **norms(draw, 32))
    yield Sample(
        "computed angles, cached",
        **call(draw, 4, 9, 3, 64),
        **caches(draw, [5, -1, 0, 11], 3, 4, 3, 64),
        **computed,
    )
    yield Sample(
        "interleaved, norm of k",
        **call(draw, 6, 5, 9, 128),
        **tables(draw, 6, 64, dtype=torch.float32),
        k_norm_weight=draw(128, dtype=torch.float32),
        rotary_dim=128,
        interleaved=True,
    )
    yield Sample(
        "partial, odd head, normed, cached",
        **call(draw, 2, 3, 1, 71),
        **tables(draw, 6, 38),
        **norms(draw, 71),
        **caches(draw, torch.tensor([3, 1], dtype=torch.int32), 2, 2, 1, 71),
        rotary_dim=38,
        eps=0.5,
    )
    yield Sample(
        "partial, wide, norm of q",
        **call(draw, 2, 3, 1, 592),
        q_norm_weight=draw(592),
        rotary_dim=544,
        **computed,
    )
    own_tables = call(draw, 5, 1, 1, 2) | {"position_ids": None}
    yield Sample("own tables, head of 2", **own_tables, **tables(draw, 5, 2))
    yield Sample("no tokens", **call(draw, 0, 2, 1, 8), **norms(draw, 8))


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        good = call(draw, 2, 2, 1, 8) | caches(draw, [0, 1], 2, 2, 1, 8)
        return BadCall(Sample(match, **good | changes), error, match)

    yield bad("qkv's width to be (2 + 2 * kv_heads) * 8", qkv=draw(2, 40))
    yield bad("qkv of shape [T,", qkv=draw(1, 2, 32))
    yield bad("an even head size", qkv=draw(2, 28), head_dim=7)
    yield bad("position_ids of shape [2]", position_ids=torch.arange(3))
    yield bad("position_ids or [T, W] tables", position_ids=None)
    yield bad("k_norm_weight to have shape [8]", k_norm_weight=draw(16))
    yield bad("eps to be at least 0", eps=-1.0)
    yield bad("k_cache, v_cache and slot_mapping together", slot_mapping=None)
    yield bad("v_cache of shape [blocks, block_size, 1, 8]", v_cache=draw(2, 2, 2, 8))
    yield bad("a float8_e4m3fn cache with v_scale", v_scale=0.5)


def index_errors(draw: Draw) -> Iterator[Sample]:
    for name, bad in (("slot_mapping", 4), ("position_ids", -1), ("position_ids", 6)):
        good = call(draw, 2, 2, 1, 16) | caches(draw, [0, 1], 2, 2, 1, 16) | tables(draw, 6, 16)
        yield Sample(f"{name} {bad}", **good | {name: torch.tensor([0, bad])})


def step_by_step(
    qkv: Tensor,
    position_ids: Tensor,
    num_heads: int,
    head_dim: int,
    cos: Tensor,
    sin: Tensor,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    **cache: Tensor,
) -> tuple[Tensor, ...]:
    q, k, v = _split(qkv, num_heads, head_dim)
    if q_norm_weight is not None:
        q = torch.rms_norm(q, [head_dim], q_norm_weight, 1e-6)
        k = torch.rms_norm(k, [head_dim], k_norm_weight, 1e-6)
    q, k = rope.rotate_half_form(q, k, cos[position_ids], sin[position_ids], "thd")
    if cache:
        indexed_write(k, v, **cache)
    return q, k, v.contiguous()


def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    blocks, slots = scattered_slots(draw, tokens)
    for heads, kv_heads, width, normed, cached in (
        (32, 8, 128, True, True),
        (32, 8, 128, True, False),
        (24, 8, 80, False, True),
    ):
        angle = draw(tokens + 64, width // 2, dtype=torch.float32).repeat(1, 2)
        given = call(draw, tokens, heads, kv_heads, width)
        given["position_ids"] = torch.arange(tokens) + 64
        given |= {"cos": angle.cos().to(draw.dtype), "sin": angle.sin().to(draw.dtype)}
        given |= norms(draw, width) if normed else {}
        given |= caches(draw, slots, blocks, 16, kv_heads, width) if cached else {}
        rows = 2 * (heads + 2 * kv_heads) + 2 * kv_heads * cached + 2
        name = f"{heads}+{kv_heads} heads of {width}{', norm' * normed}{', cache' * cached}"
        moved = tokens * rows * width * draw.dtype.itemsize
        yield Workload(Sample(name, **given), {"steps": step_by_step}, forward_bytes=moved)


CASES = [
    OpCases(
        "fused_qkv_rope",
        fused_qkv_rope,
        reference,
        samples,
        bad_calls,
        workloads,
        grad_ops=("fused_qkv_rope_grad",),
        decomposed_gradients=("sin", "cos"),
        mutated=("k_cache", "v_cache"),
        backward_reads=("qkv",),
        index_errors=index_errors,
    )
]
