"""Checks that several ops make."""

import math

import torch
from torch import Tensor

from xfused.dispatch import Op
from xfused.dispatch.watchers import has_host_values
from xfused.dtypes import dtype_name


def require_same_dtype(call: Op, *names: str) -> None:
    """The named tensors, where present, have the main tensor's dtype."""
    for name in names:
        tensor = getattr(call, name)
        if tensor is not None and tensor.dtype != call.main.dtype:
            expected = f"{name} to be {dtype_name(call.main.dtype)}, like {call.parameters[0].name}"
            raise call.invalid(expected, dtype_name(tensor.dtype), TypeError)


def require_positive(call: Op, name: str) -> None:
    value = getattr(call, name)
    if not 0 < value < math.inf:
        raise call.invalid(f"{name} to be positive and finite", value)


def require_in_range(call: Op, name: str, index: Tensor, size: int) -> None:
    """For decompositions: raises as the CPU kernels do, wherever that needs no sync."""
    if has_host_values(index):
        outside = index[(index < 0) | (index >= size)]
        if outside.numel():
            raise call.invalid(f"{name} in [0, {size})", int(outside[0]), IndexError)


def without_negatives(index: Tensor, size: int) -> Tensor:
    """Sends negative indices past the end, since compiled indexing would wrap them round."""
    return torch.where(index < 0, size, index)


def as_write_index(index: Tensor) -> Tensor:
    """XLA aborts on a write through an unevenly sharded int64 index. It only reads 32 bits."""
    return index.int() if index.device.type == "xla" else index
