"""Cache writes: Paddle's packed layout, float8, and what autograd and XLA see."""

import pytest
import torch

import xfused
from tests.layouts import odd_padding
from tests.xla_metrics import xla_activity
from xfused.dtypes import FLOATS
from xfused.testing.case import Draw, Sample
from xfused.testing.cases import qkv_rope
from xfused.testing.cases.kv_cache import FLOAT8, append_call, append_reference, paged_call
from xfused.testing.compare import same_bits


def on(target, arguments):
    return Sample("", **arguments).to(target.device).arguments


def test_paddles_packed_example(target):
    k = (10 * torch.arange(3.0)[:, None] + torch.arange(8)).view(1, 1, 3, 8).to(target.device)
    cache = torch.full((2, 1, 1, 3, 8), -1.0).to(target.device)
    xfused.write_cache_kv(k, k, cache, [2], packed_k=True)
    gap = [-1] * 4
    expected = [0, 1, 2, 3, 10, 11, 12, 13, *gap, 4, 5, 6, 7, 14, 15, 16, 17, *gap]
    assert cache[0].flatten().tolist() == expected
    assert cache[1, 0, 0].tolist() == [*k[0, 0, :2].tolist(), gap * 2]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("strided", [False, True])
def test_packed_k_appends(any_target, dtype, strided):
    call = append_call(Draw(dtype), [2, 0, 4], 4, 24) | {"start": torch.tensor([5, 0, 1])}
    width, expected = 16 // dtype.itemsize, call["cache_kv"].clone()
    expected[0] = expected[0].view(4, 2, -1, 7, width).transpose(2, 3).flatten(3).clone()
    append_reference(**call | {"cache_kv": expected})
    expected[0] = expected[0].view(4, 2, 7, -1, width).transpose(2, 3).reshape(4, 2, 7, 24)
    call = on(any_target, call)
    if strided and any_target.device != "xla":
        call["cache_kv"] = odd_padding(call["cache_kv"])
    xfused.write_cache_kv(**call, packed_k=True)
    assert same_bits(call["cache_kv"], expected)


def test_start_may_be_an_int(target):
    call = append_call(Draw(torch.float32), [2, 1], 2)
    ours = on(target, call)
    xfused.write_cache_kv(**ours, start=3)
    append_reference(**call, start=torch.tensor(3))
    assert same_bits(ours["cache_kv"], call["cache_kv"])


def float8_inputs(dtype):
    """Every half value; for wider types, every bfloat16 with its two float32 neighbours."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return patterns.short().view(dtype)
    return ((patterns << 16) + torch.tensor([[-1], [0], [1]]).int()).view(torch.float32).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_float8_matches_torch_on_every_value(any_target, dtype, scale):
    x = float8_inputs(dtype).view(-1, 1, 256)
    wide = x.to(torch.promote_types(dtype, torch.float32))
    expected = (wide / wide.new_tensor([scale])).clamp(-448, 448).to(FLOAT8)[None]
    k, device = x.to(any_target.device), any_target.device
    caches = [torch.zeros(expected.shape).to(FLOAT8).to(device) for _ in "kv"]
    scales = {"k_scale": scale, "v_scale": wide.new_tensor(scale).to(device)}
    with xfused.strict():
        xfused.write_paged_kv(k, k, *caches, torch.arange(len(x)).to(device), **scales)
    nan = x.isnan()[None]
    for cache in caches:
        assert torch.equal(cache.cpu().float().isnan(), nan)
        assert torch.equal(cache.cpu().view(torch.uint8)[~nan], expected.view(torch.uint8)[~nan])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("head_dim", [64, 22])
def test_the_fused_op_quantizes_the_k_and_v_that_it_returns(any_target, dtype, head_dim):
    def cache():
        caches = qkv_rope.caches(Draw(FLOAT8), [7, -1, 0], 2, 4, 5, head_dim)
        return on(any_target, caches | {"k_scale": 0.004, "v_scale": torch.arange(1.0, 6.0)})

    draw = Draw(dtype)
    call = on(any_target, qkv_rope.call(draw, 3, 2, 5, head_dim) | qkv_rope.norms(draw, head_dim))
    fused, separate = cache(), cache()
    with xfused.strict():
        _, k, v = xfused.fused_qkv_rope(**call, **fused)
        xfused.write_paged_kv(k, v, **separate)
    assert all(same_bits(fused[name], separate[name]) for name in ("k_cache", "v_cache"))


WRITERS = {
    "write_cache_kv": (lambda draw: append_call(draw, [0, 2], 3), "v", "cache_kv"),
    "write_paged_kv": (lambda draw: paged_call(draw, [-1, 3, 5, -1]), "v", "v_cache"),
    "fused_qkv_rope": (
        lambda draw: (
            qkv_rope.call(draw, 3, 2, 2, 16) | qkv_rope.caches(draw, [1, -1, 2], 2, 2, 2, 16)
        ),
        "qkv",
        "v_cache",
    ),
}


@pytest.mark.parametrize("op", WRITERS)
def test_a_gradient_flows_back_from_the_cache(target, op):
    make, source, cache = WRITERS[op]
    call = on(target, make(Draw(torch.float32)))
    call[source].requires_grad_()
    getattr(xfused, op)(**call)
    call[cache].sum().backward()
    grad = call[source].grad.cpu()
    assert (grad.unique().tolist(), grad.sum()) == ([0, 1], 2 * 2 * 16)


def test_a_float8_cache_refuses_to_drop_a_gradient(target):
    call = on(target, paged_call(Draw(FLOAT8), [0, 1]))
    call["k"].requires_grad_()
    with pytest.raises(ValueError, match="float8 cache has no gradient"):
        xfused.write_paged_kv(**call)
    with torch.no_grad():
        xfused.write_paged_kv(**call)
    assert same_bits(call["k_cache"].cpu()[0, :2], call["k"].detach().cpu().to(FLOAT8))


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("op", WRITERS)
def test_a_write_is_seen_by_autograd_and_refuses_a_cache_that_overlaps_itself(target, op):
    make, _, cache = WRITERS[op]
    call = on(target, make(Draw(torch.float32)))
    for _ in ("the first call", "the cached route"):
        saved = (torch.ones((), requires_grad=True) * call[cache]).sum()
        getattr(xfused, op)(**call)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()
    with pytest.raises(ValueError, match="not to overlap itself"):
        getattr(xfused, op)(**call | {cache: call[cache][:1].expand_as(call[cache])})


@pytest.mark.parametrize("compiled", [False, True])
def test_caches_may_be_halves_of_one_tensor(target, compiled):
    def write(k, v, both, slots):
        xfused.write_paged_kv(k, v, both[:, 0], both[:, 1], slots)

    k, v = (torch.full((2, 1, 8), value).to(target.device) for value in (1.0, 2.0))
    both, slots = torch.zeros(2, 2, 2, 1, 8).to(target.device), torch.tensor([3, -1])
    torch.compiler.reset()
    backend = "openxla" if target.device == "xla" else "aot_eager"
    write = torch.compile(write, backend=backend, fullgraph=True, disable=not compiled)
    write(k, v, both, slots.to(target.device))
    assert both.cpu().mean((3, 4)).tolist() == [[[0, 0], [0, 0]], [[0, 1], [0, 2]]]


@pytest.mark.only_on("xla")
def test_on_xla_a_write_out_of_range_is_dropped(target):
    draw = Draw(torch.float32)
    paged = paged_call(draw, [12, 2**32 + 1, -1])
    plain = append_call(draw, [-1, 4, 3, 1], 3) | {"start": torch.tensor([0, 0, 4, -1])}
    for write, call in ((xfused.write_paged_kv, paged), (xfused.write_cache_kv, plain)):
        moved = on(target, call)
        write(**moved)
        assert all(same_bits(moved[name], call[name]) for name in call)


@pytest.mark.only_on("xla")
def test_on_xla_appending_does_not_recompile(target):
    k = torch.ones(2, 1, 1, 8, dtype=torch.bfloat16).to("xla")
    cache = torch.zeros(2, 2, 1, 20, 8, dtype=torch.bfloat16).to("xla")
    lengths, compilations = torch.tensor([1, 1]).to("xla"), []
    for step in range(17):
        start = torch.tensor([step, step + 2]).to("xla")
        with xla_activity() as activity:
            xfused.write_cache_kv(k, k, cache, lengths, start=start)
        compilations.append(activity.compilations)
    assert compilations[1:] == [0] * 16
    assert cache[0, :, 0, :, 0].tolist() == [[1] * 17 + [0] * 3, [0] * 2 + [1] * 17 + [0]]
