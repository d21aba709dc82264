"""Kernel, decomposition and float64 reference agree on any valid call."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import note
from torch.utils import _pytree as pytree

import xfused
from tests.fuzz.guards import guarded_outputs
from tests.fuzz.settings import each_op, fuzzed, pick_call
from tests.layouts import gaps_are_intact
from tests.params import kernel_forced
from xfused.testing import all_cases
from xfused.testing.case import Sample
from xfused.testing.verify import check_gradients, check_values, differentiable_inputs

# A result of one or two elements may be a small difference of terms that are not small. Terms here
# are products of a few standard normal numbers, or angles of up to 80 radians.
TERM_SIZE = 32


def laid_out(pick, cases, arguments, device, special):
    changed = {}
    for name, value in arguments.items():

        def arrange(tensor, name=name):
            readable = name not in cases.mutated and tensor.is_floating_point()
            # PyTorch's CPU batch_norm folds the weight into the mean, making inf - inf of an inf.
            spoilt = special and readable and (cases.op, name) != ("batch_norm", "weight")
            values = pick.with_special_values(tensor) if spoilt and pick.flag() else tensor
            return pick.layout(values.to(device), may_expand=readable)

        changed[name] = pytree.tree_map_only(torch.Tensor, arrange, value)
    note(repr(changed))
    promoted = torch.float32 if cases.op == "sqrt" and not pick.dtype.is_floating_point else None
    return Sample("fuzzed", term_size=TERM_SIZE, result_dtype=promoted, **changed)


@pytest.mark.only_on(
    "cpu", "cpu-avx2", "cpu-baseline", "cuda", "cuda-emulated", "sanitized", "qemu"
)
@each_op
@fuzzed
def test_valid_call(any_target, op, data):
    cases, device = all_cases()[op], any_target.device
    pick, arguments = pick_call(op, data)
    special = pick.rarely()
    sample = laid_out(pick, cases, arguments, device, special)
    # Gradients at a NaN or an infinity depend on the order of the arithmetic, in PyTorch too.
    names = [] if special else differentiable_inputs(cases, sample, cases.decomposed_gradients)
    names = [name for name in names if not pick.rarely()]

    def check(sample):
        if names:
            check_gradients(cases, sample, pick.dtype, names, arrange=pick.layout)
        check_values(cases, sample, pick.dtype)

    if any_target.name in ("cpu", "cuda"):
        with xfused.disable_kernels():
            check(sample.to(device))
    guards = nullcontext() if any_target.group == "sanitized" else guarded_outputs()
    with guards, kernel_forced(op, device, pick.dtype):
        check(sample)
    written = (sample.arguments.get(name) for name in cases.mutated)
    assert all(gaps_are_intact(tensor) for tensor in written if tensor is not None)
