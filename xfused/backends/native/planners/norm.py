import math
from collections.abc import Sequence

from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.staging import Staging, flat_parameter, sum_partials
from xfused.dtypes import compute_dtype
from xfused.ops.norm import (
    FusedAddRmsNorm,
    FusedAddRmsNormGrad,
    LayerNorm,
    LayerNormGrad,
    RmsNorm,
    RmsNormGrad,
    rms_eps,
)
from xfused.ops.normalisation import NormGrad

MAX_CHUNK_ROWS = 128  # a longer running sum would lose accuracy
CUDA_RESIDENT_THREADS = 132 * 512  # of the backward kernel, on an H100


def _launch_norm(
    recorder: Recorder,
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    parameters: Sequence[Tensor | None],
    dims: int,
    *scalars: float,
) -> None:
    """Takes (out, sum), (x, residual) and (weight, bias), and NormArgs' scalars."""
    present = [output for output in outputs if output is not None]
    if present[0].numel() == 0:
        return
    dtype = present[0].dtype
    ((_, adjacent),) = Staging(
        recorder, present, inputs, dims
    )  # each input has an output to borrow
    rows = as_rows([outputs[0], *adjacent, outputs[1]], dims)
    flat = [flat_parameter(recorder, parameter, dtype) for parameter in parameters]
    recorder.launch("row_norm", dtype, [*rows, *flat], *scalars)


@planner(RmsNorm, kernel="row_norm")
def plan_rms_norm(recorder: Recorder, call: RmsNorm, out: Tensor) -> None:
    tensors = (out, None), (call.x, None), (call.weight, None)
    eps = rms_eps(call.eps, out.dtype)
    _launch_norm(recorder, *tensors, len(call.dims), False, eps, call.weight_offset)


@planner(FusedAddRmsNorm, kernel="row_norm")
def plan_fused_add(recorder: Recorder, call: FusedAddRmsNorm, outputs: Sequence[Tensor]) -> None:
    tensors = outputs, (call.x, call.residual), (call.weight, None)
    eps = rms_eps(call.eps, call.x.dtype)
    _launch_norm(recorder, *tensors, 1, False, eps, call.weight_offset)


@planner(LayerNorm, kernel="row_norm")
def plan_layer_norm(recorder: Recorder, call: LayerNorm, out: Tensor) -> None:
    tensors = (out, None), (call.x, None), (call.weight, call.bias)
    _launch_norm(recorder, *tensors, len(call.dims), True, call.eps, 0.0)


def _chunk_rows(rows: int, width: int, itemsize: int, is_cuda: bool) -> int:
    """Enough chunks to fill the device, but few enough that their partial sums cost little."""
    abreast = 1  # rows that a chunk's threads take at once, each with a running sum of its own
    if is_cuda:  # a block takes a chunk, and a thread 32 bytes of a row
        threads = min(1 << ((width * itemsize - 1) // 32).bit_length(), 512)
        abreast = 128 // max(threads, 2) if threads <= 32 else 1
        chunks = min(CUDA_RESIDENT_THREADS // (threads * abreast), max(rows // 16, 128))
    else:  # a power of two, which usual thread counts divide
        chunks = min(32, 1 << max(rows // 16, min(rows, 2)).bit_length() >> 1)
    return abreast * min(math.ceil(rows / (chunks * abreast)), MAX_CHUNK_ROWS) if rows else 1


@planner(RmsNormGrad, FusedAddRmsNormGrad, LayerNormGrad, kernel="row_norm_grad")
def plan_norm_grad(recorder: Recorder, call: NormGrad, outputs: Sequence[Tensor]) -> None:
    out, *sums = outputs
    width = math.prod(call.row_shape)
    if width == 0:
        return
    rows, dtypes = out.numel() // width, (call.weight_dtype, call.bias_dtype)
    chunk_rows = _chunk_rows(rows, width, out.itemsize, recorder.library.is_cuda)
    inputs = [call.x, call.grad, call.sum_grad] if rows else []
    staging = Staging(recorder, [out], inputs, call.dims)
    chunks = [math.ceil(piece.numel() // width / chunk_rows) for piece in staging.pieces(out)]
    shape, working = (sum(chunks), width), compute_dtype(out.dtype)
    partials = [recorder.scratch(shape, working) if dtype else None for dtype in dtypes]
    if rows:
        weight = flat_parameter(recorder, call.weight, out.dtype)
        scalars = call.centred, call.eps, call.weight_offset, chunk_rows
        for piece, (targets, adjacent) in enumerate(staging):
            shares = [None if each is None else each.split(chunks)[piece] for each in partials]
            tensors = [*as_rows([*targets, *adjacent], call.dims), weight, *shares]
            recorder.launch("row_norm_grad", out.dtype, tensors, *scalars)
    for total, terms in zip(sums, [each for each in partials if each is not None], strict=True):
        sum_partials(recorder, total, terms)
