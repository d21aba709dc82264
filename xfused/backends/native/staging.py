"""Plans the launches around a row kernel: copies that make rows adjacent, and sums of partials."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder
from xfused.dtypes import compute_dtype


def has_adjacent_rows(tensor: Tensor, dims: int) -> bool:
    """For a tensor that is not empty."""
    return tensor[(0,) * (tensor.ndim - dims)].is_contiguous()


def copy(recorder: Recorder, out: Tensor, source: Tensor) -> Tensor:
    recorder.launch("stage", out.dtype, as_rows([out, source]))
    return out


def adjacent_rows(
    recorder: Recorder, outputs: Sequence[Tensor], inputs: Sequence[Tensor | None], dims: int
) -> list[Tensor | None]:
    """The inputs, with adjacent elements in their last `dims` dimensions.

    One that needs a copy borrows an output while any is free, so the kernel must work in place.
    """
    free = list(outputs)

    def adjacent(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or has_adjacent_rows(tensor, dims):
            return tensor
        if free and free[0].dtype == tensor.dtype:
            return copy(recorder, free.pop(0), tensor)
        return copy(recorder, recorder.scratch(tensor.shape, tensor.dtype), tensor)

    return [adjacent(tensor) for tensor in inputs]


def flat_parameter(recorder: Recorder, tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A weight as one row of adjacent elements, in `dtype` or in its working type."""
    if tensor is None:
        return None
    working = compute_dtype(dtype)
    if not tensor.is_contiguous() or tensor.dtype not in (dtype, working):
        tensor = copy(recorder, recorder.scratch(tensor.shape, working), tensor)
    return tensor.view(-1)


def sum_partials(recorder: Recorder, out: Tensor, partials: Tensor) -> None:
    """Sums the rows of `partials` as a tree, whose form depends on their number alone."""
    run = 1024 if recorder.library.is_cuda else 32
    row = out.view(1, -1)
    while partials is not row:
        rows = -(-len(partials) // run) or 1
        if rows == 1 and compute_dtype(out.dtype) == partials.dtype:
            sums = row
        else:
            sums = recorder.scratch((rows, out.numel()), partials.dtype)
        recorder.launch("sum_runs", sums.dtype, [sums, partials], run)
        partials = copy(recorder, row, sums) if rows == 1 and sums is not row else sums
