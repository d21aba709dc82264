"""Groups of dtypes, their names, and the rule that half types are computed in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)
ALL_DTYPES = (*FLOATS, *INTEGERS, torch.bool)


def dtype_name(dtype: Any) -> str:
    """The name, such as "bfloat16", of a dtype spelled as torch, NumPy, ml_dtypes or text."""
    if isinstance(dtype, (torch.dtype, str)):
        return str(dtype).lower().removeprefix("torch.")
    import numpy

    return str(numpy.dtype(dtype).name)


def as_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"expected a dtype such as 'bfloat16' or torch.float32, got {dtype!r}")
    return found


def is_half_dtype(dtype: Any) -> bool:
    """Whether `dtype` is float16 or bfloat16, spelled as torch, NumPy or ml_dtypes."""
    return dtype_name(dtype) in ("float16", "bfloat16", "half")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a decomposition works in before it rounds, once, to `dtype`."""
    return torch.float32 if is_half_dtype(dtype) else dtype


def rounding_once(function: Callable[..., Tensor], main: Tensor, *others: Tensor) -> Tensor:
    """Calls `function` on the tensors in `main`'s compute dtype; the result has `main`'s dtype."""
    working = compute_dtype(main.dtype)
    return function(*[tensor.to(working) for tensor in (main, *others)]).to(main.dtype)
