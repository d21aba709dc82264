"""Which kernels the current thread may use: `strict`, `disable_kernels` and XFUSED_DISABLE."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from xfused.dtypes import as_dtype


class Rule(NamedTuple):
    """Matches kernels by key; None matches all."""

    op: str | None
    device: str | None
    dtype: torch.dtype | None

    @classmethod
    def parse(cls, op: Any, device: Any, dtype: Any) -> "Rule":
        def text(value: Any) -> str | None:
            name = "*" if value is None else str(getattr(value, "__name__", value)).strip().lower()
            return None if name in ("*", "") else name

        device_name = text(device)
        return cls(
            text(op),
            device_name and device_name.partition(":")[0],
            as_dtype(dtype.strip() if isinstance(dtype, str) else dtype) if text(dtype) else None,
        )

    def matches(self, op: str, device: str, dtype: torch.dtype) -> bool:
        return (
            self.op in (None, op) and self.device in (None, device) and self.dtype in (None, dtype)
        )


_serial_numbers = itertools.count()


@dataclass
class Policy:
    strict: bool = False
    disabled: frozenset[Rule] = frozenset()
    observer: Callable[[Any], None] | None = None  # is given the Cell of each route that is chosen
    key: str = field(init=False)  # tells apart the routes cached under different policies

    def __post_init__(self) -> None:
        rules = sorted(map(tuple, self.disabled), key=str)
        self.key = f"{self.strict}{rules}" if self.strict or rules else ""
        if self.observer is not None:  # a cached route would go unobserved
            self.key += str(next(_serial_numbers))


_policy = ContextVar("xfused_policy", default=Policy())  # noqa: B039 - never mutated
current = _policy.get


@contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    token = _policy.set(replace(current(), **changes))
    try:
        # Autograd's own threads would not see the policy, so backward passes stay on this one.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _policy.reset(token)


def parse_rules(text: str) -> frozenset[Rule]:
    """Reads `op:device:dtype,...`. A part that is `*` or left off matches all."""
    rules = set()
    for entry in filter(str.strip, text.split(",")):
        parts = entry.split(":")
        if len(parts) > 3:
            raise ValueError(f"expected op:device:dtype, got {entry!r}")
        rules.add(Rule.parse(*parts, *[None] * (3 - len(parts))))
    return frozenset(rules)
