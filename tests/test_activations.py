"""The activations over the whole range of each type, and at their special values."""

import math

import pytest
import torch
from torch.nn import functional

import xfused
from tests.paddle_cases import assert_matches, each_paddle_case, tensors_of
from xfused.dtypes import FLOATS, HALVES
from xfused.ops.activations import NAMED
from xfused.testing.cases.elementwise import ACTIVATIONS
from xfused.testing.compare import same_bits

NATIVE = ("cpu", "cpu-baseline", "cpu-avx2", "cpu-avx512", "cuda", "cuda-emulated")
NAMES = [name for name in NAMED if name not in ("", "gelu")]


def activated(name, x, **attributes):
    with xfused.strict():
        return xfused.fused_elementwise_mul(x, 1, fuse_activation=name, **attributes)


def whole_range(dtype):
    """Every value of a half type; otherwise every binade, and a fine grid where curves bend."""
    if dtype in HALVES:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    if dtype == torch.float32:
        spread = torch.arange(-(2**31), 2**31, 2**16 + 1).to(torch.int32).view(dtype)
    else:
        spread = (torch.arange(-(2**15), 2**15) * (2**48 - 1)).view(dtype)
    limit = 110 if dtype == torch.float32 else 750
    grids = [torch.linspace(-end, end, 20001, dtype=dtype) for end in (1, 8, limit)]
    return torch.cat([spread, *grids, torch.tensor([math.inf, -math.inf, math.nan], dtype=dtype)])


def exact(name, x):
    """In float64, in forms whose lower tails do not cancel."""
    z = x.double()
    if name == "gelu_erf":
        return z * (torch.erfc(-z / math.sqrt(2)) / 2)
    if name == "gelu_tanh":
        return z * torch.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))
    return ACTIVATIONS[name](z)


def assert_within(actual, expected, allowed):
    actual = actual.cpu()
    right = ((actual.double() - expected).abs() <= allowed) | (actual == expected.to(actual.dtype))
    right = torch.where(expected.isnan(), actual.isnan(), right)
    assert right.all(), f"got {actual[~right][:4].tolist()}, not {expected[~right][:4].tolist()}"


def allowed_error(name, x, expected):
    """The bounds that docs/elementwise.md states."""
    z, stored = x.double().abs().nan_to_num(0, 0), torch.finfo(x.dtype)
    working = torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32)
    tail = torch.where(x < 0, z, 0).clamp(max=1000)
    # A rounded argument moves an exponential by the argument's size, in epsilons.
    growth = {"gelu_erf": 1.5 * tail**2, "gelu_tanh": 5 * tail + tail**3 / 4}.get(name, 0)
    if x.dtype in HALVES and name in ("sigmoid", "silu", "swish"):
        growth = tail
    size = expected.abs().nan_to_num(0, 0)
    error = (4 + growth) * working.eps * size + working.tiny * z.clamp(1, 1000)
    if name == "gelu_erf" and x.dtype != torch.float64:  # AVX-512 reads the tail from a table
        error += torch.where(tail > 7.6, size, 2e-7 * tail**4 * size)
    if name.startswith("hard"):  # alpha * z + beta cancels at the lower bound
        error += working.eps * z.clamp(max=3)
    return error + (stored.eps / 2 * size.clamp(min=stored.tiny) if x.dtype in HALVES else 0)


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_values_over_the_whole_range(any_target, name, dtype):
    x = whole_range(dtype)
    expected = exact(name, x)
    actual = activated(name, x.to(any_target.device))
    assert_within(actual, expected, allowed_error(name, x, expected))


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_derivatives_over_the_whole_range(any_target, name, dtype):
    x = whole_range(dtype)
    x = x[x.isfinite()]
    if name.startswith("hard"):  # rounding decides on which side of a corner these fall
        x = x[(x.float().abs() - 3).abs() > 1e-6]
    wide = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(ACTIVATIONS[name](wide).sum(), wide)
    leaf = x.to(any_target.device).requires_grad_()
    with xfused.strict():
        (actual,) = torch.autograd.grad(activated(name, leaf), leaf, torch.ones_like(leaf))
    size = expected.abs().nan_to_num(0, 0)
    allowed = torch.finfo(dtype).eps / 2 * size + 4 * 2.0**-23 * size.clamp(min=1)
    assert_within(actual, expected, allowed)


@pytest.mark.parametrize("name", NAMES)
def test_special_values_are_the_same_everywhere(target, name):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, -90, 90, 0, 6])
    expected = exact(name, x)
    allowed = allowed_error(name, x, expected)
    assert_within(activated(name, x.to(target.device)), expected, allowed)
    with xfused.disable_kernels():
        decomposed = xfused.fused_elementwise_mul(x.to(target.device), 1, fuse_activation=name)
    assert_within(decomposed, expected, allowed)


@pytest.mark.parametrize("disabled", ["nothing", "forward", "backward"])
@pytest.mark.parametrize("name", NAMES)
def test_derivatives_at_corners_and_far_out(target, name, disabled):
    x = torch.tensor([-1e30, -90, -20, -4, -1, 0, 0.5, 4, 6, 20, 90, 1e30])
    wide = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(ACTIVATIONS[name](wide).sum(), wide)
    op = {"nothing": "silu", "forward": None, "backward": "fused_elementwise_mul_grad"}[disabled]
    leaf = x.to(target.device).requires_grad_()
    with xfused.disable_kernels(op):
        result = xfused.fused_elementwise_mul(leaf, 1, fuse_activation=name)
        (actual,) = torch.autograd.grad(result, leaf, torch.ones_like(leaf))
    assert_within(actual, expected, 4 * 2.0**-23)


@pytest.mark.parametrize(
    ("name", "alpha", "beta", "expected"),
    [
        ("relu", 0.5, None, [-2, 0.5, 8]),
        ("leaky_relu", None, None, [-0.04, 0.5, 8]),
        ("clip", None, 1, [-4, 0.5, 1]),
        ("clip", 1, 1, [1, 1, 1]),
        ("relu6", None, None, [0, 0.5, 6]),
        ("hard_sigmoid", 0.25, None, [0, 0.625, 1]),
        ("hard_swish", 0.25, 0.25, [0, 0.1875, 8]),
        ("swish", 0, None, [-2, 0.25, 4]),
        ("ReLU", 0, 0, [0, 0.5, 8]),
    ],
)
def test_parameters(target, name, alpha, beta, expected):
    x = torch.tensor([-4, 0.5, 8]).to(target.device)
    result = activated(name, x, fuse_alpha=alpha, fuse_beta=beta)
    assert result.tolist() == pytest.approx(expected)


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("function", [xfused.swiglu, xfused.geglu])
def test_a_result_does_not_depend_on_its_position(any_target, function, dtype):
    gate, up = (torch.randn(2, 301) * 3).to(dtype).to(any_target.device)
    whole = function(gate, up)
    for part in (slice(1, None), slice(7, 12), slice(None, None, 3)):
        assert same_bits(function(gate[part], up[part]), whole[part])


@pytest.mark.only_on("cuda", "cuda-emulated")
def test_a_call_so_large_that_threads_take_several_turns(target):
    packed = torch.randn(1300, 2 * 3420, generator=torch.Generator().manual_seed(0))

    def with_gradient(x):
        leaf = x.to(target.device).requires_grad_()
        out = xfused.swiglu(leaf)
        return out[-3:], torch.autograd.grad(out, leaf, out.detach())[0][-3:]

    assert all(map(same_bits, with_gradient(packed), with_gradient(packed[-3:].clone())))


def test_a_misaligned_second_half(target):
    packed = torch.cat([torch.ones(2, 3420), torch.full((2, 3420), 2)], 1).bfloat16()
    result = xfused.swiglu(packed.to(target.device)).cpu()
    assert result.equal(torch.full((2, 3420), 1.4621).bfloat16())


def test_silu_in_place(target):
    x = torch.randn(5, 70)
    leaf = x.to(target.device, copy=True).requires_grad_()
    plain, recorded = leaf.detach().clone(), leaf * 1
    assert xfused.silu(plain, inplace=True) is plain
    assert xfused.silu(recorded, True) is recorded
    recorded.sum().backward()
    functional.silu(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(plain.cpu(), functional.silu(x))
    torch.testing.assert_close(leaf.grad.cpu(), x.grad)


def test_silu_refuses_a_destination_that_overlaps_itself():
    with pytest.raises(ValueError, match="not to overlap itself"):
        xfused.silu(torch.ones(1).expand(4), inplace=True)


@each_paddle_case("silu")
def test_paddle_silu(target, case):
    tensors = tensors_of(case, target.device)
    x = tensors["x"].requires_grad_()
    with xfused.strict():
        out = xfused.silu(x)
        out.backward(tensors["grad_out"])
    assert_matches(case, out, tensors["out"])
    assert_matches(case, x.grad, tensors["grad_x"])
