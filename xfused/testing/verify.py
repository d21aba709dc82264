"""Runs a sample and its reference, and compares values, side effects and gradients."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from xfused import policy, registry
from xfused.dtypes import as_dtype
from xfused.testing import cases_covering
from xfused.testing.case import Draw, OpCases, Sample, tensors_in
from xfused.testing.compare import assert_close, same_bits


def in_float64(sample: Sample) -> Sample:
    def widened(tensor: Tensor) -> Tensor:
        wide = torch.float64 if tensor.is_floating_point() and tensor.itemsize > 1 else None
        return tensor.detach().cpu().to(dtype=wide, copy=True)

    return sample.map(widened)


def check_values(
    cases: OpCases, sample: Sample, dtype: torch.dtype, function: Callable[..., Any] | None = None
) -> Any:
    """Calls `function`, by default the op's own, on the sample as it is. Returns the result."""
    before, exact = sample.map(lambda tensor: tensor.detach().cpu().clone()), in_float64(sample)
    result = (function or cases.function)(**sample.arguments)
    expected = cases.reference(**exact.arguments)
    device = tensors_in(sample.arguments)[0].device
    pairs = zip(tensors_in(result), tensors_in(expected), strict=True)
    for position, (actual, wanted) in enumerate(pairs):
        what = f"{cases.op} {sample.name}, result {position}"
        wanted_dtype = sample.result_dtype or dtype if wanted.is_floating_point() else wanted.dtype
        if (actual.dtype, actual.device) != (wanted_dtype, device):
            raise AssertionError(f"{what}: {actual.dtype} on {actual.device}")
        assert_close(what, actual, wanted, dtype, sample.condition, sample.term_size)

    for name, value in sample.arguments.items():
        versions = (value, before.arguments[name], exact.arguments[name])
        for now, then, wanted in zip(*map(tensors_in, versions), strict=True):
            what = f"{cases.op} {sample.name}, argument {name}"
            if name in cases.mutated:
                assert_close(what, now, wanted.double(), dtype, sample.condition, sample.term_size)
            elif not same_bits(now, then):
                raise AssertionError(f"{what}: the call changed it")
    return result


def differentiable_inputs(cases: OpCases, sample: Sample, skip: Collection[str]) -> list[str]:
    """The arguments that a gradient is owed to, less `skip`. None, for a call that writes."""
    given = {name: value for name, value in sample.arguments.items() if value is not None}
    if any(name in given and name not in cases.constants for name in cases.mutated):
        return []
    return [
        name
        for name, value in given.items()
        if isinstance(value, Tensor) and value.is_floating_point()
        if name not in skip and name not in cases.constants
    ]


def forward_for_backward(
    function: Callable[..., Any], sample: Sample, names: list[str]
) -> tuple[list[Tensor], list[Tensor]]:
    """The floating results, and the leaves that they came from."""
    leaves = {name: sample.arguments[name].detach().requires_grad_() for name in names}
    results = tensors_in(function(**(sample.arguments | leaves)))
    return [result for result in results if result.is_floating_point()], list(leaves.values())


def gradients(
    results: list[Tensor], leaves: list[Tensor], incoming: list[Tensor], **options: bool
) -> tuple[Tensor, ...]:
    live = [pair for pair in zip(results, incoming, strict=True) if pair[0].requires_grad]
    return torch.autograd.grad(
        [result for result, _ in live],
        leaves,
        [grad for _, grad in live],
        materialize_grads=True,
        **options,
    )


def check_gradients(
    cases: OpCases,
    sample: Sample,
    dtype: torch.dtype,
    names: list[str],
    function: Callable[..., Any] | None = None,
    arrange: Callable[[Tensor], Tensor] = lambda grad: grad,
) -> None:
    """`arrange` may lay out the incoming gradients in memory as it likes."""
    exact, exact_leaves = forward_for_backward(cases.reference, in_float64(sample), names)
    results, leaves = forward_for_backward(function or cases.function, sample, names)
    draw = Draw(dtype, seed=1)
    drawn = [draw(*result.shape, dtype=result.dtype) for result in results]
    incoming = [arrange(grad.to(leaves[0].device, copy=True)) for grad in drawn]
    actual = gradients(results, leaves, incoming)
    expected = gradients(exact, exact_leaves, [grad.double() for grad in drawn])
    for name, leaf, got, wanted in zip(names, leaves, actual, expected, strict=True):
        what = f"{cases.op} {sample.name}, gradient of {name}"
        if got.dtype != leaf.dtype:
            raise AssertionError(f"{what}: {got.dtype}")
        assert_close(what, got, wanted, dtype, sample.condition, sample.term_size)
    if not all(map(same_bits, incoming, drawn)):
        raise AssertionError(f"{cases.op} {sample.name}: an incoming gradient was changed")


def _through_backward(cases: OpCases, cell: registry.Cell) -> AbstractContextManager[None]:
    """Makes autograd call the op's own `backward`, even where it could see through the forward."""
    dtype = as_dtype(cell.dtype)
    if cell.op == cases.op:
        return nullcontext()
    kernel = registry.select(cases.op, cell.device, dtype).kernel
    if kernel is not None and not kernel.differentiable:
        return nullcontext()
    opaque = registry.Kernel("plugin", run=lambda call: call.decompose())
    return registry.replaced_kernel(cases.op, cell.device, dtype, opaque)


def verify_cell(cell: registry.Cell) -> None:
    """Raises AssertionError if the cell gives a wrong result, or if no sample reaches it."""
    cases, dtype = cases_covering(cell.op), as_dtype(cell.dtype)
    if cases is None:
        raise AssertionError(f"{cell.op} has no test cases")
    routed: list[registry.Cell] = []
    with _through_backward(cases, cell), policy.scoped(observer=routed.append):
        for drawn in cases.samples(Draw(dtype)):
            sample = drawn.to(cell.device)
            if cell.op == cases.op:
                check_values(cases, sample, dtype)
            elif names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
                check_gradients(cases, sample, dtype, names)
    if cell not in routed:
        raise AssertionError(f"no sample of {cases.op} reaches this kernel")
