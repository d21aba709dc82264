"""Each op's largest error against float64, beside PyTorch's own on the same inputs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xfused.testing.case import Draw, OpCases, Sample, tensors_in
from xfused.testing.verify import (
    differentiable_inputs,
    forward_for_backward,
    gradients,
    in_float64,
)

FINAL_ROUNDING = 0.5


class Errors(NamedTuple):
    """In epsilons of the dtype, relative to the larger of the exact value and the tensor's RMS."""

    ours: float
    pytorch: float  # the most accurate of the eager peers

    @property
    def is_no_worse(self) -> bool:
        return self.ours <= self.pytorch + FINAL_ROUNDING


def _results(
    cases: OpCases,
    function: Callable[..., Any],
    sample: Sample,
    names: list[str],
    dtype: torch.dtype,
) -> list[Tensor]:
    if not names:
        result = function(**sample.arguments)
        written = [sample.arguments.get(name) for name in cases.mutated]
        return [x for x in tensors_in([result, written]) if x.is_floating_point()]
    results, leaves = forward_for_backward(function, sample, names)
    draw = Draw(dtype, seed=1)
    return list(gradients(results, leaves, [draw(*y.shape).to(y) for y in results]))


def _error(results: list[Tensor], exact: list[Tensor]) -> float:
    def each(actual: Tensor, expected: Tensor) -> float:
        expected = expected.detach()
        size = expected.abs().clamp(min=expected.square().mean().sqrt().clamp(min=1e-300))
        size = size.clamp(min=torch.finfo(actual.dtype).smallest_normal)
        relative = (actual.detach().cpu().double() - expected).abs() / size
        return float(relative.max()) / torch.finfo(actual.dtype).eps

    return max(map(each, results, exact), default=0.0)


def _per_workload(
    cases: OpCases, device: str, dtype: torch.dtype, tokens: int, backward: bool
) -> Iterator[Errors]:
    for workload in cases.workloads(Draw(dtype), tokens):
        sample = workload.sample
        names = differentiable_inputs(cases, sample, cases.decomposed_gradients) if backward else []
        if backward and not names:
            continue
        exact = _results(cases, cases.reference, in_float64(sample), names, dtype)
        ours, *peers = (
            _error(_results(cases, function, sample.to(device), names, dtype), exact)
            for function in (cases.function, *workload.peers.values())
        )
        yield Errors(ours, min(peers))


def largest_errors(
    cases: OpCases, device: str, dtype: torch.dtype, tokens: int, backward: bool
) -> Errors | None:
    """Over the op's workloads. None for the backward pass of an op that has none."""
    errors = list(_per_workload(cases, device, dtype, tokens, backward))
    return Errors(*map(max, zip(*errors, strict=True))) if errors else None
