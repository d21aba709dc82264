"""Lets `xfused.gather_rows` read complex tables, such as rotary tables of unit phasors."""

import torch
from torch import Tensor

import xfused


def gather_complex_rows(table: Tensor, index: Tensor) -> Tensor:
    """The arguments arrive checked, in any strides. Index values are the kernel's to check."""
    pairs = torch.view_as_real(table.resolve_conj())
    return torch.view_as_complex(xfused.gather_rows(pairs, index))


def register() -> None:
    """xfused calls this once, when it first looks for a kernel."""
    dtypes = [torch.complex64, torch.complex128]
    xfused.registry.register_kernel("gather_rows", "cpu", dtypes)(gather_complex_rows)
