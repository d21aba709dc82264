"""Swaps the RoPE, RMS norms and gated MLPs of one transformers model.

A swapped module stays the same object, with the same parameters and hooks. Only its class changes,
to a subclass of the same name, so whatever finds modules by type or by name still finds it.
"""

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from xfused.integrations import model_parts
from xfused.integrations.model_parts import Forward, UnexpectedError

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")

Builder = Callable[[type[nn.Module]], Forward]


def patch(model: nn.Module) -> dict[str, str]:
    """Makes this model, and no other, use xfused. Returns each swapped module's name and op.

    It knows Llama, Mistral, Qwen2, Qwen3, Gemma 2 and Gemma 3, also inside a wrapper or a larger
    model. A part that has been changed to compute something else is left alone, with a warning.
    """
    _require_module("patch", model)
    swaps, left = [], {}
    for name, module in model.named_modules():
        original = _unfused(module) or type(module)
        if builder := _builder_for(original):
            try:
                fused = _fused_class(original)
                if "forward" in vars(module) and not _bound_copies(module):
                    raise UnexpectedError("its forward has been replaced")
                swaps.append((name, module, fused, _op_name(builder, module)))
            except UnexpectedError as reason:
                left[f"{original.__name__}, because {reason}"] = name
    if not swaps:
        raise ValueError(
            f"patch: expected a transformers model of the families {', '.join(FAMILIES)}, "
            f"got {type(model).__name__}, which has no part that xfused can replace"
            + "".join(f"; not {why}" for why in left)
        )
    for why, name in left.items():
        warnings.warn(f"xfused.patch left {name} and any other such {why}", stacklevel=2)
    for _, module, fused, _ in swaps:
        _change_class(module, fused)
    return {name: op for name, _, _, op in swaps}


def unpatch(model: nn.Module) -> list[str]:
    """Undoes `patch`. Returns the names of the modules that it restored."""
    _require_module("unpatch", model)
    restored = []
    for name, module in model.named_modules():
        if original := _unfused(module):
            _change_class(module, original)
            restored.append(name)
    return restored


def _require_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: expected a torch.nn.Module, got {type(model).__name__}")


def _builder_for(cls: type) -> Builder | None:
    """Only for transformers' very own classes: not a subclass, nor another class of that name."""
    for family in FAMILIES:
        home = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
        if cls.__module__ == home and getattr(sys.modules.get(home), cls.__name__, None) is cls:
            norm = model_parts.gemma_norm if "Gemma" in family else model_parts.llama_norm
            parts = {
                "RMSNorm": norm,
                "MLP": model_parts.gated_mlp,
                "Attention": model_parts.attention,
            }
            return parts.get(cls.__name__.removeprefix(family))
    return None


def _op_name(builder: Builder, module: nn.Module) -> str:
    if builder is model_parts.gated_mlp:
        return model_parts.gate_name(module)
    return "fused_rope" if builder is model_parts.attention else "rms_norm"


def _fused_class(original: Any) -> type[nn.Module]:
    rotary = getattr(sys.modules[original.__module__], model_parts.ROTARY, None)
    return _subclass(original, original.forward, rotary)


@functools.cache
def _subclass(original: Any, *relied_on: Any) -> type[nn.Module]:
    """`relied_on` is in the cache's key, so that code that was replaced since is checked again."""
    builder = _builder_for(original)
    assert builder is not None

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:  # noqa: N807
        if _unfused(self) is None:  # another library has subclassed it since
            return object.__reduce_ex__(self, protocol)
        return _new_fused, (original,), self.__getstate__()

    members = {"forward": builder(original), "__reduce_ex__": __reduce_ex__, "_unfused": original}
    return type(original.__name__, (original,), members)


def _new_fused(original: type[nn.Module]) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_fused_class(original))


def _unfused(module: nn.Module) -> type[nn.Module] | None:
    original: type[nn.Module] | None = vars(type(module)).get("_unfused")
    return original


def _bound_copies(module: nn.Module) -> list[str]:
    """Where the module holds its class's `forward`. accelerate's device hooks keep it so."""
    held = ((name, vars(module).get(name)) for name in ("forward", "_old_forward"))
    return [name for name, f in held if getattr(f, "__func__", None) is type(module).forward]


def _change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    for name in _bound_copies(module):
        vars(module)[name] = types.MethodType(cls.forward, module)
    module.__class__ = cls
