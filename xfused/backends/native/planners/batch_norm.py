from collections.abc import Sequence

import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder, planner, torch_kernel
from xfused.backends.native.staging import PIECES, Staging, sum_partials
from xfused.dtypes import compute_dtype
from xfused.ops.batch_norm import BatchNorm, BatchNormGrad


def _chunks(per_channel: int) -> int:
    """A power of two, which usual thread counts divide. Few, so the partial sums stay small."""
    return min(1 << max(per_channel // 256, min(per_channel // 16, 2), 1).bit_length() >> 1, 32)


def _launch(
    recorder: Recorder,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    per_channel: Sequence[Tensor | None],
    sums: int,
    *scalars: float,
) -> None:
    """Takes out, x and grad, then the rest of BatchNormArgs. `sums` is how many a channel has."""
    shape = tensors[0].shape
    numbering = tensors[0].as_strided(shape, [int(dim == 1) for dim in range(len(shape))])
    out, *inputs, numbers = as_rows([*tensors, numbering], any_order=True)
    assert out is not None
    assert numbers is not None
    # A call that has to be cut is cut between channels, which do not depend on each other.
    along, most = (numbers.stride().index(1), PIECES) if shape[1] > 1 else (0, 1)
    staging = Staging(recorder, [out], inputs, 1, along=along, most=most)
    chunks = _chunks(out.numel() // shape[1])
    partials = recorder.scratch((chunks * sums * shape[1],), torch.float64) if sums else None
    for piece, ((target,), adjacent) in enumerate(staging):
        channels = target.shape[along] if shape[1] > 1 else 1
        own = [None if v is None else v.tensor_split(staging.count)[piece] for v in per_channel]
        room = None if partials is None else partials[: chunks * sums * channels]
        rows = [target, *adjacent, staging.pieces(numbers)[0].narrow(along, 0, target.shape[along])]
        operands = [*rows, *own, None if room is None else room.view(chunks, sums, channels)]
        recorder.launch("batch_norm", out.dtype, operands, channels, *scalars)


@planner(BatchNorm, kernel="batch_norm")
def plan_batch_norm(recorder: Recorder, call: BatchNorm, out: Tensor) -> None:
    if out.numel():
        per_channel = call.running_mean, call.running_var, call.weight, call.bias, None, None
        scalars = call.training, call.momentum, call.eps
        _launch(recorder, (out, call.x, None), per_channel, 2 * call.training, *scalars)


@planner(BatchNormGrad, kernel="batch_norm")
def plan_grad(recorder: Recorder, call: BatchNormGrad, outputs: Sequence[Tensor]) -> None:
    out, *totals = outputs
    if out.numel() == 0:
        for total in totals:  # a sum of no terms
            sum_partials(recorder, total, recorder.scratch((0, len(total)), torch.float32))
        return
    wanted = totals[0] if call.weight_dtype else None, totals[-1] if call.bias_dtype else None
    per_channel = call.running_mean, call.running_var, call.weight, None, *wanted
    training = call.running_mean is None
    sums = 4 if training or totals else 0
    _launch(recorder, (out, call.x, call.grad), per_channel, sums, training, 0, call.eps)


def _rounds_once(call: BatchNorm) -> bool:
    """Whether PyTorch's kernel keeps a half type in float32 throughout.

    On CPU it needs dense tensors, which an incoming gradient may not be. On CUDA its backward
    kernel never does.
    """
    x = call.x
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    backward = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors().values())
    return not backward and (not x.is_cpu or (dense and call.running_mean is not None))


def _dense(tensor: Tensor | None, dtype: torch.dtype, copy: bool = False) -> Tensor | None:
    if tensor is not None and (copy or tensor.dtype != dtype):
        tensor = tensor.to(dtype, copy=True)
    return None if tensor is None else tensor.contiguous()


@torch_kernel(BatchNorm)
def batch_norm(call: BatchNorm) -> Tensor:
    x = call.x
    if x.numel() == 0:  # PyTorch reads weight[0], even with no channels
        return call.decompose()
    # Given half parameters PyTorch rounds the statistics, and its backward misreads strided ones.
    working = compute_dtype(x.dtype)
    weight, bias = _dense(call.weight, working), _dense(call.bias, working)
    if weight is None and bias is not None and x.is_cuda:  # or the bias would get no gradient
        weight = torch.ones_like(bias)
    # It updates running statistics unseen by autograd, so it gets copies of those.
    mean = _dense(call.running_mean, working, call.training)
    variance = _dense(call.running_var, working, call.training)
    if x.dtype != working and not _rounds_once(call):
        x = x.to(working)
    cudnn = x.is_cuda and torch.backends.cudnn.enabled
    out = torch.batch_norm(
        x, weight, bias, mean, variance, call.training, call.momentum, call.eps, cudnn
    )
    for running, updated in (call.running_mean, mean), (call.running_var, variance):
        if call.training and running is not None and updated is not None:
            running.copy_(updated)
    return out if x is call.x else out.to(call.x.dtype)
