"""Several devices give the values and gradients of one: gloo over loopback, and XLA's SPMD."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xfused
from tests.distributed_checks import CHECKS
from tests.processes import run_python


def test_two_processes(tmp_path):
    """One test, since starting the processes costs more than the checks do."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def run(rank):
        arguments = "-m", "tests.distributed_checks", rank, tmp_path
        return run_python(*arguments, check=False, GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(2) as pool:
        finished = list(pool.map(run, range(2)))
    report = "\n".join(each.stdout[-100:] + each.stderr for each in finished)
    assert [each.returncode for each in finished] == [0, 0], report
    assert all(set(CHECKS) <= set(each.stdout.split()) for each in finished)


@pytest.mark.parametrize("collective", [xfused.c_identity, xfused.mp_allreduce])
def test_one_process_needs_no_group(collective, monkeypatch):
    x = torch.arange(3.0).requires_grad_()
    collective(x).backward(x.detach())
    assert collective(x).tolist() == x.grad.tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="expected group to be"):
        collective(x, [0, 1])
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        collective(x)


@pytest.mark.only_on("xla")
def test_spmd_on_four_devices(target):
    """In a process of its own, since SPMD cannot be turned off again."""
    settings = {"CPU_NUM_DEVICES": "4", "TF_CPP_MIN_LOG_LEVEL": "2"}
    assert "all match" in run_python("-m", "tests.spmd_checks", **settings).stdout
