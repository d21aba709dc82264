"""Records how a call becomes kernel launches, so that later calls like it only replay them.

A planner gets the call and its outputs as meta tensors. It may take any view of them, at no cost to
later calls, and hands the views to `Recorder.launch`.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from xfused.dispatch import Op
from xfused.dispatch.watchers import has_address
from xfused.dispatch.writes import as_tuple, written_positions
from xfused.registry import Refusal

if TYPE_CHECKING:
    from xfused.backends.native.library import Library

F = TypeVar("F", bound=Callable[..., Any])

MAX_DIMS = 8  # kMaxDims in abi.h
DTYPE_CODES = {
    dtype: code
    for code, dtype in enumerate(
        (
            *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
            *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
        ),
        start=1,
    )
}

PLANNERS: dict[type[Op], tuple[str, Callable[..., None]]] = {}
TORCH_KERNELS: dict[type[Op], Callable[[Any], Any]] = {}


def planner(*ops: type[Op], kernel: str) -> Callable[[F], F]:
    """Makes `ops` native for the dtypes that a library has `kernel` in.

    The function takes (recorder, call, outputs).
    """

    def register(function: F) -> F:
        PLANNERS.update(dict.fromkeys(ops, (kernel, function)))
        return function

    return register


def torch_kernel(op: type[Op]) -> Callable[[F], F]:
    """Serves `op` with PyTorch's own kernel where it is not native, and when the call is watched.

    The function takes the call.
    """

    def register(function: F) -> F:
        TORCH_KERNELS[op] = function
        return function

    return register


class Recorder:
    def __init__(self, library: "Library", device: torch.device) -> None:
        self.library, self.device = library, device
        self.slots: list[Any] = []  # each tensor's meta storage, which all its views share
        self.allocators: list[Callable[[], Tensor]] = []
        self.launches: list[tuple[int, list[Any], tuple[float, ...]]] = []
        self.elements = 0

    def stand_in(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            self.slots.append(None)
            return value
        meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        self.slots.append(meta.untyped_storage())
        return meta

    def allocated(self, like: Tensor) -> Tensor:
        self.allocators.append(self.library.allocator(like, self.device))
        return self.stand_in(like)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialised buffer that lasts for one call."""
        return self.allocated(torch.empty(shape, dtype=dtype, device="meta"))

    def owns(self, view: Tensor) -> bool:
        """Whether the call allocates this memory, which is then no argument's."""
        return self.slot_of(view) >= len(self.slots) - len(self.allocators)

    def launch(
        self, kernel: str, dtype: torch.dtype, tensors: Sequence[Tensor | None], *scalars: float
    ) -> None:
        """Adds a launch. The kernel reads tensors, and scalars, in the order given."""
        operands = [self._operand(tensor) for tensor in tensors]
        self.launches.append((self.library.functions[kernel, dtype], operands, scalars))

    def _operand(self, view: Tensor | None) -> tuple[Any, ...]:
        if view is None:
            return -1, 0, 0, (), ()
        if view.ndim > MAX_DIMS:
            raise Refusal(f"the strides need more than {MAX_DIMS} dimensions")
        self.elements = max(self.elements, view.numel())
        offset = view.storage_offset() * view.element_size()
        return self.slot_of(view), offset, DTYPE_CODES[view.dtype], tuple(view.shape), view.stride()

    def slot_of(self, view: Tensor) -> int:
        storage = view.untyped_storage()
        for slot, candidate in enumerate(self.slots):
            if candidate is storage:
                return slot
        raise AssertionError("a planner may only take views; this tensor is a copy")


class Recording(NamedTuple):
    """Slots number the call's arguments and destinations, then what the allocators make."""

    op: str
    arguments: int
    allocators: tuple[Callable[[], Tensor], ...]
    launches: list[tuple[int, list[Any], tuple[float, ...]]]  # function, operands, scalars
    results: list[int]
    written: list[int]  # the arguments and destinations whose versions it raises
    single: bool  # the op returns a tensor, not a tuple
    elements: int  # in the largest operand


def record(
    recorder: Recorder, plan: Callable[..., None], call: Op, destinations: tuple[Tensor, ...]
) -> Recording:
    for name, tensor in call.tensors().items():
        if not has_address(tensor):
            raise Refusal(f"{name} has no memory of its own")
    model = call.allocate()
    meta_call = type(call)(*map(recorder.stand_in, call.arguments()))
    outputs = tuple(map(recorder.stand_in, destinations))
    arguments = len(recorder.slots)
    outputs = outputs or tuple(map(recorder.allocated, as_tuple(model)))
    single = isinstance(model, Tensor)
    plan(recorder, meta_call, outputs[0] if single else outputs)
    results = [recorder.slot_of(output) for output in outputs]
    allocators = tuple(recorder.allocators)
    written = list(written_positions(call, destinations))
    return Recording(
        call.name,
        arguments,
        allocators,
        recorder.launches,
        results,
        written,
        single,
        recorder.elements,
    )
