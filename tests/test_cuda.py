"""What only a real GPU can show: streams, graphs, devices, syncs and assertions."""

import pytest
import torch

from tests.params import each_sample, first_sample
from tests.processes import run_python
from xfused.testing import all_cases
from xfused.testing.case import Draw, tensors_in
from xfused.testing.verify import (
    check_gradients,
    check_values,
    differentiable_inputs,
    forward_for_backward,
    gradients,
)

pytestmark = pytest.mark.only_on("cuda")


def needs_no_sync(cases, sample):
    return cases.op != "get_padding_offset" or sample.arguments.get("token_num") is not None


def filled_late(function, run):
    """Calls `run` on zeroed floats, then fills them and calls what it returned."""

    def call(**arguments):
        floats = [x for x in tensors_in(arguments) if x.is_floating_point()]
        values = [x.clone() for x in floats]
        for x in floats:
            x.zero_()

        def fill():
            for x, value in zip(floats, values, strict=True):
                x.copy_(value)

        return run(lambda: function(**arguments), fill)

    return call


@pytest.mark.parametrize("op", sorted(all_cases()))
def test_calls_that_fill_the_gpu(target, op):
    cases, dtype = all_cases()[op], torch.bfloat16
    for workload in cases.workloads(Draw(dtype), 2600):
        sample = workload.sample.to("cuda")
        if names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
            check_gradients(cases, sample, dtype, names)
        check_values(cases, sample, dtype)


@first_sample([torch.bfloat16], where=needs_no_sync)
def test_a_replayed_graph_follows_new_inputs(target, cases, dtype, sample):
    def capture_then_fill(call, fill):
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        fill()
        graph.replay()
        return result

    check_values(cases, sample.to("cuda"), dtype, filled_late(cases.function, capture_then_fill))


@first_sample([torch.bfloat16])
def test_a_side_stream_is_followed(target, cases, dtype, sample):
    def behind_slow_work(call, fill):
        call()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a launch on any other stream would run before the fill
            fill()
            result = call()
        torch.cuda.synchronize()
        return result

    check_values(cases, sample.to("cuda"), dtype, filled_late(cases.function, behind_slow_work))


@first_sample([torch.bfloat16])
def test_a_device_that_is_not_current(target, cases, dtype, sample):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check_values(cases, sample.to("cuda:1"), dtype)
        assert torch.cuda.current_device() == 0


@each_sample([torch.bfloat16], where=needs_no_sync)
def test_no_host_sync(target, cases, dtype, sample):
    on_device = sample.to("cuda")
    names = differentiable_inputs(cases, sample, cases.decomposed_gradients)
    torch.cuda.set_sync_debug_mode("error")
    try:
        if names:
            results, leaves = forward_for_backward(cases.function, on_device, names)
            made = gradients(results, leaves, [result.detach() for result in results])
        else:
            made = cases.function(**on_device.arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for tensor in tensors_in(made))


@first_sample([torch.bfloat16], where=needs_no_sync)
def test_reduce_overhead_mode(target, cases, dtype, sample):
    torch.compiler.reset()
    compiled = torch.compile(cases.function, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):  # warm-up, recording, replay
        torch.compiler.cudagraph_mark_step_begin()
        check_values(cases, sample.to("cuda"), dtype, compiled)


@each_sample([torch.float32], kind="index_errors", limit=1)
def test_an_index_out_of_range_fails_a_device_assertion(target, cases, dtype, sample):
    # The assertion ends the CUDA context, so it gets a process of its own.
    script = f"""
import torch
from xfused.testing import all_cases
from xfused.testing.case import Draw
cases = all_cases()[{cases.op!r}]
cases.function(**next(iter(cases.index_errors(Draw(torch.float32)))).to("cuda").arguments)
torch.cuda.synchronize()
"""
    assert "device-side assert" in run_python("-c", script, check=False).stderr
