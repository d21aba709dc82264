"""Any strides and any alignment give the right result, and nothing between elements is written."""

import pytest
import torch

from tests.layouts import LAYOUTS, gaps_are_intact
from tests.params import each_sample, kernel_forced
from xfused.testing.case import tensors_in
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
