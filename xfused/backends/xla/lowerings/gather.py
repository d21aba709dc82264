import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from xfused import registry
from xfused.backends.xla.bitcast import bitcast
from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.dtypes import HALVES
from xfused.ops.gather import GatherRows, GatherRowsGrad

NAN_IN_BOTH_HALVES = 0x7FFF


def gather_halves(call: GatherRows) -> Tensor:
    rows = call.table.index_select(0, call.index.reshape(-1)).reshape(call.shape)
    # On floats, `where` would rewrite the payloads of NaNs, which may be another dtype's numbers.
    bits = torch.where(call.valid_rows(), bitcast(rows, torch.int16), NAN_IN_BOTH_HALVES)
    return bitcast(bits, call.table.dtype)


def _gathers_bfloat16() -> bool:
    every_pattern = torch.arange(-(2**15), 2**15).to(torch.int16).reshape(512, 128)
    order = torch.arange(511, -1, -1)
    table = every_pattern.view(torch.bfloat16).to("xla")
    gathered = table.index_select(0, order.to("xla")).cpu()
    return torch.equal(gathered.view(torch.int16), every_pattern[order])


@functools.cache
def bfloat16_objection() -> str:
    """Tries the device's own bfloat16 gather, once."""
    if registry.backends["xla"].absence():
        return ""
    # A new thread is outside whatever tracing or fake-tensor mode the caller is in.
    with ThreadPoolExecutor(1) as pool:
        try:
            exact = pool.submit(_gathers_bfloat16).result()
        except RuntimeError as error:
            return f"the device has no bfloat16 gather: {error}"
    return "" if exact else "the device's bfloat16 gather changes bits"


_others = [dtype for dtype in GatherRows.dtypes if dtype not in HALVES]
for _dtypes, _kernel in (
    ([torch.float16], registry.Kernel("xla", run=gather_halves)),
    ([torch.bfloat16], registry.Kernel("xla", run=gather_halves, objection=bfloat16_objection)),
    (_others, registry.Kernel("xla", run=GatherRows.decompose, differentiable=True)),
):
    registry.add_kernel(GatherRows.name, "xla", _dtypes, _kernel)
lower_as_decomposed(GatherRowsGrad)
