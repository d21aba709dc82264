"""Inputs that have broken other kernel libraries, with their right results.

The property tests cover each kind across ops; these pin the numbers.
"""

import pytest
import torch

import xfused
from tests.test_limits import ON_ROWS, WIDTH
from xfused.testing.case import Draw
from xfused.testing.compare import same_bits


@pytest.fixture
def tensor(target):
    with xfused.strict():
        yield lambda values, **options: torch.tensor(values, device=target.device, **options)


def flat(x):
    return pytest.approx(x.detach().cpu().flatten().tolist(), abs=1e-4)


def test_the_incoming_gradient_is_shared_with_a_residual(tensor):
    x, dy = tensor([3.0, 4.0], requires_grad=True), tensor([1.0, 0.0])
    (xfused.rms_norm(x, 2, eps=0) + x).backward(dy)
    assert (flat(x.grad), dy.tolist()) == ([1.1810, -0.1358], [1, 0])


def test_rope_backward_is_not_the_forward_with_minus_sin(tensor):
    x = tensor([[[[0.0, 0.0]]]], requires_grad=True)
    xfused.fused_rope(x, cos=tensor([[0.0, 0.0]]), sin=tensor([[2.0, 3.0]])).sum().backward()
    assert flat(x.grad) == [3, -2]


def test_each_sequence_has_its_own_positions(tensor):
    rotated = xfused.fused_rope(tensor([[[[1.0, 0.0]]]] * 2), position_ids=tensor([[0], [1]]))
    assert flat(rotated) == [1, 0, 0.5403, 0.8415]


def test_partial_rotation(tensor):
    rotated = xfused.fused_rope(tensor([[[[1.0, 0, 7, 9]]]]), position_ids=[1], rotary_dim=2)
    assert flat(rotated) == [0.5403, 0.8415, 7, 9]


def test_left_padding(tensor):
    mask = tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    packing = xfused.get_padding_offset(mask, attention_mask=mask)
    assert packing.cu_seqlens.tolist() == [0, 2, 6]
    assert packing.position_ids.tolist() == [0, 1, 0, 1, 2, 3]


def test_an_empty_batch(tensor):
    x, weight = tensor([[0.0] * 256])[:0], tensor([1.0] * 256, requires_grad=True)
    assert xfused.swiglu(x).shape == (0, 128)
    xfused.rms_norm(x, 256, weight).sum().backward()
    assert weight.grad.tolist() == [0] * 256


def test_the_second_half_is_misaligned(tensor):
    packed = tensor([[1.0] * 3420 + [2.0] * 3420] * 2, dtype=torch.bfloat16)
    assert xfused.swiglu(packed).cpu().unique().tolist() == [torch.tensor(1.4621).bfloat16().item()]


def test_slot_minus_one_is_not_the_last_slot(tensor):
    k_cache, v_cache = (tensor([[[[0.0]]] * 3]) for _ in range(2))
    k = tensor([[[5.0]], [[6.0]]])
    xfused.write_paged_kv(k, k, k_cache, v_cache, [0, -1])
    assert flat(k_cache) == [5, 0, 0]


def test_padding_lanes_are_not_counted(tensor):
    assert flat(xfused.layer_norm(tensor([1.0, 2, 3]), 3, eps=0)) == [-1.2247, 0, 1.2247]


def test_no_overflow_inside_silu(tensor):
    x = tensor([-90.0], requires_grad=True)
    xfused.silu(x).sum().backward()
    assert flat(x.grad) == [0]


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ON_ROWS)
def test_a_row_does_not_depend_on_its_batch(target, name, dtype):
    x = Draw(dtype)(4096, WIDTH).to(target.device)
    if name == "bias add":  # its bias is the last row
        x[254::255] = x[-1]
    with xfused.strict():
        assert same_bits(
            ON_ROWS[name](x), torch.cat([ON_ROWS[name](part) for part in x.split(255)])
        )
