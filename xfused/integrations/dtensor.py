"""Runs an op on the local shards of DTensors, redistributing only what the op cannot take."""

import sys
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import Op, routes
from xfused.dispatch.dispatcher import Adapter, Arguments
from xfused.dispatch.parameters import coerce
from xfused.dispatch.watchers import needing_gradients
from xfused.dispatch.writes import as_tuple, check_destinations
from xfused.integrations.sharding import RULES, Dims


def _is_dtensor(kind: type) -> bool:
    """None can exist before the user has imported their module, which is slow to import."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and issubclass(kind, dtensor)


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _split_along(axis: int, inputs: dict[str, Any], rule: dict[str, Dims]) -> int | None:
    """The results' dimension that this axis of the mesh splits: the first that an input offers."""
    from torch.distributed.tensor import Shard

    for name, tensor in inputs.items():
        placement = tensor.placements[axis]
        if type(placement) is Shard and name in rule and rule[name][placement.dim] is not None:
            return rule[name][placement.dim]
    return None


def _placements(splits: list[int | None], dims: Dims) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A tensor's, and its gradient's. Each part adds to the gradient of what all parts read."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    def both(split: int | None) -> tuple[Any, Any]:
        if split is None:
            return Replicate(), Replicate()
        return (Shard(dims.index(split)),) * 2 if split in dims else (Replicate(), Partial())

    own, gradient = zip(*map(both, splits), strict=True)
    return own, gradient


def _joined(local: Tensor, mesh: Any, placements: tuple[Any, ...], shape: torch.Size) -> Any:
    from torch.distributed.tensor import DTensor

    # Every rank must report the same strides, which an empty or one-row shard does not determine.
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=shape, stride=stride)


def _write(destination: Any, value: Any) -> None:
    if _is_dtensor(type(destination)):
        destination.copy_(value.redistribute(placements=destination.placements))
    else:
        destination.copy_(value.full_tensor())


def _run(op: type[Op], args: Arguments, destinations: Arguments) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    call = op(*coerce(op.name, op.parameters, args))
    given = call.tensors()
    tensors: list[Any] = [*given.values(), *destinations]
    meshes = [each.device_mesh for each in tensors if _is_dtensor(type(each))]
    mesh = meshes[0]
    if other := next((each for each in meshes if each != mesh), None):
        raise call.invalid(f"every DTensor on {mesh}", other)
    # Checked whole, a bad call fails on every rank alike, before any waits for the others.
    whole = op(*map(_on_meta, call.arguments()))
    routes.check(whole)
    models = as_tuple(whole.allocate())
    if destinations:
        check_destinations(call, tuple(map(_on_meta, destinations)), models)

    everywhere = [Replicate()] * mesh.ndim
    inputs: dict[str, Any] = {
        name: tensor if _is_dtensor(type(tensor)) else DTensor.from_local(tensor, mesh, everywhere)
        for name, tensor in given.items()
    }
    rule = RULES[op.name](whole) if op.name in RULES else {}
    # What is written to comes first: a cache is far larger than the rows that go into it.
    by_priority = {name: inputs[name] for name in (*op.mutates, *inputs) if name in inputs}
    splits = [_split_along(axis, by_priority, rule) for axis in range(mesh.ndim)]
    recorded = bool(needing_gradients(given))
    copies = {}  # of the inputs that the op writes to, where it cannot write to their own shards
    for name, tensor in inputs.items():
        own, gradient = _placements(splits, rule.get(name, ()))
        placed = tensor if tensor.placements == own else tensor.redistribute(placements=own)
        local = placed.to_local(grad_placements=gradient)
        if recorded and (name in op.mutates or any(given[name] is each for each in destinations)):
            local = local.clone()  # autograd follows a write to a DTensor, but not to its shard
        if name in op.mutates and (recorded or placed is not tensor):
            copies[name] = own
        setattr(call, name, local)

    result = op.call(*call.arguments())
    for name, own in copies.items():
        _write(given[name], _joined(getattr(call, name), mesh, own, given[name].shape))
    outputs = tuple(
        _joined(local, mesh, _placements(splits, range(local.ndim))[0], model.shape)
        for local, model in zip(as_tuple(result), models, strict=True)
    )
    for destination, output in zip(destinations, outputs, strict=False):
        _write(destination, output)
    outputs = destinations or outputs
    return outputs[0] if isinstance(result, Tensor) else outputs or None


ADAPTER = Adapter(_is_dtensor, _run)
