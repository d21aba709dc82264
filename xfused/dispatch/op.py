"""The base class of ops. An instance is one call: its fields are the arguments."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from xfused import registry
from xfused.dispatch.dispatcher import Dispatcher
from xfused.dispatch.parameters import Parameter
from xfused.dtypes import FLOATS

Gradients = Mapping[str, Tensor | None]


@dataclass_transform(eq_default=False)
class Op:
    """Subclass with `name=` to define an op; without, to share code between ops.

    A subclass annotates its parameters as fields, the main tensor first, and writes `check`,
    `allocate` and `decompose`. That makes it run, with gradients, on every device.
    """

    name: ClassVar[str]
    parameters: ClassVar[tuple[Parameter, ...]]
    call: ClassVar[Callable[..., Any]]  # call(*arguments)
    call_into: ClassVar[Callable[..., Any]]  # call_into(destinations, *arguments)

    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOATS
    moves_data: ClassVar[bool] = False  # does no arithmetic, so float16's kernel can serve bfloat16
    mutates: ClassVar[tuple[str, ...]] = ()
    overwritable: ClassVar[tuple[str, ...]] = ()  # inputs that a destination may coincide with
    differentiable: ClassVar[tuple[str, ...]] = ()  # inputs that `backward` gives gradients for

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(cls, eq=False, repr=False)
        if name is None:
            return
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls.name = name
        cls.parameters = tuple(Parameter.of(field.name, field.type) for field in fields)
        registry.ops[name] = registry.OpInfo(
            cls.dtypes, tuple(field.name for field in fields), cls.moves_data
        )
        dispatcher = Dispatcher(cls)
        cls.call, cls.call_into = dispatcher.call, dispatcher.call_into

    def arguments(self) -> tuple[Any, ...]:
        return tuple(getattr(self, parameter.name) for parameter in self.parameters)

    def tensors(self) -> dict[str, Tensor]:
        values = ((parameter.name, getattr(self, parameter.name)) for parameter in self.parameters)
        return {name: value for name, value in values if isinstance(value, Tensor)}

    @property
    def main(self) -> Tensor:
        tensor: Tensor = getattr(self, self.parameters[0].name)
        return tensor

    @property
    def kernel_dtype(self) -> torch.dtype:
        """The dtype in the registry's key."""
        return self.main.dtype

    def invalid(self, expected: str, got: Any, error: type[Exception] = ValueError) -> Exception:
        """The exception for a bad argument. A tensor is reported by its shape."""
        shown = list(got.shape) if isinstance(got, Tensor) else got
        return error(f"{self.name}: expected {expected}, got {shown}")

    def check(self) -> None:
        """Raises for bad arguments. It may look at shapes and dtypes, never at values."""

    def allocate(self) -> Any:
        """Uninitialised outputs, in the form that `decompose` returns."""
        raise NotImplementedError

    def decompose(self) -> Any:
        """The op in PyTorch primitives. Its return annotation gives the op's schema."""
        raise NotImplementedError

    def inline_below(self) -> int:
        """Under this many elements, torch.compile's code for `decompose` beats calling the kernel.

        Measured on CPU. 0 keeps the kernel on every device.
        """
        return 1 << 18

    def backward_objection(self, needed: frozenset[str]) -> str:
        """Why `backward` cannot give these inputs' gradients, or "". Then `decompose` does."""
        uncovered = sorted(needed.difference(self.differentiable))
        return f"no kernel gives the gradient of {', '.join(uncovered)}" if uncovered else ""

    def save(self, result: Any) -> tuple[Any, ...]:
        """What `backward` takes after its first two arguments. It may not read tensors' values."""
        return self.arguments()

    def constant_outputs(self, result: Any, needed: frozenset[str]) -> list[Tensor]:
        """The outputs that do not depend on the inputs in `needed`."""
        return []

    def backward_reads_inputs(self, needed: frozenset[str]) -> bool:
        """False spares an in-place call the copy of what it overwrites."""
        return True

    # backward(needed, output_gradients, *saved): an output that was not used has None.
    backward: ClassVar[Callable[..., Gradients]]
