"""The map from (op, device, dtype) to a kernel, the order of selection, and the reasons for it."""

import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from xfused import policy
from xfused.dtypes import ALL_DTYPES, FLOATS, as_dtype, dtype_name

ENTRY_POINT_GROUP = "xfused.backends"

F = TypeVar("F", bound=Callable[..., Any])


class MissingKernelError(NotImplementedError):
    """A call under `strict()` would have run a decomposition."""


class Refusal(Exception):  # noqa: N818 - an answer, not an error
    """Raised by a kernel that cannot take these arguments. `instead` runs, or the decomposition."""

    def __init__(self, reason: str, instead: "Kernel | None" = None) -> None:
        super().__init__(reason)
        self.instead = instead


class OpInfo(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    parameters: tuple[str, ...]
    moves_data: bool


@dataclass(frozen=True)
class Kernel:
    """One way to compute an op. It has either `run` or `prepare`."""

    kind: str
    run: Callable[[Any], Any] | None = None  # takes an Op
    # Takes an Op and its destinations, and returns a function that serves every call like it.
    prepare: Callable[[Any, tuple[torch.Tensor, ...]], Callable[[tuple[Any, ...]], Any]] | None = (
        None
    )
    differentiable: bool = False  # made of PyTorch calls that autograd sees through
    objection: Callable[[], str] = str  # why this machine cannot use the kernel, or ""
    when_watched: "Kernel | None" = None  # runs instead if PyTorch's dispatcher has to see the call


@dataclass
class Backend:
    load: Callable[[], None] = lambda: None  # registers the kernels, or raises
    absence: Callable[[], str] = str  # why this machine lacks the device, or ""
    bitcast: Callable[[torch.Tensor, torch.dtype], torch.Tensor] = torch.Tensor.view
    traced: bool = False  # the device records PyTorch calls, so kernels run as plain Python
    stage: Callable[[Any, Any], Any] | None = None  # makes a traced kernel cheaper to call again
    loaded: bool = field(default=False, init=False)
    failure: str = field(default="", init=False)


class Selection(NamedTuple):
    kind: str
    kernel: Kernel | None
    reason: str


@dataclass(frozen=True)
class Cell:
    """One entry of the coverage matrix."""

    op: str
    device: str
    dtype: str
    kernel: str
    available: bool
    reason: str


ops: dict[str, OpInfo] = {}
backends: dict[str, Backend] = {}
kernels: dict[tuple[str, str, torch.dtype], Kernel] = {}
caches: list[dict[Any, Any]] = []  # of routes, which a change of kernels makes stale
_loading = threading.RLock()


def register_kernel(
    op: str, device: str, dtypes: Any, *, override: bool = False
) -> Callable[[F], F]:
    """Registers the decorated function as the kernel of `op` on `device`, for `dtypes`.

    The function takes the op's checked arguments by position and returns new tensors.
    """
    op = require_op(op)
    device = str(device).lower().partition(":")[0]
    listed = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    resolved = [as_dtype(dtype) for dtype in listed]

    def register(function: F) -> F:
        parameters = ops[op].parameters
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError as mismatch:
            expected = ", ".join(parameters)
            raise TypeError(
                f"{op}: expected a kernel that takes ({expected}): {mismatch}"
            ) from None
        backends.setdefault(device, Backend())
        load_backend(device)
        kernel = Kernel("plugin", run=lambda call: function(*call.arguments()))
        add_kernel(op, device, resolved, kernel, override=override)
        return function

    return register


def add_kernel(
    op: str, device: str, dtypes: Iterable[torch.dtype], kernel: Kernel, *, override: bool = False
) -> None:
    keys = [(op, device, dtype) for dtype in dtypes]
    for key in keys:
        if key in kernels and not override:
            raise ValueError(
                f"{op}: {device} already has a {kernels[key].kind} kernel for "
                f"{dtype_name(key[2])}; pass override=True to replace it"
            )
    kernels.update(dict.fromkeys(keys, kernel))
    forget_routes()


@contextmanager
def replaced_kernel(op: str, device: str, dtype: torch.dtype, kernel: Kernel) -> Iterator[None]:
    """For verification. Unlike a policy, this holds in every thread."""
    load_backend(device)
    original = kernels.get((op, device, dtype))
    add_kernel(op, device, [dtype], kernel, override=True)
    try:
        yield
    finally:
        del kernels[op, device, dtype]
        add_kernel(op, device, [dtype] if original else [], original or kernel)


def forget_routes() -> None:
    for cache in caches:
        cache.clear()


def require_op(op: Any) -> str:
    name = str(getattr(op, "__name__", op)).lower()
    if name not in ops:
        raise ValueError(f"expected one of the ops {', '.join(sorted(ops))}; got {name!r}")
    return name


def load_backend(device: str) -> Backend:
    """Loads a backend at its first use. A failure is kept as a reason, and never raised."""
    backend = backends.get(device) or Backend()
    with _loading:
        if not backend.loaded:
            backend.loaded = True
            try:
                backend.load()
            except Exception as error:
                backend.failure = f"the {device} kernels did not load: {error}"
    return backend


@functools.cache
def _unloaded_plugins() -> Iterator[Any]:
    """One shared iterator, so that a plug-in which calls an op as it loads is not loaded again."""
    from importlib.metadata import entry_points

    return iter(entry_points(group=ENTRY_POINT_GROUP))


def _load_plugins() -> None:
    for entry in _unloaded_plugins():
        try:
            loaded = entry.load()
            if callable(loaded):
                loaded()
        except Exception as error:
            reason = f"the plug-in {entry.name!r} did not load: {error}"
            backends.setdefault(entry.name, Backend(absence=reason.__str__))
            warnings.warn(f"xfused: {reason}", RuntimeWarning, stacklevel=2)


def devices() -> list[str]:
    """The devices that have a backend, plug-ins included."""
    with _loading:
        _load_plugins()
    return list(backends)


@functools.cache
def _disabled_by_environment() -> frozenset[policy.Rule]:
    try:
        return frozenset(map(_checked, policy.parse_rules(os.environ.get("XFUSED_DISABLE", ""))))
    except ValueError as error:
        raise ValueError(f"XFUSED_DISABLE: {error}") from None


def _checked(rule: policy.Rule) -> policy.Rule:
    if rule.op is not None:
        require_op(rule.op)
    if rule.device is not None and rule.device not in devices():
        raise ValueError(f"expected one of the devices {', '.join(devices())}; got {rule.device!r}")
    return rule


def user_choices() -> str:
    """What steers selection besides the code: plug-ins' kernels, and disabled ones."""
    devices()
    plugged = [key for key, kernel in kernels.items() if kernel.kind == "plugin"]
    disabled = policy.current().disabled | _disabled_by_environment()
    return " ".join(sorted(map(str, [*plugged, *disabled])))


def _objection(op: str, device: str, dtype: torch.dtype) -> str:
    """Why the kernel with exactly this key cannot be used, or ""."""
    kernel = kernels.get((op, device, dtype))
    if kernel is None:
        return load_backend(device).failure or f"no {dtype_name(dtype)} kernel for {device}"
    for source, rules in (
        ("disable_kernels", policy.current().disabled),
        ("XFUSED_DISABLE", _disabled_by_environment()),
    ):
        if any(rule.matches(op, device, dtype) for rule in rules):
            return f"the {dtype_name(dtype)} kernel is disabled by {source}"
    return kernel.objection()


def select(op: str, device: str, dtype: torch.dtype) -> Selection:
    """The kernel for the key; else float16's, if only bits move; else the decomposition."""
    devices()
    load_backend(device)
    reason = _objection(op, device, dtype)
    if not reason:
        return Selection(kernels[op, device, dtype].kind, kernels[op, device, dtype], "")
    if dtype not in ops[op].dtypes:
        return Selection("unsupported", None, f"{op} does not take {dtype_name(dtype)}")
    if dtype == torch.bfloat16 and ops[op].moves_data and not _objection(op, device, torch.float16):
        return Selection("fp16-bits", kernels[op, device, torch.float16], reason)
    return Selection("decomposition", None, reason)


def missing_kernel(op: str, device: str, dtype: torch.dtype, reason: str) -> MissingKernelError:
    offers = []
    for other in devices():
        load_backend(other)
        names = [dtype_name(key[2]) for key in kernels if key[:2] == (op, other)]
        if names:
            offers.append(f"{other} ({', '.join(sorted(names))})")
    return MissingKernelError(
        f"{op}: strict() forbids the decomposition for {dtype_name(dtype)} on {device}: {reason}. "
        f"Kernels exist for {'; '.join(offers) or 'no device'}"
    )


def cell(op: str, device: str, dtype: torch.dtype, selection: Selection) -> Cell:
    absence = load_backend(device).absence()
    reason = "; ".join(filter(None, (absence, selection.reason)))
    available = not absence and selection.kind != "unsupported"
    return Cell(op, device, dtype_name(dtype), selection.kind, available, reason)


def op_dtypes(op: str) -> list[torch.dtype]:
    """The floats, which every op has a cell for, then whatever else the op takes."""
    taken = {*FLOATS, *ops[op].dtypes, *(key[2] for key in kernels if key[0] == op)}
    return [dtype for dtype in ALL_DTYPES if dtype in taken] + sorted(
        taken - {*ALL_DTYPES}, key=str
    )


def coverage() -> list[Cell]:
    """A cell for every op, device and dtype: what would run, and whether it can on this machine."""
    return [
        cell(op, device, dtype, select(op, device, dtype))
        for op in sorted(ops)
        for device in devices()
        for dtype in op_dtypes(op)
    ]


@contextmanager
def strict() -> Iterator[None]:
    """In this block and thread, a call that would run a decomposition raises instead."""
    with policy.scoped(strict=True):
        yield


@contextmanager
def disable_kernels(op: Any = None, device: Any = None, dtype: Any = None) -> Iterator[None]:
    """In this block and thread, matching kernels are passed over. None matches all."""
    rule = _checked(policy.Rule.parse(op, device, dtype))
    with policy.scoped(disabled=policy.current().disabled | {rule}):
        yield


class _Explained(Exception):  # noqa: N818 - carries an answer out of the call
    """Stops a call made by `explain`, once its route is known."""


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Cell:
    """The cell that `function(*args, **kwargs)` would use, with the reason. No kernel runs."""

    def stop(found: Cell) -> None:
        raise _Explained(found)

    try:
        with policy.scoped(observer=stop):
            function(*args, **kwargs)
    except _Explained as explained:
        found: Cell = explained.args[0]
        return found
    raise ValueError(f"explain: expected a call of an xfused op, but {function!r} made none")
