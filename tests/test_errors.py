"""Bad input gets a clear error, with the same text on every backend, and changes nothing."""

import re

import pytest
import torch

import xfused
from tests.params import each_sample, first_sample
from xfused.testing.case import tensors_in
from xfused.testing.compare import same_bits


def message_from(cases, sample, device, error):
    moved = sample.to(device)
    with pytest.raises(error) as raised:
        cases.function(**moved.arguments)
    assert all(map(same_bits, tensors_in(moved.arguments), tensors_in(sample.arguments)))
    return re.sub(r" on (cpu|cuda|xla)(:\d+)?", "", str(raised.value))


@each_sample([torch.float32], kind="bad_calls")
def test_bad_call(target, cases, dtype, sample):
    message = message_from(cases, sample.sample, target.device, sample.error)
    assert message.startswith(f"{cases.op}: expected ")
    assert sample.match in message
    with xfused.disable_kernels():
        assert message == message_from(cases, sample.sample, "cpu", sample.error)


@each_sample([torch.float32, torch.bfloat16], kind="index_errors")
def test_index_out_of_range_on_cpu(cases, dtype, sample):
    message = message_from(cases, sample, "cpu", IndexError)
    assert message.startswith(f"{cases.op}: expected ")
    with xfused.disable_kernels():
        assert message == message_from(cases, sample, "cpu", IndexError)


@pytest.mark.only_on("cuda-emulated")
@each_sample([torch.float32, torch.bfloat16], kind="index_errors")
def test_index_out_of_range_fails_a_device_assertion(target, cases, dtype, sample):
    with pytest.raises(RuntimeError, match="device-side assert"):
        cases.function(**sample.to("cpu").arguments)


@first_sample(where=lambda cases, sample: len(tensors_in(sample.arguments)) > 1)
def test_mixed_devices(cases, dtype, sample):
    arguments = sample.to("cpu").arguments
    last = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)][-1]
    arguments[last] = arguments[last].to("meta")
    with pytest.raises(ValueError, match=r"got (meta|cpu)"):
        cases.function(**arguments)
