"""The `xfused` command."""

import json
import re

import pytest
import torch

import xfused
from tests.targets import kernels_restored
from xfused import registry
from xfused.bench import timing
from xfused.cli import main, matrix
from xfused.cli.coverage import verify
from xfused.testing import all_cases


def test_coverage_as_json_is_the_registry(capsys):
    assert main(["coverage", "--format", "JSON"]) == 0
    cells = [registry.Cell(**cell) for cell in json.loads(capsys.readouterr().out)]
    assert cells == xfused.coverage()
    assert registry.Cell("fused_rope", "cpu", "bfloat16", "native", True, "") in cells


def test_the_overhead_report_has_calls_and_the_import(capsys, monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    assert main(["bench", "--overhead", "--device", "cpu"]) == 0
    assert re.search(
        r"rms_norm +\d.*import xfused, after torch: \d+ ms", capsys.readouterr().out, re.S
    )


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
def test_every_format_names_every_op(capsys, form):
    assert main(["coverage", "--format", form]) == 0
    shown = capsys.readouterr().out
    assert all(op in shown for op in registry.ops)


def test_reasons_stay_text():
    cells = [registry.Cell("op", "<i>", "float32", "plugin", False, '"<script>[/b] | x')]
    assert "<script>" not in matrix.as_html(cells) and "<i>" not in matrix.as_html(cells)
    assert r"\<script\>\[/b\] \| x" in matrix.as_markdown(cells)


@pytest.mark.parametrize("op", ["gather_rows", "gather_rows_grad"])
def test_verify_fails_on_a_wrong_kernel(capsys, op):
    def cells():
        return [c for c in xfused.coverage() if (c.op, c.device, c.dtype) == (op, "cpu", "float32")]

    wrong = {
        "gather_rows": lambda table, index: table[index] * 1.001,
        "gather_rows_grad": lambda grad, index, rows: grad.new_zeros(
            rows, *grad.shape[index.ndim :]
        ),
    }
    assert verify(cells()) == 0
    with kernels_restored():
        registry.register_kernel(op, "cpu", torch.float32, override=True)(wrong[op])
        assert verify(cells()) == 1
    assert f"FAILED {op} cpu float32 (plugin)" in capsys.readouterr().err


@pytest.mark.only_on("cpu", "cuda", "xla")
def test_verify_reaches_every_cell(target):
    dtypes = ["bfloat16"] if target.device == "xla" else ["bfloat16", "float32", "int32"]
    cells = [c for c in xfused.coverage() if c.available and c.device == target.device]
    assert verify([cell for cell in cells if cell.dtype in dtypes]) == 0


@pytest.mark.only_on("cpu", "cuda", "xla")
@pytest.mark.parametrize("op", sorted(all_cases()))
def test_bench_runs(target, tmp_path, monkeypatch, op):
    monkeypatch.setattr("xfused.bench.timing.ROUNDS", 1)
    path = tmp_path / "bench.json"
    options = f"--device {target} --dtype float32 --tokens 2 --peers eager,onnx --json {path}"
    assert main(["bench", op, *options.split()]) == 0
    cells = json.loads(path.read_text())["cells"]
    assert {cell["op"] for cell in cells} == {op}
    assert all({"xfused", "copy"} < cell["microseconds"].keys() for cell in cells)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench rope", "expected ops among"),
        ("bench --tokens 0", "positive whole number"),
        ("bench --device tpu", "one of the devices"),
        ("bench --json /no/such/folder/x.json", "a folder that exists"),
    ],
)
def test_bad_options(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err
