"""Relabels 16-bit elements inside an XLA graph.

`Tensor.view(dtype)` goes through the host there, and the trip rewrites float16 NaNs.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch.library import LIBRARY

_XLA_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.int16: "s16"}


@functools.cache
def _builder_op(dtype: torch.dtype) -> Any:
    from torch_xla.core import xla_op_registry

    name = _XLA_TYPES[dtype]
    return xla_op_registry.register(f"xfused_bitcast_{name}", lambda x: x.bitcast(name))


# A registered op, because torch.compile cannot trace XLA's builder.
LIBRARY.define("_xla_bitcast(Tensor x, ScalarType dtype) -> Tensor")
LIBRARY.impl("_xla_bitcast", lambda x, dtype: _builder_op(dtype)(x), "XLA")
torch.library.register_fake(
    "xfused::_xla_bitcast", lambda x, dtype: x.new_empty(x.shape, dtype=dtype), lib=LIBRARY
)


def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Carries no gradient."""
    return torch.ops.xfused._xla_bitcast(x.detach(), dtype)
