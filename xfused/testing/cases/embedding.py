from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from xfused import c_embedding
from xfused.testing.case import BadCall, Draw, OpCases, Sample, Workload


def reference(weight: Tensor, ids: Tensor, start_index: int = 0, vocab_size: int = -1) -> Tensor:
    size = max([start_index + len(weight), *(each + 1 for each in ids.flatten().tolist())])
    return F.pad(weight, (0, 0, start_index, size - start_index - len(weight)))[ids.long()]


def samples(draw: Draw) -> Iterator[Sample]:
    middle = {"start_index": 4, "vocab_size": 16}
    yield Sample("middle shard", weight=draw(8, 32), ids=draw.integers(16, 2, 9), **middle)
    ids = draw.integers(12, 3, 7, dtype=torch.int32).T
    yield Sample("odd width, no limit", weight=draw(7, 67), ids=ids)
    yield Sample("wide rows", weight=draw(3, 1032), ids=draw.integers(5, 9), start_index=1)
    yield Sample("one column", weight=draw(5, 1), ids=torch.tensor(6), **middle)
    yield Sample("empty shard", weight=draw(0, 8), ids=draw.integers(16, 3), **middle)
    yield Sample("no ids", weight=draw(5, 8), ids=draw.integers(5, 0, 2))


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    ids = torch.tensor([0])
    yield BadCall(Sample("flat weight", weight=draw(4), ids=ids), ValueError, "shape [N, E]")
    yield BadCall(
        Sample("negative start", weight=draw(2, 2), ids=ids, start_index=-2),
        ValueError,
        "start_index to be at least 0, got -2",
    )
    yield BadCall(
        Sample("float ids", weight=draw(2, 2), ids=ids.float()), TypeError, "ids to be int32"
    )


def index_errors(draw: Draw) -> Iterator[Sample]:
    for bad, vocab_size in ((-1, -1), (-1, 9), (9, 9), (2**32 + 1, 9)):
        ids = torch.tensor([1, bad])
        yield Sample(f"id {bad} of {vocab_size}", weight=draw(5, 8), ids=ids, vocab_size=vocab_size)


def masked_embedding(weight: Tensor, ids: Tensor, start_index: int, vocab_size: int) -> Tensor:
    elsewhere = (ids < start_index) | (ids >= start_index + weight.shape[0])
    rows = F.embedding((ids - start_index).masked_fill(elsewhere, 0), weight)
    return rows.masked_fill_(elsewhere.unsqueeze(-1), 0)


def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    weight, ids = draw(4096, 4096), draw.integers(8192, tokens)
    held = int((ids >= 4096).sum())
    yield Workload(
        Sample("half of 8192 x 4096", weight=weight, ids=ids, start_index=4096, vocab_size=8192),
        {"masked embedding": masked_embedding},
        forward_bytes=(tokens + held) * weight[0].nbytes,
    )


CASES = [
    OpCases(
        "c_embedding",
        c_embedding,
        reference,
        samples,
        bad_calls,
        workloads,
        grad_ops=("c_embedding_grad",),
        index_errors=index_errors,
    )
]
