"""NumPy arrays as arguments and results of every op."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from xfused.dispatch import Op
from xfused.dispatch.dispatcher import Adapter, Arguments

# The dtypes that NumPy gets from ml_dtypes cross as integers of the same size.
_CARRIERS = {
    "bfloat16": (torch.bfloat16, torch.int16, numpy.int16),
    "float8_e4m3fn": (torch.float8_e4m3fn, torch.uint8, numpy.uint8),
}
_CARRIED = {dtype: (name, carrier) for name, (dtype, carrier, _) in _CARRIERS.items()}
_ATTRIBUTES = frozenset({type(None), bool, int, float, str, tuple})


def _can_share(array: numpy.ndarray) -> bool:
    """Whether a tensor can describe this memory."""
    size = array.itemsize
    for step in array.strides:
        if step < 0 or step % size:
            return False
    return array.flags.aligned and array.dtype.isnative


def as_tensor(array: numpy.ndarray) -> Tensor:
    """A view of the array's memory if there can be one, and otherwise a copy."""
    if not _can_share(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    dtype, _, carrier = _CARRIERS.get(array.dtype.type.__name__, (None, None, None))
    if carrier is not None:
        array = array.view(carrier)
    if not array.flags.writeable:  # PyTorch would warn of writes; `_run` has ruled them out
        interface = array.__array_interface__
        interface["data"] = (interface["data"][0], False)
        array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    tensor = torch.from_numpy(array)
    return tensor if dtype is None else tensor.view(dtype)


def as_array(tensor: Tensor) -> numpy.ndarray:
    """A view of the tensor's memory."""
    if tensor.dtype not in _CARRIED:
        return tensor.numpy()
    name, carrier = _CARRIED[tensor.dtype]
    return tensor.view(carrier).numpy().view(_ml_dtype(name))


@functools.cache
def _ml_dtype(name: str) -> numpy.dtype:
    import ml_dtypes

    dtype: numpy.dtype = numpy.dtype(getattr(ml_dtypes, name))
    return dtype


def _converted(op: type[Op], name: str, array: numpy.ndarray) -> Tensor:
    if type(array).__name__ == "MaskedArray":
        raise TypeError(f"{op.name}: expected {name} to be a plain array, got a masked one")
    try:
        return as_tensor(array)
    except (TypeError, ZeroDivisionError):
        raise TypeError(
            f"{op.name}: expected {name} to have a dtype that PyTorch has, got {array.dtype}"
        ) from None


def _written(op: type[Op], args: Arguments, destinations: Arguments) -> list[numpy.ndarray]:
    names = [parameter.name for parameter in op.parameters]
    written = [(name, args[names.index(name)]) for name in op.mutates]
    written += [("the destination", each) for each in destinations]
    written = [(name, each) for name, each in written if isinstance(each, numpy.ndarray)]
    for name, array in written:
        if not array.flags.writeable:
            raise ValueError(f"{op.name}: expected {name} to be writable, got a read-only array")
    return [array for _, array in written]


def _run(op: type[Op], args: Arguments, destinations: Arguments) -> Any:
    written = _written(op, args, destinations) if op.mutates or destinations else ()
    gives_arrays = isinstance((destinations or args)[0], numpy.ndarray)
    tensors: dict[int, Tensor] = {}  # an array given twice becomes one tensor

    def convert(name: str, array: numpy.ndarray) -> Tensor:
        if id(array) not in tensors:
            tensors[id(array)] = _converted(op, name, array)
        return tensors[id(array)]

    converted = list(args)
    for at, value in enumerate(args):
        if type(value) in _ATTRIBUTES:
            continue
        name, kind, _ = op.parameters[at]
        if isinstance(value, numpy.ndarray):
            converted[at] = convert(name, value) if kind.schema == "Tensor" else value.tolist()
        elif gives_arrays and getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            raise TypeError(
                f"{op.name}: expected {name} not to require a gradient, which a NumPy result "
                "cannot carry, got a tensor that does"
            )
    if destinations:
        targets = [convert("out", x) if isinstance(x, numpy.ndarray) else x for x in destinations]
        result = op.call_into(tuple(targets), *converted)
    else:
        result = op.call(*converted)
    for array in written:
        if not _can_share(array):
            array[...] = as_array(tensors[id(array)])
    if destinations:
        return destinations[0] if isinstance(result, Tensor) else destinations
    if not gives_arrays:
        return result
    if isinstance(result, Tensor):
        return as_array(result)
    return None if result is None else tuple(map(as_array, result))


ADAPTER = Adapter(lambda kind: issubclass(kind, numpy.ndarray), _run)
