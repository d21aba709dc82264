from collections.abc import Sequence

from torch import Tensor

from xfused.backends.native.folding import as_rows, per_row
from xfused.backends.native.plan import Recorder, planner
from xfused.ops.rope import FusedRope, FusedRopeGrad
from xfused.ops.rotary_tables import RotaryTables
from xfused.ops.rotation import Angles


def angle_arguments(
    call: Angles, batches: int, tokens: int, head_dim: int
) -> tuple[list[Tensor | None], list[float]]:
    """The tensors and the scalars that the C++ struct Angles reads."""
    given = call.tables() or (None, None)
    tables = [None if table is None else table.expand(batches, -1, -1) for table in given]
    positions = None if call.position_ids is None else call.position_ids.expand(batches, tokens)
    return [*tables, positions], [call.rotated_width(head_dim) // 2, call.interleaved, call.base]


@planner(FusedRope, FusedRopeGrad, kernel="rope")
def plan_rope(recorder: Recorder, call: FusedRope, outputs: Sequence[Tensor]) -> None:
    absent = [None] * (3 - len(outputs))
    xs, ys = ([call.as_bshd(x) for x in group] for group in (call.inputs().values(), outputs))
    batches, tokens, _, head_dim = xs[0].shape
    if batches * tokens * head_dim == 0:  # with no heads there are still positions to check
        return
    angle_tensors, angle_scalars = angle_arguments(call, batches, tokens, head_dim)
    tensors = [*xs, *absent, *ys, *absent, *angle_tensors]
    recorder.launch("rope", call.q.dtype, tensors, call.transposed, *angle_scalars)


@planner(RotaryTables, kernel="rotary_tables")
def plan_rotary_tables(recorder: Recorder, call: RotaryTables, outputs: Sequence[Tensor]) -> None:
    cos, sin = outputs
    if cos.numel():
        tensors = [*as_rows([cos, sin, per_row(call.position_ids, cos)], 1), call.frequencies]
        recorder.launch(
            "rotary_tables", call.dtype, tensors, call.interleaved, call.base, call.gain
        )
