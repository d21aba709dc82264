"""PyTorch's autocast rules. Public functions apply them, since a cached route cannot."""

from typing import Any

import torch
from torch import Tensor

from xfused.dtypes import HALVES

is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def autocasts_to_float32(x: Any) -> bool:
    """For ops on CUDA's float32 list. CPU autocast leaves those ops alone."""
    is_half = isinstance(x, Tensor) and x.dtype in HALVES
    return is_half and x.is_cuda and torch.is_autocast_enabled("cuda")


def has_cuda_rule(aten_op: str) -> bool:
    """The lists differ between PyTorch versions."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_op}", "AutocastCUDA")
