"""The XLA backend. Kernels are Python that torch-xla traces into the surrounding graph."""

import importlib
import importlib.util
import pkgutil

from xfused.backends.xla import lowerings


def absence() -> str:
    if importlib.util.find_spec("torch_xla") is None:
        return "torch-xla is not installed"
    try:
        importlib.import_module("torch_xla").device()
    except Exception as error:  # it raises many kinds, one for each way that it can be broken
        return f"torch-xla does not start: {error}"
    return ""


def load() -> None:
    for module in pkgutil.iter_modules(lowerings.__path__):
        importlib.import_module(f"{lowerings.__name__}.{module.name}")
