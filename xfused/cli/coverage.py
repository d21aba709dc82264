"""Show which kernel serves each op, device and dtype."""

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console

from xfused import registry
from xfused.cli import matrix
from xfused.cli.progress import with_progress
from xfused.testing.verify import verify_cell

TEXT_FORMATS = {"markdown": matrix.as_markdown, "json": matrix.as_json, "html": matrix.as_html}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", type=str.lower, choices=["table", *TEXT_FORMATS], default="table"
    )
    parser.add_argument(
        "--verify", action="store_true", help="check every available cell against float64"
    )


def _name(cell: registry.Cell) -> str:
    return f"{cell.op} {cell.device} {cell.dtype} ({cell.kernel})"


def verify(cells: Sequence[registry.Cell]) -> int:
    failures = []
    for cell in with_progress(cells, _name):
        try:
            verify_cell(cell)
        except Exception as error:  # a kernel that raises has failed too
            failures.append(f"FAILED {_name(cell)}: {error}")
    totals = f"{len(cells) - len(failures)} of {len(cells)} available cells match their reference"
    print(*failures, totals, sep="\n", file=sys.stderr)
    return 1 if failures else 0


def run(options: argparse.Namespace) -> int:
    try:
        cells = registry.coverage()
    except ValueError as bad_setting:
        options.fail(str(bad_setting))
    if options.format == "table":
        Console().print(matrix.as_table(cells))
    else:
        print(TEXT_FORMATS[options.format](cells))
    return verify([cell for cell in cells if cell.available]) if options.verify else 0
