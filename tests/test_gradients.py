"""Gradients match those of the float64 reference."""

import pytest
import torch

import xfused
from tests.params import each_sample, first_sample, kernel_forced
from xfused.dtypes import FLOATS
from xfused.testing.case import Draw
from xfused.testing.compare import assert_close
from xfused.testing.verify import (
    check_gradients,
    differentiable_inputs,
    forward_for_backward,
    gradients,
)


def fused_inputs(cases, sample):
    return differentiable_inputs(cases, sample, cases.decomposed_gradients)


def all_inputs(cases, sample):
    return differentiable_inputs(cases, sample, ())


@each_sample(FLOATS, where=fused_inputs)
def test_backward_kernel(any_target, cases, dtype, sample):
    with kernel_forced(cases.op, any_target.device, dtype):
        check_gradients(cases, sample.to(any_target.device), dtype, fused_inputs(cases, sample))


@each_sample(FLOATS, where=all_inputs)
def test_forward_decomposition(cases, dtype, sample):
    with xfused.disable_kernels():
        check_gradients(cases, sample.to("cpu"), dtype, all_inputs(cases, sample))


@each_sample((torch.bfloat16, torch.float64), where=fused_inputs)
def test_backward_decomposition(cases, dtype, sample):
    for grad_op in cases.grad_ops:
        with xfused.disable_kernels(grad_op):
            check_gradients(cases, sample.to("cpu"), dtype, fused_inputs(cases, sample))


@pytest.mark.only_on("cpu", "cuda", "cuda-emulated")
@each_sample([torch.float32], where=all_inputs)
def test_each_input_alone(target, cases, dtype, sample):
    for name in all_inputs(cases, sample):
        check_gradients(cases, sample.to(target.device), dtype, [name])


@first_sample([torch.float64], where=fused_inputs)
def test_second_derivatives(target, cases, dtype, sample):
    def second_derivatives(function, device):
        results, leaves = forward_for_backward(
            function, sample.to(device), fused_inputs(cases, sample)
        )
        draw = Draw(dtype, seed=2)
        incoming = [draw(*result.shape).to(device).requires_grad_() for result in results]
        first = gradients(results, leaves, incoming, create_graph=True)
        weights = [draw(*leaf.shape).to(device) for leaf in leaves]
        return gradients(list(first), leaves + incoming, weights)

    actual = second_derivatives(cases.function, target.device)
    expected = second_derivatives(cases.reference, "cpu")
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(cases.op, got, wanted, dtype, sample.condition)
