"""c_embedding, and the gradient kernel that it shares with gather_rows."""

import pytest
import torch

import xfused
from tests.paddle_cases import assert_matches, each_paddle_case, tensors_of
from xfused.dtypes import FLOATS
from xfused.testing.case import Draw
from xfused.testing.compare import same_bits


def weight_gradient(lookup, weight, ids, grad):
    leaf = weight.detach().requires_grad_()
    return torch.autograd.grad(lookup(leaf, ids), leaf, grad)[0]


@each_paddle_case("c_embedding")
def test_paddle(target, case):
    given = tensors_of(case, target.device)
    weight = given["weight"].requires_grad_()
    out = xfused.c_embedding(weight, given["ids"], **case["attrs"])
    assert_matches(case, out, given["out"])
    if "grad_out" in given:
        out.backward(given["grad_out"])
        assert_matches(case, weight.grad, given["grad_weight"])


@pytest.mark.parametrize("lookup", [xfused.c_embedding, xfused.gather_rows])
@pytest.mark.parametrize("width", [1, 3, 5, 24])
def test_repeated_ids_are_summed_in_float32(target, lookup, width):
    """Small integers, so that every order of summing gives the exact result."""
    draw = Draw(torch.bfloat16)
    ids = torch.repeat_interleave(torch.tensor([1, 0, 700, 63, 64, 65, 129, 0, 2]))
    ids = ids[torch.randperm(len(ids), generator=draw.generator)]
    grad = draw.integers(4, len(ids), width)
    expected = torch.zeros(9, width, dtype=torch.int64).index_add(0, ids, grad).bfloat16()
    given = [tensor.to(target.device) for tensor in (draw(9, width), ids, grad.bfloat16())]
    with xfused.strict():
        assert torch.equal(weight_gradient(lookup, *given).cpu(), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("row_shape", [(), (3,), (2, 2)], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_the_gradient_of_very_short_rows(any_target, dtype, rows, row_shape, turned):
    draw = Draw(dtype)
    index, grad = draw.integers(rows, 4, 10), draw.integers(9, 4, 10, *row_shape)
    expected = grad.new_zeros(rows, *row_shape).index_put((index,), grad, accumulate=True)
    grad = grad.to(any_target.device, dtype)
    grad = grad.mT.contiguous().mT if turned else grad
    table = draw(rows, *row_shape).to(any_target.device)
    with xfused.strict():
        actual = weight_gradient(xfused.gather_rows, table, index.to(any_target.device), grad)
    assert torch.equal(actual.cpu(), expected.to(dtype))


@pytest.mark.only_on("cpu")
def test_a_long_lookup_names_its_first_bad_index(target):
    index = torch.zeros(100_000, dtype=torch.int64)
    index[49_999], index[50_000] = 7, 8
    with pytest.raises(IndexError, match=r"in \[0, 5\), got 7"):
        xfused.gather_rows(torch.ones(5), index)


def test_the_gradient_does_not_depend_on_the_thread_count():
    draw = Draw(torch.float32)
    given = draw(300, 256), draw.integers(20, 2000) ** 2, draw(2000, 256)
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(weight_gradient(xfused.c_embedding, *given))
    finally:
        torch.set_num_threads(usual)
    assert same_bits(results[0], results[1]) and same_bits(results[0], results[2])
    held = given[1] < 300
    expected = torch.zeros(300, 256).double().index_add(0, given[1][held], given[2][held].double())
    torch.testing.assert_close(results[0], expected.float(), atol=1e-4, rtol=0)


def test_nan_reaches_only_the_rows_that_it_belongs_to(target):
    weight = torch.tensor([[torch.nan], [2.0]]).to(target.device).requires_grad_()
    out = xfused.c_embedding(weight, torch.tensor([0, 5, 9]).to(target.device), 4)
    out.backward(torch.tensor([[torch.nan], [3.0], [torch.inf]]).to(target.device))
    assert (out.tolist(), weight.grad.tolist()) == ([[0], [2], [0]], [[0], [3]])


@pytest.mark.only_on("cpu", "xla")
def test_bfloat16_keeps_every_pattern_through_the_float16_kernel(target):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).reshape(512, 128)
    given = weight.to(target.device), torch.arange(513).to(target.device)
    with xfused.disable_kernels("c_embedding", dtype="bfloat16"):
        assert xfused.explain(xfused.c_embedding, *given).kernel == "fp16-bits"
        out = xfused.c_embedding(*given).cpu()
    assert same_bits(out, torch.cat([weight, weight.new_zeros(1, 128)]))


@pytest.mark.only_on("xla")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ids_out_of_range_are_nan_on_xla(target, dtype):
    weight = torch.ones(3, 1, dtype=dtype).to("xla").requires_grad_()
    out = xfused.c_embedding(weight, torch.tensor([1, 7, -1, 8, 2**32 + 1]).to("xla"), 0, 8)
    assert out.cpu().nan_to_num(-1).flatten().tolist() == [1, 0, -1, -1, -1]
    out.backward(torch.ones_like(out))
    assert weight.grad.cpu().flatten().tolist() == [0, 1, 0]
