"""Merges dimensions, so that a kernel walks as few as the strides allow."""

from collections.abc import Sequence

from torch import Tensor


def _merged(tensors: Sequence[Tensor], dims: Sequence[int]) -> list[tuple[int, list[int]]]:
    """(size, each tensor's stride) for every run of `dims` that all tensors walk evenly."""
    runs: list[tuple[int, list[int]]] = []
    for dim in dims:
        size, strides = tensors[0].shape[dim], [tensor.stride(dim) for tensor in tensors]
        if size == 1:
            continue
        if runs and runs[-1][1] == [stride * size for stride in strides]:
            size *= runs.pop()[0]
        runs.append((size, strides))
    return runs


def as_rows(
    tensors: Sequence[Tensor | None], row_dims: int | None = None, *, any_order: bool = False
) -> list[Tensor | None]:
    """Views of same-shaped tensors for `Arguments::rows`, whose last dimension is the row.

    Args:
        row_dims: how many trailing dimensions a row may span. If their strides do not merge, the
            row is only the innermost run of them, which shows in the views' width. None means all.
        any_order: the kernel does not care in which order it meets elements, so follow the first
            tensor's order in memory.
    """
    present = [tensor for tensor in tensors if tensor is not None]
    first = present[0]
    split = 0 if row_dims is None else first.ndim - row_dims
    groups = [list(range(split)), list(range(split, first.ndim))]
    if any_order:
        groups = [sorted(dims, key=first.stride().__getitem__, reverse=True) for dims in groups]
    outer, inner = (_merged(present, dims) for dims in groups)
    runs = outer + (inner or [(1, [1] * len(present))])
    shape = [size for size, _ in runs]
    views = (
        tensor.as_strided(shape, [strides[position] for _, strides in runs])
        for position, tensor in enumerate(present)
    )
    return [None if tensor is None else next(views) for tensor in tensors]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """`values`, which has the leading dimensions of `like`, repeated along the others."""
    return values.view((*values.shape, *[1] * (like.ndim - values.ndim))).expand(like.shape)
