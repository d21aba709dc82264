"""Packing and the padding ops: worked examples, and what the shared cases cannot reach."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xfused
from tests.targets import Target
from xfused.testing.case import Draw, tensors_in
from xfused.testing.cases import padding as reference
from xfused.testing.compare import same_bits

IDS = torch.tensor([[11, 12, 0], [21, 0, 0], [31, 32, 33]])
LENGTHS = torch.tensor([2, 1, 3])


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS.int()[:, None], [2, 1, 3], (2, 1, 3)])
def test_paddles_example(target, lengths):
    lengths = lengths.to(target.device) if isinstance(lengths, torch.Tensor) else lengths
    packing = xfused.get_padding_offset(IDS.to(target.device), lengths)
    assert [field.tolist() for field in packing[:-1]] == [
        [11, 12, 21, 31, 32, 33],
        [0, 0, 1, 3, 3, 3],
        [0, 1, 3],
        [0, 2, 3, 6],
        [2, 1, 3],
        [0, 1, 0, 0, 1, 2],
    ]
    assert packing.padded_shape == (3, 3)
    qkv = (10 * torch.arange(6.0)[:, None] + torch.arange(8)).to(target.device)
    q, k, v = xfused.qkv_transpose_split(qkv, packing, num_heads=2, head_dim=2)
    assert q[1, :, 0].tolist() == [[20, 21], [22, 23]]
    assert (k[1, 0].tolist(), v[1, 0, 0].tolist()) == ([[24, 25], [0, 0], [0, 0]], [26, 27])
    assert xfused.transpose_remove_padding(q, packing)[2].tolist() == [20, 21, 22, 23]
    assert xfused.rebuild_padding(qkv, packing)[:, 0].tolist() == [10, 20, 50]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int32, torch.int64, None])
def test_left_padding(target, dtype):
    mask = [[0, 0, 1, 1], [1, 1, 1, 1]]
    mask = mask if dtype is None else torch.tensor(mask, dtype=dtype).to(target.device)
    ids = torch.arange(8).view(2, 4).to(target.device)
    packing = xfused.get_padding_offset(ids, attention_mask=mask)
    assert packing.cu_seqlens.tolist() == [0, 2, 6]
    assert packing.position_ids.tolist() == [0, 1, 0, 1, 2, 3]
    assert packing.x_remove_padding.tolist() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("name", ["cpu", "cuda-emulated", "decomposition"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 5),
    st.integers(0, 40),
    st.integers(0, 3),
    st.sampled_from([0, 0.1, 0.6, 0.95, 1]),
)
def test_any_mask(name, batches, padded, spare, density):
    target = Target("cpu" if name == "decomposition" else name)
    if target.absence():
        pytest.skip(target.absence())
    draw = Draw(torch.float32, seed=batches + padded)
    mask = torch.rand(batches, padded, generator=draw.generator) < density
    expected, x = reference.packing_of(mask, spare), draw(batches, padded, 3)
    packed = draw(len(expected.position_ids), 3)
    with target.active(), xfused.disable_kernels() if name == "decomposition" else xfused.strict():
        packing = xfused.get_padding_offset(mask.long(), attention_mask=mask, token_num=len(packed))
        assert all(map(same_bits, tensors_in(packing), tensors_in(expected)))
        assert same_bits(xfused.remove_padding(x, packing), reference.remove(x, expected))
        assert same_bits(
            xfused.restore_padding(packed, packing), reference.restore(packed, expected)
        )
        assert same_bits(
            xfused.rebuild_padding(packed, packing), reference.rebuild(packed, expected)
        )


@pytest.mark.parametrize("density", [0.5, 0.97, 1])
@pytest.mark.parametrize("step", [1, 2])
def test_runs_of_tokens_longer_than_a_tile(any_target, density, step):
    draw = Draw(torch.float32)
    mask = reference.mask_of(torch.tensor([700, 0, 17, 333]))
    packing = reference.packing_of(
        mask & (torch.rand(mask.shape, generator=draw.generator) < density), 2
    )
    padded, packed = draw(4, 700 * step, 3), draw(len(packing.position_ids) * step, 3)
    device = any_target.device
    with xfused.strict():
        removed = xfused.remove_padding(padded.to(device)[:, ::step], packing.to(device))
        restored = xfused.restore_padding(packed.to(device)[::step], packing.to(device))
    assert same_bits(removed, reference.remove(padded[:, ::step], packing))
    assert same_bits(restored, reference.restore(packed[::step], packing))


@pytest.mark.parametrize("disabled", ["bool", "bfloat16"], ids=["own kernel", "float16 bits"])
def test_every_bfloat16_number_survives(target, disabled):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(4, 16, 1024)
    x = torch.where(x.isnan(), 0, x)
    packing = reference.packing_of(torch.ones(4, 16), spare=1).to(target.device)
    with xfused.disable_kernels(dtype=disabled), xfused.strict():
        back = xfused.restore_padding(xfused.remove_padding(x.to(target.device), packing), packing)
    assert same_bits(back, x)


def test_an_unused_output_of_the_split_has_a_zero_gradient(target):
    packing = xfused.get_padding_offset(IDS.to(target.device), LENGTHS.to(target.device))
    qkv = torch.ones(6, 4).to(target.device).requires_grad_()
    xfused.qkv_transpose_split(qkv, packing, num_heads=2, head_dim=1)[1].sum().backward()
    assert qkv.grad.tolist() == [[0, 0, 1, 0]] * 6


@pytest.mark.only_on("xla")
def test_on_xla_what_is_out_of_range_comes_out_nan(target):
    def nan_rows(lengths, token_num):
        lengths = torch.tensor(lengths).to("xla")
        packing = xfused.get_padding_offset(IDS.to("xla"), lengths, token_num=token_num)
        packed = xfused.remove_padding(torch.ones(3, 3).to("xla"), packing)
        last = xfused.rebuild_padding(packed, packing).cpu().isnan()
        assert torch.equal(xfused.restore_padding(packed, packing).cpu().isnan().all(1), last)
        return last.tolist()

    assert nan_rows([2, 1, 3], 5) == [False, False, True]
    assert nan_rows([2, 4, 1], 9) == nan_rows([2, -1, 1], 9) == [True] * 3


class LastTokens(torch.nn.Module):
    def forward(self, x, packing):
        return xfused.rebuild_padding(xfused.remove_padding(x, packing), packing), packing


def test_a_packing_passes_through_export():
    x = Draw(torch.float32)(3, 3, 4)
    saved = io.BytesIO()
    program = torch.export.export(LastTokens(), (x, xfused.get_padding_offset(IDS, LENGTHS)))
    torch.export.save(program, saved)
    last, packing = torch.export.load(saved).module()(x, xfused.get_padding_offset(IDS, [3, 2, 1]))
    assert isinstance(packing, xfused.Packing)
    assert torch.equal(last, x[[0, 1, 2], [2, 1, 0]])


def test_one_compiled_graph_serves_any_token_count():
    def last_tokens(x, lengths):
        return LastTokens()(x, xfused.get_padding_offset(x[..., 0].long(), lengths))[0]

    torch.compiler.reset()
    x = Draw(torch.float32)(3, 3, 4)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, error_on_recompile=True):
        compiled = torch.compile(last_tokens, fullgraph=True, backend="aot_eager")
        for lengths in (LENGTHS, torch.tensor([1, 1, 2])):
            assert torch.equal(compiled(x, lengths), x[torch.arange(3), lengths - 1])
