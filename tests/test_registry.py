"""Registration, the order of selection, and the reasons that it gives."""

import os
import warnings

import pytest
import torch

import xfused
from tests.processes import run_python
from tests.targets import ROOT, kernels_restored
from xfused import registry
from xfused.testing.compare import same_bits

TABLE, INDEX = torch.arange(12.0).reshape(4, 3), torch.tensor([3, 1])


@pytest.fixture(autouse=True)
def restored():
    with kernels_restored():
        yield


def explained(table=TABLE):
    return xfused.explain(xfused.gather_rows, table, INDEX)


def test_explain_names_the_cell():
    assert explained() == registry.Cell("gather_rows", "cpu", "float32", "native", True, "")


def test_explain_says_why_a_call_leaves_its_kernel():
    tables = torch.ones(2, 4, requires_grad=True)
    cell = xfused.explain(xfused.fused_rope, torch.ones(1, 2, 1, 4), sin=tables, cos=tables)
    assert (cell.kernel, cell.reason) == (
        "decomposition",
        "no kernel gives the gradient of cos, sin",
    )


def test_explain_runs_nothing():
    q = torch.ones(1, 2, 1, 4)
    assert xfused.explain(xfused.fused_rope, q, inplace=True).kernel == "native"
    assert q.eq(1).all()


def test_bfloat16_falls_to_float16_bits_and_then_to_the_decomposition():
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).reshape(4, -1)
    with xfused.disable_kernels("gather_rows", "CPU", "BFloat16"):
        assert explained(table).kernel == "fp16-bits"
        assert same_bits(xfused.gather_rows(table, INDEX), table[INDEX])
        with xfused.disable_kernels(dtype=torch.float16):
            assert explained(table).kernel == "decomposition"
    assert explained(table).kernel == "native"


def test_arithmetic_never_uses_float16_bits():
    with xfused.disable_kernels(dtype=torch.bfloat16):
        cell = xfused.explain(xfused.fused_rope, torch.ones(1, 1, 1, 2, dtype=torch.bfloat16))
    assert cell.kernel == "decomposition"


def test_strict_lists_the_kernels_that_exist():
    xfused.gather_rows(TABLE, INDEX)
    with xfused.disable_kernels(xfused.gather_rows):
        xfused.gather_rows(TABLE, INDEX)
        with xfused.strict(), pytest.raises(xfused.MissingKernelError) as raised:
            xfused.gather_rows(TABLE, INDEX)
    assert "disabled by disable_kernels" in str(raised.value)
    assert "cpu (bfloat16, bool, float16" in str(raised.value)


@pytest.mark.parametrize("rule", [{"op": "rope"}, {"device": "gpu"}, {"dtype": "float17"}])
def test_a_misspelt_rule_is_an_error(rule):
    with pytest.raises(ValueError, match="expected"), xfused.disable_kernels(**rule):
        pass


def test_a_key_is_registered_once_unless_overridden():
    def doubled(table, index):
        return 2 * table[index]

    xfused.gather_rows(TABLE, INDEX)
    with pytest.raises(ValueError, match="override=True"):
        registry.register_kernel("gather_rows", "cpu", [torch.float32])(doubled)
    registry.register_kernel("gather_rows", "cpu", "float32", override=True)(doubled)
    assert explained().kernel == "plugin"
    table = TABLE.clone().requires_grad_()
    rows = xfused.gather_rows(table, INDEX)
    rows.sum().backward()
    assert torch.equal(rows, 2 * TABLE[INDEX])
    assert table.grad[:, 0].tolist() == [0, 1, 0, 1]


def test_registration_checks_the_op_and_the_signature():
    with pytest.raises(ValueError, match=r"one of the ops .*gather_rows"):
        registry.register_kernel("gather", "cpu", [torch.float32])
    with pytest.raises(TypeError, match=r"takes \(table, index\)"):
        registry.register_kernel("gather_rows", "npu", [torch.float32])(lambda table: table)


def test_a_backend_that_fails_to_load_warns_once_and_shows_in_the_matrix():
    def load():
        raise OSError("no such library")

    registry.kernels.clear()
    registry.backends["cpu"] = registry.Backend(load)
    registry.forget_routes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(xfused.gather_rows(TABLE, INDEX), TABLE[INDEX])
        xfused.fused_rope(torch.ones(1, 1, 1, 2))
    assert ["no such library" in str(warning.message) for warning in caught] == [True]
    cells = [cell for cell in xfused.coverage() if (cell.device, cell.dtype) == ("cpu", "float32")]
    assert all(
        cell.kernel == "decomposition" and "no such library" in cell.reason for cell in cells
    )


def test_it_works_without_any_compiled_module():
    script = """
import sys; sys.modules["xfused._binding"] = None
import torch, xfused
q = torch.ones(1, 1, 1, 2)
print(xfused.fused_rope(q, inplace=True).tolist(), xfused.explain(xfused.fused_rope, q).kernel)
"""
    finished = run_python("-c", script)
    assert finished.stdout == "[[[[1.0, 1.0]]]] decomposition\n"
    assert "the cpu kernels did not load" in finished.stderr


def test_environment_and_entry_points(tmp_path):
    (tmp_path / "acme.py").write_text(
        "import xfused\n"
        "def register():\n"
        "    xfused.coverage()\n"
        "    xfused.registry.register_kernel('gather_rows', 'npu', 'float16')(lambda t, i: 0)\n"
    )
    metadata = tmp_path / "acme-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[xfused.backends]\nacme = acme:register\nbroken = absent\n"
    )
    script = "import xfused\nfor c in xfused.coverage(): print(c.op, c.device, c.dtype, c.kernel)"
    finished = run_python(
        "-c",
        script,
        PYTHONPATH=os.pathsep.join([str(ROOT), str(tmp_path)]),
        XFUSED_DISABLE="fused_rope:*:Float32, *:cpu:float64",
    )
    assert {
        "gather_rows npu float16 plugin",
        "gather_rows npu bfloat16 fp16-bits",
        "fused_rope cpu float32 decomposition",
        "fused_rope cpu float16 native",
        "gather_rows cpu float64 decomposition",
    } <= set(finished.stdout.splitlines())
    assert "the plug-in 'broken' did not load" in finished.stderr and "acme" not in finished.stderr
