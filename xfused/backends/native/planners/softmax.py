"""The kernels take rows, and on CPU columns too. PyTorch's own serve what is left."""

import math

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.staging import Staging
from xfused.dtypes import HALVES, compute_dtype
from xfused.ops.normalisation import widened
from xfused.ops.softmax import Softmax, SoftmaxGrad, is_one_pass
from xfused.registry import Kernel, Refusal

CUDA_BLOCK_BYTES = 32768  # of a row's inputs, in the largest block's registers
CUDA_PIECE_SHARE, CUDA_MOST_PIECES = 4, 256
FEWEST_COLUMNS, LONGEST_COLUMN = 8, 1 << 14  # fewer waste lanes; longer leave the cache


def _softmax_by_pytorch(call: Softmax) -> Tensor:
    x = call.x.to(call.result_dtype)
    # PyTorch's CPU kernel would round a half type's exponentials before it divides them.
    return torch.softmax(widened(x) if x.is_cpu else x, call.dim).to(x.dtype)


def _gradient_by_pytorch(call: SoftmaxGrad) -> Tensor:
    saved, dim = call.saved, call.dim
    y = torch.softmax(saved, dim, torch.float32) if saved.dtype in HALVES else saved
    return torch._softmax_backward_data(widened(call.grad), y, dim, y.dtype).to(saved.dtype)


def _pieces(
    recorder: Recorder, call: Softmax | SoftmaxGrad, out: Tensor
) -> tuple[int, Tensor | None]:
    """What Pieces in softmax.cu reads: their width, and room for their totals, if several."""
    width, held = out.shape[-1], CUDA_BLOCK_BYTES // len(call.tensors()) // call.main.itemsize
    if width <= held or not recorder.library.is_cuda:
        return width, None
    unit = held // CUDA_PIECE_SHARE
    piece = unit * math.ceil(width / (unit * CUDA_MOST_PIECES))
    shape = out.numel() // width, math.ceil(width / piece), 3
    return piece, recorder.scratch(shape, compute_dtype(call.main.dtype))


def _launch_on_columns(
    recorder: Recorder, call: Softmax | SoftmaxGrad, out: Tensor, other: Kernel
) -> None:
    length, columns = out.shape[call.dim], out.stride(call.dim)
    staging = Staging(recorder, [out], list(call.tensors().values()), out.ndim)
    fits = columns >= FEWEST_COLUMNS and length <= LONGEST_COLUMN and not staging.spilled
    if recorder.library.is_cuda or not fits:
        raise Refusal("dim is not the last dimension", instead=other)
    ((outputs, inputs),) = staging
    views = [x.view(-1, length, columns) for x in (*outputs, *inputs) if x is not None]
    recorder.launch(f"{call.name}_columns", call.main.dtype, views)


def _launch(recorder: Recorder, call: Softmax | SoftmaxGrad, out: Tensor, other: Kernel) -> None:
    if out.numel() == 0:
        return
    if out.ndim and out.shape[call.dim] > 1 and out.stride(call.dim) > 1:
        _launch_on_columns(recorder, call, out, other)
        return
    out, *inputs = (
        torch.atleast_1d(tensor).movedim(call.dim, -1) for tensor in (out, *call.tensors().values())
    )
    piece, totals = _pieces(recorder, call, out)
    for outputs, adjacent in Staging(recorder, [out], inputs, 1):
        tensors = [*as_rows([*outputs, *adjacent], 1), totals]
        recorder.launch(call.name, call.main.dtype, tensors, piece)


@planner(Softmax, kernel="softmax")
def plan_softmax(recorder: Recorder, call: Softmax, out: Tensor) -> None:
    by_pytorch = Kernel("torch", run=_softmax_by_pytorch)
    if not is_one_pass(call.x.dtype, out.dtype):
        raise Refusal("no kernel makes this cast", instead=by_pytorch)
    _launch(recorder, call, out, by_pytorch)


@planner(SoftmaxGrad, kernel="softmax_grad")
def plan_softmax_grad(recorder: Recorder, call: SoftmaxGrad, out: Tensor) -> None:
    _launch(recorder, call, out, Kernel("torch", run=_gradient_by_pytorch))
