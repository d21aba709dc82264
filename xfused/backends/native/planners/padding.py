from collections.abc import Sequence

import torch
from torch import Tensor

from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.row_copy import KERNEL, Part, RowMap, launch_copy
from xfused.ops import padding
from xfused.ops.packing import GetPaddingOffset

CUDA_CHUNK_COLUMNS = 256


@planner(GetPaddingOffset, kernel="padding_offsets")
def plan_offsets(recorder: Recorder, call: GetPaddingOffset, outputs: Sequence[Tensor]) -> None:
    ids, mask = call.input_ids, call.attention_mask
    lengths = None if call.seq_lens is None else call.seq_lens.flatten()
    chunks = None
    if recorder.library.is_cuda:
        chunks = recorder.scratch((len(ids), ids.shape[1] // CUDA_CHUNK_COLUMNS + 1), torch.int32)
    tensors = [ids, lengths, mask, *outputs, chunks]
    mask_bytes = 0 if mask is None else mask.element_size()
    recorder.launch("padding_offsets", ids.dtype, tensors, mask_bytes, CUDA_CHUNK_COLUMNS)


def _copy(recorder: Recorder, call: padding.Packed, row_map: RowMap, *parts: Part) -> None:
    indices = [call.padding_offset, call.cu_seqlens]
    launch_copy(recorder, row_map, indices, [call.padded_shape[1]], parts)


@planner(padding.RemovePadding, padding.RestorePaddingGrad, kernel=KERNEL)
def plan_remove(recorder: Recorder, call: padding.PaddingOp, out: Tensor) -> None:
    _copy(recorder, call, RowMap.PACK, Part(out[None], call.x))


@planner(padding.RestorePadding, padding.RemovePaddingGrad, kernel=KERNEL)
def plan_restore(recorder: Recorder, call: padding.PaddingOp, out: Tensor) -> None:
    _copy(recorder, call, RowMap.UNPACK, Part(out, call.x[None]))


@planner(padding.RebuildPadding, kernel=KERNEL)
def plan_rebuild(recorder: Recorder, call: padding.PaddingOp, out: Tensor) -> None:
    _copy(recorder, call, RowMap.LAST_TOKEN, Part(out[None], call.x[None]))


@planner(padding.RebuildPaddingGrad, kernel=KERNEL)
def plan_rebuild_grad(recorder: Recorder, call: padding.PaddingOp, out: Tensor) -> None:
    _copy(recorder, call, RowMap.LAST_TOKEN_GRAD, Part(out[None], call.x[None]))


def _pack_heads(recorder: Recorder, call: padding.Packed, out: Tensor, *xs: Tensor) -> None:
    heads = [x.shape[1] for x in xs]
    targets = out[None].unflatten(2, (sum(heads), xs[0].shape[3])).split(heads, 2)
    parts = (Part(target, x.transpose(1, 2)) for target, x in zip(targets, xs, strict=True))
    _copy(recorder, call, RowMap.PACK, *parts)


@planner(padding.TransposeRemovePadding, kernel=KERNEL)
def plan_transpose_remove(recorder: Recorder, call: padding.PaddingOp, out: Tensor) -> None:
    _pack_heads(recorder, call, out, call.x)


@planner(padding.QkvTransposeSplitGrad, kernel=KERNEL)
def plan_split_grad(recorder: Recorder, call: padding.QkvTransposeSplitGrad, out: Tensor) -> None:
    _pack_heads(recorder, call, out, call.q, call.k, call.v)


@planner(padding.TransposeRemovePaddingGrad, kernel=KERNEL)
def plan_transpose_remove_grad(recorder: Recorder, call: padding.PaddingOp, out: Tensor) -> None:
    _copy(recorder, call, RowMap.UNPACK, Part(out.transpose(1, 2), call.x[None]))


@planner(padding.QkvTransposeSplit, kernel=KERNEL)
def plan_split(
    recorder: Recorder, call: padding.QkvTransposeSplit, outputs: Sequence[Tensor]
) -> None:
    pairs = zip(outputs, call.split_heads(call.qkv), strict=True)
    _copy(recorder, call, RowMap.UNPACK, *(Part(out.transpose(1, 2), x[None]) for out, x in pairs))
