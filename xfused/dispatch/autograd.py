"""Joins a kernel's result to the autograd graph, through the op's `save` and `backward`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from xfused.dispatch.op import Op

Runner = Callable[[tuple[Any, ...]], Any]


@functools.cache
def _apply_for(op: type["Op"]) -> Callable[..., Any]:
    names = [parameter.name for parameter in op.parameters]

    def forward(ctx: Any, compute: Runner, needed: frozenset[str], *args: Any) -> Any:
        result = compute(args)
        call = op(*args)
        saved = call.save(result)
        ctx.needed = needed
        ctx.constants = [None if isinstance(value, Tensor) else value for value in saved]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*call.constant_outputs(result, needed))
        return tuple(result) if isinstance(result, list) else result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(names))
        dense = [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads]
        pairs = zip(ctx.constants, ctx.saved_tensors, strict=True)
        saved = [constant if tensor is None else tensor for constant, tensor in pairs]
        gradients = op.backward(ctx.needed, dense, *saved)
        return (None, None, *[gradients[name] if name in ctx.needed else None for name in names])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(op.__name__, (torch.autograd.Function,), methods)
    # Function.apply only adds handling for torch.func, whose calls never come this way.
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[arg-type, misc]
    return apply


def with_gradients(op: type["Op"], compute: Runner, needed: frozenset[str]) -> Runner:
    apply = _apply_for(op)  # type: ignore[arg-type]
    return lambda args: apply(compute, needed, *args)
