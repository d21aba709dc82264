"""Decompositions for `ExportedProgram.run_decompositions`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from xfused.dispatch import Op
from xfused.dispatch.parameters import coerce
from xfused.ops.batch_norm import BatchNorm
from xfused.ops.gated import Silu
from xfused.ops.norm import LayerNorm, RmsNorm, rms_eps
from xfused.ops.normalisation import inverse_rms, widened
from xfused.ops.reductions import Mean, Sqrt
from xfused.ops.softmax import Softmax

aten = torch.ops.aten


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """Rules that rewrite ops as primitives: `program.run_decompositions(decomposition_table())`.

    They cover PyTorch's silu, sqrt, mean, softmax, layer_norm, rms_norm and batch_norm, and every
    xfused op that writes to none of its arguments. Each call returns a new dict.
    """
    table: dict[Any, Callable[..., Any]] = {
        aten.silu.default: _silu,
        aten.sqrt.default: _sqrt,
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.softmax.int: _softmax,
        aten._softmax.default: _softmax_half_to_float,
        aten.layer_norm.default: _layer_norm,
        aten.native_layer_norm.default: _native_layer_norm,
        aten.rms_norm.default: _rms_norm,
        aten._fused_rms_norm.default: _fused_rms_norm,
        # Export turns every batch_norm, xfused's too, into one of these, which write nothing.
        aten._native_batch_norm_legit_functional.default: _batch_norm_functional,
        aten._native_batch_norm_legit_no_training.default: _batch_norm_no_training,
        aten._native_batch_norm_legit.no_stats: _batch_norm_no_stats,
    }
    for op in _named_ops(Op):
        if not op.mutates:
            overloads = getattr(torch.ops.xfused, op.name)
            table[overloads.default] = table[overloads.kernel] = functools.partial(_own, op)
    return table


def _named_ops(base: type[Op]) -> Iterator[type[Op]]:
    for op in base.__subclasses__():
        if "name" in vars(op):
            yield op
        yield from _named_ops(op)


def _own(op: type[Op], *args: Any) -> Any:
    call = op(*coerce(op.name, op.parameters, args))
    # The graph may go on to take views that only the kernel's layout allows.
    layouts = iter(pytree.tree_leaves(call.allocate()))
    return pytree.tree_map(
        lambda out: out.contiguous() if next(layouts).is_contiguous() else out, call.decompose()
    )


def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid() if x.is_complex() else Silu(x).decompose()


def _sqrt(x: Tensor) -> Tensor:
    return x.pow(0.5) if x.is_complex() else Sqrt(x).decompose()


def _mean(
    x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return Mean(x.to(dtype or x.dtype), tuple(dim or ()), keepdim).decompose()


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return Softmax(x, dim, dtype).decompose()


def _softmax_half_to_float(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax(x, dim, torch.float32 if half_to_float else None)


def _native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    out, mean, scale = LayerNorm(x, tuple(shape), weight, bias, eps).with_statistics()
    return out, *(_as_saved(each, x, weight, bias) for each in (mean, scale))


def _as_saved(statistic: Tensor, x: Tensor, *parameters: Tensor | None) -> Tensor:
    """On CPU, PyTorch gives statistics in x's dtype unless a parameter is wider."""
    mixed = any(each is not None and each.dtype != x.dtype for each in parameters)
    return statistic.to(x.dtype) if x.is_cpu and not mixed else statistic


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return LayerNorm(x, tuple(shape), weight, bias, eps).decompose()


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return RmsNorm(x, tuple(shape), weight, eps, 0.0).decompose()


def _fused_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    scale = inverse_rms(widened(x), range(-len(shape), 0), rms_eps(eps, x.dtype))
    return _rms_norm(x, shape, weight, eps), scale


def _batch_norm_functional(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    call = BatchNorm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    out, mean, variance = call.with_statistics()
    saved = [_as_saved(each, x, weight, running_mean) for each in (mean, (variance + eps).rsqrt())]
    updated = [value for _, value in call.updates(mean, variance)]
    return out, *saved, *(updated or (running_mean, running_var))


def _batch_norm_no_training(*args: Any) -> tuple[Any, ...]:
    x, weight, bias, mean, variance, momentum, eps = args
    return _batch_norm_functional(x, weight, bias, mean, variance, False, momentum, eps)[:3]


def _batch_norm_no_stats(*args: Any) -> tuple[Any, ...]:
    x, weight, bias, training, momentum, eps = args
    return _batch_norm_functional(x, weight, bias, None, None, training, momentum, eps)[:3]
