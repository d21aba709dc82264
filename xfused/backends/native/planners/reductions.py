import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows, per_row
from xfused.backends.native.plan import Recorder, planner, torch_kernel
from xfused.dispatch.watchers import has_address, has_host_values
from xfused.dtypes import compute_dtype
from xfused.ops.reductions import BatchNorm, Mean, Sqrt
from xfused.registry import Kernel, Refusal

MEAN_CHUNK = 1 << 16  # threads share a longer row in pieces of this size

torch_kernel(Sqrt)(Sqrt.by_pytorch)


@torch_kernel(Mean)
def mean(call: Mean) -> Tensor:
    return torch.mean(call.x, call.dim, call.keepdim)


@planner(Mean, kernel="row_means")
def plan_mean(recorder: Recorder, call: Mean, out: Tensor) -> None:
    x, dims = call.x, sorted(call.dims, key=call.x.stride, reverse=True)
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    x = x.permute([*kept, *dims])
    if x.numel() == 0 or not x[(0,) * len(kept)].is_contiguous():
        raise Refusal("the elements of a mean are not adjacent", instead=Kernel("torch", run=mean))
    outer = x.shape[: len(kept)]
    x, out = x.view(*outer, -1), out.view(outer)

    def launch(target: Tensor, terms: Tensor, divisor: int) -> None:
        recorder.launch(
            "row_means", terms.dtype, as_rows([terms, per_row(target, terms)], 1), divisor
        )

    count = x.shape[-1]
    if count > 2 * MEAN_CHUNK:
        whole = (count - 1) // MEAN_CHUNK
        chunks, rest = x.tensor_split([whole * MEAN_CHUNK], -1)
        x = recorder.scratch((*outer, whole + 1), compute_dtype(x.dtype))
        launch(x[..., :whole], chunks.unflatten(-1, (whole, MEAN_CHUNK)), 1)
        launch(x[..., whole], rest, 1)
    launch(out, x, count)


def _rounds_once(call: BatchNorm) -> bool:
    """On CPU only the kernels for dense tensors with float32 parameters keep to float32 throughout.

    An incoming gradient may have any strides. A hook makes it dense, but no trace would keep that.
    On CUDA the backward kernel never does.
    """
    x = call.x
    dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    backward = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors().values())
    if not x.is_cpu:
        return not backward
    hookable = has_address(x) and has_host_values(x)
    return dense and call.running_mean is not None and (hookable or not backward)


def _with_dense_gradient(out: Tensor) -> None:
    layout = torch.contiguous_format if out.is_contiguous() else torch.channels_last

    def dense(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if g is None else g.contiguous(memory_format=layout) for g in grads)

    if out.grad_fn is not None:
        out.grad_fn.register_prehook(dense)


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
    if x.dtype != working and x.is_cpu:
        _with_dense_gradient(out)
    for running, updated in (call.running_mean, mean), (call.running_var, variance):
        if call.training and running is not None and updated is not None:
            running.copy_(updated)
    return out if x is call.x else out.to(call.x.dtype)
