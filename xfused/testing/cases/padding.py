from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import xfused
from xfused import Packing
from xfused.testing.case import BadCall, Draw, OpCases, Sample, Workload

RIGHT_PADDED = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]])
ANY_PADDING = torch.tensor([[0, 0, 1, 1, 1], [0] * 5, [1, 0, 1, 0, 1], [0, 1, 1, 0, 0], [0] * 5])


def ragged_lengths(tokens: int) -> Tensor:
    """Up to 8 sequences, from long to short, that add up to `tokens`."""
    shares = torch.arange(11, 3, -1)[:tokens]
    lengths = (shares * tokens // shares.sum()).clamp(min=1)
    lengths[0] += tokens - lengths.sum()
    return lengths.int()


def mask_of(lengths: Tensor, padded: int | None = None) -> Tensor:
    return torch.arange(int(lengths.max()) if padded is None else padded) < lengths.reshape(-1, 1)


def reference_packing(
    input_ids: Tensor,
    seq_lens: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    token_num: int | None = None,
) -> Packing:
    batches, padded = input_ids.shape
    mask = attention_mask if seq_lens is None else mask_of(seq_lens, padded)
    assert mask is not None
    columns = [[s for s, kept in enumerate(row) if kept] for row in mask.tolist()]
    flat = [b * padded + s for b, row in enumerate(columns) for s in row]
    starts = [sum(map(len, columns[:b])) for b in range(batches + 1)]
    spare = [0] * (0 if token_num is None else token_num - len(flat))
    int32 = partial(torch.tensor, dtype=torch.int32)
    return Packing(
        torch.cat([input_ids.flatten()[flat], input_ids.new_zeros(len(spare))]),
        int32([position - token for token, position in enumerate(flat)] + spare),
        int32([b * padded - starts[b] for b in range(batches)]),
        int32(starts),
        int32([len(row) for row in columns]),
        torch.tensor([i for row in columns for i in range(len(row))] + spare, dtype=torch.int64),
        (batches, padded),
    )


def packing_of(mask: Tensor, spare: int = 0) -> Packing:
    tokens = int(mask.sum()) + spare
    return reference_packing(mask.long(), attention_mask=mask, token_num=tokens)


def _places(packing: Packing) -> tuple[Tensor, Tensor]:
    count, padded = int(packing.cu_seqlens[-1]), packing.padded_shape[1]
    flat = torch.arange(count) + packing.padding_offset[:count]
    return flat // padded, flat % padded


def remove(x: Tensor, packing: Packing) -> Tensor:
    real = x[_places(packing)]
    return torch.cat([real, x.new_zeros(len(packing.padding_offset) - len(real), *x.shape[2:])])


def restore(x: Tensor, packing: Packing) -> Tensor:
    places = _places(packing)
    return x.new_zeros(*packing.padded_shape, *x.shape[1:]).index_put(places, x[: len(places[0])])


def rebuild(x: Tensor, packing: Packing) -> Tensor:
    filled = packing.seq_lens.nonzero()[:, 0]
    last = packing.seq_lens.cumsum(0)[filled] - 1
    return x.new_zeros(len(packing.seq_lens), *x.shape[1:]).index_put((filled,), x[last])


def split(qkv: Tensor, packing: Packing, *, num_heads: int, head_dim: int) -> tuple[Tensor, ...]:
    heads = restore(qkv, packing).unflatten(2, (-1, head_dim)).transpose(1, 2)
    return heads[:, :num_heads], *heads[:, num_heads:].chunk(2, 1)


def merge(x: Tensor, packing: Packing) -> Tensor:
    return remove(x.transpose(1, 2), packing).flatten(1)


# The same in PyTorch, as people write it when no row is spare and no sequence empty.


def _flat(packing: Packing) -> Tensor:
    offsets = packing.padding_offset
    return torch.arange(len(offsets), device=offsets.device) + offsets


def torch_remove(x: Tensor, packing: Packing) -> Tensor:
    return x.flatten(0, 1).index_select(0, _flat(packing))


def torch_restore(x: Tensor, packing: Packing) -> Tensor:
    zeros = x.new_zeros(*packing.padded_shape, *x.shape[1:]).flatten(0, 1)
    return zeros.index_copy_(0, _flat(packing), x).unflatten(0, packing.padded_shape)


def torch_rebuild(x: Tensor, packing: Packing) -> Tensor:
    return x.index_select(0, packing.cu_seqlens[1:] - 1)


def torch_split(qkv: Tensor, packing: Packing, num_heads: int, head_dim: int) -> tuple[Tensor, ...]:
    heads = torch_restore(qkv, packing).unflatten(2, (-1, head_dim)).transpose(1, 2)
    return tuple(x.contiguous() for x in (heads[:, :num_heads], *heads[:, num_heads:].chunk(2, 1)))


def torch_merge(x: Tensor, packing: Packing) -> Tensor:
    flat, padded = _flat(packing), packing.padded_shape[1]
    return x[flat // padded, :, flat % padded].flatten(1)


def torch_packing(input_ids: Tensor, attention_mask: Tensor, token_num: int) -> tuple[Tensor, ...]:
    flat = attention_mask.flatten().nonzero()[:, 0]
    lengths = attention_mask.sum(1, dtype=torch.int32)
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    token, batch = (torch.arange(n, device=flat.device) for n in (token_num, len(lengths)))
    return (
        input_ids.flatten()[flat],
        (flat - token).int(),
        (batch * input_ids.shape[1] - starts[:-1]).int(),
        starts,
        lengths,
        token - starts[flat // input_ids.shape[1]],
    )


def offset_samples(draw: Draw) -> Iterator[Sample]:
    yield Sample("lengths", input_ids=draw(3, 4), seq_lens=torch.tensor([2, 1, 3]), token_num=6)
    yield Sample("mask", input_ids=draw(5, 5), attention_mask=ANY_PADDING * 256, token_num=11)
    long_mask = draw.integers(3, 2, 300) > 0
    yield Sample("long mask", input_ids=draw(2, 300), attention_mask=long_mask, token_num=600)
    lengths = draw.integers(3, 35, 1, dtype=torch.int32)
    yield Sample("many, int32 column", input_ids=draw(35, 2), seq_lens=lengths, token_num=70)
    yield Sample("no sequences", input_ids=draw(0, 4), seq_lens=draw.integers(1, 0), token_num=2)


def offset_bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        good = {"input_ids": draw(3, 4), "seq_lens": torch.tensor([2, 1, 3])}
        return BadCall(Sample(match, **(good | changes)), error, match)

    yield bad("input_ids of shape [B, S]", input_ids=draw(4))
    yield bad("seq_lens or attention_mask, got neither", seq_lens=None)
    yield bad("seq_lens or attention_mask, got both", attention_mask=RIGHT_PADDED)
    yield bad("seq_lens of shape [3] or [3, 1], got [2]", seq_lens=torch.tensor([2, 1]))
    yield bad("seq_lens to be int32 or int64", TypeError, seq_lens=torch.ones(3))
    yield bad("attention_mask of input_ids' shape", seq_lens=None, attention_mask=ANY_PADDING)
    yield bad("bool or integer", TypeError, seq_lens=None, attention_mask=RIGHT_PADDED.float())
    yield bad("token_num to be at least 0", token_num=-1)


def offset_index_errors(draw: Draw) -> Iterator[Sample]:
    for bad in (-9, 5, 2**32 + 1):
        yield Sample(f"length {bad}", input_ids=draw(2, 4), seq_lens=torch.tensor([1, bad]))
    yield Sample("token_num", input_ids=draw(3, 4), attention_mask=RIGHT_PADDED, token_num=6)


def offset_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    mask = mask_of(ragged_lengths(tokens)).long()
    sample = Sample("mask", input_ids=draw(*mask.shape), attention_mask=mask, token_num=tokens)
    yield Workload(sample, {"nonzero": torch_packing})


def _cases(
    op: str,
    reference: Callable[..., Any],
    peer: Callable[..., Any],
    shape_of: Callable[[int, int, int, int, int], Sequence[int]],
) -> OpCases:
    """`shape_of` gives the input's shape from B, S, T, H and D."""
    name = "qkv" if op == "qkv_transpose_split" else "x"

    def arguments(draw: Draw, packing: Packing, heads: int, head_dim: int) -> dict[str, Any]:
        batches, padded = packing.padded_shape
        shape = shape_of(batches, padded, len(packing.padding_offset), heads, head_dim)
        sizes = {"num_heads": heads, "head_dim": head_dim} if name == "qkv" else {}
        return {name: draw(*shape), "packing": packing, **sizes}

    def samples(draw: Draw) -> Iterator[Sample]:
        yield Sample("right padded", **arguments(draw, packing_of(RIGHT_PADDED), 4, 16))
        yield Sample("holes, spare rows", **arguments(draw, packing_of(ANY_PADDING, 3), 3, 7))
        many = packing_of(draw.integers(4, 3, 23) > 0)
        yield Sample("many tokens", **arguments(draw, many, 4, 136))
        yield Sample("no tokens", **arguments(draw, packing_of(torch.zeros(2, 3)), 1, 8))

    def bad_calls(draw: Draw) -> Iterator[BadCall]:
        packing = packing_of(RIGHT_PADDED)

        def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
            return BadCall(Sample(match, **arguments(draw, packing, 2, 4) | changes), error, match)

        yield bad("to match the packing", packing=packing_of(ANY_PADDING))
        yield bad("a Packing from get_padding_offset, got Tensor", TypeError, packing=RIGHT_PADDED)
        yield bad("cu_seqlens of shape [4]", packing=packing._replace(cu_seqlens=packing.seq_lens))
        if name == "qkv":
            yield bad("qkv's width to be (2 + 2 * kv_heads) * 4", qkv=draw(7, 20))
            yield bad("kv_heads of at least 1, got 8", qkv=draw(7, 8))
            yield bad("head_dim to be at least 1", head_dim=0)

    def index_errors(draw: Draw) -> Iterator[Sample]:
        packing = packing_of(RIGHT_PADDED)
        changes = [("cu_seqlens", 0, 1), ("cu_seqlens", 2, 1), ("cu_seqlens", 3, 8)]
        if op != "rebuild_padding":  # which reads no offset
            changes += [("padding_offset", *at) for at in ((0, -1), (0, 1), (2, 0), (6, 6))]
        for field, at, value in changes:
            changed = getattr(packing, field).clone()
            changed[at] = value
            broken = packing._replace(**{field: changed})
            yield Sample(f"{field}[{at}] = {value}", **arguments(draw, broken, 2, 8))

    def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
        packing = packing_of(mask_of(ragged_lengths(tokens)))
        for heads, head_dim in ((32, 128), (12, 80)):
            given = arguments(draw, packing, heads, head_dim)
            result = reference(**given)
            written = sum(x.nbytes for x in result) if name == "qkv" else result.nbytes
            read = min(written, given[name].nbytes)  # padding is never read
            sample = Sample(f"{heads} heads of {head_dim}, ragged", **given)
            yield Workload(sample, {"indexing": peer}, forward_bytes=read + written)

    return OpCases(
        op,
        getattr(xfused, op),
        reference,
        samples,
        bad_calls,
        workloads,
        grad_ops=(f"{op}_grad",),
        index_errors=index_errors,
    )


CASES = [
    OpCases(
        "get_padding_offset",
        xfused.get_padding_offset,
        reference_packing,
        offset_samples,
        offset_bad_calls,
        offset_workloads,
        constants=("input_ids",),
        index_errors=offset_index_errors,
    ),
    _cases("remove_padding", remove, torch_remove, lambda b, s, t, h, d: (b, s, h, d)),
    _cases("restore_padding", restore, torch_restore, lambda b, s, t, h, d: (t, h, d)),
    _cases("rebuild_padding", rebuild, torch_rebuild, lambda b, s, t, h, d: (t, h * d)),
    _cases(
        "qkv_transpose_split",
        split,
        torch_split,
        lambda b, s, t, h, d: (t, (h + 2 * max(h // 4, 1)) * d),
    ),
    _cases("transpose_remove_padding", merge, torch_merge, lambda b, s, t, h, d: (b, h, s, d)),
]
