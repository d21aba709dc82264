"""The two halves of tensor parallelism, on torch.distributed. Each is the other's gradient."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def c_identity(x: Tensor, group: Any = None) -> Tensor:
    """Returns x. Its gradient is summed over `group`: a process group, or a 1-D device mesh."""
    group = _process_group("c_identity", x, group)
    return x if _is_alone(group) else _Identity.apply(x, group)


def mp_allreduce(x: Tensor, group: Any = None) -> Tensor:
    """The sum of x over `group`, as a new tensor. Its gradient passes through unchanged."""
    group = _process_group("mp_allreduce", x, group)
    return x.clone() if _is_alone(group) else _AllReduce.apply(x, group)


def _is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_alone(group: Any) -> bool:
    return not _is_started() or dist.get_world_size(group) == 1


def _process_group(op: str, x: Any, group: Any) -> Any:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: expected x to be a tensor, got {type(x).__name__}")
    if group is None:
        if not _is_started() and os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError(
                f"{op}: expected init_process_group to have been called, since WORLD_SIZE is "
                f"{os.environ['WORLD_SIZE']}, got no process group"
            )
        return None
    if dist.is_available() and isinstance(group, dist.ProcessGroup):
        return group
    if dist.is_available() and isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"{op}: expected a mesh of one dimension, got {group.ndim}")
        return group.get_group()
    raise TypeError(
        f"{op}: expected group to be a device mesh or a process group that this rank is in, "
        f"got {type(group).__name__}"
    )


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Identity.apply(grad, ctx.group), None
