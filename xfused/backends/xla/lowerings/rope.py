from xfused.backends.xla.lowerings import lower_as_decomposed
from xfused.ops.rope import FusedRope, FusedRopeGrad
from xfused.ops.rotary_tables import RotaryTables

lower_as_decomposed(FusedRope, FusedRopeGrad, RotaryTables)
