"""Every op matches its float64 reference, through its kernel and through its decomposition."""

import pytest
import torch

import xfused
from tests.params import each_sample, first_sample, kernel_forced
from xfused import registry
from xfused.testing import cases_covering
from xfused.testing.case import tensors_in
from xfused.testing.compare import same_bits
from xfused.testing.verify import check_values


@pytest.mark.parametrize("op", sorted(registry.ops))
def test_every_op_has_cases(op):
    assert cases_covering(op) is not None


@each_sample()
def test_kernel(any_target, cases, dtype, sample):
    with kernel_forced(cases.op, any_target.device, dtype):
        check_values(cases, sample.to(any_target.device), dtype)


@pytest.mark.only_on("cpu", "cuda")
@each_sample()
def test_decomposition(target, cases, dtype, sample):
    with xfused.disable_kernels():
        check_values(cases, sample.to(target.device), dtype)


@pytest.mark.only_on("xla")
@first_sample((torch.bfloat16, torch.float32))
def test_decomposition_on_xla(target, cases, dtype, sample):
    with xfused.disable_kernels():
        check_values(cases, sample.to("xla"), dtype)


@pytest.mark.only_on("cpu", "cuda", "cuda-emulated")
@each_sample([torch.float32])
def test_a_cached_route_follows_new_tensors(target, cases, dtype, sample):
    def negated(tensor):
        return tensor.neg() if tensor.is_floating_point() else tensor

    earlier = sample.to(target.device)
    kept = cases.function(**earlier.arguments)
    copies = [tensor.clone() for tensor in tensors_in(kept)]
    later = sample.to(target.device)
    main = next(iter(later.arguments))
    later.arguments[main] = negated(later.arguments[main])
    check_values(cases, later, dtype)
    assert all(map(same_bits, tensors_in(kept), copies))


@each_sample([torch.bfloat16])
def test_the_thread_count_changes_no_bit(cases, dtype, sample):
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(tensors_in(cases.function(**sample.to("cpu").arguments)))
    finally:
        torch.set_num_threads(usual)
    assert all(map(same_bits, *results))
