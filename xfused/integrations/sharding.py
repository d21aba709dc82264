"""Along which dimensions each op can be split, so that every part is computed on its own.

A rule gives, for each dimension of each input, the dimension of the results that it runs along.
None means that the op needs that dimension whole. So does an input, or an op, that is not listed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Dims = Sequence[int | None]
Rule = Callable[[Any], dict[str, Dims]]

RULES: dict[str, Rule] = {}


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _all_but(x: Tensor, whole: Sequence[int]) -> Dims:
    kept = {dim % max(x.ndim, 1) for dim in whole}
    return [None if dim in kept else dim for dim in range(x.ndim)]


@_rule("silu", "sqrt")
def _pointwise(call: Any) -> dict[str, Dims]:
    return {"x": range(call.x.ndim)}


@_rule("swiglu", "geglu")
def _gated(call: Any) -> dict[str, Dims]:
    return dict.fromkeys(("gate", "up"), _all_but(call.gate, [-1] if call.up is None else []))


@_rule(*(f"fused_elementwise_{operator}" for operator in ("add", "sub", "mul", "div")))
def _broadcasting(call: Any) -> dict[str, Dims]:
    def dims(operand: Tensor) -> Dims:
        # Aligning an operand only adds dimensions of size 1, and those are never split.
        places = (dim for dim, size in enumerate(call.aligned_shape(operand)) if size != 1)
        return [None if size == 1 else next(places) for size in operand.shape]

    return {name: dims(operand) for name, operand in call.operands().items()}


@_rule("rms_norm", "layer_norm")
def _trailing_norm(call: Any) -> dict[str, Dims]:
    return {"x": _all_but(call.x, range(-len(call.normalized_shape), 0))}


@_rule("fused_add_rms_norm")
def _add_and_norm(call: Any) -> dict[str, Dims]:
    return dict.fromkeys(("x", "residual"), _all_but(call.x, [-1]))


@_rule("softmax")
def _softmax(call: Any) -> dict[str, Dims]:
    return {"x": _all_but(call.x, [call.dim])}


@_rule("mean")
def _mean(call: Any) -> dict[str, Dims]:
    dims = _all_but(call.x, call.dim or range(call.x.ndim))
    if call.keepdim:
        return {"x": dims}
    places = iter(range(call.x.ndim))
    return {"x": [None if dim is None else next(places) for dim in dims]}


@_rule("batch_norm")
def _batch_norm(call: Any) -> dict[str, Dims]:
    x = [dim if dim == 1 or not call.training else None for dim in range(call.x.ndim)]
    return {name: [1] for name in call.tensors()} | {"x": x}


@_rule("gather_rows", "c_embedding")
def _lookup(call: Any) -> dict[str, Dims]:
    (table_name, table), (index_name, index) = call.tensors().items()
    columns = range(index.ndim, index.ndim + table.ndim - 1)
    return {table_name: [None, *columns], index_name: range(index.ndim)}


@_rule("fused_get_rotary_embedding")
def _rotary_tables(call: Any) -> dict[str, Dims]:
    return {"position_ids": range(call.position_ids.ndim)}


@_rule("fused_rope")
def _rope(call: Any) -> dict[str, Dims]:
    layout, per_token = call.layout, call.cos is not None and call.cos.ndim == 3
    tokens = layout.index("t" if layout == "thd" else "s")

    def by_token(x: Tensor, rank: int) -> Dims:
        batch = layout.index("b") if rank == 2 and x.shape[0] != 1 else None
        return [batch, tokens][-rank:]

    # Positions that are implied by the index along the sequence would restart in each part.
    implied = call.position_ids is None and not per_token
    dims = dict.fromkeys("qkv", _all_but(call.q, [-1, tokens] if implied else [-1]))
    if call.position_ids is not None:
        dims["position_ids"] = by_token(call.position_ids, call.position_ids.ndim)
    if per_token:
        dims |= dict.fromkeys(("sin", "cos"), (*by_token(call.cos, 2), None))
    return dims


@_rule("remove_padding")
def _remove_padding(call: Any) -> dict[str, Dims]:
    return {"x": [None, None, *range(1, call.x.ndim - 1)]}


@_rule("restore_padding")
def _restore_padding(call: Any) -> dict[str, Dims]:
    return {"x": [None, *range(2, call.x.ndim + 1)]}


@_rule("rebuild_padding")
def _rebuild_padding(call: Any) -> dict[str, Dims]:
    return {"x": _all_but(call.x, [0])}


# The cache writes have no results, so any number will do to name the heads.
_HEADS = 0


@_rule("write_cache_kv")
def _write_cache_kv(call: Any) -> dict[str, Dims]:
    rows = [None, _HEADS, None, None]
    return {"k": rows, "v": rows, "cache_kv": [None, *rows]}


@_rule("write_paged_kv")
def _write_paged_kv(call: Any) -> dict[str, Dims]:
    rows, given = [None, _HEADS, None], call.tensors()
    per_head = [
        name for name in ("k_scales", "v_scales") if name in given and given[name].numel() > 1
    ]
    caches = dict.fromkeys(("k_cache", "v_cache"), (None, *rows))
    return {"k": rows, "v": rows, **caches, **dict.fromkeys(per_head, (_HEADS,))}
