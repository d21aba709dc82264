"""For each op, a function that picks the arguments of a valid call."""

from functools import partial

import torch

from xfused.dtypes import INDICES
from xfused.testing.cases.elementwise import ACTIVATIONS
from xfused.testing.cases.padding import packing_of
from xfused.testing.cases.rotary_tables import SCALINGS


def angles(pick, head_dim, rows_without_positions, position_shape):
    """The arguments that say how to rotate; None for rows means that positions are a must."""
    width = 2 * pick.integer(1, head_dim // 2) if head_dim % 2 or pick.rarely() else head_dim
    call = {"rotary_dim": width, "interleaved": pick.flag(), "base": pick.one_of(1e4, 50.0)}
    rows = rows_without_positions
    if rows is None or pick.flag():
        rows = pick.integer(1, 20)
        call["position_ids"] = pick.indices(rows, *position_shape)
    if pick.flag():
        shape = (rows, pick.one_of(width, width // 2))
        call |= {"cos": pick.weight(*shape), "sin": pick.weight(*shape)}
    return call


def rope(pick):
    layout = pick.one_of("bshd", "bhsd", "sbhd", "thd")
    sizes = {"b": pick.size(), "s": pick.size(), "t": pick.size(), "d": max(pick.width(256), 2)}
    call = {
        name: pick.draw(*[sizes.get(dim, heads) for dim in layout])
        for name, heads in zip("qkv", pick.sizes(1, 3), strict=False)
    }
    if layout == "thd":
        return call | angles(pick, sizes["d"], None, [sizes["t"]]) | {"layout": layout}
    shape = [*pick.one_of([sizes["b"]], [1], []), sizes["s"]]
    call |= angles(pick, sizes["d"], sizes["s"] + pick.integer(0, 2), shape)
    if "cos" in call and "position_ids" not in call and pick.flag():
        per_token = (pick.one_of(1, sizes["b"]), sizes["s"], call["cos"].shape[-1])
        call |= {"cos": pick.weight(*per_token), "sin": pick.weight(*per_token)}
    return call | {"layout": layout}


def rotary_tables(pick):
    kind = pick.maybe(pick.one_of(*SCALINGS))
    return {
        "position_ids": pick.indices(pick.one_of(20, 80), *pick.sizes()),
        "rotary_dim": 32 if kind else 2 * pick.width(129),
        "interleaved": pick.flag(),
        "scaling": kind and {"rope_type": kind, **SCALINGS[kind]},
        "dtype": pick.dtype,
    }


def gather(pick):
    rows = pick.integer(1, 9)
    table = pick.draw(rows, *pick.sizes(0, 2), *[pick.width(256)] * pick.flag())
    return {"table": table, "index": pick.indices(rows, *pick.sizes(0, 2))}


def embedding(pick):
    rows, start = pick.integer(1, 9), pick.integer(0, 5)
    vocabulary = start + rows + pick.integer(0, 4)
    return {
        "weight": pick.draw(rows, pick.width()),
        "ids": pick.indices(vocabulary, *pick.sizes(0, 2)),
        "start_index": start,
        "vocab_size": pick.one_of(-1, vocabulary),
    }


def rows(pick, most=2):
    return [*pick.sizes(0, most), pick.width()]


def elementwise(pick, divides=False):
    shape = [*pick.sizes(0, 3), pick.width(129)]
    start = pick.integer(0, len(shape))
    stop = pick.integer(start, len(shape)) if pick.rarely() else len(shape)
    shapes = [
        [1 if pick.rarely() else size for size in part] for part in (shape, shape[start:stop])
    ]
    x, y = (pick.draw(*each) for each in (shapes[::-1] if pick.rarely() else shapes))
    call = {"x": x, "y": y, "axis": -1 if stop == len(shape) and pick.flag() else start}
    if divides:
        call["y"] = torch.where(y.double().abs() < 0.5, 3, y).to(y.dtype)
    if pick.rarely():
        call |= {"y": pick.one_of(1, 2), "axis": -1}
    if pick.rarely():
        call["fused_unsqueeze2_axes"] = pick.one_of([0], [-1], (1, 0))
    if pick.dtype in INDICES:
        return call
    # Rounding to an integer magnifies any error at a tie, so quantised calls keep to exact steps.
    exact = ("", "abs", "relu", "relu6", "clip")
    call["fuse_activation"] = pick.one_of(*ACTIVATIONS if pick.dtype.is_floating_point else exact)
    if call["fuse_activation"] in ("clip", "leaky_relu", "swish"):
        call |= {"fuse_alpha": pick.one_of(-0.5, 0.25), "fuse_beta": 1.5}
    for scale in ("scale_x", "scale_y", "scale_out", "fused_output_scale"):
        call[scale] = pick.one_of(0.5, 2.0, -1.0) if pick.rarely() else 1.0
    return call


def gated(pick):
    *leading, width = rows(pick)
    if pick.flag():
        return {"gate": pick.draw(*leading, 2 * width)}
    return {"gate": pick.draw(*leading, width), "up": pick.draw(*leading, width)}


def norm_options(pick, shape):
    # A short row may have a variance near 0, and then only eps keeps the result well-conditioned.
    eps = 1e-5 if torch.Size(shape).numel() > 16 else 0.5
    return {"weight": pick.maybe(pick.weight(*shape)), "eps": eps}


def norm(pick):
    shape = [*pick.sizes(0, 1), pick.width()]
    x = pick.draw(*pick.sizes(0, 2), *shape)
    return {"x": x, "normalized_shape": shape, **norm_options(pick, shape)}


def layer_norm(pick):
    call = norm(pick)
    # An expanded row of any length has no variance.
    return call | {"bias": pick.maybe(pick.weight(*call["normalized_shape"])), "eps": 0.5}


def add_norm(pick):
    shape = rows(pick)
    # Eighths add exactly in every dtype, so the reference need not round the sum.
    x, residual = ((pick.draw(*shape) * 8).round() / 8 for _ in range(2))
    offset = pick.one_of(0.0, 1.0)
    return {"x": x, "residual": residual, "weight_offset": offset, **norm_options(pick, shape[-1:])}


def softmax(pick):
    shape = rows(pick)
    return {"x": pick.draw(*shape), "dim": pick.integer(0, len(shape) - 1) if pick.rarely() else -1}


def mean(pick):
    shape = pick.sizes(0, 4)
    dims = pick.order(len(shape))[: pick.integer(0, len(shape))]
    return {"x": pick.draw(*shape), "dim": dims or None, "keepdim": pick.flag()}


def sqrt(pick):
    return {"x": (pick.draw(*rows(pick)).double().abs() + 0.25).to(pick.dtype)}


def batch_norm(pick):
    channels = pick.integer(1, 5)
    return {
        "x": pick.draw(pick.integer(2, 5), channels, *[pick.integer(1, 5)] * pick.integer(0, 2)),
        "running_mean": pick.draw(channels),
        "running_var": pick.draw(channels).abs(),
        "weight": pick.maybe(pick.draw(channels)),
        "bias": pick.maybe(pick.draw(channels)),
        "training": pick.flag(),
        "eps": 0.5,
    }


def mask(pick):
    return pick.draw.integers(pick.one_of(2, 5), pick.size(), pick.one_of(pick.size(), 37)) != 0


def padding_offset(pick):
    kept = mask(pick)
    call = {"input_ids": pick.draw(*kept.shape)}
    call["token_num"] = pick.maybe(int(kept.sum()) + pick.integer(0, 3))
    if pick.flag():
        return call | {"seq_lens": kept.sum(1).to(pick.one_of(*INDICES))}
    return call | {"attention_mask": kept.to(pick.one_of(torch.bool, torch.uint8, *INDICES))}


def padded(dims, pick):
    """`dims` spells x's shape: batch, sequence, packed tokens, heads and head size."""
    packing = packing_of(mask(pick), spare=pick.one_of(0, 0, 2))
    sizes = dict(zip("bs", packing.padded_shape, strict=True))
    sizes |= {"t": len(packing.padding_offset), "h": pick.size(), "d": pick.width(256)}
    return {"x": pick.draw(*[sizes[dim] for dim in dims]), "packing": packing}


def heads(pick):
    """The head arguments, the number of key heads, and the width of qkv."""
    count, kv_count, head_dim = pick.integer(1, 5), pick.integer(1, 3), 2 * pick.width(129)
    return {"num_heads": count, "head_dim": head_dim}, kv_count, (count + 2 * kv_count) * head_dim


def split(pick):
    packing = packing_of(mask(pick), spare=pick.one_of(0, 2))
    call, _, width = heads(pick)
    return {"qkv": pick.draw(len(packing.padding_offset), width), "packing": packing, **call}


def append(pick):
    batches, count, tokens, head_dim = pick.size(), pick.size(), pick.size(), pick.width(129)
    return {
        "k": pick.draw(batches, count, tokens, head_dim),
        "v": pick.draw(batches, count, tokens, head_dim),
        "cache_kv": pick.draw(2, batches + pick.integer(0, 1), count, tokens + 3, head_dim),
        "seq_lens": pick.indices(tokens + 1, batches),
        "start": pick.maybe(pick.indices(4, batches)),
    }


def paged_caches(pick, tokens, count, head_dim):
    block = pick.integer(1, 4)
    shape = (tokens // block + 1, block, count, head_dim)
    slots = torch.randperm(shape[0] * block, generator=pick.draw.generator)[:tokens]
    slots = torch.where(pick.draw.integers(4, tokens) == 0, -1, slots).to(pick.one_of(*INDICES))
    call = {name: pick.draw(*shape, dtype=pick.cache_dtype) for name in ("k_cache", "v_cache")}
    if pick.cache_dtype != pick.dtype:
        call |= {"k_scale": pick.one_of(1.0, 2.0**-8), "v_scale": pick.one_of(1.0, 4.0)}
    return call | {"slot_mapping": slots}


def paged(pick):
    shape = (pick.size(), pick.size(), pick.width(129))
    return {"k": pick.draw(*shape), "v": pick.draw(*shape), **paged_caches(pick, *shape)}


def qkv_rope(pick):
    tokens, (call, kv_count, width) = pick.size(), heads(pick)
    head_dim = call["head_dim"]
    call = {"qkv": pick.draw(tokens, width), **call, **angles(pick, head_dim, None, [tokens])}
    if pick.flag():
        call |= {"q_norm_weight": pick.weight(head_dim), "k_norm_weight": pick.weight(head_dim)}
        call["eps"] = norm_options(pick, [head_dim])["eps"]
    return call | (paged_caches(pick, tokens, kv_count, head_dim) if pick.flag() else {})


CALLS = {
    "batch_norm": batch_norm,
    "c_embedding": embedding,
    "fused_add_rms_norm": add_norm,
    "fused_elementwise_add": elementwise,
    "fused_elementwise_div": partial(elementwise, divides=True),
    "fused_elementwise_mul": elementwise,
    "fused_elementwise_sub": elementwise,
    "fused_get_rotary_embedding": rotary_tables,
    "fused_qkv_rope": qkv_rope,
    "fused_rope": rope,
    "gather_rows": gather,
    "geglu": lambda pick: gated(pick) | {"approximate": pick.one_of("none", "tanh")},
    "get_padding_offset": padding_offset,
    "layer_norm": layer_norm,
    "mean": mean,
    "qkv_transpose_split": split,
    "rebuild_padding": partial(padded, "td"),
    "remove_padding": lambda pick: padded(pick.one_of("bs", "bsd", "bshd"), pick),
    "restore_padding": lambda pick: padded(pick.one_of("t", "td", "thd"), pick),
    "rms_norm": lambda pick: norm(pick) | {"weight_offset": pick.one_of(0.0, 1.0)},
    "silu": lambda pick: {"x": pick.draw(*rows(pick, 3))},
    "softmax": softmax,
    "sqrt": sqrt,
    "swiglu": gated,
    "transpose_remove_padding": partial(padded, "bhsd"),
    "write_cache_kv": append,
    "write_paged_kv": paged,
}
