import math

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows, per_row
from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.staging import copy
from xfused.dtypes import compute_dtype
from xfused.ops.embedding import CEmbedding, CEmbeddingGrad
from xfused.ops.gather import GatherRowsGrad

# On CUDA, one thread sums this many of a repeated id's gradients at a time.
CHUNK_TERMS = 64
WIDEST_UNSORTED = 4  # on CPU, in elements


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


def _added_in_place(
    recorder: Recorder, grad: Tensor, ids: Tensor, out: Tensor, *scalars: int
) -> bool:
    """False if sorting the tokens by row is faster, or takes less memory."""
    width, working = math.prod(out.shape[1:]), compute_dtype(out.dtype)
    if recorder.library.is_cuda or width > WIDEST_UNSORTED or not (grad.numel() and out.numel()):
        return False
    extra_bytes = 0 if working == out.dtype else out.numel() * working.itemsize
    terms, row_ids = as_rows([grad, per_row(ids, grad)], out.ndim - 1)
    assert terms is not None
    if terms.shape[-1] != width or extra_bytes > (len(out) + ids.numel()) * torch.int64.itemsize:
        return False
    sums = recorder.scratch([out.numel()], working) if extra_bytes else out.view(-1)
    recorder.launch("add_into_rows", out.dtype, [terms, row_ids, sums], *scalars)
    if extra_bytes:
        copy(recorder, out.view(-1), sums)
    return True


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
    if _added_in_place(recorder, grad, ids, out, rows, start, vocabulary, named_ids):
        return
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
