"""An op's entry points. Each looks up a route cached by the call's signature, or makes one."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from xfused import registry
from xfused.dispatch import library, routes, watchers
from xfused.dispatch.autograd import Runner, picker
from xfused.dispatch.compile_cache import join_cache_key
from xfused.dispatch.parameters import coerce
from xfused.dispatch.watchers import WATCHERS, run_cached, signature
from xfused.dispatch.writes import as_tuple, check_destinations, coincide, guarding_writes
from xfused.policy import current as current_policy

if TYPE_CHECKING:
    from xfused.dispatch.op import Op

MAX_CACHED_ROUTES = 512  # per op and entry point

Arguments = tuple[Any, ...]


class Adapter(NamedTuple):
    """Serves calls that have an argument of some other library's type."""

    claims: Callable[[type], bool]
    # run(op, arguments, destinations) returns what `op.call` or `op.call_into` would.
    run: Callable[[type["Op"], Arguments, Arguments], Any]


adapters: list[Adapter] = []


@functools.lru_cache(MAX_CACHED_ROUTES)
def _adapter_of(*kinds: type) -> Adapter | None:
    return next((each for each in adapters if any(map(each.claims, kinds))), None)


def _adapter_for(values: Arguments) -> Adapter | None:
    return _adapter_of(*map(type, values))


def _remember(cache: dict[Any, Runner], key: bytes | None, run: Runner) -> None:
    if key is not None:
        if len(cache) >= MAX_CACHED_ROUTES:
            cache.clear()
        cache[key] = run


def _accepting(given: Arguments, coerced: Arguments, run: Runner) -> Runner | None:
    """`run`, for arguments in the form that the user gave; None if a tensor had to be made."""
    pairs = list(zip(given, coerced, strict=True))
    if any(isinstance(new, Tensor) and old is not new for old, new in pairs):
        return None
    changed = {
        position: new
        for position, (old, new) in enumerate(pairs)
        if old is not new and (type(old) is not type(new) or old != new)
    }
    if not changed or hasattr(run, "add_launch"):  # a native plan has its attributes built in
        return run
    substitutes = tuple(changed.get(at) for at in range(len(given)))
    pick = picker([at + len(given) * (at in changed) for at in range(len(given))])
    return lambda args: run(pick(args + substitutes))


class Dispatcher:
    def __init__(self, op: type["Op"]) -> None:
        self.op = op
        # A bit for each argument that may be written to. Destinations follow the parameters.
        self.written = sum(
            1 << at for at, each in enumerate(op.parameters) if each.name in op.mutates
        )
        self.written_into = self.written | -1 << len(op.parameters)
        self.routes: dict[Any, Runner] = {}
        self.routes_into: dict[Any, Runner] = {}
        self.routes_below_autograd: dict[Any, Runner] = {}
        registry.caches += [self.routes, self.routes_into, self.routes_below_autograd]
        overloads = library.register(
            op, self._whole, self._kernel, self._kernel_autograd, self._coerce
        )
        self.whole_overload, self.kernel_overload = overloads.default, overloads.kernel

    def call(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.whole_overload(*self._coerce(args))
        result = run_cached(self.routes, args, self.written, current_policy().key, WATCHERS)
        if result is not NotImplemented:
            return result
        if adapter := _adapter_for(args):
            return adapter.run(self.op, args, ())
        if watchers.is_being_recorded(args):
            return self.whole_overload(*self._coerce(args))
        return self._route(*args)

    def call_into(self, destinations: Arguments, *args: Any) -> Any:
        """Writes the results to `destinations`, and returns them as `call` would its results."""
        if is_dynamo_compiling():
            return self._copy_into(destinations, self._coerce(args))
        everything = args + destinations
        scope = current_policy().key
        result = run_cached(self.routes_into, everything, self.written_into, scope, WATCHERS)
        if result is not NotImplemented:
            return result
        if adapter := _adapter_for(everything):
            return adapter.run(self.op, args, destinations)
        call = self.op(*self._coerce(args))
        for destination in destinations:
            if not isinstance(destination, Tensor):
                raise call.invalid("out to be a tensor", type(destination).__name__, TypeError)
        coerced = call.arguments() + destinations
        if self._key(coerced) is None:
            if not torch._C._is_tracing():
                routes.check(call, destinations)
        elif run := routes.route_into(call, destinations):
            run = guarding_writes(call, destinations, run)
            if accepting := _accepting(everything, coerced, run):
                key = signature(everything, self.written_into, scope, WATCHERS)
                _remember(self.routes_into, key, accepting)
            return run(coerced)
        return self._copy_into(destinations, call.arguments())

    def _coerce(self, args: Arguments) -> Arguments:
        return coerce(self.op.name, self.op.parameters, args)

    def _key(self, args: Arguments, watched_by: Arguments = WATCHERS) -> bytes | None:
        return signature(args, self.written, current_policy().key, watched_by)

    def _whole(self, *args: Any) -> Any:
        """What a compiled or exported graph calls, which may hand it an adapter's tensors."""
        join_cache_key()
        adapter = _adapter_for(args)
        return adapter.run(self.op, args, ()) if adapter else self._route(*args)

    def _route(self, *given: Any) -> Any:
        args = self._coerce(given)
        key = self._key(args)
        run = self.routes.get(key)
        if run is None:
            opaque = None if key else lambda args: self.kernel_overload(*args)
            call = self.op(*args)
            run = guarding_writes(call, (), routes.route(call, opaque))
            _remember(self.routes, key, run)
        if key and (accepting := _accepting(given, args, run)):
            _remember(self.routes, self._key(given), accepting)
        return run(args)

    def _copy_into(self, destinations: Arguments, args: Arguments) -> Any:
        """Leaves the write to `copy_`, which autograd, compilers and XLA all understand."""
        call = self.op(*args)
        needed = watchers.needing_gradients(call.tensors())
        if needed and call.backward_reads_inputs(needed):
            same = (lambda a, b: a is b) if is_dynamo_compiling() else coincide
            args = tuple(
                arg.clone()
                if isinstance(arg, Tensor) and any(same(arg, each) for each in destinations)
                else arg
                for arg in args
            )
        result = self.call(*args)
        if not torch.jit.is_tracing():
            check_destinations(call, destinations, result)
        for destination, value in zip(destinations, as_tuple(result), strict=True):
            destination.copy_(value)
        return destinations[0] if isinstance(result, Tensor) else destinations

    def _kernel(self, *given: Any) -> Any:
        run = self.routes_below_autograd.get(key := self._key(given, ()))
        if run is None:
            args = self._coerce(given)
            run = _accepting(given, args, routes.route_below_autograd(self.op(*args)))
            assert run is not None
            _remember(self.routes_below_autograd, key, run)
        return run(given)

    def _kernel_autograd(self, *args: Any) -> Any:
        cache, scope = self.routes_below_autograd, current_policy().key
        result = run_cached(cache, args, self.written, scope, WATCHERS)
        if result is not NotImplemented:
            return result
        tensors = self.op(*args).tensors()
        if watchers.needing_gradients(tensors) or watchers.needs_primitives(tensors.values()):
            return self._route(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self.kernel_overload(*args)
