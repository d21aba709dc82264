"""Print each op's largest error against float64 beside PyTorch's, as a Markdown table."""

import argparse

import torch

from xfused.bench.accuracy import largest_errors
from xfused.cli.progress import with_progress
from xfused.dtypes import HALVES, dtype_name
from xfused.testing import all_cases

DTYPES = (*HALVES, torch.float32)
TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], default="cpu")


def run(options: argparse.Namespace) -> int:
    if options.device == "cuda" and not torch.cuda.is_available():
        options.fail("PyTorch finds no CUDA device")
    columns = [(dtype, backward) for backward in (False, True) for dtype in DTYPES]
    rows = [["op", *(dtype_name(dtype) + " gradient" * backward for dtype, backward in columns)]]
    rows.append(["---"] * len(rows[0]))
    worse = False
    for op in with_progress(sorted(all_cases()), str):
        cases = all_cases()[op]
        errors = [
            largest_errors(cases, options.device, dtype, TOKENS, back) for dtype, back in columns
        ]
        worse |= any(each and not each.is_no_worse for each in errors)
        rows.append(
            [f"`{op}`", *(f"{each[0]:.2f} / {each[1]:.2f}" if each else "" for each in errors)]
        )
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    return int(worse)
