"""Chooses what torch.compile gets: a kernel, which it must call as it is, or the decomposition."""

import math
from typing import TYPE_CHECKING

import torch
from torch._guards import CompileContext

from xfused.dispatch.watchers import is_being_recorded
from xfused.dtypes import FLOATS

if TYPE_CHECKING:
    from xfused.dispatch.op import Op


def _size_seen(size: int | torch.SymInt) -> int:
    """A dynamic size's value in the call being compiled. Comparing it would add a guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def is_better_inlined(call: "Op") -> bool:
    tensors = call.tensors().values()
    if CompileContext.try_get() is None or not is_being_recorded(tensors):
        return False
    # Only kernels check indices and integer divisors, and write in place.
    if call.mutates or any(tensor.dtype not in FLOATS for tensor in tensors):
        return False
    largest = max(math.prod(map(_size_seen, tensor.shape)) for tensor in tensors)
    limit = call.inline_below()
    # On a GPU, a launch that the compiler can fuse away is worth more than a faster launch.
    return largest < limit if call.main.is_cpu else limit > 0
