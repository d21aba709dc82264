"""Sample calls and float64 references, for pytest, `xfused coverage --verify` and the bench."""

import functools
import importlib
import pkgutil

from xfused.testing import cases
from xfused.testing.case import OpCases


@functools.cache
def all_cases() -> dict[str, OpCases]:
    """By op name. Each module in `cases` lists its own in CASES."""
    names = (module.name for module in pkgutil.iter_modules(cases.__path__))
    modules = (importlib.import_module(f"{cases.__name__}.{name}") for name in names)
    return {each.op: each for module in modules for each in module.CASES}


def cases_covering(op: str) -> OpCases | None:
    """The cases that exercise `op`, whether in their forward or their backward pass."""
    covering = (each for each in all_cases().values() if op in each.grad_ops)
    return all_cases().get(op) or next(covering, None)
