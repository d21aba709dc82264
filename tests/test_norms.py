"""What the generic tests do not reach in the norms and softmax."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import xfused
from xfused.dtypes import FLOATS, HALVES
from xfused.ops import autocast
from xfused.testing import all_cases
from xfused.testing.case import Draw, Sample, tensors_in
from xfused.testing.compare import assert_close, same_bits
from xfused.testing.verify import check_gradients, check_values

NATIVE = ("cpu", "cpu-baseline", "cpu-avx2", "cpu-avx512", "cuda", "cuda-emulated")
on_kernels = pytest.mark.only_on(*NATIVE)
each_row_op = pytest.mark.parametrize(
    "op", ["rms_norm", "fused_add_rms_norm", "layer_norm", "softmax"]
)


def row_sample(op, dtype, rows, width):
    draw = Draw(dtype)
    x = draw(rows, width)
    if op == "softmax":
        return Sample(op, x=x)
    if op == "fused_add_rms_norm":  # the sum is exact
        return Sample(op, x=x, residual=-2 * x, weight=draw(width), eps=0.25)
    bias = {"bias": draw(width)} if op == "layer_norm" else {}
    return Sample(op, x=x, normalized_shape=[width], weight=draw(width), eps=0.25, **bias)


def check(op, dtype, sample):
    names = [name for name, value in sample.arguments.items() if torch.is_tensor(value)]
    with xfused.strict():
        check_values(all_cases()[op], sample, dtype)
        check_gradients(all_cases()[op], sample, dtype, names)


@on_kernels
@each_row_op
def test_any_shape(any_target, op):
    @settings(max_examples=10, deadline=None, derandomize=True, database=None)
    @given(st.integers(3, 40), st.integers(5, 1100), st.sampled_from([torch.half, torch.float]))
    def run(rows, width, dtype):
        check(op, dtype, row_sample(op, dtype, rows, width).to(any_target.device))

    run()


@on_kernels
@each_row_op
@pytest.mark.parametrize(("rows", "width"), [(1, 262147), (130, 1028), (4200, 16)])
def test_long_sums(target, op, rows, width):
    if target.is_emulated:  # it runs a fiber for each column of a weight's gradient
        rows, width = min(rows, 1100), min(width, 20011)
    check(op, torch.float32, row_sample(op, torch.float32, rows, width).to(target.device))


@on_kernels
@each_row_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [64, 128, 132, 2052, 2056, 16388, 16392])
def test_widths_with_a_path_of_their_own(any_target, op, dtype, width):
    rows = 19 if width <= 128 else 2
    check(op, dtype, row_sample(op, dtype, rows, width).to(any_target.device))


@each_row_op
@pytest.mark.parametrize("width", [64, 3420])
def test_outputs_that_bypass_the_cache(op, width):
    """Against the same rows taken a few at a time."""
    sample = row_sample(op, torch.bfloat16, 9_000_000 // width, width)

    def run(rows):
        batch = {k: v[rows] for k, v in sample.arguments.items() if k in ("x", "residual")}
        x = batch["x"].requires_grad_()
        results = tensors_in(all_cases()[op].function(**(sample.arguments | batch)))
        return *results, *torch.autograd.grad(results, x, [x.detach()] * len(results))

    whole = run(slice(None))
    for rows in (slice(0, 40), slice(-40, None)):
        assert all(same_bits(a[rows], b) for a, b in zip(whole, run(rows), strict=True))


@pytest.mark.only_on("cpu", "cuda", "cuda-emulated")
def test_softmax_of_a_row_too_wide_to_keep(target):
    check("softmax", torch.bfloat16, row_sample("softmax", torch.bfloat16, 1, 2**20 + 5))


@on_kernels
@each_row_op
@pytest.mark.parametrize("width", [1, 64, 1001])
def test_a_row_does_not_depend_on_its_batch(any_target, op, width):
    sample = row_sample(op, torch.float32, 70, width).to(any_target.device)
    function = all_cases()[op].function
    whole = tensors_in(function(**sample.arguments))[0]
    for rows in (slice(0, 1), slice(3, 4), slice(17, 50)):
        part = {k: v[rows].clone() for k, v in sample.arguments.items() if k in ("x", "residual")}
        assert same_bits(tensors_in(function(**(sample.arguments | part)))[0], whole[rows])


def test_weight_gradients_do_not_depend_on_the_thread_count():
    arguments = row_sample("layer_norm", torch.float32, 1000, 520).arguments
    leaves = [arguments[name].requires_grad_() for name in ("weight", "bias")]
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            out = xfused.layer_norm(**arguments)
            results.append(torch.autograd.grad(out, leaves, arguments["x"]))
    finally:
        torch.set_num_threads(usual)
    assert all(map(same_bits, *results))


@pytest.fixture(params=["kernel", "decomposition"])
def device(request, target):
    with xfused.strict() if request.param == "kernel" else xfused.disable_kernels():
        yield target.device


def test_variance_survives_a_large_mean(device):
    x = Draw(torch.float32)(3, 3420) + 1e5
    x[0] = 1000.1
    x[1, :128] += 1e4  # a start that is unlike the rest
    expected = functional.layer_norm(x.double(), [3420])
    assert_close("layer_norm", xfused.layer_norm(x.to(device), 3420), expected, torch.float32)


@pytest.mark.parametrize(("width", "dim"), [(5, 1), (40000, 1), (20, 0)])
def test_masked_softmax(device, width, dim):
    x = torch.full((9, width), -math.inf)
    x[0, -1], x[1, [0, -2]] = -1e30, torch.finfo().min
    x[3, 1], x[4, 1] = math.inf, math.nan
    x = x.to(device).requires_grad_()
    y = xfused.softmax(x.movedim(1, dim), dim).movedim(dim, 1)
    torch.testing.assert_close(y.cpu(), x.cpu().softmax(-1), rtol=0, atol=0, equal_nan=True)
    y.backward(torch.ones_like(y))
    assert x.grad[:2].cpu().eq(0).all()


def test_softmax_of_a_vocabulary(device):
    y = xfused.softmax(torch.zeros(1, 151936, device=device))
    torch.testing.assert_close(y.cpu(), torch.full((1, 151936), 1 / 151936), rtol=2e-7, atol=0)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_special_values_propagate_as_in_pytorch(device, name):
    x = torch.tensor([[1, math.inf, 2], [1, math.nan, 2], [0, 0, 0], [1, 2, 3], [1e-4, 0, 0]])
    actual = getattr(xfused, name)(x.to(device), [3]).cpu()
    torch.testing.assert_close(actual, getattr(functional, name)(x, [3]), equal_nan=True)


def test_the_default_eps_of_half_types_is_float32s(device):
    x = torch.full((4,), 1e-3, dtype=torch.bfloat16)
    assert same_bits(xfused.rms_norm(x.to(device), 4), functional.rms_norm(x, [4]))


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_fused_add_normalises_the_rounded_sum(device, needs_gradient):
    draw = Draw(torch.bfloat16)
    x, residual = draw(9, 200).to(device).requires_grad_(needs_gradient), draw(9, 200).to(device)
    normed, total = xfused.fused_add_rms_norm(x, residual)
    assert same_bits(total, x + residual)
    assert same_bits(normed, xfused.rms_norm(total, 200, eps=1e-6))


@pytest.mark.parametrize(
    ("used", "expected"), [((0, 1), [1.1810, -0.1358]), ((0,), [0.1810, -0.1358]), ((1,), [1, 0])]
)
def test_fused_add_gradients_of_either_output(device, used, expected):
    x, residual = (torch.tensor(v, device=device, requires_grad=True) for v in ([1.0, 1], [2.0, 3]))
    outputs = xfused.fused_add_rms_norm(x, residual, eps=0)
    sum(outputs[index][0] for index in used).backward()
    for leaf in (x, residual):
        assert leaf.grad.tolist() == pytest.approx(expected, abs=1e-4)
    assert device == "xla" or x.grad.data_ptr() != residual.grad.data_ptr()


@pytest.mark.parametrize("shape", [(3, 0), (0, 0)])
def test_rows_of_nothing(device, shape):
    x, weight = (torch.empty(s, device=device, requires_grad=True) for s in (shape, shape[1:]))
    xfused.layer_norm(x, 0, weight).sum().backward()
    assert (x.grad.shape, weight.grad.shape) == (shape, (0,))


def test_softmax_casts_its_input_first(device):
    for x, dtype in ((torch.arange(4), torch.float32), (torch.arange(4) * 1.37, torch.bfloat16)):
        actual = xfused.softmax(x.to(device), 0, dtype)
        torch.testing.assert_close(actual.cpu(), x.softmax(0, dtype))


def test_softmax_of_a_few_columns_is_pytorchs():
    x = torch.ones(4, 2, 4)
    kernels = [xfused.explain(xfused.softmax, x, dim).kernel for dim in range(3)]
    assert kernels == ["native", "torch", "native"]


@pytest.mark.only_on(
    "cpu", "cpu-baseline", "cpu-avx2", "sanitized-avx2", "sanitized-avx512", "qemu-arm"
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 2, 8), (3, 17, 1100), (2, 150, 203), (1, 16384, 33)], ids=str
)
def test_softmax_of_columns(any_target, dtype, shape):
    x = Draw(dtype)(*shape)
    assert xfused.explain(xfused.softmax, x, 1).kernel == "native"
    check("softmax", dtype, Sample("columns", x=x, dim=1))
    assert same_bits(xfused.softmax(x, 1)[..., -8:], xfused.softmax(x[..., -8:], 1))
    if dtype in HALVES:
        widening = {"dtype": torch.float32, "result_dtype": torch.float32}
        check("softmax", dtype, Sample("columns", x=x, dim=1, **widening))


@pytest.mark.only_on("cpu", "cpu-avx2", "sanitized-avx2", "sanitized-avx512")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2**17 + 1,), (3, 2**18), (2, 3 * 2**16 + 5), (37, 1)], ids=str)
def test_mean_of_long_and_short_rows(any_target, dtype, shape):
    sample = Sample("rows", x=Draw(dtype)(*shape) + 2, dim=-1)
    assert xfused.explain(xfused.mean, **sample.arguments).kernel == "native"
    check("mean", dtype, sample)


@pytest.mark.parametrize("dim", [None, 0, 1])
def test_the_gradient_of_a_mean_can_be_written_to(dim):
    x = torch.ones(2, 2, requires_grad=True)
    (grad,) = torch.autograd.grad(xfused.mean(x, dim).sum(), x)
    assert grad.view(-1).mul_(4).tolist() == [1 if dim is None else 2] * 4


@pytest.mark.parametrize(
    "function",
    [xfused.mean, xfused.sqrt, lambda x: xfused.batch_norm(x, None, None, training=True)],
)
def test_watched_calls_run_pytorchs_kernel_where_there_is_one(function):
    x = Draw(torch.float32)(2, 4, 3).abs()
    with xfused.strict():
        torch.testing.assert_close(torch.vmap(function)(x)[1], function(x[1]))


def test_mean_across_rows_is_pytorchs():
    assert xfused.explain(xfused.mean, torch.ones(3, 4), 0).kernel == "torch"


def test_sqrt_of_special_values(device):
    x = torch.tensor([-math.inf, -1, 0, 4, math.inf]).to(device).requires_grad_()
    y = xfused.sqrt(x)
    torch.testing.assert_close(y.cpu(), x.cpu().sqrt(), equal_nan=True)
    y.backward(torch.ones_like(y))
    assert x.grad[2:].tolist() == [math.inf, 0.25, 0]


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax"])
def test_autocast_gives_pytorchs_dtype(target, name):
    x = torch.ones(2, 4, dtype=torch.bfloat16, device=target.device)
    argument = -1 if name == "softmax" else [4]
    for enabled in (False, True, False):
        with torch.autocast(target.device, torch.bfloat16, enabled):
            expected = getattr(functional, name)(x, argument).dtype
            assert getattr(xfused, name)(x, argument).dtype == expected


@pytest.mark.filterwarnings("ignore:xfused is running slower decompositions")
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax"])
def test_cuda_autocast_on_fake_tensors(name):
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(2, 4, dtype=torch.float16, device="cuda")
            dtype = getattr(xfused, name)(x, -1 if name == "softmax" else [4]).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    stays = name == "rms_norm" and not autocast.has_cuda_rule(name)
    assert dtype == (torch.float16 if stays else torch.float32)


def test_fused_add_promotes_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        outputs = xfused.fused_add_rms_norm(torch.ones(4, dtype=torch.bfloat16), torch.ones(4))
    assert [out.dtype for out in outputs] == [torch.float32] * 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.5}),
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.5}),
    ],
)
def test_modules_are_interchangeable_with_pytorchs(name, options):
    theirs, ours = (getattr(nn, name)((3, 5), **options) for nn in (torch.nn, xfused.nn))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    draw = Draw(torch.float32)
    theirs.load_state_dict({key: draw(3, 5) for key in ours.state_dict()})
    ours.load_state_dict(theirs.state_dict())
    x = draw(2, 3, 5)
    torch.testing.assert_close(ours(x), theirs(x))
    assert xfused.explain(ours, x).kernel == "native"


def test_an_offset_weight_starts_as_the_identity():
    x = Draw(torch.float32)(2, 8)
    assert same_bits(xfused.nn.RMSNorm(8, weight_offset=1.0)(x), xfused.rms_norm(x, 8))


@pytest.mark.huge
@pytest.mark.only_on("cpu", "cuda")
def test_offsets_past_32_bits(target):
    x = torch.ones(1, 4096, dtype=torch.bfloat16, device=target.device).expand(524289, -1)
    assert xfused.rms_norm(x, 4096, eps=0)[-1].eq(1).all()
