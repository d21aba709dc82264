"""Importing xfused, and running an op on CPU, wakes nothing else."""

from tests.processes import run_python

SCRIPT = """
import sys, torch
before = set(sys.modules)
import xfused
print(*set(sys.modules) - before)
xfused.fused_rope(torch.ones(1, 1, 1, 2))
print(*set(sys.modules) - before)
print(torch.cuda.is_initialized())
"""
HEAVY = {"torch_xla", "transformers", "torch.distributed.tensor", "torch._dynamo", "triton", "rich"}


def test_nothing_heavy_is_imported_or_started():
    at_import, after_a_call, cuda_started = run_python("-c", SCRIPT).stdout.splitlines()
    assert not HEAVY.union({"ml_dtypes", "sympy", "xfused.backends.cuda"}) & set(at_import.split())
    assert not HEAVY & set(after_a_call.split())
    assert cuda_started == "False"
