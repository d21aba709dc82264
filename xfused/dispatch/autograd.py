"""Joins a kernel's result to the autograd graph, through the op's `save` and `backward`.

A small backward pass spends most of its time here. So a route works out once where the saved values
come from, and later calls only pick them.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from xfused.dispatch.op import Op

Runner = Callable[[tuple[Any, ...]], Any]
Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def picker(positions: Sequence[int]) -> Picker:
    """Picks these items of a tuple. On its own, `itemgetter` gives no tuple of one or none."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Saving(NamedTuple):
    """The first two pick from the arguments, then the outputs, then tensors that `save` made."""

    tensors: Picker
    constant_outputs: Picker
    constants: tuple[Any, ...]
    restore: Picker  # what `save` gave, from the constants followed by the tensors


class _Route:
    def __init__(self, op: type["Op"], compute: Runner, needed: frozenset[str]) -> None:
        self.op, self.compute, self.needed = op, compute, needed
        self.names = [each.name for each in op.parameters if each.name in needed]
        self.saving: _Saving | None = None

    def plan_saving(self, pool: tuple[Any, ...], result: Any) -> tuple[_Saving, tuple[Any, ...]]:
        """Also gives the pool that it picks from."""
        call = self.op(*pool[: len(self.op.parameters)])
        saved = call.save(result)
        tensors = [value for value in saved if isinstance(value, Tensor)]
        given = [id(value) for value in pool if isinstance(value, Tensor)]
        made = tuple(tensor for tensor in tensors if id(tensor) not in given)
        places = {id(value): at for at, value in enumerate(pool + made)}
        after_constants = iter(range(len(saved), 2 * len(saved)))
        saving = _Saving(
            picker([places[id(tensor)] for tensor in tensors]),
            picker([places[id(each)] for each in call.constant_outputs(result, self.needed)]),
            tuple(None if isinstance(value, Tensor) else value for value in saved),
            picker(
                [
                    next(after_constants) if isinstance(value, Tensor) else at
                    for at, value in enumerate(saved)
                ]
            ),
        )
        if not made and len(set(given)) == len(given):  # a tensor given twice has no one place
            self.saving = saving
        return saving, pool + made


def _forward(ctx: Any, route: _Route, args: tuple[Any, ...], *_: Tensor) -> Any:
    result = route.compute(args)
    if type(result) is list:
        result = tuple(result)
    saving, pool = route.saving, args + (result if type(result) is tuple else (result,))
    if saving is None:
        saving, pool = route.plan_saving(pool, result)
    ctx.notes = route, saving
    ctx.save_for_backward(*saving.tensors(pool))
    ctx.set_materialize_grads(False)
    if constant := saving.constant_outputs(pool):
        ctx.mark_non_differentiable(*constant)
    return result


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    route, saving = ctx.notes
    for grad in grads:
        if grad is None or grad.is_sparse:
            if all(each is None for each in grads):
                return (None,) * (2 + len(route.names))
            grads = tuple(None if each is None else each.to_dense() for each in grads)
            break
    saved = saving.restore(saving.constants + ctx.saved_tensors)
    gradients = route.op.backward(route.needed, grads, *saved)
    return (None, None, *map(gradients.__getitem__, route.names))


@functools.cache
def _apply_for(name: str) -> Callable[..., Any]:
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    function = type(name, (torch.autograd.Function,), methods)
    # Function.apply only adds handling for torch.func, whose calls never come this way.
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[arg-type, misc]
    return apply


def with_gradients(op: type["Op"], compute: Runner, needed: frozenset[str]) -> Runner:
    apply, route = _apply_for(op.__name__), _Route(op, compute, needed)
    inputs = picker([at for at, each in enumerate(op.parameters) if each.name in needed])
    return lambda args: apply(route, args, *inputs(args))
