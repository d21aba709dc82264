"""Python threads and forked processes neither hang nor race."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xfused
from tests.processes import run_python
from xfused.testing import all_cases
from xfused.testing.case import Draw, tensors_in
from xfused.testing.compare import same_bits


def kind_of_rope():
    return xfused.explain(xfused.fused_rope, torch.ones(1, 1, 1, 2)).kernel


@pytest.mark.parametrize("op", sorted(all_cases()))
def test_threads_get_the_results_that_one_does(op):
    cases = all_cases()[op]
    samples = [
        next(iter(cases.workloads(Draw(torch.bfloat16, seed), tokens))).sample
        for seed, tokens in enumerate([24, 24, 3])
    ]

    def results_of(sample):
        private = sample.to("cpu") if cases.mutated else sample
        result = cases.function(**private.arguments)
        return tensors_in([result, [private.arguments.get(name) for name in cases.mutated]])

    def repeats(sample, expected):
        return all(all(map(same_bits, results_of(sample), expected)) for _ in range(4))

    expected = list(map(results_of, samples))
    xfused.registry.forget_routes()
    with ThreadPoolExecutor(len(samples)) as pool:
        assert all(pool.map(repeats, samples, expected))


def test_threads_never_share_a_cached_block():
    index = torch.zeros(1024, dtype=torch.int64)

    def stays_its_own(value):
        table = torch.full((1, 1024), float(value))
        return all(xfused.gather_rows(table, index).eq(value).all() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(stays_its_own, range(4)))


def test_a_long_kernel_releases_the_gil():
    q, ran = torch.ones(1, 256, 32, 128), threading.Event()
    xfused.fused_rope(q, inplace=True)
    gate = threading.Lock()
    gate.acquire()
    other = threading.Thread(target=lambda: (gate.acquire(), ran.set()))
    other.start()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one gives the GIL up
    try:
        time.sleep(0.05)
        gate.release()
        for _ in range(2000):
            if ran.is_set():
                break
            xfused.fused_rope(q, inplace=True)
        assert ran.is_set()
    finally:
        sys.setswitchinterval(usual)
        other.join()


def test_a_policy_stays_in_its_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kind_of_rope).result()
        with xfused.disable_kernels(), xfused.strict():
            assert (kind_of_rope(), pool.submit(kind_of_rope).result()) == (
                "decomposition",
                "native",
            )


def test_a_policy_holds_for_a_backward_pass_started_in_it(target):
    table = torch.ones(2, 2, dtype=torch.float16).to(target.device).requires_grad_()
    rows = xfused.gather_rows(table, [1])
    with (
        xfused.disable_kernels("gather_rows_grad"),
        xfused.strict(),
        pytest.raises(xfused.MissingKernelError),
    ):
        rows.backward(torch.ones_like(rows))


def test_forked_workers():
    script = """
import multiprocessing, torch, xfused

q = torch.randn(1, 512, 32, 128)
expected = xfused.fused_rope(q).numpy()  # starts OpenMP's threads, which a fork loses

def matches(_):
    return bool((xfused.fused_rope(q).numpy() == expected).all())

loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, collate_fn=matches, multiprocessing_context="fork"
)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(list(loader) + pool.map(matches, range(2)))
"""
    assert run_python("-c", script, timeout=120).stdout == f"{[True] * 6}\n"
