"""Spoil one argument of a valid call: it is refused clearly and changes nothing, or is still right.

The calls that reach `torch.ops.xfused`, backward ones included, are spoilt too.
"""

import pytest
import torch
from hypothesis import assume, note
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import xfused
from tests.fuzz.settings import each_op, fuzzed, pick_call
from tests.params import native_when_watched
from xfused import registry
from xfused.testing import all_cases
from xfused.testing.case import Sample, tensors_in
from xfused.testing.compare import same_bits
from xfused.testing.verify import differentiable_inputs, forward_for_backward, gradients

pytestmark = pytest.mark.only_on("cpu", "cuda-emulated", "sanitized-avx2", "sanitized-cuda")

CLEAR_ERRORS = (TypeError, ValueError, IndexError, ZeroDivisionError)
DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
)


def spoilt_tensor(pick, tensor):
    way = pick.integer(0, 4)
    if way == 0:
        return tensor.to(pick.one_of(*DTYPES))
    if way == 1 and not tensor.is_floating_point() and tensor.numel():
        values = tensor.flatten().long().clone()
        values[pick.integer(0, len(values) - 1)] = pick.one_of(
            -1, -9, 1000, 2**31 - 1, 2**32 + 1, 2**63 - 1
        )
        return values.view(tensor.shape).to(tensor.dtype)
    shape, dim = list(tensor.shape), pick.integer(0, tensor.ndim)
    shape[dim : dim + 1] = pick.one_of(
        *([size + by] for size in shape[dim : dim + 1] for by in (1, -min(size, 1), size)),
        [],
        [1],
        [0],
        [1, 2],
    )
    return torch.ones(shape, dtype=tensor.dtype)


def spoilt(pick, value, any_type):
    if any_type and pick.rarely():
        return pick.one_of(None, "text", 1.5, -3, [], {}, torch.ones(2))
    if isinstance(value, torch.Tensor):
        return spoilt_tensor(pick, value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return pick.one_of(value + 1, value - 1, 2 * value, 0, -7)
    if isinstance(value, float):
        return pick.one_of(0.0, -1.0, float("nan"))
    return value + "x" if isinstance(value, str) else value


def outcome(function, arguments):
    """The error's text, or the results followed by the arguments."""
    given = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
    try:
        return tensors_in([function(given), given])
    except CLEAR_ERRORS as error:
        assert str(error).partition(": expected ")[0] in registry.ops, error
        assert all(map(same_bits, tensors_in(given), tensors_in(arguments)))
        # Of several indices out of range, any may be the one that is reported.
        return "IndexError" if isinstance(error, IndexError) else str(error)


def check_spoilt(pick, target, function, arguments, any_type):
    leaves, structure = pytree.tree_flatten(arguments)
    at = pick.integer(0, len(leaves) - 1)
    leaves[at] = spoilt(pick, leaves[at], any_type)
    arguments = pytree.tree_unflatten(leaves, structure)
    note(repr(arguments))
    with xfused.disable_kernels():
        expected = outcome(function, arguments)
    try:
        actual = outcome(function, arguments)
    except RuntimeError as error:  # CUDA cannot check values before it starts
        assert (
            "cuda" in target.name
            and "device-side assert" in str(error)
            and isinstance(expected, str)
        )
        return
    if isinstance(expected, str) and "cuda" in target.name and not isinstance(actual, str):
        assert "zero" in expected, expected  # an integer division, which a GPU lets pass
    elif isinstance(expected, str) or isinstance(actual, str):
        assert actual == expected
    else:
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]


@each_op
@fuzzed
def test_public_function(any_target, op, data):
    pick, arguments = pick_call(op, data)
    check_spoilt(pick, any_target, lambda given: all_cases()[op].function(**given), arguments, True)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "xfused":
            self.calls.append((function.overloadpacket, list(args)))
        return function(*args, **(kwargs or {}))


@each_op
@fuzzed
def test_registered_op(any_target, op, data):
    cases = all_cases()[op]
    pick, arguments = pick_call(op, data)
    if registry.select(op, "cpu", pick.dtype).kind != "native":
        pytest.skip("no kernel of ours takes pointers here")
    sample = Sample("fuzzed", **arguments)
    with native_when_watched(), KernelCalls() as seen:
        if names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
            results, leaves = forward_for_backward(cases.function, sample, names)
            gradients(results, leaves, [result.detach() for result in results])
        else:
            cases.function(**arguments)
    assume(seen.calls)
    packet, args = pick.one_of(*seen.calls)
    overload = pick.one_of(packet.default, packet.kernel)
    note(str(overload))
    check_spoilt(pick, any_target, lambda given: overload(*given), args, False)
