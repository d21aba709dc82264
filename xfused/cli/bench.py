"""Time the ops against PyTorch, torch.compile, ONNX Runtime, Liger-Kernel and a plain copy."""

import argparse
import importlib.util
import itertools
import json
from collections.abc import Collection, Sequence

import torch

from xfused import registry
from xfused.bench import overhead, report
from xfused.bench.measure import INTERFACES, PEERS, Measurement, measure
from xfused.cli.common import list_of, output_file, positive, wide_console
from xfused.cli.progress import with_progress
from xfused.dtypes import FLOATS, as_dtype, dtype_name
from xfused.testing import all_cases
from xfused.testing.case import Draw

DIRECTIONS = ("forward", "backward")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", type=str.lower, metavar="OP", help="default: all")
    add("--device", type=str.lower, help="default: cuda if present, else cpu")
    floats = list(map(dtype_name, FLOATS))
    add(
        "--dtype",
        type=list_of(str, floats),
        default="bfloat16,float32",
        help="default: %(default)s",
    )
    add("--tokens", type=list_of(positive), default="1,128,4096", help="default: %(default)s")
    add(
        "--direction",
        type=list_of(str, DIRECTIONS),
        default=",".join(DIRECTIONS),
        help="backward times both passes; default: %(default)s",
    )
    add("--peers", type=list_of(str, PEERS), default=",".join(PEERS), help="default: %(default)s")
    add(
        "--interface",
        type=str.lower,
        choices=INTERFACES,
        default="eager",
        help="how xfused is called",
    )
    add("--overhead", action="store_true", help="time the import, and calls on 8 elements, instead")
    add("--threads", type=positive, help="default: PyTorch's")
    add("--json", type=output_file, metavar="FILE", help="write every contender's time")
    add("--plot", type=output_file, metavar="FILE", help="draw speed against size")


def sweep(
    ops: Sequence[str],
    device: str,
    dtypes: Sequence[str],
    tokens: Sequence[int],
    directions: Sequence[str],
    peers: Collection[str],
    interface: str = "eager",
    workloads_per_op: int | None = None,
) -> list[Measurement]:
    measurements = []
    steps = list(itertools.product(ops, dtypes, tokens))
    for op, name, count in with_progress(steps, lambda step: "{} {} {} tokens".format(*step)):
        cases, dtype = all_cases()[op], as_dtype(name)
        if registry.select(op, device, dtype).kind == "unsupported":
            continue
        workloads = itertools.islice(cases.workloads(Draw(dtype), count), workloads_per_op)
        for workload in workloads:
            for direction in directions:
                measurements.append(
                    measure(cases, workload, device, dtype, count, direction, peers, interface)
                )
    return [each for each in measurements if each is not None]


def run(options: argparse.Namespace) -> int:
    if unknown := [op for op in options.ops if op not in all_cases()]:
        options.fail(
            f"expected ops among {', '.join(sorted(all_cases()))}; got {', '.join(unknown)}"
        )
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device not in registry.devices():
        options.fail(f"expected one of the devices {', '.join(registry.devices())}; got {device!r}")
    if absence := registry.backends[device].absence():
        options.fail(f"cannot run on {device}: {absence}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        options.fail("--plot needs matplotlib, which the 'bench' extra installs")
    if options.threads:
        torch.set_num_threads(options.threads)

    if options.interface == "numpy" and device != "cpu":
        options.fail("NumPy arrays live on the CPU")
    if options.overhead:
        wide_console().print(report.overhead_table(overhead.call_times(device)))
        print(f"import xfused, after torch: {overhead.import_time():.0f} ms")
        return 0

    ops = options.ops or sorted(all_cases())
    measurements = sweep(
        ops,
        device,
        options.dtype,
        options.tokens,
        options.direction,
        options.peers,
        options.interface,
    )
    if not measurements:
        options.fail("these ops have nothing to time in that dtype and direction")
    wide_console().print(report.as_table(measurements), report.summary(measurements))
    if options.json:
        options.json.write_text(json.dumps(report.as_json(measurements), indent=1))
    if options.plot:
        from xfused.bench.plot import plot

        plot(measurements, options.plot)
    return 0
