"""An op's parameters: from each annotation, a schema type and a conversion of what users pass."""

import numbers
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from xfused.dispatch.watchers import has_lost_its_memory
from xfused.dtypes import FLOATS, INDICES, as_dtype, dtype_name

FloatTensor = Annotated[Tensor, "float"]
IndexTensor = Annotated[Tensor, "index"]  # int32 or int64; a list of ints is accepted too
Number = Annotated[int | float, "number"]
REALS = (numbers.Real, torch.SymFloat, torch.SymInt)

# A conversion returns None for a value that it cannot take. torch.compile traces these, and in
# torch 2.9 it cannot trace `isinstance(value, A | B)`.


def _tensor(value: Any) -> Any:
    return value if isinstance(value, Tensor) else None


def _integer(value: Any) -> Any:
    if isinstance(value, bool):
        return None
    if isinstance(value, (int, torch.SymInt)):
        return value
    return operator.index(value) if isinstance(value, numbers.Integral) else None


def _real(value: Any) -> Any:
    return float(value) if isinstance(value, REALS) else None


def _number(value: Any) -> Any:
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    return int(value) if isinstance(value, numbers.Integral) else _real(value)


def _flag(value: Any) -> Any:
    return bool(value) if not isinstance(value, Tensor) and value in (0, 1) else None


def _text(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else None


def _integers(value: Any) -> Any:
    items = tuple(_integer(item) for item in (value if isinstance(value, Sequence) else [value]))
    return None if any(item is None for item in items) else items


def _dtype(value: Any) -> Any:
    try:
        return value if isinstance(value, torch.dtype) else as_dtype(value)
    except (TypeError, ValueError):
        return None


class Kind(NamedTuple):
    schema: str
    expected: str
    convert: Callable[[Any], Any]
    dtypes: tuple[torch.dtype, ...] = ()


_KINDS: dict[Any, Kind] = {
    Tensor: Kind("Tensor", "a tensor", _tensor),
    FloatTensor: Kind("Tensor", "a tensor", _tensor, FLOATS),
    IndexTensor: Kind("Tensor", "a tensor", _tensor, INDICES),
    int: Kind("SymInt", "an int", _integer),
    float: Kind("float", "a number", _real),
    Number: Kind("Scalar", "a number", _number),
    bool: Kind("bool", "True or False", _flag),
    str: Kind("str", "a string", _text),
    tuple[int, ...]: Kind("SymInt[]", "an int or a sequence of ints", _integers),
    torch.dtype: Kind("ScalarType", "a dtype", _dtype),
}


def one_of(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = map(dtype_name, dtypes)
    return f"{', '.join(others)} or {last}" if others else last


class Parameter(NamedTuple):
    name: str
    kind: Kind
    optional: bool

    @classmethod
    def of(cls, name: str, annotation: Any) -> "Parameter":
        members = typing.get_args(annotation)
        optional = type(None) in members
        return cls(name, _KINDS[members[0] if optional else annotation], optional)

    def schema(self, alias: str) -> str:
        return f"{self.kind.schema}{alias}{'?' * self.optional} {self.name}"


def coerce(op: str, parameters: tuple[Parameter, ...], given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments in their one canonical form. torch.compile traces this function."""
    coerced: list[Any] = []
    for (name, kind, optional), value in zip(parameters, given, strict=True):
        if value is None and optional:
            coerced.append(None)
            continue
        if kind.dtypes == INDICES and isinstance(value, (list, tuple, range)):
            device = next((other.device for other in given if isinstance(other, Tensor)), None)
            listed = torch.as_tensor(value, device=device)
            value = listed if listed.numel() else listed.long()  # noqa: PLW2901
        converted = None if value is None else kind.convert(value)
        if converted is None:
            got = (
                repr(value)
                if isinstance(value, (str, int, float, type(None)))
                else type(value).__name__
            )
            raise TypeError(f"{op}: expected {name} to be {kind.expected}, got {got}")
        coerced.append(converted)
    return tuple(coerced)


def check_tensors(op: str, parameters: tuple[Parameter, ...], args: tuple[Any, ...]) -> None:
    """Every tensor is dense, has a dtype that its annotation allows, and is on one device."""
    first: tuple[str, torch.device] | None = None
    for (name, kind, _), value in zip(parameters, args, strict=True):
        if not isinstance(value, Tensor):
            continue
        if value.layout != torch.strided or value.is_nested:
            got = "a nested one" if value.is_nested else value.layout
            raise TypeError(f"{op}: expected {name} to be a dense tensor, got {got}")
        if has_lost_its_memory(value):  # PyTorch's own arithmetic would crash on it
            raise ValueError(f"{op}: expected {name} to have memory, got a storage of size 0")
        if kind.dtypes and value.dtype not in kind.dtypes:
            raise TypeError(
                f"{op}: expected {name} to be {one_of(kind.dtypes)}, got {dtype_name(value.dtype)}"
            )
        first = first or (name, value.device)
        if value.device != first[1]:
            raise ValueError(
                f"{op}: expected {name} on {first[1]}, where {first[0]} is, got {value.device}"
            )
