from collections.abc import Iterator

import torch
from torch import Tensor

from xfused import gather_rows
from xfused.testing.case import BadCall, Draw, OnnxGraph, OnnxNode, OpCases, Sample, Workload


def reference(table: Tensor, index: Tensor) -> Tensor:
    return table[index.long()]


def samples(draw: Draw) -> Iterator[Sample]:
    yield Sample("plain", table=draw(9, 32), index=draw.integers(9, 2, 5))
    yield Sample("odd width", table=draw(7, 67), index=draw.integers(7, 11, dtype=torch.int32))
    yield Sample("wide rows", table=draw(3, 4104), index=draw.integers(3, 20))
    yield Sample("one dimension", table=draw(50), index=draw.integers(50, 3, 7))
    yield Sample("rows of matrices", table=draw(5, 3, 8), index=draw.integers(5, 4))
    yield Sample("transposed rows", table=draw(5, 8, 3).mT, index=draw.integers(5, 4, 2).T)
    yield Sample("scalar index", table=draw(5, 8), index=torch.tensor(3))
    yield Sample("expanded", table=draw(1, 8).expand(4, 8), index=draw.integers(4, 1).expand(6))
    yield Sample("no indices", table=draw(5, 8), index=draw.integers(5, 0, 2))
    yield Sample("empty rows", table=draw(5, 0), index=draw.integers(5, 3))


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    index = torch.tensor([0])
    yield BadCall(Sample("scalar table", table=draw(), index=index), ValueError, "one dimension")
    yield BadCall(Sample("no rows", table=draw(0, 4), index=index), IndexError, "no rows")
    yield BadCall(
        Sample("float index", table=draw(2, 2), index=index.float()),
        TypeError,
        "index to be int32 or int64, got float32",
    )


def index_errors(draw: Draw) -> Iterator[Sample]:
    for bad in (-1, 5, 2**32 + 1):
        yield Sample(f"index {bad}", table=draw(5, 8), index=torch.tensor([1, bad]))
    yield Sample("int32 -1", table=draw(5, 8), index=torch.tensor([1, -1], dtype=torch.int32))


def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    table, index = draw(8192, 4096), draw.integers(8192, tokens)
    yield Workload(
        Sample("4096 columns", table=table, index=index),
        {"index_select": lambda table, index: table.index_select(0, index)},
        OnnxGraph(
            [OnnxNode("Gather", ["table", "index"], ["y"])], {"table": table, "index": index}
        ),
        forward_bytes=2 * tokens * table[0].nbytes,
    )


CASES = [
    OpCases(
        "gather_rows",
        gather_rows,
        reference,
        samples,
        bad_calls,
        workloads,
        grad_ops=("gather_rows_grad",),
        multi_step=False,
        index_errors=index_errors,
    )
]
