import torch
from torch import Tensor

from xfused.backends.native.folding import as_rows, per_row
from xfused.backends.native.plan import Recorder, planner, torch_kernel
from xfused.dtypes import compute_dtype
from xfused.ops.reductions import Mean, Sqrt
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
