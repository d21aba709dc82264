"""Loads a library of kernels and registers them."""

import ctypes
import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xfused import registry
from xfused.backends.native import planners
from xfused.backends.native.plan import (
    DTYPE_CODES,
    PLANNERS,
    TORCH_KERNELS,
    Recorder,
    Recording,
    record,
)


class _Entry(ctypes.Structure):
    """KernelEntry in abi.h."""


_Entry._fields_ = [
    ("name", ctypes.c_char_p),
    ("dtype", ctypes.c_int32),
    ("run", ctypes.c_void_p),
    ("next", ctypes.POINTER(_Entry)),
]


def library_path(name: str) -> Path:
    from xfused import _binding

    return Path(_binding.__file__).with_name(f"libxfused_{name}.so")


class Library:
    """Subclasses say how their device allocates, and what its launches need."""

    is_cuda = False  # true under the host shim too: it tells planners which kernels they plan for

    def __init__(self, path: Path) -> None:
        self.handle = ctypes.CDLL(str(path))
        self.handle.xfused_kernels.restype = ctypes.POINTER(_Entry)
        dtypes = {code: dtype for dtype, code in DTYPE_CODES.items()}
        self.functions: dict[tuple[str, torch.dtype], int] = {}
        entry = self.handle.xfused_kernels()
        while entry:
            self.functions[entry[0].name.decode(), dtypes[entry[0].dtype]] = entry[0].run
            entry = entry[0].next

    def allocator(self, like: Tensor, device: torch.device) -> Callable[[], Tensor]:
        shape, strides = tuple(like.shape), like.stride()
        return functools.partial(
            torch.empty_strided, shape, strides, dtype=like.dtype, device=device
        )

    def stream(self, device: torch.device) -> Callable[[], int] | None:
        return None

    def threads(self, elements: int) -> Callable[[], int] | None:
        """None keeps the call on this thread, with the GIL held."""
        return None

    def check_device(self, device: torch.device) -> None:
        """Raises Refusal if the kernels cannot run on this particular device."""

    def register(self, device: str, *, override: bool = False) -> None:
        for module in pkgutil.iter_modules(planners.__path__):
            importlib.import_module(f"{planners.__name__}.{module.name}")
        theirs = {
            op: registry.Kernel("torch", run=function, differentiable=True)
            for op, function in TORCH_KERNELS.items()
        }
        native: dict[type, list[torch.dtype]] = {}
        for op, (kernel_name, planner) in PLANNERS.items():
            dtypes = native[op] = [
                each for each in op.dtypes if (kernel_name, each) in self.functions
            ]
            prepare = functools.partial(self._prepare, planner)
            kernel = registry.Kernel("native", prepare=prepare, when_watched=theirs.get(op))
            registry.add_kernel(op.name, device, dtypes, kernel, override=override)
        for op, kernel in theirs.items():
            dtypes = [dtype for dtype in op.dtypes if dtype not in native.get(op, ())]
            registry.add_kernel(op.name, device, dtypes, kernel, override=override)

    def _prepare(
        self, planner: Callable[..., None], call: Any, destinations: tuple[Tensor, ...]
    ) -> Callable[[tuple[Any, ...]], Any]:
        device = call.main.device
        self.check_device(device)
        return self.replay(record(Recorder(self, device), planner, call, destinations), device)

    def replay(
        self, recording: Recording, device: torch.device
    ) -> Callable[[tuple[Any, ...]], Any]:
        from xfused._binding import Plan

        plan = Plan(
            recording.op,
            recording.arguments,
            recording.allocators,
            recording.results,
            recording.written,
            recording.single,
            device.index or 0,
            self.stream(device),
            self.threads(recording.elements),
        )
        for launch in recording.launches:
            plan.add_launch(*launch)
        return plan
