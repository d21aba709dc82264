"""The CPU backend: SIMD C++, in a library per instruction set."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from xfused import threads
from xfused.backends.cpu import memory
from xfused.backends.native.library import Library, library_path

# Below this, asking for the thread count and releasing the GIL would show in a call's time.
_SHORT_CALL_ELEMENTS = 8192


class CpuLibrary(Library):
    def __init__(self, instruction_set: str) -> None:
        super().__init__(library_path(f"cpu_{instruction_set}"))

    def allocator(self, like: Tensor, device: torch.device) -> Callable[[], Tensor]:
        return memory.allocator(tuple(like.shape), like.stride(), like.dtype)

    def threads(self, elements: int) -> Callable[[], int] | None:
        return threads.usable if elements > _SHORT_CALL_ELEMENTS else None


def instruction_sets() -> list[str]:
    """Those that were built and that this machine has, best first."""
    from xfused._binding import supported_instruction_sets

    return [name for name in supported_instruction_sets() if library_path(f"cpu_{name}").exists()]


def instruction_set() -> str:
    """The one in use: the best, unless XFUSED_CPU_ISA names another."""
    usable = instruction_sets()
    if not usable:
        raise OSError("no kernel library for this processor is installed")
    chosen = os.environ.get("XFUSED_CPU_ISA", "").strip().lower() or usable[0]
    if chosen not in usable:
        raise ValueError(
            f"expected XFUSED_CPU_ISA to be one of {', '.join(usable)}, got {chosen!r}"
        )
    return chosen


def load() -> None:
    CpuLibrary(instruction_set()).register("cpu")
