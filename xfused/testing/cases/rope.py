from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xfused import fused_rope
from xfused.testing.case import BadCall, Draw, OnnxGraph, OnnxNode, OpCases, Sample, Workload


def reference(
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
) -> Any:
    """y[i] = x[i] * cos[i] -+ x[partner of i] * sin[i], column by column."""
    source = layout.lower().replace("t", "s")
    width = rotary_dim or q.shape[-1]
    column = torch.arange(width)
    pair = column // 2 if interleaved else column % max(width // 2, 1)
    is_second = column % 2 == 1 if interleaved else column >= width // 2
    partner = column + torch.where(is_second, -1, 1) * (1 if interleaved else width // 2)

    tokens = q.shape[source.index("s")]
    positions = torch.atleast_2d(torch.arange(tokens) if position_ids is None else position_ids)
    if cos is None or sin is None:
        angle = positions[..., None].double() / base ** (2 * pair.double() / width)
        cos, sin = angle.cos(), angle.sin()
    else:
        if cos.ndim != 3:
            cos, sin = (table.flatten(0, -2)[positions.long()] for table in (cos, sin))
        if cos.shape[-1] != width:
            cos, sin = cos[..., pair], sin[..., pair]

    def rotated(x: Tensor) -> Tensor:
        heads = x[None] if x.ndim == 3 else torch.einsum(f"{source}->bshd", x)
        turned = torch.where(is_second, 1, -1) * heads[..., partner] * sin[:, :, None]
        y = torch.cat([heads[..., :width] * cos[:, :, None] + turned, heads[..., width:]], -1)
        return y[0] if x.ndim == 3 else torch.einsum(f"bshd->{source}", y)

    results = tuple(rotated(x) for x in (q, k, v) if x is not None)
    return results[0] if len(results) == 1 else results


def far_condition(draw: Draw, position: int) -> float:
    """A frequency's own rounding in float64, times the position, is an error in the angle."""
    return position if draw.dtype == torch.float64 else 1


def samples(draw: Draw) -> Iterator[Sample]:
    # Tables are random, since real ones repeat columns and would hide a read of the wrong one.
    def tables(*shape: int, dtype: torch.dtype | None = None) -> dict[str, Any]:
        return {"cos": draw(*shape, dtype=dtype), "sin": draw(*shape, dtype=dtype)}

    yield Sample("per token", q=draw(2, 3, 4, 32), k=draw(2, 3, 2, 32), **tables(2, 3, 32))
    for style, interleaved in (("halves", False), ("interleaved", True)):
        common: dict[str, Any] = {"interleaved": interleaved}
        yield Sample(
            f"{style}, q k v at positions",
            **{"q": draw(2, 3, 9, 64), "k": draw(2, 3, 1, 64), "v": draw(2, 3, 2, 64)},
            position_ids=draw.integers(7, 2, 3),
            **tables(7, 64),
            **common,
        )
        yield Sample(
            f"{style}, column per pair, 80 wide",
            q=draw(1, 3, 5, 80),
            rotary_dim=80,
            **tables(1, 5, 1, 40, dtype=torch.float32),
            **common,
        )
        yield Sample(
            f"{style}, partial, odd head",
            q=draw(2, 2, 3, 71),
            rotary_dim=38,
            **tables(2, 38),
            **common,
        )
        yield Sample(
            f"{style}, partial, computed",
            q=draw(2, 3, 5, 128),
            rotary_dim=32,
            base=500.0,
            condition=far_condition(draw, 3),
            **common,
        )
        yield Sample(
            f"{style}, far positions",
            q=draw(2, 3, 2, 70 + 26 * interleaved),
            position_ids=torch.tensor([[257, 131071, 2**20], [-3, 0, 2**24 + 1]]),
            condition=far_condition(draw, 2**24),
            **common,
        )
    yield Sample(
        "bhsd, as transformers calls it",
        q=draw(2, 5, 4, 16).transpose(1, 2),
        k=draw(2, 2, 5, 16),
        layout="bhsd",
        **tables(1, 5, 16),
    )
    yield Sample(
        "sbhd, int32 positions, bfloat16 tables",
        q=draw(3, 2, 2, 32),
        layout="SBHD",
        position_ids=draw.integers(6, 2, 3, dtype=torch.int32),
        **tables(6, 32, dtype=torch.bfloat16),
    )
    packed = draw(5, 6 * 16).view(5, 6, 16)
    yield Sample(
        "thd, slices of a packed tensor",
        q=packed[:, :4],
        k=packed[:, 4:5],
        layout="thd",
        position_ids=draw.integers(9, 5),
        **tables(9, 16, dtype=torch.float64),
    )
    yield Sample(
        "thd, own tables", q=draw(4, 2, 2), layout="thd", **tables(4, 2, dtype=torch.float16)
    )
    yield Sample(
        "shared positions", q=draw(3, 2, 1, 8), position_ids=torch.tensor([4, 1]), **tables(5, 8)
    )
    yield Sample("expanded heads", q=draw(1, 2, 1, 16).expand(2, 2, 3, 16), **tables(2, 16))
    yield Sample("many tokens", q=draw(3, 3, 83, 128), layout="bhsd", **tables(3, 83, 128))
    yield Sample("wide head", q=draw(1, 2, 1, 4100), **tables(2, 4100))
    yield Sample("no tokens", q=draw(2, 0, 4, 8), k=draw(2, 0, 1, 8), **tables(3, 8))
    yield Sample("no q heads", q=draw(1, 2, 0, 8), k=draw(1, 2, 1, 8), **tables(3, 8))


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        good = {"q": draw(2, 3, 4, 8), "cos": draw(3, 8), "sin": draw(3, 8)}
        return BadCall(Sample(match, **(good | changes)), error, match)

    yield bad("sin and cos together, got only cos", sin=None)
    yield bad("layout to be one of bshd, bhsd, sbhd, thd, got 'hwc'", layout="hwc")
    yield bad("q to have 4 dimensions", q=draw(3, 4, 8))
    yield bad("k to match q's", k=draw(3, 3, 4, 8))
    yield bad("k to be", TypeError, k=draw(2, 3, 4, 8, dtype=torch.int32))
    yield bad("float32 or float64, got int64", TypeError, q=draw(2, 3, 4, 8, dtype=torch.int64))
    yield bad("q to be a tensor, got list", TypeError, q=[1.0])
    yield bad("an even head size", q=draw(2, 3, 4, 7))
    yield bad("rotary_dim to be even, from 2 to the head size 8, got 10", rotary_dim=10)
    yield bad("rotary_dim to be an int, got 4.0", TypeError, rotary_dim=4.0)
    yield bad("an explicit rotary_dim", cos=draw(3, 4), sin=draw(3, 4))
    yield bad("tables with 6 or 3 columns", rotary_dim=6)
    yield bad("at least 3 rows", cos=draw(2, 8), sin=draw(2, 8))
    yield bad("sin to have cos's shape", sin=draw(4, 8))
    yield bad("position_ids of shape", position_ids=draw.integers(3, 3, 2))
    yield bad("no position_ids", cos=draw(2, 3, 8), sin=draw(2, 3, 8), position_ids=torch.arange(3))
    yield bad("per-token tables of shape", cos=draw(3, 3, 8), sin=draw(3, 3, 8))
    yield bad("for packed tokens", q=draw(3, 4, 8), layout="thd", cos=None, sin=None)
    yield bad("base to be positive", base=0)


def index_errors(draw: Draw) -> Iterator[Sample]:
    for bad in (-1, 4):
        positions = torch.tensor([[0, bad]])
        tables = {"cos": draw(4, 16), "sin": draw(4, 16)}
        yield Sample(f"position {bad}", q=draw(1, 2, 2, 16), position_ids=positions, **tables)
    yield Sample("no heads", q=draw(1, 2, 0, 16), position_ids=positions, **tables)


def rotate_half_form(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, layout: str
) -> tuple[Tensor, ...]:
    cos, sin = (table.unsqueeze(layout.index("h")) for table in (cos, sin))
    half = q.shape[-1] // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


def _liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, layout: str) -> Any:
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    # It takes bhsd, and overwrites inputs that are bshd in memory.
    dims = (1, 2) if layout == "bshd" else (1, 1)
    rotated = liger_rotary_pos_emb(q.transpose(*dims), k.transpose(*dims), cos, sin)
    return tuple(x.transpose(*dims) for x in rotated)


def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    for heads, kv_heads, width, layout in ((32, 8, 128, "bshd"), (32, 32, 80, "bhsd")):
        angle = draw(1, tokens, width // 2, dtype=torch.float32)
        half_cos, half_sin = angle.cos().to(draw.dtype), angle.sin().to(draw.dtype)
        fused = draw(1, tokens, heads + 2 * kv_heads, width)
        q, k = fused[:, :, :heads], fused[:, :, heads : heads + kv_heads]
        onnx_inputs = {"q": q.flatten(2), "k": k.flatten(2), "cos": half_cos, "sin": half_sin}
        strided = layout == "bhsd"
        q, k = (x.transpose(1, 2) if strided else x.contiguous() for x in (q, k))
        nodes = [
            OnnxNode("RotaryEmbedding", [name, "cos", "sin"], [f"{name}_out"], {"num_heads": count})
            for name, count in (("q", heads), ("k", kv_heads))
        ]
        name = f"{heads}+{kv_heads} heads of {width}{', strided' * strided}"
        cos, sin = half_cos.repeat(1, 1, 2), half_sin.repeat(1, 1, 2)
        yield Workload(
            Sample(name, q=q, k=k, cos=cos, sin=sin, layout=layout),
            {"rotate_half": rotate_half_form},
            OnnxGraph(nodes, onnx_inputs),
            _liger,
        )


CASES = [
    OpCases(
        "fused_rope",
        fused_rope,
        reference,
        samples,
        bad_calls,
        workloads,
        grad_ops=("fused_rope_grad",),
        decomposed_gradients=("sin", "cos"),
        backward_reads=("sin", "cos"),
        index_errors=index_errors,
    )
]
