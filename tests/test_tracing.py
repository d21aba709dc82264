"""Every op passes opcheck, compiles with dynamic shapes, exports, and keeps to autocast's rules."""

import io
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import xfused
from tests.params import each_sample, first_sample, kernel_forced, native_when_watched
from tests.targets import kernels_restored
from xfused.testing import all_cases
from xfused.testing.case import Draw, tensors_in
from xfused.testing.compare import same_bits
from xfused.testing.verify import (
    check_gradients,
    check_values,
    differentiable_inputs,
    forward_for_backward,
    gradients,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def fused_inputs(cases, sample):
    return differentiable_inputs(cases, sample, cases.decomposed_gradients)


def forward_and_backward(cases, sample, function):
    if not (names := fused_inputs(cases, sample)):
        return tensors_in(function(**sample.arguments))
    results, leaves = forward_for_backward(function, sample, names)
    return [*results, *gradients(results, leaves, [result.detach() for result in results])]


class KernelCalls(TorchDispatchMode):
    """The first call of each xfused op."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "xfused":
            self.seen.setdefault(func, args)
        return func(*args, **kwargs or {})


@first_sample()
def test_opcheck(cases, dtype, sample):
    with native_when_watched(), KernelCalls() as calls:
        forward_and_backward(cases, sample.to("cpu"), cases.function)
    kinds = [xfused.registry.select(op, "cpu", dtype).kind for op in (cases.op, *cases.grad_ops)]
    assert len(calls.seen) >= min(kinds.count("native"), 2)
    for kernel, args in calls.seen.items():
        names = [argument.name for argument in kernel._schema.arguments]
        wanted = fused_inputs(cases, sample) if kernel.overloadpacket.__name__ == cases.op else ()
        for overload in (kernel, kernel.overloadpacket.default):
            fresh = [
                arg.detach().clone().requires_grad_(name in wanted)
                if isinstance(arg, torch.Tensor)
                else arg
                for name, arg in zip(names, args, strict=True)
            ]
            torch.library.opcheck(overload, tuple(fresh))


@pytest.fixture
def never_inlined(monkeypatch):
    """Samples are so small that the compiler would otherwise get the decomposition."""
    monkeypatch.setattr("xfused.dispatch.routes.is_better_inlined", lambda call: False)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.mark.only_on("cpu", "cuda")
@first_sample([torch.bfloat16])
def test_inductor_calls_the_kernel(target, cases, dtype, sample, never_inlined):
    compiled = torch.compile(cases.function, fullgraph=True)
    with kernel_forced(cases.op, target.device, dtype):
        check_values(cases, sample.to(target.device), dtype, compiled)
        if names := fused_inputs(cases, sample):
            check_gradients(cases, sample.to(target.device), dtype, names, compiled)


def kernels_in_graph(function, *args):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with xfused.strict():
        torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=keep))(*args)
    return [str(node.target) for node in graphs[0].graph.nodes if "xfused" in str(node.target)]


def test_the_compiler_gets_small_calls_decomposed_even_under_strict():
    assert kernels_in_graph(xfused.rms_norm, torch.ones(1, 1024), 1024) == []
    large = torch.ones(1024, 1024)
    assert kernels_in_graph(xfused.rms_norm, large, 1024) == ["xfused.rms_norm.kernel"]


def test_the_compiler_always_gets_a_plug_in():
    with kernels_restored():
        xfused.registry.register_kernel("silu", "cpu", "float32", override=True)(lambda x: -x)
        assert kernels_in_graph(xfused.silu, torch.ones(2)) == ["xfused.silu.kernel"]


@each_sample([torch.float32], kind="index_errors", limit=2)
def test_compiled_lookups_keep_their_range_checks(cases, dtype, sample):
    compiled = torch.compile(cases.function, backend="aot_eager")
    with pytest.raises(IndexError, match=f"{cases.op}: expected"):
        compiled(**sample.to("cpu").arguments)


@pytest.mark.parametrize("kernels", [True, False])
@each_sample([torch.float32], limit=2)
def test_dynamic_shapes(cases, dtype, sample, kernels, never_inlined):
    compiled = torch.compile(cases.function, fullgraph=True, dynamic=True, backend="aot_eager")
    with nullcontext() if kernels else xfused.disable_kernels():
        check_values(cases, sample.to("cpu"), dtype, compiled)
        if names := fused_inputs(cases, sample):
            check_gradients(cases, sample.to("cpu"), dtype, names, compiled)


@first_sample()
@torch._dynamo.config.patch(automatic_dynamic_shapes=True)  # importing torch_xla turns it off
def test_one_graph_serves_other_lengths(cases, dtype, sample):
    compiled = torch.compile(cases.function, fullgraph=True, backend="aot_eager")
    # The second length makes the compiler try dynamic shapes.
    for tokens, stance in ((24, "default"), (40, "default"), (56, "fail_on_recompile")):
        sized = next(iter(cases.workloads(Draw(dtype), tokens))).sample
        with torch.compiler.set_stance(stance):
            actual = forward_and_backward(cases, sized.to("cpu"), compiled)
        expected = forward_and_backward(cases, sized.to("cpu"), cases.function)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


class Calling(torch.nn.Module):
    def __init__(self, function, constants):
        super().__init__()
        self.function, self.constants = function, constants

    def forward(self, tensors):
        # PyTorch cannot save a program with no output, which a cache write would be.
        return tensors_in(self.function(**self.constants, **tensors)), torch.zeros(())


@pytest.mark.parametrize("strict", [False, True])
@first_sample()
def test_export(cases, dtype, sample, strict):
    def tensors(arguments):
        return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}

    given = sample.to("cpu").arguments
    constants = {name: value for name, value in given.items() if name not in tensors(given)}
    program = torch.export.export(
        Calling(cases.function, constants), (tensors(given),), strict=strict
    )
    assert f"torch.ops.xfused.{cases.op}.default" in program.graph_module.code
    saved = io.BytesIO()
    torch.export.save(program, saved)
    with xfused.disable_kernels():
        portable = program.run_decompositions()
    assert "xfused" not in portable.graph_module.code
    for each in (torch.export.load(saved), portable):
        module = each.module()
        check_values(cases, sample.to("cpu"), dtype, lambda m=module, **given: m(tensors(given))[0])


@pytest.mark.parametrize("kernels", [True, False])
@each_sample([torch.float16, torch.bfloat16, torch.float32], limit=4)
def test_cpu_autocast_changes_no_bit(cases, dtype, sample, kernels):
    """PyTorch's CPU autocast has none of these ops on its lists."""
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    with nullcontext() if kernels else xfused.disable_kernels():
        expected = forward_and_backward(cases, sample.to("cpu"), cases.function)
        autocasting = torch.autocast("cpu", other)(cases.function)
        actual = forward_and_backward(cases, sample.to("cpu"), autocasting)
    assert all(map(same_bits, actual, expected))


@pytest.mark.filterwarnings("ignore:xfused is running slower")
@pytest.mark.parametrize(
    "name", [op for op in all_cases() if hasattr(torch.ops.aten, op) and op != "batch_norm"]
)
def test_cuda_autocast_gives_the_dtype_that_pytorch_does(name):
    """On fake tensors, so that it needs no GPU."""
    theirs = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    args = [(8,)] if name.endswith("norm") else [-1] if name in ("softmax", "mean") else []
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, 8, dtype=torch.float16, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert getattr(xfused, name)(x, *args).dtype == theirs(x, *args).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
