"""The CUDA backend: one library for sm_80 and later, with the CUDA runtime linked in."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from xfused.backends.native.library import Library, library_path
from xfused.registry import Refusal


class CudaLibrary(Library):
    is_cuda = True

    def allocator(self, like: Tensor, device: torch.device) -> Callable[[], Tensor]:
        if torch.cuda.device_count() > 1:
            return super().allocator(like, device)
        # What Inductor's code calls. It takes half the time, but knows only the current device.
        empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        return functools.partial(empty, tuple(like.shape), like.stride(), like.dtype)

    def stream(self, device: torch.device) -> Callable[[], int] | None:
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)

    def check_device(self, device: torch.device) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise Refusal(
                f"the kernels need compute capability 8.0, and {device} has {major}.{minor}"
            )


def absence() -> str:
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA"
    return "" if torch.cuda.is_available() else "PyTorch finds no CUDA device"


def load() -> None:
    path = library_path("cuda")
    if not path.exists():
        raise OSError("xfused was built without nvcc; reinstall it with nvcc on PATH")
    if torch.version.hip is not None:
        raise OSError("they need an NVIDIA GPU, and this build of PyTorch is for ROCm")
    library = CudaLibrary(path)
    library.handle.xfused_cuda_problem.restype = ctypes.c_char_p
    if not absence() and (problem := library.handle.xfused_cuda_problem()):
        raise OSError(problem.decode())
    library.register("cuda")
