"""What is particular to the rotary ops: worked examples, in-place calls, and transformers."""

import math

import pytest
import torch

import xfused
from xfused.dtypes import FLOATS
from xfused.testing.case import Draw
from xfused.testing.cases.rope import reference
from xfused.testing.cases.rotary_tables import SCALINGS
from xfused.testing.compare import assert_close, same_bits


@pytest.mark.parametrize(
    ("interleaved", "y", "dx"),
    [(True, [-9, 10, -19, 40], [7, -3, 11, -3]), (False, [-14, -20, 16, 32], [8, 10, -2, -2])],
)
def test_each_element_has_its_own_column(target, interleaved, y, dx):
    x, cos, sin = torch.tensor([[[1.0, 2, 3, 4]], [[1, 2, 3, 4]], [[5, 6, 7, 8]]]).to(target.device)
    x = x.reshape(1, 1, 1, 4).detach().requires_grad_()
    rotated = xfused.fused_rope(x, sin=sin, cos=cos, interleaved=interleaved)
    rotated.sum().backward()
    assert (rotated.flatten().tolist(), x.grad.flatten().tolist()) == (y, dx)


@pytest.mark.parametrize("position", [257, 131071, 2**20])
def test_angles_stay_accurate_in_bfloat16_under_autocast(target, position):
    x = torch.tensor([[[[1.0, 0.0]]]], dtype=torch.bfloat16).to(target.device)
    with torch.autocast(target.device, torch.bfloat16):
        rotated = xfused.fused_rope(x, position_ids=[position])
    expected = torch.tensor([math.cos(position), math.sin(position)]).bfloat16()
    assert rotated.cpu().flatten().tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_survives_and_rounds_as_in_pytorch(any_target, dtype):
    if any_target.device == "xla":
        pytest.skip("XLA's CPU device flushes subnormals")
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = torch.stack([values, torch.zeros_like(values)], -1).reshape(1, 1, 1024, 128)
    for scale in (1.0, 1.5, 0.3, 2.0**-9):
        cos, sin = torch.full((1, 128), scale), torch.zeros(1, 128)
        on_device = [tensor.to(any_target.device) for tensor in (x, cos, sin)]
        rotated = xfused.fused_rope(
            on_device[0], cos=on_device[1], sin=on_device[2], interleaved=True
        )
        expected = (values.float() * scale).to(dtype)
        torch.testing.assert_close(
            rotated.cpu().flatten()[::2], expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rotary_dim", [16, 32])
def test_in_place_on_slices_of_one_tensor(target, dtype, rotary_dim):
    original = Draw(dtype)(1, 3, 8, 32)
    qkv = original.to(target.device, copy=True)
    q, k, version = qkv[:, :, :4], qkv[:, :, 4:6], qkv._version
    with xfused.strict():
        returned = xfused.fused_rope(q, k, rotary_dim=rotary_dim, inplace=True)
    assert returned[0] is q and returned[1] is k and qkv._version > version
    assert_close(
        "q, k", qkv[:, :, :6], reference(original[:, :, :6].double(), rotary_dim=rotary_dim), dtype
    )
    assert same_bits(qkv[:, :, 6:], original[:, :, 6:])


@pytest.mark.parametrize("learned_tables", [False, True])
def test_in_place_keeps_gradients(target, learned_tables):
    def gradients_of(rope, device):
        draw = Draw(torch.float64)
        x, cos, sin, weights = (
            draw(*shape).to(device) for shape in [(1, 3, 2, 8), (3, 8), (3, 8), (8,)]
        )
        leaves = [leaf.requires_grad_() for leaf in ([x, cos, sin] if learned_tables else [x])]
        return torch.autograd.grad((rope(x * 2, cos=cos, sin=sin) * weights).sum(), leaves)

    def in_place(q, **tables):
        xfused.fused_rope(q, inplace=True, **tables)
        return q

    for got, wanted in zip(
        gradients_of(in_place, target.device), gradients_of(reference, "cpu"), strict=True
    ):
        assert_close("gradient", got, wanted, torch.float64)


def test_in_place_refuses_what_has_no_right_answer():
    x = torch.ones(1, 4, 3, 8)
    for match, args in (
        ("not to overlap itself", [x[:, :1].expand(1, 4, 3, 8)]),
        ("not to overlap itself", [x.as_strided((1, 4, 3, 8), (0, 12, 4, 1))]),
        ("shared memory", [x, x]),
        ("shared memory", [x[:, :, :2], x[:, :, 1:]]),
        ("a leaf that requires a gradient", [x, torch.ones(1, 4, 3, 8, requires_grad=True)]),
    ):
        with pytest.raises(ValueError, match=match):
            xfused.fused_rope(*args, inplace=True)
    assert x.eq(1).all()


def test_an_unused_or_constant_output_gets_no_gradient():
    q, k, v = (torch.ones(1, 2, 1, 4, requires_grad=needed) for needed in (True, False, True))
    rotated = xfused.fused_rope(q, k, v)
    assert [x.requires_grad for x in rotated] == [True, False, True]
    rotated[2].sum().backward()
    assert q.grad is None and v.grad is not None


def test_matches_transformers_rotation(target):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    draw = Draw(torch.float32)
    q, k, cos, sin = draw(2, 4, 5, 32), draw(2, 2, 5, 32), draw(2, 5, 32), draw(2, 5, 32)
    expected = llama.apply_rotary_pos_emb(q, k, cos, sin)
    q, k, cos, sin = (tensor.to(target.device) for tensor in (q, k, cos, sin))
    rotated = xfused.fused_rope(q, k, cos=cos, sin=sin, layout="bhsd")
    torch.testing.assert_close([x.cpu() for x in rotated], list(expected))


@pytest.mark.parametrize("length", [40, 250])
@pytest.mark.parametrize("kind", ["default", *SCALINGS])
def test_matches_transformers_tables(target, kind, length):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    parameters = {"rope_type": kind, "rope_theta": 5000.0, **SCALINGS.get(kind, {})}
    limit = parameters.pop("max_position_embeddings", 2048)
    config = llama.LlamaConfig(
        head_dim=32, max_position_embeddings=limit, rope_parameters=parameters
    )
    positions = torch.arange(length)[None]
    expected = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), positions)
    scaling = {**config.rope_parameters, "max_position_embeddings": limit}
    tables = xfused.fused_get_rotary_embedding(positions.to(target.device), 32, scaling=scaling)
    # transformers forms its angles in float32, so they are off by up to an epsilon per position.
    tolerance = 2 * length * torch.finfo(torch.float32).eps
    torch.testing.assert_close(
        [table.cpu() for table in tables], list(expected), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize("kind", SCALINGS)
def test_scaled_tables_compile_as_one_graph(kind):
    def tables(positions):
        scaling = {"rope_type": kind, **SCALINGS[kind]}
        return xfused.fused_get_rotary_embedding(positions, 32, scaling=scaling)

    torch.compiler.reset()
    compiled = torch.compile(tables, fullgraph=True, backend="aot_eager")
    for positions in (torch.tensor([1, 2]), torch.tensor([1, 200])):
        assert all(map(same_bits, compiled(positions), tables(positions)))
