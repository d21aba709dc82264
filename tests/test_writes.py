"""Every kind of write is seen by autograd, and refuses a destination with no right answer."""

from contextlib import nullcontext

import pytest
import torch

import xfused
from xfused.testing.compare import same_bits

SHAPE = (2, 1, 2, 2, 8)


def paged(cache):
    return {"k_cache": torch.zeros(SHAPE[1:]), "v_cache": cache[0], "slot_mapping": [0, 1]}


# Each writes to part of `to`, and reads the whole of `x`. Both have SHAPE.
WRITES = {
    "silu": lambda to, x: xfused.silu(to, inplace=True),
    "out": lambda to, x: xfused.fused_elementwise_add(x, 1, out=to),
    "fused_rope": lambda to, x: xfused.fused_rope(
        to[0], cos=x[0, 0, 0], sin=x[0, 0, 1], inplace=True
    ),
    "write_cache_kv": lambda to, x: xfused.write_cache_kv(x[0], x[1], to, [2]),
    "write_paged_kv": lambda to, x: xfused.write_paged_kv(x[0, 0], x[1, 0], **paged(to)),
    "fused_qkv_rope": lambda to, x: xfused.fused_qkv_rope(
        x.as_strided((2, 48), (8, 1)), [0, 1], num_heads=2, head_dim=8, **paged(to)
    ),
    "batch_norm": lambda to, x: xfused.batch_norm(
        x.view(8, 8), torch.zeros(8), to[0, 0, 0, 0], training=True
    ),
}


@pytest.fixture(params=[True, False], ids=["kernel", "decomposition"])
def kernels(request):
    with nullcontext() if request.param else xfused.disable_kernels():
        yield


@pytest.fixture(params=WRITES)
def write(request, kernels):
    """It has been called once, so that a cached route is there to be taken by mistake."""
    WRITES[request.param](drawn(), drawn())
    return WRITES[request.param]


def drawn(*shape):
    return torch.rand(shape or SHAPE, generator=torch.Generator().manual_seed(0)) + 2


def assert_refused(write, to, x, match):
    before = to.detach().clone(), x.detach().clone()
    with pytest.raises(ValueError, match=match):
        write(to, x)
    assert all(map(same_bits, (to, x), before))


def test_autograd_sees_the_write(write):
    to = drawn()
    product = to * torch.ones((), requires_grad=True)
    write(to, drawn())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_copy_on_write_twin_is_untouched(write):
    original = drawn()
    to = torch._lazy_clone(original)
    write(to, drawn() + 1)
    assert torch.equal(original, drawn()) and not torch.equal(to, original)


def test_an_expanded_destination_is_refused(write):
    assert_refused(write, drawn(1).expand(SHAPE), drawn(), "not to overlap itself")


def test_a_destination_that_partly_overlaps_an_input_is_refused(write):
    if write is WRITES["silu"]:
        pytest.skip("it has one tensor")
    memory = drawn(80)
    assert_refused(write, memory[3:67].view(SHAPE), memory[:64].view(SHAPE), "shared memory")


def test_a_leaf_that_requires_a_gradient_is_refused(write):
    if write is not WRITES["batch_norm"]:  # running statistics may never require one
        write(drawn().requires_grad_() * 1, drawn())
    assert_refused(write, drawn().requires_grad_(), drawn(), "gradient")


def test_an_inference_tensor_is_written_only_in_inference_mode(write):
    with torch.inference_mode():
        to = drawn()
        write(to, drawn())
    assert_refused(write, to, drawn(), "an inference tensor")
