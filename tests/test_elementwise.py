"""Broadcasting, dtypes, destinations and gradient sums of the fused elementwise ops."""

import functools
import itertools
import math
import weakref

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xfused
from tests.paddle_cases import assert_matches, each_paddle_case, tensors_of
from xfused import fused_elementwise_add as add
from xfused import fused_elementwise_div as div
from xfused import fused_elementwise_mul as mul
from xfused import fused_elementwise_sub as sub
from xfused.dtypes import FLOATS, INDICES
from xfused.testing import all_cases
from xfused.testing.case import Draw, Sample
from xfused.testing.compare import assert_close, same_bits
from xfused.testing.verify import check_gradients, check_values

OPERATORS = ("add", "sub", "mul", "div")
NATIVE = ("cpu", "cpu-baseline", "cpu-avx2", "cuda", "cuda-emulated")


def check(op, sample, dtype, device, names=("x", "y")):
    cases = all_cases()[op]
    with xfused.strict():
        check_values(cases, sample.to(device), dtype)
        check_gradients(cases, sample.to(device), dtype, list(names))


@each_paddle_case(*(f"{kind}elementwise_{op}" for kind in ("", "fused_") for op in OPERATORS))
def test_paddle(target, case):
    tensors = tensors_of(case, target.device)
    x, y = (tensors[name].requires_grad_("grad_out" in tensors) for name in "xy")
    with xfused.strict():
        out = getattr(xfused, f"fused_elementwise_{case['op'][-3:]}")(x, y, **case["attrs"])
        assert_matches(case, out, tensors["out"])
        if "grad_out" in tensors:
            out.backward(tensors["grad_out"])
            assert_matches(case, x.grad, tensors["grad_x"])
            assert_matches(case, y.grad, tensors["grad_y"])


def test_the_order_of_the_steps(target):
    x = torch.tensor([1.0, 2, -1]).to(target.device)
    result = add(x, 0, scale_out=4, fuse_activation="relu6", fused_output_scale=-2)
    assert result.tolist() == [-8, -12, 0]
    eight, pair = torch.tensor([8.0]).to(target.device), torch.tensor([2.0, 4]).to(target.device)
    assert div(eight, pair).tolist() == [4, 2]
    assert sub(eight, pair, scale_x=2, scale_y=4, scale_out=10).tolist() == [35, 30]


@pytest.mark.only_on(*NATIVE)
def test_any_broadcast_in_any_layout(any_target):
    """Small whole numbers, so that every sum is exact."""

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.data())
    def run(data):
        shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 70]), max_size=4))
        shape = shape if math.prod(shape) < 30000 else shape[:2]

        def operand():
            own = [size if data.draw(st.booleans()) else 1 for size in shape]
            own = own[data.draw(st.integers(0, min(len(own), 1))) :]
            order = data.draw(st.permutations(range(len(own))))
            laid_out = torch.empty_permuted(own, order).random_(-3, 4)
            return laid_out.to(any_target.device).requires_grad_()

        x, y = operand(), operand()
        with xfused.strict():
            actual, expected = mul(x, y, fuse_activation="relu"), (x * y).relu()
            grad = torch.empty_like(expected).random_(-3, 4)
            gradients = [torch.autograd.grad(out, (x, y), grad) for out in (actual, expected)]
        assert actual.equal(expected)
        assert all(map(torch.equal, *gradients))

    run()


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((300, 70), (70,)),
        ((70, 4200), (4200,)),
        ((3, 2, 8300), (2, 1)),
        ((2, 150, 3, 5), (2, 1, 3, 1)),
    ],
    ids=str,
)
def test_sums_that_span_tiles(any_target, dtype, x_shape, y_shape):
    draw = Draw(dtype)
    x, y = draw(*x_shape), draw(*y_shape).abs() + 1
    leaf = y.to(any_target.device).requires_grad_()
    grad = draw(*x_shape).abs()
    with xfused.strict():
        div(x.abs().to(any_target.device), leaf).backward(grad.to(any_target.device))
    expected = (-grad.double() * x.abs() / y.double() ** 2).sum_to_size(y_shape)
    assert_close("the gradient of y", leaf.grad, expected, dtype)


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((6001, 3), (3,)),
        ((1024, 16), (16,)),
        ((9, 50, 7, 7), (50, 1, 1)),
        ((5,), (4000, 5)),
        ((3001, 3), (3001, 1)),
        ((70, 1), (70, 127)),
        ((3, 500, 9), (3, 1, 9)),
        ((5, 90, 3, 6), (90, 1, 6)),
    ],
    ids=str,
)
def test_many_short_rows(any_target, dtype, x_shape, y_shape):
    x, y = (torch.randint(50, shape).to(any_target.device, dtype) for shape in (x_shape, y_shape))
    expected = x - y
    with xfused.strict():
        assert sub(x, y).equal(expected)
        assert sub(x, y, out=max(x, y, key=torch.numel)).equal(expected)


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("trained", ["x", "y", "xy"])
@pytest.mark.parametrize("activation", ["", "relu"])
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((6001, 3), (3,)),
        ((1024, 16), (16,)),
        ((9, 50, 7, 7), (50, 1, 1)),
        ((300, 5, 4, 3), (5, 1, 3)),
        ((5,), (4000, 5)),
        ((900, 7), (900, 1)),
        ((70, 1), (70, 127)),
        ((3, 500, 9), (3, 1, 9)),
        ((3, 40, 50), (3, 1, 50)),
        ((90, 1), (1, 17)),
        ((300, 3, 6), (300, 1, 6)),
        ((300, 1, 6), (300, 3, 1)),
        ((20, 30, 1, 5), (20, 1, 9, 1)),
    ],
    ids=str,
)
def test_gradients_of_many_short_rows(any_target, dtype, trained, activation, x_shape, y_shape):
    """Small whole numbers, so that every sum is exact until it is rounded."""

    def gradients(function, dtype, device):
        torch.manual_seed(0)
        x, y = (torch.randint(-3, 4, shape).to(device, dtype) for shape in (x_shape, y_shape))
        leaves = [{"x": x, "y": y}[name].requires_grad_() for name in trained]
        out = function(x, y)
        grad = torch.randint(-3, 4, out.shape).to(device, dtype)
        return out, *torch.autograd.grad(out, leaves, grad)

    with xfused.strict():
        fused = functools.partial(sub, fuse_activation=activation)
        actual = gradients(fused, dtype, any_target.device)
    plain = (lambda x, y: (x - y).relu()) if activation else torch.sub
    for got, wanted in zip(actual, gradients(plain, torch.float64, "cpu"), strict=True):
        assert got.cpu().equal(wanted.to(dtype))


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [2, 17, 127])
@pytest.mark.parametrize("step", [1, 2])
def test_short_rows_with_gaps_between_them(any_target, dtype, width, step):
    def whole_numbers():
        return torch.randint(-9, 10, (2, 1100, 2 * width + 1)).to(any_target.device, dtype)

    def gapped(x):
        return x[:, 1:, : width * step : step]

    x, y, out = gapped(whole_numbers()), gapped(whole_numbers()).float(), whole_numbers()
    expected = out.clone()
    gapped(expected).copy_(x - y)
    with xfused.strict():
        assert sub(x, y).equal(x - y)
        sub(x, y.to(dtype), out=gapped(out))
    assert out.equal(expected)


@pytest.mark.only_on(*NATIVE)
@pytest.mark.parametrize("y_shape", [(4, 300, 1), (4, 1, 5), (4, 1, 1)], ids=str)
def test_nan_in_a_short_row_stays_out_of_other_sums(any_target, y_shape):
    x = torch.ones(4, 301, 5)[:, 1:].to(any_target.device)
    y = torch.ones(y_shape).to(any_target.device).requires_grad_()
    x[2, 7, 0] = torch.nan
    with xfused.strict():
        mul(x, y).backward(torch.ones_like(x))
    torch.testing.assert_close(y.grad, x.sum_to_size(y_shape), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("trained", ["x", "y"])
def test_the_gradient_of_one_operand_alone(target, operator, trained):
    draw = Draw(torch.float32)
    sample = Sample("one", x=draw(5, 70), y=draw(5, 70).abs() + 1, scale_x=2.0, scale_y=0.5)
    check(f"fused_elementwise_{operator}", sample, torch.float32, target.device, [trained])


@pytest.mark.only_on(*NATIVE)
def test_a_column_with_a_destination_that_is_the_other_operand(any_target):
    x, column = (torch.randint(50, (900, n)).to(any_target.device, torch.float32) for n in (7, 1))
    expected = x - column
    assert sub(x, column, out=x).equal(expected)


@pytest.mark.parametrize("strict", [False, True])
def test_a_symbolic_size_as_the_number(strict):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return div(x, x.shape[0]), mul(x, 1 / x.shape[0])

    sizes = ({0: torch.export.Dim("rows", max=100)},)
    exported = torch.export.export(Scaled(), (torch.ones(4),), dynamic_shapes=sizes, strict=strict)
    for result in exported.module()(torch.ones(8)):
        assert result.tolist() == [0.125] * 8


def test_a_half_gradient_is_summed_in_float32(target):
    bias = torch.zeros(2, dtype=torch.bfloat16).to(target.device).requires_grad_()
    add(torch.ones(1024, 2, dtype=torch.bfloat16).to(target.device), bias).sum().backward()
    assert bias.grad.tolist() == [1024, 1024]


@pytest.mark.parametrize("y_shape", [(512,), (8, 1, 1), ()], ids=str)
def test_the_thread_count_changes_no_bit_of_a_sum(y_shape):
    x, grad = torch.randn(2, 8, 50, 512)
    y, usual, sums = torch.randn(y_shape, requires_grad=True), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            sums += torch.autograd.grad(mul(x, y, fuse_activation="gelu"), y, grad)
    finally:
        torch.set_num_threads(usual)
    assert same_bits(*sums)


@pytest.mark.only_on("cpu", "cpu-avx2")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_calls_past_the_cache_match_small_ones(any_target, dtype):
    """They store past the cache, here into rows that start at every alignment."""
    rows = 2**24 // (3421 * dtype.itemsize)
    packed = torch.randn(33, 2 * 3421).to(dtype).repeat(rows // 33, 1).requires_grad_()
    results = []
    for x in (packed, packed[:33]):
        out = xfused.swiglu(x)
        results.append([out, *torch.autograd.grad(out, x, out.detach())])
    for large, small in zip(*results, strict=True):
        assert (large.unflatten(0, (-1, 33)) == small).all()


@pytest.mark.parametrize(("x_dtype", "y_dtype"), list(itertools.permutations(FLOATS, 2)), ids=str)
@pytest.mark.parametrize("y_shape", [(3, 70), (70,), ()], ids=str)
def test_mixed_floats_promote_as_in_pytorch(target, x_dtype, y_dtype, y_shape):
    x, y = Draw(x_dtype)(3, 70), Draw(y_dtype, seed=3)(*y_shape)
    dtype = torch.result_type(x, y)
    check("fused_elementwise_mul", Sample("mixed", x=x, y=y), dtype, target.device)


@pytest.mark.parametrize("number", [1e-3, numpy.float32(1e-3), torch.tensor(1e-3)], ids=type)
def test_a_number_is_not_rounded_to_a_half_type(target, number):
    x = torch.arange(1.0, 200).bfloat16()
    y = number.to(target.device) if isinstance(number, torch.Tensor) else number
    assert mul(x.to(target.device), y).cpu().equal((x.float() * 1e-3).bfloat16())


@pytest.mark.parametrize(
    ("function", "dtype", "x", "y", "attributes", "expected"),
    [
        (add, torch.int8, [1, 3, 5, -3], [0], {"scale_out": 0.5}, [0, 2, 2, -2]),
        (add, torch.int8, [15, 25, 35, 45], [0], {"scale_x": 10}, [2, 2, 4, 4]),
        (add, torch.int8, [100, -100], [100, -100], {}, [127, -128]),
        (add, torch.int8, [100], [100], {"fused_output_scale": 0.5}, [100]),
        (sub, torch.uint8, [1, 255], [5], {}, [0, 250]),
        (div, torch.int8, [3, -3, 0], [0], {}, [127, -128, 0]),
        (mul, torch.uint8, [200], [2], {"fuse_activation": "sqrt"}, [20]),
    ],
)
def test_quantised(any_target, function, dtype, x, y, attributes, expected):
    x, y = (
        torch.tensor(each * 40, dtype=dtype).view(40, -1).to(any_target.device) for each in (x, y)
    )
    result = function(x, y, **attributes)
    assert (result.dtype, result.tolist()) == (dtype, [expected] * 40)


@pytest.mark.parametrize("dtype", INDICES, ids=str)
@pytest.mark.parametrize("disabled", ["silu", None], ids=["kernel", "decomposition"])
def test_integers_are_exact(target, dtype, disabled):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [low, low + 1, -(2**24) - 1, -7, -1, 1, 2, 3, 2**24 + 1, high // 3, high - 1, high]
    x = torch.tensor(values, dtype=dtype).to(target.device)
    exact = {
        add: lambda a, b: a + b,
        sub: lambda a, b: a - b,
        mul: lambda a, b: a * b,
        div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    }
    with xfused.disable_kernels(disabled):
        for function, form in exact.items():
            wrapped = [[(form(a, b) - low) % (-2 * low) + low for b in values] for a in values]
            assert function(x[:, None], x).tolist() == wrapped
            assert function(x, high - 1).tolist() == [row[-2] for row in wrapped]


def test_int32_and_int64_mix(target):
    x, y = torch.tensor([7, -7], dtype=torch.int32), torch.tensor([2**40, 2])
    assert add(x.to(target.device), y.to(target.device)).tolist() == [2**40 + 7, -5]


@pytest.mark.parametrize("disabled", ["silu", None], ids=["kernel", "decomposition"])
def test_integer_division_by_zero_raises_on_cpu_before_writing(disabled):
    x = torch.tensor([4, 6])
    for y in (torch.tensor([2, 0]), 0):
        with xfused.disable_kernels(disabled), pytest.raises(ZeroDivisionError) as raised:
            div(x, y, out=x)
        assert str(raised.value) == "fused_elementwise_div: expected y to have no zeros, got 0"
    assert x.tolist() == [4, 6]


@pytest.mark.only_on("cuda", "cuda-emulated", "xla")
def test_integer_division_by_zero_gives_minus_one_elsewhere(target):
    x, y = torch.tensor([[4, 6], [2, 0]]).to(target.device)
    assert div(x, y).tolist() == [2, -1]


def test_out(target):
    x, y = torch.randn(2, 3, 70).to(target.device)
    expected = (x - y).relu().cpu()
    for pick in (lambda x, y: x, lambda x, y: y, lambda x, y: x.new_empty(70, 3).T):
        operands = x.clone(), y.clone()
        out = pick(*operands)
        assert sub(*operands, fuse_activation="relu", out=out) is out
        assert out.cpu().equal(expected)


def test_out_may_not_hold_a_broadcast_operand():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="not to overlap y"):
        add(x, x[0], out=x)
    assert x.eq(1).all()


def test_the_result_keeps_the_layout_of_the_full_operand():
    x = torch.randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    channels = torch.randn(8)
    assert add(x, channels, axis=1).stride() == add(channels, x, axis=1).stride() == x.stride()


def test_a_plain_sum_does_not_keep_its_operands():
    leaf, bias = torch.ones(3, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    x = leaf * 2
    result, storage = sub(x, bias), weakref.ref(x.untyped_storage())
    del x
    assert storage() is None
    result.sum().backward()
    assert (leaf.grad.unique().tolist(), bias.grad.tolist()) == ([2], [-3] * 4)


def test_a_backward_op_asked_for_nothing_is_refused():
    x = torch.ones(2)
    attributes = (-1, "", None, None, 1.0, [], 1.0, 1.0, 1.0)
    with pytest.raises(ValueError, match="no gradient to give"):
        torch.ops.xfused.fused_elementwise_sub_grad(x, None, 2, *attributes, x, False, True)
