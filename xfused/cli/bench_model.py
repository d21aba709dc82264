"""Time a transformers model, plain against patched: prefill, decode and a training step."""

import argparse
import dataclasses
import importlib.util
import json

import torch
from rich.markup import escape
from rich.table import Column, Table

from xfused.bench import model as bench
from xfused.cli.common import list_of, output_file, positive, wide_console
from xfused.cli.progress import with_progress
from xfused.dtypes import FLOATS, as_dtype, dtype_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "default: %(default)s"
    add(
        "model",
        nargs="?",
        default=bench.SMOLLM2,
        help=f"a Hugging Face name, a folder, or {' or '.join(bench.RANDOM_MODELS)}; {default}",
    )
    add("--device", type=str.lower, choices=["cpu", "cuda"], help="default: cuda if present")
    floats = list(map(dtype_name, FLOATS))
    add("--dtype", type=str.lower, choices=floats, default="bfloat16", help=default)
    add("--phase", type=list_of(str, bench.PHASES), default=",".join(bench.PHASES), help=default)
    add("--batch", type=positive, default=1, help=default)
    add("--tokens", type=positive, default=512, help=f"per sequence, or in the cache; {default}")
    add("--layers", type=positive, help="keep only this many, to shorten compiling")
    add("--compile", action="store_true", help="give every contender to torch.compile")
    add("--threads", type=positive, help="default: PyTorch's")
    add("--json", type=output_file, metavar="FILE", help="write the settings and the figures")


def as_table(title: str, measurements: list[bench.ModelMeasurement]) -> Table:
    figures = (Column(heading, justify="right") for heading in ("ms", "speed-up", "peak MB"))
    table = Table("phase", "model", *figures, caption="Peak memory leaves out the weights.")
    table.title = escape(title)
    plain = {each.phase: each for each in measurements if each.contender == bench.PLAIN}
    for each in measurements:
        speed_up = plain[each.phase].milliseconds / each.milliseconds
        row = f"{each.milliseconds:,.2f}", f"{speed_up:.2f}x", f"{each.peak_bytes / 2**20:,.1f}"
        table.add_row(each.phase, each.contender, *row)
    return table


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        options.fail("this needs transformers, which the 'bench' extra installs")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if options.device == "cuda" and not torch.cuda.is_available():
        options.fail("cannot run on cuda: PyTorch finds no CUDA device")
    if options.threads:
        torch.set_num_threads(options.threads)
    options.threads = torch.get_num_threads()
    try:
        dtype = as_dtype(options.dtype)
        model = bench.load_model(options.model, options.device, dtype, options.layers)
        contenders = bench.contenders_for(model)
    except (OSError, ValueError) as error:
        options.fail(f"cannot use {options.model!r}: {error}")

    measurements = [
        measurement
        for phase in with_progress(options.phase, str)
        for measurement in bench.measure_phase(
            contenders, phase, options.batch, options.tokens, options.compile
        )
    ]
    title = "{model}, {dtype} on {device}, {batch} x {tokens} tokens".format_map(vars(options))
    wide_console().print(as_table(title + ", compiled" * options.compile, measurements))
    if options.json:
        names = ("model", "device", "dtype", "batch", "tokens", "layers", "compile", "threads")
        report = {name: getattr(options, name) for name in names} | {
            "torch": torch.__version__,
            "measurements": list(map(dataclasses.asdict, measurements)),
        }
        options.json.write_text(json.dumps(report, indent=1))
    return 0
