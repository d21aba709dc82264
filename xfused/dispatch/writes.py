"""Checks on tensors that a call writes to: `out=`, `inplace=True` and caches."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from xfused.dispatch.autograd import Runner
from xfused.dispatch.watchers import has_address
from xfused.dtypes import dtype_name

if TYPE_CHECKING:
    from xfused.dispatch.op import Op

DESTINATION = "the destination"


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result or ())


def _addresses(tensor: Tensor) -> Any:
    """An array over the tensor's addresses, for NumPy's exact overlap test. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    if not has_address(tensor):
        return any(
            size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    # Two elements at one address differ first in some dimension, and can be shifted to 0 there.
    array = _addresses(tensor)
    while array.ndim:
        if numpy.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _overlap(a: Tensor, b: Tensor) -> bool:
    if not (has_address(a) and has_address(b)):
        return a is b
    return bool(numpy.shares_memory(_addresses(a), _addresses(b)))


def coincide(a: Tensor, b: Tensor) -> bool:
    """Whether every element of `a` is at the address of the same element of `b`."""
    if a is b or not (has_address(a) and has_address(b)):
        return a is b
    same_start = (a.data_ptr(), a.element_size(), a.shape) == (
        b.data_ptr(),
        b.element_size(),
        b.shape,
    )
    dims = zip(a.shape, a.stride(), b.stride(), strict=False)
    return same_start and all(size == 1 or left == right for size, left, right in dims)


def require_writable(op: str, name: str, tensor: Tensor) -> None:
    root = tensor if tensor._base is None else tensor._base
    if root.requires_grad and root.is_leaf and torch.is_grad_enabled():
        got = "a leaf that requires a gradient"
    elif tensor.is_inference() and not torch.is_inference_mode_enabled():
        got = "an inference tensor, outside inference mode"
    else:
        return
    raise ValueError(f"{op}: expected {name} to be writable, got {got}")


def written_positions(call: "Op", destinations: tuple[Tensor, ...]) -> dict[int, str]:
    """Where the written tensors are, among the arguments followed by the destinations."""
    names = [parameter.name for parameter in call.parameters]
    written = {names.index(name): name for name in call.mutates if getattr(call, name) is not None}
    return written | {len(names) + at: DESTINATION for at in range(len(destinations))}


def guarding_writes(call: "Op", destinations: tuple[Tensor, ...], run: Runner) -> Runner:
    """A signature says that a tensor needs a gradient, but not whether it is a leaf."""
    op, given = call.name, call.arguments() + destinations
    positions = written_positions(call, destinations).items()
    written = [(at, name) for at, name in positions if given[at].requires_grad]

    def guarded(args: tuple[Any, ...]) -> Any:
        for position, name in written:
            require_writable(op, name, args[position])
        return run(args)

    return guarded if written else run


def check_writes(call: "Op", destinations: tuple[Tensor, ...]) -> None:
    """Refuses a write whose result would be undefined, or would break autograd."""
    inputs = call.tensors()
    written = [(name, inputs.pop(name), False) for name in call.mutates if name in inputs]
    written += [(DESTINATION, tensor, True) for tensor in destinations]
    for position, (name, tensor, may_coincide) in enumerate(written):
        require_writable(call.name, name, tensor)
        if tensor.numel() == 0:
            continue
        if _overlaps_itself(tensor):
            layout = f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"
            raise call.invalid(f"{name} not to overlap itself", layout)
        others = [(other_name, other) for other_name, other, _ in written[:position]]
        others += [
            (other_name, other)
            for other_name, other in inputs.items()
            if not (may_coincide and other_name in call.overwritable and coincide(tensor, other))
        ]
        for other_name, other in others:
            if other.numel() != 0 and _overlap(tensor, other):
                raise call.invalid(f"{name} not to overlap {other_name}", "shared memory")


def check_destinations(call: "Op", destinations: tuple[Any, ...], results: Any) -> None:
    def describe(tensor: Any) -> str:
        return f"{dtype_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device}"

    for destination, result in zip(destinations, as_tuple(results), strict=True):
        if destination.dtype != result.dtype:
            raise call.invalid(f"out to be {describe(result)}", describe(destination), TypeError)
        if destination.shape != result.shape or destination.device != result.device:
            raise call.invalid(f"out to be {describe(result)}", describe(destination))
