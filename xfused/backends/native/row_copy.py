"""Plans launches of the strided row copy in row_copy.h."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder

KERNEL = "copy_rows"


class RowMap(enum.IntEnum):
    """Which tokens go where; see row_maps.h."""

    GATHER = 0
    PACK = 1
    UNPACK = 2
    LAST_TOKEN = 3
    LAST_TOKEN_GRAD = 4
    APPEND = 5
    SLOTS = 6


class Part(NamedTuple):
    """Two dimensions place a token in each tensor. The others, the token itself, are the same."""

    target: Tensor
    source: Tensor
    scale: float = 1.0  # for a float8 target
    head_scales: Tensor | None = None  # in place of `scale`


def launch_copy(
    recorder: Recorder,
    row_map: RowMap,
    indices: Sequence[Tensor | None],
    sizes: Sequence[int],
    parts: Sequence[Part],
) -> None:
    """`indices` and `sizes` are what the map's constructor reads."""
    filled = [part for part in parts if part.target.numel()]
    tensors: list[Tensor | None] = [*indices]
    scalars: list[float] = [int(row_map), *sizes, len(filled)]
    for target, source, scale, head_scales in filled:
        # No map reads from an empty source, so anything of the right shape can stand in.
        tokens = [target[0, 0], (source if source.numel() else target)[0, 0]]
        by_head = head_scales is not None and head_scales.stride(0) != 0
        tensors += [*as_rows(tokens, 1 if by_head else None, any_order=True), head_scales]
        scalars += [*target.stride()[:2], *source.stride()[:2], scale]
        written = source if row_map in (RowMap.APPEND, RowMap.SLOTS) else target
        recorder.elements = max(recorder.elements, written.numel())
    recorder.launch(KERNEL, parts[0].target.dtype, tensors, *scalars)
