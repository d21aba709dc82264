"""Offsets past 32 bits, many dimensions, running out of memory, and ever-new shapes."""

import itertools
import mmap
import resource
from unittest import mock

import pytest
import torch

import xfused
from tests.layouts import every_other
from tests.params import first_sample, kernel_forced
from tests.processes import run_python
from xfused import registry
from xfused.backends.native.plan import MAX_DIMS, Recorder
from xfused.dispatch.dispatcher import MAX_CACHED_ROUTES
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

MAP_NORESERVE = 0x4000


def far_apart(tensor):
    """The same values, with the first dimension that has several spread over 2^32 elements."""
    dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)
    if dim is None:
        return tensor
    strides = list(tensor.contiguous().stride())
    strides[dim] = (2**32 // (tensor.shape[dim] - 1) // 64 + 1) * 64
    elements = strides[dim] * (tensor.shape[dim] - 1) + tensor.numel()
    if tensor.is_cuda:
        memory = tensor.new_empty(elements)
    else:  # pages that are never touched cost nothing
        pages = mmap.mmap(-1, elements * tensor.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
        memory = torch.frombuffer(pages, dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.only_on("cpu", "cuda", "cuda-emulated")
@first_sample([torch.bfloat16])
def test_strides_past_32_bits(target, cases, dtype, sample):
    def spread(tensor):
        return far_apart(tensor) if tensor.is_cpu or tensor.is_floating_point() else tensor

    sample = sample.to(target.device).map(spread)
    with kernel_forced(cases.op, target.device, dtype):
        if names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
            check_gradients(cases, sample, dtype, names, arrange=spread)
        check_values(cases, sample, dtype)


ROWS, WIDTH = 2**19 + 1, 4096  # 2^31 elements, and one more row
ON_ROWS = {
    "fused_rope": lambda x: xfused.fused_rope(x.unflatten(1, (1, 32, 128)), position_ids=[7]),
    "gather_rows": lambda x: xfused.gather_rows(x, torch.arange(len(x), device=x.device)),
    "silu": xfused.silu,
    "swiglu": lambda x: xfused.swiglu(x, x),
    "bias add": lambda x: xfused.fused_elementwise_add(x, x[-1], fuse_activation="relu"),
    "rms_norm": lambda x: xfused.rms_norm(x, [WIDTH]),
    "layer_norm": lambda x: xfused.layer_norm(x, [WIDTH]),
    "softmax": lambda x: xfused.softmax(x, -1),
    "remove_padding": lambda x: xfused.remove_padding(x[None], one_sequence(x)),
    "restore_padding": lambda x: xfused.restore_padding(x, one_sequence(x))[0],
    "fused_qkv_rope": lambda x: xfused.fused_qkv_rope(
        x, torch.full((len(x),), 7, device=x.device), num_heads=30, head_dim=128
    )[0],
}


def one_sequence(x):
    return xfused.get_padding_offset(
        torch.zeros(1, len(x), dtype=torch.long, device=x.device), [len(x)]
    )


@pytest.mark.huge
@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("name", ON_ROWS)
def test_more_than_2_to_the_31_elements(target, name):
    def forward_and_backward(x):
        y = ON_ROWS[name](x.requires_grad_())
        last = y[-1].detach().clone()
        if name in ("bias add", "gather_rows"):  # their gradients are sums over rows
            return [last]
        return [last, torch.autograd.grad(y, x, y.detach())[0][-1]]

    x = torch.zeros(ROWS, WIDTH, dtype=torch.bfloat16, device=target.device)
    x[-1] = Draw(torch.bfloat16)(WIDTH)
    with xfused.strict():
        expected = forward_and_backward(x[-1:].clone())
        assert all(map(same_bits, forward_and_backward(x), expected))


def test_strides_that_need_more_dimensions_than_a_kernel_has():
    def scattered(dims):
        return Draw(torch.float32)(*[3] * dims)[(slice(0, 2),) * dims]

    assert xfused.explain(xfused.silu, torch.ones([2] * 20)).kernel == "native"
    assert xfused.explain(xfused.silu, scattered(MAX_DIMS)).kernel == "native"
    x = scattered(MAX_DIMS + 1)
    assert f"more than {MAX_DIMS} dimensions" in xfused.explain(xfused.silu, x).reason
    torch.testing.assert_close(xfused.silu(x), torch.nn.functional.silu(x))


@pytest.mark.parametrize("name", ["fused_rope", "silu", "rms_norm", "softmax"])
def test_running_out_of_memory_is_an_exception(name):
    x = torch.ones(1, WIDTH)
    with pytest.raises((RuntimeError, MemoryError), match=r"allocate|memory"):
        ON_ROWS[name](x.expand(2**40, WIDTH))
    assert ON_ROWS[name](x).isfinite().all()


@pytest.mark.only_on("cpu", "cuda", "cuda-emulated")
@pytest.mark.parametrize(("layout", "share"), [(torch.detach, 0.5), (every_other, 0.75)])
@pytest.mark.parametrize("op", sorted(all_cases()))
def test_no_temporary_is_the_size_of_an_input(target, op, layout, share):
    cases, scratch = all_cases()[op], []

    def plan_only(self, recording, device):
        def allocate(args):
            slots = [*args, *(allocator().zero_() for allocator in recording.allocators)]
            results = tuple(slots[slot] for slot in recording.results)
            return results[0] if recording.single else results or None

        return allocate

    def noted(self, shape, dtype, scratch_of=Recorder.scratch):
        scratch.append(scratch_of(self, shape, dtype))
        return scratch[-1]

    workloads = list(cases.workloads(Draw(torch.bfloat16), 1024))
    trainable = (each for each in workloads if differentiable_inputs(cases, each.sample, ()))
    sample = next(trainable, workloads[0]).sample.to(target.device).map(layout)
    registry.forget_routes()
    with (
        mock.patch.object(Recorder, "scratch", noted),
        mock.patch("xfused.backends.native.library.Library.replay", plan_only),
    ):
        if names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
            results, leaves = forward_for_backward(cases.function, sample, names)
            gradients(results, leaves, [layout(result.detach()) for result in results])
        else:
            cases.function(**sample.arguments)
    registry.forget_routes()
    largest = max(tensor.nbytes for tensor in tensors_in(sample.arguments))
    assert sum(buffer.nbytes for buffer in scratch) <= share * largest


@pytest.mark.only_on("cpu", "cpu-avx2", "cpu-baseline", "sanitized")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "rotary_dim"), [(80, None), (128, 48)])
def test_rotations_that_bypass_the_cache_match_those_that_do_not(
    any_target, dtype, width, rotary_dim
):
    heads = 19
    tokens = (24 << 20) // (3 * heads * width * dtype.itemsize)
    qkv, positions = torch.randn(tokens, 3 * heads * width).to(dtype), torch.arange(tokens)

    def rotated(qkv, positions):
        q, norm = qkv.view(len(qkv), -1, width), torch.full([width], 0.5, dtype=dtype)
        fused = xfused.fused_qkv_rope(
            qkv,
            positions,
            num_heads=heads,
            head_dim=width,
            rotary_dim=rotary_dim,
            q_norm_weight=norm,
        )
        return *fused, xfused.fused_rope(
            q, position_ids=positions, layout="thd", rotary_dim=rotary_dim
        )

    parts = map(rotated, qkv.chunk(8), positions.chunk(8))
    for whole, pieces in zip(rotated(qkv, positions), zip(*parts, strict=True), strict=True):
        assert whole.equal(torch.cat(pieces))


def test_cached_routes_are_bounded():
    for width in range(1, 2 * MAX_CACHED_ROUTES):
        xfused.silu(torch.ones(width))
    assert max(map(len, registry.caches)) <= MAX_CACHED_ROUTES


def growth_over_new_shapes(calls):
    """How much the peak resident memory grows after the first tenth of the calls, in MB."""
    memory, weight = torch.ones(10**6), torch.ones(8)
    functions = [
        xfused.silu,
        lambda x: xfused.rms_norm(x, [8], weight),
        lambda x: xfused.fused_rope(x[None]),
        lambda x: xfused.swiglu(x.requires_grad_()),
    ]
    peaks = []
    for call, function in zip(range(calls), itertools.cycle(functions)):
        function(memory.as_strided((2, call % 9 + 2, 8), (call // 9 + 1, 8, 1)))
        if call in (calls // 10, calls - 1):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return peaks[1] - peaks[0]


@pytest.mark.huge
def test_a_million_new_shapes_leave_memory_flat():
    script = "from tests.test_limits import *; print(growth_over_new_shapes(10**6))"
    assert float(run_python("-c", script).stdout) < 4
