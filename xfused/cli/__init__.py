"""The `xfused` command."""

import argparse
from collections.abc import Sequence

import xfused
from xfused.cli import accuracy, bench, bench_model, coverage, demo

COMMANDS = {
    "demo": demo,
    "coverage": coverage,
    "bench": bench,
    "bench-model": bench_model,
    "accuracy": accuracy,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xfused", description=xfused.__doc__)
    parser.add_argument("--version", action="version", version=xfused.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, fail=command.error)
        module.add_arguments(command)
    options = parser.parse_args(argv)
    status: int = options.run(options)
    return status
