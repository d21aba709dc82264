"""Any strides and any alignment give the right result, and nothing between elements is written."""

import pytest
import torch

from tests.layouts import LAYOUTS, every_other, gaps_are_intact, reversed_dims
from tests.params import each_sample, kernel_forced
from xfused.testing import all_cases
from xfused.testing.case import Draw, Sample, tensors_in
from xfused.testing.verify import check_gradients, check_values, differentiable_inputs

pytestmark = pytest.mark.only_on(
    "cpu", "cpu-avx2", "cuda", "cuda-emulated", "sanitized", "qemu-arm"
)


@pytest.mark.parametrize("layout", LAYOUTS)
@each_sample([torch.bfloat16])
def test_every_tensor_strided(any_target, cases, dtype, sample, layout):
    strided = sample.to(any_target.device).map(layout)
    with kernel_forced(cases.op, any_target.device, dtype):
        if names := differentiable_inputs(cases, sample, cases.decomposed_gradients):
            check_gradients(cases, strided, dtype, names, arrange=layout)
        check_values(cases, strided, dtype)
    assert all(map(gaps_are_intact, tensors_in(strided.arguments)))


@pytest.mark.parametrize("layout", LAYOUTS)
@each_sample([torch.float32], limit=3)
def test_one_tensor_strided(any_target, cases, dtype, sample, layout):
    for name, value in sample.arguments.items():
        if isinstance(value, torch.Tensor):
            strided = sample.to(any_target.device)
            strided.arguments[name] = layout(strided.arguments[name])
            with kernel_forced(cases.op, any_target.device, dtype):
                check_values(cases, strided, dtype)


@pytest.mark.parametrize("layout", [reversed_dims, every_other])
@pytest.mark.parametrize("op", ["fused_add_rms_norm", "layer_norm", "softmax", "fused_qkv_rope"])
def test_strided_inputs_that_are_staged_in_pieces(any_target, op, layout):
    cases, dtype = all_cases()[op], torch.bfloat16
    sample = list(cases.workloads(Draw(dtype), 27))[1].sample
    names = differentiable_inputs(cases, sample, cases.decomposed_gradients)
    with kernel_forced(op, any_target.device, dtype):
        check_gradients(
            cases, sample.to(any_target.device).map(layout), dtype, names, arrange=layout
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("turned", ["gate", "up"])
def test_a_transposed_operand_of_several_blocks(any_target, dtype, turned):
    draw, shape = Draw(dtype), (2, 83, 277)
    sample = Sample("transposed", gate=draw(*shape), up=draw(*shape)).to(any_target.device)
    sample.arguments[turned] = sample.arguments[turned].mT.contiguous().mT
    with kernel_forced("swiglu", any_target.device, dtype):
        check_values(all_cases()["swiglu"], sample, dtype)
        check_gradients(all_cases()["swiglu"], sample, dtype, ["gate", "up"])
