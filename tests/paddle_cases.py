"""Inputs, with the outputs and gradients that PaddlePaddle 3.3.1 gave for them on CPU.

`data/paddle/cases.json` is the index, and describes the format.
"""

import json
from pathlib import Path

import numpy
import pytest
import torch

FOLDER = Path(__file__).parent / "data/paddle"
CASES = json.loads((FOLDER / "cases.json").read_text())["cases"]


def each_paddle_case(*ops):
    """Parametrizes `case`."""
    chosen = [case for case in CASES if case["op"] in ops]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def tensors_of(case, device="cpu"):
    """Inputs, outputs and gradients, by name."""
    prefix = case["id"] + "/"
    with numpy.load(FOLDER / case["file"]) as arrays:
        names = [key.removeprefix(prefix) for key in arrays if key.startswith(prefix)]
        tensors = {name: torch.from_numpy(arrays[prefix + name]) for name in names}
    if case["dtype"] == "bfloat16":  # stored as float32
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def assert_matches(case, actual, expected):
    torch.testing.assert_close(
        actual.detach().cpu(), expected.cpu(), rtol=case["rtol"], atol=case["atol"], equal_nan=True
    )
