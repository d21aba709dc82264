"""Run every op on every device present, check it, and show the speed-ups and the matrix."""

import argparse

from rich.table import Table

from xfused import registry
from xfused.bench.measure import OURS
from xfused.cli import matrix
from xfused.cli.bench import sweep
from xfused.cli.common import wide_console
from xfused.dtypes import as_dtype
from xfused.testing import all_cases

DTYPE, TOKENS = "bfloat16", 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> int:
    table = Table(
        "op", "device", "kernel", title=f"{DTYPE}, {TOKENS} tokens, checked against PyTorch"
    )
    for heading in ("eager us", "xfused us", "speed-up"):
        table.add_column(heading, justify="right")
    for device in registry.devices():
        if registry.backends[device].absence():
            continue
        for each in sweep(
            sorted(all_cases()),
            device,
            [DTYPE],
            [TOKENS],
            ["forward"],
            ["eager"],
            workloads_per_op=1,
        ):
            kind = registry.select(each.op, device, as_dtype(DTYPE)).kind
            times = (f"{each.microseconds[name]:,.1f}" for name in (each.fastest_peer, OURS))
            table.add_row(each.op, device, kind, *times, f"{each.speed_up:.1f}x")
    console = wide_console()
    console.print(matrix.as_table(registry.coverage()), "", table)
    console.print("`xfused bench` adds torch.compile, other sizes and backward passes.")
    return 0
