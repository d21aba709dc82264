"""Tells the registry of the built-in backends. Each is imported at its first use."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from xfused import registry, threads  # noqa: F401 - threads must see every fork


def _lazy(device: str, function: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(f"{__name__}.{device}"), function)(*args)


registry.backends["cpu"] = registry.Backend(_lazy("cpu", "load"))
registry.backends["cuda"] = registry.Backend(
    _lazy("cuda", "load"), functools.cache(_lazy("cuda", "absence"))
)
registry.backends["xla"] = registry.Backend(
    _lazy("xla", "load"),
    functools.cache(_lazy("xla", "absence")),
    bitcast=_lazy("xla.bitcast", "bitcast"),
    traced=True,
    stage=_lazy("xla.staging", "stage"),
)
