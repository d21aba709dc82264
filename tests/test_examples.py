"""The examples run, and their own checks pass."""

import pytest

from tests.processes import run_python


@pytest.mark.model
def test_rope_on_a_real_model():
    pytest.importorskip("transformers")
    assert "all 30 layers match" in run_python("examples/smollm2_rope.py").stdout
