"""Every op has right fake outputs, and compiles as one graph."""

import pytest
import torch

from tests.params import each_sample, first_sample
from tests.processes import run_python
from xfused.testing.case import tensors_in
from xfused.testing.verify import check_gradients, check_values, differentiable_inputs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.only_on("cpu", "cuda", "xla")
@first_sample([torch.bfloat16])
def test_full_graph(target, cases, dtype, sample):
    backend = "openxla" if target.device == "xla" else "inductor"
    compiled = torch.compile(cases.function, fullgraph=True, backend=backend)
    check_values(cases, sample.to(target.device), dtype, compiled)
    if names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
        check_gradients(cases, sample.to(target.device), dtype, names, compiled)


@each_sample([torch.float32])
def test_fake_outputs_match_real_ones(cases, dtype, sample):
    def describe(result):
        return [
            (
                out.dtype,
                out.shape,
                [
                    step
                    for size, step in zip(out.shape, out.stride(), strict=True)
                    if size > 1 and out.numel()
                ],
            )
            for out in tensors_in(result)
        ]

    real = describe(cases.function(**sample.to("cpu").arguments))
    with torch._subclasses.FakeTensorMode() as mode:
        assert describe(cases.function(**sample.map(mode.from_tensor).arguments)) == real


@first_sample()
def test_meta_tensors(cases, dtype, sample):
    real = tensors_in(cases.function(**sample.to("cpu").arguments))
    meta = tensors_in(cases.function(**sample.map(lambda tensor: tensor.to("meta")).arguments))
    assert [(out.shape, out.dtype) for out in meta] == [(out.shape, out.dtype) for out in real]
    assert all(out.is_meta for out in meta)


UPGRADED = """
import os, torch, xfused
from xfused.dispatch import compile_cache
from xfused.ops.gated import Silu

if os.environ["CHANGE"] == "source":
    compile_cache._source_digest = lambda: "another release"
    Silu.decompose = lambda call: call.x + 2
if os.environ["CHANGE"] == "plug-in":
    xfused.registry.register_kernel("silu", "cpu", "float32", override=True)(lambda x: x + 3)
value = torch.compile(xfused.silu, fullgraph=True)(torch.zeros(1)).item()
print(value, torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_graph_cached_on_disk_serves_only_the_xfused_that_it_came_from():
    changes = ("none", "none", "source", "plug-in")
    printed = [run_python("-c", UPGRADED, CHANGE=change).stdout.strip() for change in changes]
    assert printed[1:] == ["0.0 1", "2.0 0", "3.0 0"]
