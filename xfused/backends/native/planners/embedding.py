import math

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows, per_row
from xfused.backends.native.plan import Recorder, planner
from xfused.dtypes import compute_dtype
from xfused.ops.embedding import CEmbedding, CEmbeddingGrad
from xfused.ops.gather import GatherRowsGrad

# On CUDA, one thread sums this many of a repeated id's gradients at a time.
CHUNK_TERMS = 64


@planner(CEmbedding, kernel="c_embedding")
def plan_c_embedding(recorder: Recorder, call: CEmbedding, out: Tensor) -> None:
    if call.ids.numel():
        tensors = [*as_rows([out, per_row(call.ids, out)], 1), call.weight]
        shard = call.weight.shape[0], call.start_index, call.vocab_size
        recorder.launch("c_embedding", out.dtype, tensors, *shard)


@planner(CEmbeddingGrad, kernel="sum_into_rows")
def plan_c_embedding_grad(recorder: Recorder, call: CEmbeddingGrad, out: Tensor) -> None:
    _sum_into_rows(recorder, call.grad, call.ids, out, call.start_index, call.vocab_size, True)


@planner(GatherRowsGrad, kernel="sum_into_rows")
def plan_gather_rows_grad(recorder: Recorder, call: GatherRowsGrad, out: Tensor) -> None:
    _sum_into_rows(recorder, call.grad, call.index, out, 0, call.rows, False)


def _sum_into_rows(
    recorder: Recorder,
    grad: Tensor,
    ids: Tensor,
    out: Tensor,
    start: int,
    vocabulary: int,
    named_ids: bool,  # what errors call them: "ids" or "index"
) -> None:
    def dims(tensor: Tensor, chosen: slice) -> Tensor:
        return tensor.as_strided(tensor.shape[chosen], tensor.stride()[chosen])

    def integers(count: int) -> Tensor:
        return recorder.scratch([count], torch.int64)

    rows, tokens = out.shape[0], ids.numel()
    tensors = [
        *as_rows([dims(grad, slice(ids.ndim)), ids], 0),
        *as_rows([dims(grad, slice(ids.ndim, None)), dims(out, slice(1, None))]),
        integers(rows + 1),
        integers(tokens),
    ]
    scalars = [rows, start, vocabulary, out.stride(0)]
    if recorder.library.is_cuda:
        chunks = [tokens // CHUNK_TERMS, math.prod(out.shape[1:])]
        chunk_sums = recorder.scratch(chunks, compute_dtype(out.dtype))
        tensors += [integers(rows), integers(tokens), chunk_sums]
        scalars.append(CHUNK_TERMS)
    else:
        scalars.append(named_ids)
    recorder.launch("sum_into_rows", out.dtype, tensors, *scalars)
