"""The cos and sin tables of a rotary embedding."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import IndexTensor, Op
from xfused.dispatch.parameters import coerce
from xfused.dispatch.watchers import has_host_values
from xfused.ops.checks import require_positive
from xfused.ops.rotary_scaling import OP, Scaling
from xfused.ops.rotation import angles_at, default_frequencies, join_pairs

DEFAULT_BASE = 10000.0


def fused_get_rotary_embedding(
    position_ids: Tensor,
    rotary_dim: int,
    *,
    base: float = DEFAULT_BASE,
    interleaved: bool = False,
    scaling: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Returns `(cos, sin)`, each of shape `position_ids.shape + [rotary_dim]`.

    Args:
        scaling: a transformers config's `rope_parameters`: linear, dynamic, llama3, yarn or
            longrope. Its `rope_theta`, if it has one, is the base.
    """
    frequencies, gain = None, 1.0
    if scaling is not None:
        frequencies, gain = _scaled(position_ids, rotary_dim, base, scaling)
    return RotaryTables.call(position_ids, frequencies, rotary_dim, base, gain, interleaved, dtype)


def _plain(positions: Any) -> Any:
    """For a scaling's own arithmetic, which no adapter sees."""
    if hasattr(positions, "full_tensor"):  # a DTensor
        return positions.full_tensor()
    is_array = not isinstance(positions, Tensor) and hasattr(positions, "tolist")
    return positions.ravel().tolist() if is_array else positions


def _scaled(
    position_ids: Any, rotary_dim: int, base: float, config: Mapping[str, Any]
) -> tuple[Tensor, float]:
    if not isinstance(config, Mapping):
        raise TypeError(f"{OP}: expected scaling to be a dict, got {type(config).__name__}")
    # Bad values get the op's own errors, before they reach any arithmetic.
    theta = config.get("rope_theta") or base
    args = (_plain(position_ids), None, rotary_dim, theta, 1.0, False, torch.float32)
    call = RotaryTables(*coerce(OP, RotaryTables.parameters, args))
    call.check()
    if base != theta and base != DEFAULT_BASE:
        raise call.invalid(f"base to match scaling's rope_theta {theta}", base)
    fixed = Scaling.kind_of(config) not in ("dynamic", "longrope")
    if fixed and not torch.compiler.is_dynamo_compiling() and has_host_values(call.position_ids):
        numbers = tuple(item for item in config.items() if isinstance(item[1], str | int | float))
        return _scaled_on_host(call.rotary_dim, call.base, numbers)
    return Scaling(config, call.position_ids, call.rotary_dim, call.base).apply()


@functools.lru_cache(maxsize=16)
def _scaled_on_host(
    rotary_dim: int, base: float, config: tuple[tuple[str, Any], ...]
) -> tuple[Tensor, float]:
    """For scalings that ignore the positions, which would otherwise dominate a decode step."""
    return Scaling(dict(config), torch.arange(0, device="cpu"), rotary_dim, base).apply()


class RotaryTables(Op, name=OP):
    position_ids: IndexTensor
    frequencies: Tensor | None  # float64, one per pair; replaces base
    rotary_dim: int
    base: float
    gain: float
    interleaved: bool
    dtype: torch.dtype

    @property
    def kernel_dtype(self) -> torch.dtype:
        return self.dtype

    def check(self) -> None:
        if self.rotary_dim <= 0 or self.rotary_dim % 2 != 0:
            raise self.invalid("rotary_dim to be even and positive", self.rotary_dim)
        require_positive(self, "base")
        given, pairs = self.frequencies, self.rotary_dim // 2
        if given is not None and (given.dtype != torch.float64 or given.shape != (pairs,)):
            raise self.invalid(f"frequencies to be float64 [{pairs}]", given)

    def allocate(self) -> tuple[Tensor, Tensor]:
        cos = self.position_ids.new_empty(
            (*self.position_ids.shape, self.rotary_dim), dtype=self.dtype
        )
        return cos, torch.empty_like(cos)

    def decompose(self) -> tuple[Tensor, Tensor]:
        frequencies = self.frequencies
        if frequencies is None:
            frequencies = default_frequencies(self.base, self.rotary_dim, self.position_ids.device)
        angles = angles_at(self.position_ids, frequencies)
        if self.dtype != torch.float64:  # within half a turn, float32's quicker sine is enough
            angles = (angles - (angles / math.tau + 0.5).floor() * math.tau).float()
        cos, sin = ((wave * self.gain).to(self.dtype) for wave in (angles.cos(), angles.sin()))
        return (
            join_pairs(cos, cos, self.interleaved).clone(),
            join_pairs(sin, sin, self.interleaved).clone(),
        )
