"""A module per op family. The backend imports them all."""

from xfused import registry
from xfused.dispatch import Op


def lower_as_decomposed(*ops: type[Op]) -> None:
    """For ops whose decomposition is written in the form that XLA compiles best."""
    for op in ops:
        kernel = registry.Kernel("xla", run=op.decompose, differentiable=True)
        registry.add_kernel(op.name, "xla", op.dtypes, kernel)
