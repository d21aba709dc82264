"""Paddle's recorded results for the norms and reductions."""

import pytest
import torch

import xfused
from tests.paddle_cases import assert_matches, each_paddle_case, tensors_of


def run_layer_norm(attrs, x, scale=None, bias=None):
    shape = x.shape[attrs["begin_norm_axis"] :]
    weight, bias = (None if flat is None else flat.view(shape) for flat in (scale, bias))
    return {"out": xfused.layer_norm(x, shape, weight, bias, attrs["epsilon"])}


def run_batch_norm(attrs, x, running_mean, running_var, weight=None, bias=None):
    frozen = attrs["use_global_stats"]
    training = attrs["training"] if frozen is None else not frozen
    channel = attrs["data_format"].index("C")
    kept = attrs["momentum"] * running_var
    options = training, 1 - attrs["momentum"], attrs["epsilon"]
    out = xfused.batch_norm(
        x.movedim(channel, 1), running_mean, running_var, weight, bias, *options
    )
    if training:  # Paddle's running variance is biased
        count = x.numel() // x.shape[channel]
        running_var = kept + (running_var - kept) * (count - 1) / count
    out = out.movedim(1, channel)
    return {"out": out, "running_mean_out": running_mean, "running_var_out": running_var}


RUNS = {
    "sqrt": lambda attrs, x: {"out": xfused.sqrt(x)},
    "mean": lambda attrs, x: {"out": xfused.mean(x, attrs["axis"], attrs["keepdim"])},
    "softmax": lambda attrs, x: {"out": xfused.softmax(x, attrs["axis"])},
    "layer_norm": run_layer_norm,
    "batch_norm": run_batch_norm,
}


@pytest.mark.parametrize("route", [xfused.strict, xfused.disable_kernels])
@each_paddle_case(*RUNS)
def test_paddle_case(target, case, route):
    recorded = tensors_of(case, target.device)
    inputs = {name: recorded[name] for name in case["inputs"] if name != "grad_out"}
    leaves = {name: x.requires_grad_() for name, x in inputs.items() if f"grad_{name}" in recorded}
    with route():
        results = RUNS[case["op"]](case["attrs"], **inputs)
        if leaves:
            grads = torch.autograd.grad(results["out"], [*leaves.values()], recorded["grad_out"])
            results |= {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    for name, actual in results.items():
        assert_matches(case, actual, recorded[name])
