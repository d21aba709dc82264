"""Decides how one checked call runs, and returns that as a function of the arguments."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from xfused import policy, registry
from xfused.dispatch import watchers
from xfused.dispatch.autograd import Runner, with_gradients
from xfused.dispatch.inlining import is_better_inlined
from xfused.dispatch.parameters import check_tensors, one_of
from xfused.dispatch.writes import as_tuple, check_destinations, check_writes
from xfused.dtypes import dtype_name
from xfused.registry import Kernel, Selection

if TYPE_CHECKING:
    from xfused.dispatch.op import Op


def check(call: "Op", destinations: tuple[Tensor, ...] = ()) -> Selection:
    """Raises for bad arguments, and otherwise gives the registry's choice."""
    check_tensors(call.name, call.parameters, call.arguments())
    selection = registry.select(call.name, call.main.device.type, call.kernel_dtype)
    if selection.kind == "unsupported":
        raise call.invalid(one_of(call.dtypes), dtype_name(call.kernel_dtype), TypeError)
    call.check()
    if destinations or call.mutates:
        check_writes(call, destinations)
    return selection


def _declined(reason: str) -> Selection:
    return Selection("decomposition", None, reason)


@functools.cache
def _warn_once(failure: str) -> None:
    message = f"xfused is running slower decompositions, because {failure}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _announce(call: "Op", selection: Selection) -> None:
    """Lets `explain`, `strict` and the warning about a broken backend see the final choice."""
    key = call.name, call.main.device.type, call.kernel_dtype
    if observer := policy.current().observer:
        observer(registry.cell(*key, selection))
    if selection.kernel is None and not call.main.is_meta:
        if policy.current().strict:
            raise registry.missing_kernel(*key, selection.reason)
        if failure := registry.load_backend(key[1]).failure:
            _warn_once(failure)


def _on_call(call: "Op", function: Callable[[Any], Any]) -> Runner:
    op = type(call)
    return lambda args: function(op(*args))


def _plain_runner(call: "Op", kernel: Kernel, destinations: tuple[Tensor, ...] = ()) -> Runner:
    if kernel.prepare is None:
        assert kernel.run is not None
        return _on_call(call, kernel.run)
    return kernel.prepare(call, destinations)


def _through_float16(call: "Op", kernel: Kernel) -> Runner:
    """Runs a float16 kernel on the bits of bfloat16 tensors."""
    op, backend = type(call), registry.load_backend(call.main.device.type)

    def relabel(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
        matches = isinstance(value, Tensor) and value.dtype == old
        return backend.bitcast(value, new) if matches else value

    def run(args: tuple[Any, ...]) -> Any:
        disguised = op(*[relabel(arg, torch.bfloat16, torch.float16) for arg in args])
        result = _plain_runner(disguised, kernel)(disguised.arguments())
        for name, original in op(*args).tensors().items():
            if backend.traced and name in op.mutates:  # there a bitcast is a copy, not a view
                original.copy_(relabel(getattr(disguised, name), torch.float16, original.dtype))
        restored = tuple(relabel(out, torch.float16, torch.bfloat16) for out in as_tuple(result))
        return restored[0] if isinstance(result, Tensor) else restored or None

    return run


def _kernel_runner(call: "Op", selection: Selection) -> tuple[Selection, Runner | None]:
    if selection.kernel is None:
        return selection, None
    build = _through_float16 if selection.kind == "fp16-bits" else _plain_runner
    try:
        return selection, build(call, selection.kernel)
    except registry.Refusal as refusal:
        if other := refusal.instead:
            return Selection(other.kind, other, str(refusal)), build(call, other)
        return _declined(str(refusal)), None


def _decomposition(call: "Op") -> Runner:
    op = type(call)

    def decomposed(args: tuple[Any, ...]) -> Any:
        with torch._C._DisableAutocast():  # it would change dtypes that the kernels keep
            return op(*args).decompose()

    return decomposed


def _can_stage(call: "Op", selection: Selection, needed: frozenset[str]) -> bool:
    """A plug-in's Python may have effects of its own, so only our lowerings are replayed."""
    ours = selection.kernel is not None and selection.kernel.kind == "xla"
    filled = all(tensor.numel() for tensor in call.tensors().values())
    return ours and filled and not call.backward_objection(needed)


def route(call: "Op", opaque: Runner | None) -> Runner:
    """`opaque` calls the kernel through PyTorch's dispatcher, for a call that something watches."""
    selection = check(call)
    if opaque is not None and selection.kernel and (other := selection.kernel.when_watched):
        selection = Selection(other.kind, other, "PyTorch's dispatcher has to see the call")
    tensors, kernel = call.tensors(), selection.kernel
    needed = watchers.needing_gradients(tensors)
    transparent = kernel is not None and kernel.differentiable and selection.kind != "fp16-bits"
    if kernel is not None and not transparent:
        reason = watchers.needs_primitives(tensors.values()) or call.backward_objection(needed)
        selection = _declined(reason) if reason else selection

    if opaque is not None and selection.kind == "native" and is_better_inlined(call):
        return _decomposition(call)  # by choice, so `strict` has nothing to object to

    backend = registry.load_backend(call.main.device.type)
    if selection.kernel is None or opaque is None or transparent or backend.traced:
        selection, compute = _kernel_runner(call, selection)
    else:
        compute = opaque
    _announce(call, selection)
    if compute is None:
        return _decomposition(call)
    if backend.stage and opaque is None and _can_stage(call, selection, needed):
        compute, transparent = backend.stage(call, compute), False
    return with_gradients(type(call), compute, needed) if needed and not transparent else compute


def route_below_autograd(call: "Op") -> Runner:
    """For the opaque op. Compilers rely on its outputs having the strides that `allocate` gives."""
    selection, compute = _kernel_runner(call, check(call))
    _announce(call, selection)
    if selection.kind == "native" and compute is not None:
        return compute
    op, inexact = type(call), compute or _decomposition(call)

    def restrided(args: tuple[Any, ...]) -> Any:
        outputs = op(*args).allocate()
        for output, value in zip(as_tuple(outputs), as_tuple(inexact(args)), strict=True):
            output.copy_(value)
        return outputs

    return restrided


def route_into(call: "Op", destinations: tuple[Tensor, ...]) -> Runner | None:
    """A kernel that writes straight to the destinations, if nothing else has to see the write."""
    selection = check(call, destinations)
    check_destinations(call, destinations, call.allocate())
    tensors = [*call.tensors().values(), *destinations]
    recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if recorded or selection.kind != "native" or selection.kernel is None:
        return None
    try:
        run = _plain_runner(call, selection.kernel, destinations)
    except registry.Refusal:
        return None
    _announce(call, selection)
    return run
