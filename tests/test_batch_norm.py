"""What the generic tests do not reach in batch_norm."""

import pytest
import torch
from torch.nn import functional

import xfused
from tests.layouts import every_other
from xfused.testing import all_cases
from xfused.testing.case import Draw, Sample
from xfused.testing.compare import same_bits
from xfused.testing.verify import check_gradients, check_values

on_cpu_kernels = pytest.mark.only_on(
    "cpu", "cpu-baseline", "cpu-avx2", "sanitized-avx2", "sanitized-avx512"
)
each_layout = pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels last"]
)
each_mode = pytest.mark.parametrize("training", [False, True])


def sample_of(x, training, **changes):
    draw, channels = Draw(x.dtype), x.shape[1]
    tensors = {name: draw(channels) for name in ("running_mean", "weight", "bias")}
    tensors["running_var"] = draw(channels).abs() + 0.5
    return Sample("batch", x=x, training=training, **(tensors | changes))


def check(sample, **options):
    cases, dtype = all_cases()["batch_norm"], sample.arguments["x"].dtype
    with xfused.strict():
        check_values(cases, sample, dtype)
        check_gradients(cases, sample, dtype, ["x", "weight", "bias"], **options)


@on_cpu_kernels
@each_layout
@each_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(5, 19, 3, 7), (1, 19, 100, 301), (9000, 5, 1, 1), (7, 1100, 2, 1)], ids=str
)
def test_shapes(any_target, layout, training, dtype, shape):
    sample = sample_of(Draw(dtype)(*shape).contiguous(memory_format=layout), training)
    assert xfused.explain(xfused.batch_norm, **sample.arguments).kernel == "native"
    check(sample)


@pytest.mark.only_on("cpu", "cuda", "cuda-emulated", "sanitized-avx512")
@each_layout
@each_mode
@pytest.mark.parametrize("channels", [1, 3, 21])
def test_strided_inputs_and_gradients_are_rounded_once(any_target, layout, training, channels):
    wide = Draw(torch.bfloat16)(240 // channels, 2 * channels, 8, 80).to(any_target.device)
    wide = wide.contiguous(memory_format=layout)
    for x in wide[:, ::2, :, ::2], wide[:, ::2].contiguous(memory_format=layout):
        sample = sample_of(x, training).to(any_target.device)
        sample.arguments["x"] = x
        check(sample, arrange=every_other)


@on_cpu_kernels
@each_layout
def test_variance_survives_large_means_and_values(any_target, layout):
    x = Draw(torch.float32)(300, 5, 4, 5)
    x[:, 0] += 1e5
    x[:7, 1] += 1e4  # a start that is unlike the rest
    x[:, 2] *= 1e25  # its squares overflow
    x[:, 3] = x[:, 3] * 1e35 + 1e38  # and so does its sum
    x = x.contiguous(memory_format=layout)
    check(sample_of(x, True, running_mean=None, running_var=None))


@each_layout
def test_results_do_not_depend_on_the_thread_count(layout):
    x = Draw(torch.float32)(300, 24, 6, 6).contiguous(memory_format=layout)
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            given = sample_of(x.detach(), True).arguments
            leaves = [given[name].requires_grad_() for name in ("x", "weight", "bias")]
            out = xfused.batch_norm(**given)
            results.append([out, given["running_var"], *torch.autograd.grad(out, leaves, x * x)])
    finally:
        torch.set_num_threads(usual)
    assert all(map(same_bits, *results))


def test_two_training_steps_before_one_backward_pass(target):
    results = []
    for function, device in (xfused.batch_norm, target.device), (functional.batch_norm, "cpu"):
        given = sample_of(Draw(torch.float32)(6, 3), True).to(device).arguments
        x = given.pop("x").requires_grad_()
        (function(x, **given) * function(x * x, **given)).sum().backward()
        results.append([x.grad.cpu(), given["running_mean"].cpu(), given["running_var"].cpu()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kernels", [xfused.strict, xfused.disable_kernels])
def test_a_lone_bias_gets_its_gradient(target, kernels):
    x, bias = torch.arange(6.0).view(3, 2).to(target.device), torch.zeros(2).to(target.device)
    with kernels():
        xfused.batch_norm(x.half(), x[0], x[1], bias=bias.requires_grad_()).sum().backward()
    assert bias.grad.tolist() == [3, 3]


def test_inference_only_reads_the_running_statistics():
    x, zeros, ones = torch.ones(2, 3), torch.zeros(1).expand(3), torch.ones(3)
    assert torch.equal(xfused.batch_norm(x, zeros, ones, ones, zeros, eps=0), x)
