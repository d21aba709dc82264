"""Frequencies for long contexts, from the `rope_parameters` of a transformers config."""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from xfused.ops.rotation import default_frequencies

OP = "fused_get_rotary_embedding"


def _is_positive(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


class Scaling:
    """Each kind's method returns float64 frequencies and the gain on cos and sin."""

    KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")

    def __init__(
        self, config: Mapping[str, Any], positions: Tensor, width: int, base: float
    ) -> None:
        self.config, self.positions, self.width, self.base = config, positions, width, base
        self.kind = self.kind_of(config)
        self.unscaled = default_frequencies(base, width, positions.device)

    @classmethod
    def kind_of(cls, config: Mapping[str, Any]) -> str:
        kind = config.get("rope_type", config.get("type"))
        if not isinstance(kind, str) or kind.lower() not in cls.KINDS:
            raise ValueError(
                f"{OP}: expected scaling['rope_type'] to be one of {', '.join(cls.KINDS)}, "
                f"got {kind!r}"
            )
        return kind.lower()

    def apply(self) -> tuple[Tensor, float]:
        method: Callable[[], tuple[Tensor, float]] = getattr(self, self.kind)
        return method()

    def _number(self, key: str, default: float | None = None) -> float:
        value = self.config.get(key)
        value = default if value is None else value
        if not _is_positive(value):
            hint = ", as in the model's config" if key == "max_position_embeddings" else ""
            raise ValueError(
                f"{OP}: expected {self.kind} scaling to have a positive {key!r}{hint}, "
                f"got {value!r}"
            )
        return cast(float, value)

    @property
    def _trained_length(self) -> float:
        fallback = self.config.get("max_position_embeddings")
        return self._number("original_max_position_embeddings", fallback)

    def _stretch(self) -> float:
        if self.config.get("factor") is not None:
            return self._number("factor")
        return self._number("max_position_embeddings") / self._trained_length

    def _length(self) -> Tensor:
        """One past the largest position. It stays on the device, to avoid a sync."""
        if self.positions.numel() == 0:
            return self.unscaled.new_zeros(())
        return self.positions.max().to(torch.float64) + 1

    def _blend(self, share_unscaled: Tensor, factor: float) -> Tensor:
        share = share_unscaled.clamp(0, 1)
        return self.unscaled * (share + (1 - share) / factor)

    def default(self) -> tuple[Tensor, float]:
        return self.unscaled, 1.0

    def linear(self) -> tuple[Tensor, float]:
        return self.unscaled / self._number("factor"), 1.0

    def dynamic(self) -> tuple[Tensor, float]:
        fallback = self.config.get("original_max_position_embeddings")
        limit, factor = self._number("max_position_embeddings", fallback), self._number("factor")
        growth = 1 + factor * (self._length() / limit - 1).clamp(min=0)
        base = self.base * growth ** (self.width / max(self.width - 2, 1))
        return default_frequencies(base, self.width, self.positions.device), 1.0

    def llama3(self) -> tuple[Tensor, float]:
        low, high = self._number("low_freq_factor"), self._number("high_freq_factor")
        turns = self.unscaled * (self._trained_length / math.tau)
        share = (turns - low) / (high - low) if high > low else (turns >= low).to(turns.dtype)
        return self._blend(share, self._number("factor")), 1.0

    def yarn(self) -> tuple[Tensor, float]:
        factor = self._stretch()

        def pair_that_makes(turns: float) -> float:
            radians = self._trained_length / (turns * math.tau)
            return self.width / 2 * math.log(radians) / math.log(self.base)

        first = pair_that_makes(self._number("beta_fast", 32))
        last = pair_that_makes(self._number("beta_slow", 1))
        if self.config.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        pairs = torch.arange(self.width // 2, dtype=torch.float64, device=self.positions.device)
        frequencies = self._blend(1 - (pairs - first) / (last - first or 0.001), factor)

        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        weight, overall = self.config.get("mscale"), self.config.get("mscale_all_dim")
        implied = gain(weight) / gain(overall) if weight and overall else gain(1)
        return frequencies, self._number("attention_factor", implied)

    def longrope(self) -> tuple[Tensor, float]:
        def divisors(key: str) -> Tensor:
            values = self.config.get(key)
            listed = values if isinstance(values, (list, tuple)) else ()
            if [_is_positive(value) for value in listed] != [True] * (self.width // 2):
                raise ValueError(
                    f"{OP}: expected longrope scaling to have {self.width // 2} numbers in "
                    f"{key!r}, got {values!r}"
                )
            return torch.tensor(values, dtype=torch.float64).to(
                self.positions.device, non_blocking=True
            )

        is_long = self._length() > self._trained_length
        frequencies = self.unscaled / torch.where(
            is_long, divisors("long_factor"), divisors("short_factor")
        )
        if self.config.get("attention_factor") is not None:
            return frequencies, self._number("attention_factor")
        growth = math.log(max(self._stretch(), 1)) / math.log(self._trained_length)
        return frequencies, math.sqrt(1 + growth)
