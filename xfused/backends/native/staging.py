"""Plans the launches around a row kernel: copies that make rows adjacent, and sums of partials."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder
from xfused.dtypes import compute_dtype

LARGEST_UNCUT, PIECES = 1 << 16, 8


def has_adjacent_rows(tensor: Tensor, dims: int) -> bool:
    """For a tensor that is not empty."""
    return tensor[(0,) * (tensor.ndim - dims)].is_contiguous()


def copy(recorder: Recorder, out: Tensor, source: Tensor) -> Tensor:
    recorder.launch("stage", out.dtype, as_rows([out, source]))
    return out


class Staging:
    """Yields (outputs, inputs) with adjacent elements in the inputs' last `dims` dimensions.

    An input that needs a copy borrows an output while one is free: the kernel must work in place.
    The others need scratch memory, which stays small because the call is then cut into pieces.
    Launch on each piece before taking the next.
    """

    def __init__(
        self,
        recorder: Recorder,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor | None],
        dims: int,
        *,
        along: int | None = None,  # the dimension to cut; by default the longest outer one
        most: int = PIECES,
        borrow: bool = True,
    ) -> None:
        self.recorder, self.outputs, self.inputs = recorder, outputs, inputs
        self.borrowed: dict[int, int] = {}  # an input's position, to an output's
        self.spilled: list[int] = []
        for at, x in enumerate(inputs):
            if x is None or has_adjacent_rows(x, dims):
                continue
            free = len(self.borrowed)
            if borrow and free < len(outputs) and outputs[free].dtype == x.dtype:
                self.borrowed[at] = free
            else:
                self.spilled.append(at)
        first, self.along, self.count = outputs[0], 0, 1
        if self.spilled and first.ndim > dims and first.numel() > LARGEST_UNCUT:
            self.along = max(range(first.ndim - dims), key=first.size) if along is None else along
            self.count = min(most, first.shape[self.along])

    def pieces(self, tensor: Tensor) -> Sequence[Tensor]:
        """The first is the largest."""
        return tensor.tensor_split(self.count, self.along) if self.count > 1 else [tensor]

    def __iter__(self) -> Iterator[tuple[list[Tensor], list[Tensor | None]]]:
        rooms: dict[int, Tensor] = {}
        for piece in range(self.count):
            outputs = [self.pieces(output)[piece] for output in self.outputs]
            inputs = [None if x is None else self.pieces(x)[piece] for x in self.inputs]
            for at, x in enumerate(inputs):
                if x is not None and at in self.borrowed:
                    inputs[at] = copy(self.recorder, outputs[self.borrowed[at]], x)
                elif x is not None and at in self.spilled:
                    if at not in rooms:
                        rooms[at] = self.recorder.scratch([x.numel()], x.dtype)
                    inputs[at] = copy(self.recorder, rooms[at][: x.numel()].view(x.shape), x)
            yield outputs, inputs


def turned_into(
    recorder: Recorder, outputs: Sequence[Tensor | None], inputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """`inputs`, with transposed ones copied to the outputs. The kernel must work in place."""
    free = [
        out for out in outputs if out is not None and out.stride(-1) == 1 and recorder.owns(out)
    ]
    turned = list(inputs)
    for at, x in enumerate(inputs):
        is_transposed = x is not None and x.ndim > 1 and x.stride(-1) > x.stride(-2) == 1
        if x is not None and is_transposed and free and free[0].dtype == x.dtype:
            turned[at] = copy(recorder, free.pop(0), x)
    return turned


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
