import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from xfused import fused_get_rotary_embedding
from xfused.testing.case import BadCall, Draw, OpCases, Sample, Workload
from xfused.testing.cases.rope import far_condition

SCALINGS: dict[str, dict[str, Any]] = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 2.0, "max_position_embeddings": 64},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    },
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 512},
    "longrope": {
        "short_factor": [1 + pair / 16 for pair in range(16)],
        "long_factor": [2.0 + pair for pair in range(16)],
        "original_max_position_embeddings": 64,
        "max_position_embeddings": 256,
    },
}


def _frequency(
    pair: int, width: int, base: float, config: Mapping[str, Any], length: int
) -> tuple[float, float]:
    """One pair's frequency, and the gain."""
    plain, kind = base ** (-2 * pair / width), config["rope_type"]
    factor, trained = config.get("factor", 1), config.get("original_max_position_embeddings", 0)
    if kind == "dynamic":
        ratio = max(length / config["max_position_embeddings"], 1)
        stretched = base * (factor * ratio - factor + 1) ** (width / (width - 2))
        return stretched ** (-2 * pair / width), 1
    if kind == "longrope":
        gain = math.sqrt(1 + math.log(config["max_position_embeddings"] / trained, trained))
        return plain / config["long_factor" if length > trained else "short_factor"][pair], gain
    scaled_share, gain = 1.0, 1.0
    if kind == "llama3":
        low, high = config["low_freq_factor"], config["high_freq_factor"]
        scaled_share = (high - trained * plain / (2 * math.pi)) / (high - low)
    if kind == "yarn":
        fast, slow = (width / 2 * math.log(trained / (2 * math.pi * n), base) for n in (32, 1))
        start, stop = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        scaled_share, gain = (pair - start) / (stop - start), 1 + math.log(factor) / 10
    scaled_share = min(max(scaled_share, 0), 1)
    return plain / factor * scaled_share + plain * (1 - scaled_share), gain


def reference(
    position_ids: Tensor,
    rotary_dim: int,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    scaling: Mapping[str, Any] | None = None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    config = scaling or {"rope_type": "linear"}
    length = int(position_ids.max()) + 1 if position_ids.numel() else 0
    pairs = [at // 2 if interleaved else at % (rotary_dim // 2) for at in range(rotary_dim)]
    columns = [_frequency(pair, rotary_dim, base, config, length) for pair in pairs]
    frequencies, gains = torch.tensor(columns, dtype=torch.float64).T
    angles = position_ids[..., None].double() * frequencies
    return angles.cos() * gains, angles.sin() * gains


def samples(draw: Draw) -> Iterator[Sample]:
    def sample(name: str, positions: Tensor, width: int, **options: Any) -> Sample:
        condition = far_condition(draw, max(positions.abs().flatten().tolist(), default=1))
        arguments = {"position_ids": positions, "rotary_dim": width, "dtype": draw.dtype}
        return Sample(name, condition=condition, **arguments, **options)

    yield sample("plain", draw.integers(50, 2, 3), 32)
    yield sample("interleaved", draw.integers(50, 5, dtype=torch.int32), 64, interleaved=True)
    yield sample("odd pairs", draw.integers(50, 3, 2).T, 38, base=500000, interleaved=True)
    yield sample("far", torch.tensor([257, 131071, 2**20, -77]), 70)
    yield sample("many", torch.arange(300).expand(2, 300), 128)
    yield sample("scalar", torch.tensor(9), 2)
    yield sample("empty", draw.integers(5, 0, 3), 8)
    for kind, config in SCALINGS.items():
        scaling = {"rope_type": kind, **config}
        yield sample(f"{kind}, long", torch.tensor([[0, 7, 200]]), 32, scaling=scaling)
        if "max_position_embeddings" in config:
            yield sample(f"{kind}, short", torch.tensor([[0, 7, 63]]), 32, scaling=scaling)


def bad_calls(draw: Draw) -> Iterator[BadCall]:
    def bad(match: str, error: type[Exception] = ValueError, **changes: Any) -> BadCall:
        good = {"position_ids": torch.arange(3), "rotary_dim": 8}
        return BadCall(Sample(match, **(good | changes)), error, match)

    linear = {"type": "linear", "factor": 2}
    yield bad("rotary_dim to be even and positive, got 7", rotary_dim=7)
    yield bad("rotary_dim to be even and positive, got -2", rotary_dim=-2, scaling=linear)
    yield bad("int32 or int64, got float32", TypeError, position_ids=torch.zeros(3))
    yield bad("float32 or float64, got int32", TypeError, dtype=torch.int32)
    yield bad("scaling to be a dict", TypeError, scaling="yarn")
    yield bad("one of default, linear, dynamic, llama3, yarn, longrope", scaling={"type": "ntk"})
    yield bad("a positive 'factor'", scaling={"rope_type": "linear"})
    yield bad("'max_position_embeddings'", scaling={"rope_type": "dynamic", "factor": 2})
    yield bad("4 numbers in 'long_factor'", scaling={"type": "longrope", **SCALINGS["longrope"]})
    yield bad("rope_theta 100", base=50.0, scaling={**linear, "rope_theta": 100})


def workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    on_host = 10000.0 ** (torch.arange(0, 128, 2) / -128)
    frequencies = {on_host.device: on_host}

    def outer_product(
        position_ids: Tensor, rotary_dim: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        device = position_ids.device
        if device not in frequencies:
            frequencies[device] = on_host.to(device)
        angles = position_ids[..., None].float() * frequencies[device]
        angles = torch.cat([angles, angles], -1)
        return angles.cos().to(dtype), angles.sin().to(dtype)

    positions = torch.arange(tokens)[None]
    yield Workload(
        Sample(
            "128 columns",
            condition=far_condition(draw, tokens),
            position_ids=positions,
            rotary_dim=128,
            dtype=draw.dtype,
        ),
        {"outer product": outer_product},
    )


CASES = [
    OpCases(
        "fused_get_rotary_embedding",
        fused_get_rotary_embedding,
        reference,
        samples,
        bad_calls,
        workloads,
    )
]
