import torch
from torch import Tensor

from xfused.backends.native.plan import torch_kernel
from xfused.dtypes import compute_dtype
from xfused.ops.reductions import BatchNorm, Mean, Sqrt

torch_kernel(Sqrt)(Sqrt.by_pytorch)


@torch_kernel(Mean)
def mean(call: Mean) -> Tensor:
    return torch.mean(call.x, call.dim, call.keepdim)


def _rounds_once(call: BatchNorm) -> bool:
    """On CPU only the kernel for dense inputs with float32 parameters keeps to float32 throughout.

    An incoming gradient may have any strides, so the backward pass cannot count on that one.
    """
    x = call.x
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    backward = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors().values())
    return not x.is_cpu or (dense and call.running_mean is not None and not backward)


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
