"""On XLA an op is one graph, stays on the device, and does not recompile for new values."""

import pytest
import torch

import xfused
from tests.params import each_sample
from tests.xla_metrics import xla_activity
from xfused.testing.case import tensors_in
from xfused.testing.compare import same_bits
from xfused.testing.verify import differentiable_inputs, forward_for_backward, gradients

pytestmark = pytest.mark.only_on("xla")

EVERY_BFLOAT16 = (
    torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).reshape(512, 128)
)


@each_sample(
    [torch.bfloat16], where=lambda _, sample: all(t.numel() for t in tensors_in(sample.arguments))
)
def test_one_graph(target, cases, dtype, sample):
    xfused.coverage()  # the one-time probe of the device runs a graph of its own
    names = differentiable_inputs(cases, sample, ())
    for change in (
        lambda tensor: tensor,
        lambda tensor: tensor * 0.5 if tensor.is_floating_point() else tensor,
    ):
        on_device = sample.map(change).to("xla")
        with xla_activity() as activity:
            if names:
                results, leaves = forward_for_backward(cases.function, on_device, names)
                kept = results, gradients(results, leaves, [result.detach() for result in results])
            else:
                kept = cases.function(**on_device.arguments)
        del kept
        assert (activity.fallbacks, activity.transfers_to_host) == ([], 0)
        assert activity.executions <= 1
    assert activity.compilations == 0


@pytest.fixture(params=["xla", "fp16-bits"])
def gather_kind(request):
    disabled = "bfloat16" if request.param == "fp16-bits" else "bool"
    with xfused.disable_kernels("gather_rows", "xla", disabled), xfused.strict():
        yield request.param


@pytest.mark.parametrize("compiled", [False, True])
def test_gather_keeps_every_bfloat16_pattern(target, gather_kind, compiled):
    order = torch.randperm(512, generator=torch.Generator().manual_seed(0))
    table, index = EVERY_BFLOAT16.to("xla"), order.to("xla")
    assert xfused.explain(xfused.gather_rows, table, index).kernel == gather_kind
    torch.compiler.reset()
    gather = torch.compile(
        xfused.gather_rows, backend="openxla", fullgraph=True, disable=not compiled
    )
    with xla_activity() as activity:
        rows = gather(table, index)
    assert same_bits(rows, EVERY_BFLOAT16[order])
    assert activity.fallbacks == []


def test_gather_gradient_is_summed_in_float32(target, gather_kind):
    table = torch.zeros(3, 2, dtype=torch.bfloat16).to("xla").requires_grad_()
    rows = xfused.gather_rows(table, torch.tensor([2] * 300 + [0]).to("xla"))
    # Far outside float16's range, and more terms than a bfloat16 sum could count.
    rows.backward(torch.full((301, 2), 2.0**100, dtype=torch.bfloat16).to("xla"))
    assert (table.grad.cpu().double() / 2.0**100).tolist() == [[1, 1], [0, 0], [300, 300]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_out_of_range_are_nan(target, gather_kind, dtype):
    index = torch.tensor([1, -1, 3, 2**32 + 1]).to("xla")
    table = torch.ones(3, 4, dtype=dtype).to("xla").requires_grad_()
    rows = xfused.gather_rows(table, index)
    assert rows.cpu().isnan().tolist() == [[False] * 4] + [[True] * 4] * 3
    rows.backward(torch.ones_like(rows))
    assert table.grad.cpu()[:, 0].tolist() == [0, 1, 0]

    q, tables = torch.ones(1, 4, 1, 4, dtype=dtype).to("xla"), table.detach()
    rotated = xfused.fused_rope(q, sin=tables, cos=tables, position_ids=index)
    assert rotated.cpu().isnan().all(-1).flatten().tolist() == [False, True, True, True]


def test_a_device_without_bfloat16_gather_uses_float16_bits(target, monkeypatch):
    from xfused.backends.xla.lowerings import gather

    probes = []

    def unimplemented():
        probes.append(1)
        raise RuntimeError("UNIMPLEMENTED")

    monkeypatch.setattr(gather, "_gathers_bfloat16", unimplemented)
    gather.bfloat16_objection.cache_clear()
    xfused.registry.forget_routes()
    try:
        table, index = EVERY_BFLOAT16.to("xla"), torch.arange(512).to("xla")
        cell = xfused.explain(xfused.gather_rows, table, index)
        assert (cell.kernel, "no bfloat16 gather" in cell.reason) == ("fp16-bits", True)
        assert same_bits(xfused.gather_rows(table, index), EVERY_BFLOAT16)
        assert probes == [1]
    finally:
        gather.bfloat16_objection.cache_clear()
        xfused.registry.forget_routes()


def test_the_call_that_probes_the_device_is_staged_too(target):
    from torch_xla import _XLAC

    from xfused.backends.xla.lowerings import gather

    gather.bfloat16_objection.cache_clear()
    xfused.registry.forget_routes()
    rows = xfused.c_embedding(EVERY_BFLOAT16.to("xla"), torch.arange(3).to("xla"))
    assert "xfused::c_embedding" in _XLAC._get_xla_tensors_text([rows])


def test_a_new_attribute_value_reuses_the_program(target):
    q = torch.ones(1, 3, 1, 4).to("xla")
    for base in (300.0, 700.0):
        with xla_activity() as activity:
            rotated = xfused.fused_rope(q, base=base)
    assert activity.compilations == 0
    torch.testing.assert_close(rotated.cpu(), xfused.fused_rope(q.cpu(), base=700.0))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_view_is_read_as_its_base_now_is(target, mode):
    with mode():
        base, index = torch.zeros(4, 6).to("xla"), torch.tensor([1]).to("xla")
        view = base[:, :3]
        xfused.gather_rows(view, index)
        base.add_(1)
        rows = xfused.gather_rows(view, index)
        rows[:, 0] += 1
        assert rows.tolist() == [[2, 1, 1]]
