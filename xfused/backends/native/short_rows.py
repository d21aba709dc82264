"""Short rows waste most of a kernel's lanes. Where only a broadcast operand keeps the rows of an
elementwise op short, writing out a little of it makes them long."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xfused.backends.native.plan import Recorder

SHORT_ROW, LONG_ROW = 128, 2048  # in elements

Views = Sequence[Tensor | None]
Writer = Callable[[Recorder, Tensor, Tensor], object]  # copies the second tensor to the first


def repeats_to_lengthen(views: Views, dtype: torch.dtype, sums: Tensor | None = None) -> int:
    """How many steps along the first dimension make a long row; 0 if that is no gain."""
    present = [view for view in views if view is not None]
    first = present[0]
    if first.shape[-1] >= SHORT_ROW or (sums is not None and sums.stride(0) != 0):
        return 0
    repeats = math.ceil(LONG_ROW / first[0].numel())
    folds = all(v.is_contiguous() or (v.stride(0) == 0 and v.dtype == dtype) for v in present)
    return repeats if folds and len(first) >= 8 * repeats else 0


def lengthened(
    recorder: Recorder, views: Views, repeats: int, write: Writer
) -> list[list[Tensor | None]]:
    """The views as [rows, repeats, ...], and then any that are left over as [1, rest, ...]."""
    patterns = {}
    for at, view in enumerate(views):
        if view is not None and view.stride(0) == 0:
            patterns[at] = recorder.scratch((repeats, *view.shape[1:]), view.dtype)
            write(recorder, patterns[at], view[:repeats])
    length, *inner = next(view.shape for view in views if view is not None)

    def part(start: int, count: int, size: int) -> list[Tensor | None]:
        shape, rows = (count, size, *inner), slice(start, start + count * size)

        def piece(at: int, view: Tensor) -> Tensor:
            return patterns[at][:size].expand(shape) if at in patterns else view[rows].view(shape)

        return [None if view is None else piece(at, view) for at, view in enumerate(views)]

    whole, rest = divmod(length, repeats)
    return [part(0, whole, repeats), *([part(whole * repeats, 1, rest)] if rest else [])]
