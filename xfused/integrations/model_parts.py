"""Fused `forward` methods for the parts of a transformers model.

Each builder takes the class that it stands in for. It first runs that class's own code on a small
input, and raises `UnexpectedError` unless the result is what the fused method would compute.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xfused.ops.gated import geglu, swiglu
from xfused.ops.norm import RmsNorm
from xfused.ops.rope import fused_rope

Forward = Callable[..., Any]

ROTARY, FUSED_ROTARY = "apply_rotary_pos_emb", "_xfused_apply_rotary_pos_emb"


class UnexpectedError(Exception):
    """A part does not compute what xfused would replace it with."""


def _probe(*shape: int, phase: float = 0.0) -> Tensor:
    """Varied values, which leave the random generator alone."""
    count = torch.Size(shape).numel()
    return 2 * (torch.arange(count, dtype=torch.float32, device="cpu") + phase).sin().view(shape)


def _require_same(what: str, theirs: Forward, ours: Forward, *args: Any) -> None:
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(theirs(*args), ours(*args))
    except Exception as error:  # the code may be anyone's
        raise UnexpectedError(f"{what} is not the function that xfused knows") from error


def _checked_norm(original: type[nn.Module], forward: Forward) -> Forward:
    norm = original(8, eps=0.25)
    norm.weight = nn.Parameter(_probe(8, phase=0.5))
    _require_same("its forward", original.forward, forward, norm, _probe(3, 8))
    return forward


# These skip `xfused.rms_norm`, which follows `F.rms_norm` under autocast. transformers does not.


def llama_norm(original: type[nn.Module]) -> Forward:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != hidden_states.dtype:
            hidden_states = hidden_states.to(torch.promote_types(hidden_states.dtype, weight.dtype))
        return RmsNorm.call(hidden_states, weight.shape[0], weight, self.variance_epsilon, 0.0)

    return _checked_norm(original, forward)


def gemma_norm(original: type[nn.Module]) -> Forward:
    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self.weight
        return RmsNorm.call(x, weight.shape[0], weight, self.eps, 1.0)

    return _checked_norm(original, forward)


def _tanh_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return geglu(gate, up, approximate="tanh")


@functools.cache
def _gates() -> dict[type, Forward]:
    from transformers import activations

    return {
        nn.SiLU: swiglu,
        activations.SiLUActivation: swiglu,
        activations.GELUActivation: geglu,
        activations.GELUTanh: _tanh_geglu,
        activations.NewGELUActivation: _tanh_geglu,
    }


def gate_name(mlp: nn.Module) -> str:
    """The op that serves this MLP's activation."""
    activation: Any = mlp.act_fn
    gate = _gates().get(type(activation))
    if gate is None:
        raise UnexpectedError(f"xfused has no gated form of {type(activation).__name__}")
    _require_same(
        "its activation",
        lambda x, up: activation.forward(x.clone()) * up,
        gate,
        _probe(8),
        _probe(8, phase=1),
    )
    return "swiglu" if gate is swiglu else "geglu"


def gated_mlp(original: type[nn.Module]) -> Forward:
    gates, unfused = _gates(), original.forward

    def forward(self: Any, x: Tensor) -> Tensor:
        activation = self.act_fn
        gate = gates.get(type(activation))
        # The activation may have been replaced since, or given hooks, which expect to be called.
        if gate is None or activation._forward_hooks or activation._forward_pre_hooks:
            return unfused(self, x)
        return self.down_proj(gate(self.gate_proj(x), self.up_proj(x)))

    mlp = types.SimpleNamespace(
        gate_proj=torch.neg, up_proj=torch.cos, down_proj=torch.atan, act_fn=nn.SiLU()
    )
    _require_same("its forward", unfused, forward, mlp, _probe(3, 8))
    return forward


def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    return fused_rope(q, k, sin=sin, cos=cos, layout="bhsd" if unsqueeze_dim == 1 else "bshd")


def _calling_fused_rotary(function: Any) -> Forward:
    """A copy of the function, and of the decorators round it, that looks up FUSED_ROTARY."""
    code, closure = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in closure or ()):
            raise UnexpectedError("its forward has a decorator that xfused cannot see through")
        replacement = _calling_fused_rotary(inner)
        closure = tuple(
            types.CellType(replacement) if cell.cell_contents is inner else cell for cell in closure
        )
    elif ROTARY in code.co_names:
        names = tuple(FUSED_ROTARY if name == ROTARY else name for name in code.co_names)
        code = code.replace(co_names=names)
    else:
        raise UnexpectedError(f"its forward does not call {ROTARY}")
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    if inner:
        copy.__wrapped__ = replacement  # type: ignore[attr-defined]
    return copy


def attention(original: type[nn.Module]) -> Forward:
    """The class's own method with one call redirected, since it changes with every release."""
    forward = _calling_fused_rotary(original.forward)
    namespace = inspect.unwrap(original.forward).__globals__
    heads = _probe(2, 4, 3, 8), _probe(2, 2, 3, 8, phase=1)
    tables = _probe(2, 3, 8, phase=2), _probe(2, 3, 8, phase=3)
    _require_same(ROTARY, namespace[ROTARY], _rotary, *heads, *tables)
    namespace[FUSED_ROTARY] = _rotary  # a new name, which only patched modules look up
    return forward
