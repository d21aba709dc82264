"""The example plug-in, installed by pip, is found and verified with no test code of its own."""

import json
import os
import shutil

import pytest

from tests.processes import run_python
from tests.targets import ROOT

pytestmark = pytest.mark.package


def test_coverage_shows_and_verifies_it(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "examples/plugin", source)
    run_python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, source)
    # A fault that leaves complex64 right, so that one run shows both verdicts.
    with (site / "xfused_complex.py").open("a") as module:
        module.write(
            "right = gather_complex_rows\n"
            "def gather_complex_rows(table, index):\n"
            "    rows = right(table, index)\n"
            "    return rows.conj().resolve_conj() if rows.dtype == torch.complex128 else rows\n"
        )
    finished = run_python(
        *("-m", "xfused", "coverage", "--format", "json", "--verify"),
        check=False,
        PYTHONPATH=os.pathsep.join([str(ROOT), str(site)]),
    )
    added = [cell for cell in json.loads(finished.stdout) if cell["kernel"] == "plugin"]
    assert [(cell["op"], cell["device"], cell["dtype"], cell["available"]) for cell in added] == [
        ("gather_rows", "cpu", "complex128", True),
        ("gather_rows", "cpu", "complex64", True),
    ]
    failures = [line for line in finished.stderr.splitlines() if line.startswith("FAILED")]
    assert [line.partition(":")[0] for line in failures] == [
        "FAILED gather_rows cpu complex128 (plugin)"
    ]
    assert finished.returncode == 1
