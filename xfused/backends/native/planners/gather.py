from torch import Tensor

from xfused.backends.native.folding import as_rows, per_row
from xfused.backends.native.plan import Recorder, planner
from xfused.ops.gather import GatherRows


@planner(GatherRows, kernel="gather_rows")
def plan_gather_rows(recorder: Recorder, call: GatherRows, out: Tensor) -> None:
    if call.index.numel() == 0:
        return
    table = call.table
    views = as_rows([out, table[0].expand(out.shape), per_row(call.index, out)], table.ndim - 1)
    recorder.launch("gather_rows", out.dtype, views, table.shape[0], table.stride(0))
