"""Shows measurements as a table and as JSON."""

import dataclasses
import platform
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.table import Column, Table
from rich.text import Text

import xfused
from xfused.bench import overhead
from xfused.bench.measure import OURS, Measurement
from xfused.dtypes import is_half_dtype


def machine() -> dict[str, Any]:
    from xfused.backends import cpu

    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    loaded = not xfused.registry.load_backend("cpu").failure
    return {
        "processor": next(models, platform.machine()),
        "instruction_set": cpu.instruction_set() if loaded else None,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "xfused": xfused.__version__,
    }


def as_json(measurements: Sequence[Measurement]) -> dict[str, Any]:
    derived = ("fastest_peer", "speed_up", "over_floor", "has_target", "meets_target")
    cells = [
        dataclasses.asdict(each) | {name: getattr(each, name) for name in derived}
        for each in measurements
    ]
    return {"machine": machine(), "cells": cells}


def _colour(cell: Measurement) -> str:
    return "green" if cell.meets_target else "red" if cell.has_target else ""


def _peak_share(cell: Measurement) -> str:
    """Our peak memory over eager PyTorch's."""
    ours, eager = cell.peak_bytes.values() or (0, 0)
    return f"{ours / eager:.2f}" if eager else ""


def overhead_table(times: Mapping[str, float]) -> Table:
    figures = (Column(heading, justify="right") for heading in ("us", f"x {overhead.BASELINE}"))
    table = Table("call on 8 elements", *figures, box=None, pad_edge=False)
    for name, time in times.items():
        ratio = time / times[overhead.BASELINE]
        table.add_row(
            name,
            f"{time:.2f}",
            Text(f"{ratio:.2f}", "green" if ratio <= overhead.TARGET else "red"),
        )
    return table


def as_table(measurements: Sequence[Measurement]) -> Table:
    facts = ", ".join(f"{key} {value}" for key, value in machine().items() if value is not None)
    table = Table(caption=Text(facts.replace("_", " ")), box=None, pad_edge=False)
    on_gpu = any(each.kernel_microseconds for each in measurements)
    for heading in ("op", "case", "device", "dtype", "pass", "fastest peer"):
        table.add_column(heading, overflow="fold")
    for heading in (
        "tokens",
        "peer us",
        "our us",
        "speed-up",
        "x copy",
        "x eager memory",
        *["kernel us"] * on_gpu,
    ):
        table.add_column(heading, justify="right", no_wrap=True)
    for each in measurements:
        kernel_time = each.kernel_microseconds.get(OURS)
        table.add_row(
            *map(Text, (each.op, each.workload, each.device, each.dtype)),
            "fwd+bwd" if each.direction == "backward" else "fwd",
            each.fastest_peer,
            str(each.tokens),
            f"{each.microseconds[each.fastest_peer]:,.1f}",
            f"{each.microseconds[OURS]:,.1f}",
            Text(f"{each.speed_up:.2f}x", style=_colour(each)),
            f"{each.over_floor:.2f}",
            _peak_share(each),
            *[f"{kernel_time:,.1f}" if kernel_time else ""] * on_gpu,
        )
    return table


def summary(measurements: Sequence[Measurement]) -> str:
    def mean(cells: Sequence[Measurement]) -> str:
        return f"{statistics.geometric_mean(each.speed_up for each in cells):.2f}x"

    judged = [each for each in measurements if each.has_target]
    met = sum(each.meets_target for each in judged)
    text = (
        f"{met} of {len(judged)} cells with a target meet it. Geometric mean {mean(measurements)}"
    )
    fused = [each for each in measurements if each.multi_step and is_half_dtype(each.dtype)]
    return text + (f"; multi-step ops in half types {mean(fused)}." if fused else ".")
