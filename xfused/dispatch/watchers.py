"""Notices what PyTorch's dispatcher would have handled, since the short path goes round it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

signature: Callable[[tuple[Any, ...], int, str, tuple[Any, ...]], bytes | None]
run_cached: Callable[..., Any]
try:
    from xfused._binding import run_cached, signature
except ImportError:  # the CPU backend reports it

    def signature(*_: Any) -> None:
        return None

    def run_cached(*_: Any) -> Any:
        return NotImplemented


def _forward_ad_is_on() -> bool:
    return forward_ad._current_level >= 0


# While any of these is true, a call takes the long path.
WATCHERS = (
    torch._C._is_torch_function_mode_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    _forward_ad_is_on,
)

_TRACING_TYPES = (FakeTensor, FunctionalTensor)
_KNOWN_TYPES = (Tensor, torch.nn.Parameter, *_TRACING_TYPES)


def is_being_recorded(args: Iterable[Any]) -> bool:
    """Whether torch.jit.trace or torch.export should see the op as one node."""
    if torch._C._are_functorch_transforms_active():
        return False
    return torch._C._is_tracing() or any(isinstance(arg, _TRACING_TYPES) for arg in args)


def needs_primitives(tensors: Iterable[Tensor]) -> str:
    """Why only PyTorch's own ops can serve these tensors, or ""."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    for tensor in tensors:
        if type(tensor) not in _KNOWN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass"
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            return "gradients are batched"
        if _forward_ad_is_on() and forward_ad.unpack_dual(tensor).tangent is not None:
            return "an input has a forward-mode tangent"
    return ""


def has_address(tensor: Tensor) -> bool:
    return tensor.device.type != "xla" and signature((tensor,), 0, "", ()) is not None


def has_lost_its_memory(tensor: Tensor) -> bool:
    """Whether its storage was resized to nothing, as sharding wrappers do between uses."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and (tensor.is_cpu or tensor.is_cuda)
    if not plain or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    stored = torch._C._has_storage(tensor) and not tensor._is_zerotensor()
    return stored and tensor.numel() != 0 and tensor.untyped_storage().nbytes() == 0


def has_host_values(tensor: Tensor) -> bool:
    """Whether Python can branch on the tensor's values at no cost and without fixing a trace."""
    recording = torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()
    return (
        tensor.is_cpu
        and not recording
        and not needs_primitives([tensor])
        and (not isinstance(tensor, _TRACING_TYPES))
    )


def needing_gradients(tensors: dict[str, Tensor]) -> frozenset[str]:
    if not torch.is_grad_enabled():
        return frozenset()
    return frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)
