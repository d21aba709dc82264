from torch import Tensor

from xfused.backends.native.folding import as_rows
from xfused.backends.native.plan import Recorder, planner
from xfused.backends.native.row_copy import KERNEL, Part, RowMap, launch_copy
from xfused.ops.gather import GatherRows


@planner(GatherRows, kernel=KERNEL)
def plan_gather_rows(recorder: Recorder, call: GatherRows, out: Tensor) -> None:
    table, index = call.table, call.index
    if index.numel():
        part = Part(out.view(1, index.numel(), *table.shape[1:]), table[None])
        launch_copy(recorder, RowMap.GATHER, as_rows([index], 0), [len(table)], [part])
