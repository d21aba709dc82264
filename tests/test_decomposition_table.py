"""A graph lowered with the table holds only primitives, and gives the same values."""

import copy
import re

import pytest
import torch
from torch.nn import functional

import xfused
from tests.params import first_sample
from xfused.testing.case import Draw
from xfused.testing.verify import check_values

COMPOSITE = re.compile(r"xfused|silu|\.sqrt|mean|softmax|norm")


def lowered(module, *args, **options):
    program = torch.export.export(module, args, **options)
    program = program.run_decompositions(xfused.decomposition_table())
    targets = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert not list(filter(COMPOSITE.search, targets))
    return program.module()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Everything(torch.nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.ops, self.reductions = (xfused, xfused) if ours else (functional, torch)
        nn = xfused.nn if ours else torch.nn
        self.norms = torch.nn.ModuleList([nn.RMSNorm(6), nn.LayerNorm(6), nn.LayerNorm([4, 6])])
        self.tracking = torch.nn.BatchNorm1d(4)

    def forward(self, x):
        ops, reductions, tracking = self.ops, self.reductions, self.tracking
        statistics = tracking.running_mean, tracking.running_var
        return (
            *(norm(x) for norm in self.norms),
            ops.batch_norm(x, *statistics, tracking.weight, tracking.bias, self.training),
            ops.batch_norm(x, None, None, training=True),
            ops.layer_norm(x.mT, [4]).view(-1, 24),
            ops.softmax(x.mT, -1).view(-1, 24),
            ops.softmax(x, dim=1, dtype=torch.float32),
            ops.silu(x),
            ops.silu(x * 2, inplace=True),
            reductions.sqrt(x.abs()),
            reductions.mean(x),
            reductions.mean(x, [0, 2], True),
        )


@pytest.mark.parametrize("ours", [False, True], ids=["aten", "xfused"])
@pytest.mark.parametrize(("training", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_a_model_is_lowered_for_any_batch(ours, training, dtype):
    model, draw = Everything(ours).to(dtype).train(training), Draw(dtype)
    twin = Everything(ours).to(dtype).train(training)
    twin.load_state_dict(copy.deepcopy(model.state_dict()))
    graph = lowered(twin, draw(3, 4, 6), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    x = draw(5, 4, 6)
    torch.testing.assert_close(graph(x), model(x))
    torch.testing.assert_close(graph.state_dict(), model.state_dict())


def test_the_forms_that_pytorch_lowers_to():
    def function(x):
        aten = torch.ops.aten
        return (
            *aten.native_layer_norm(x, [6], None, None, 1e-5),
            *aten._fused_rms_norm(x, [6], None, None),
            aten._softmax(x, 0, False),
        )

    x = Draw(torch.float32)(3, 6)
    torch.testing.assert_close(lowered(Calling(function), x)(x), function(x))


@first_sample(where=lambda cases, _: cases.op in ("fused_add_rms_norm", "fused_rope", "swiglu"))
def test_fused_ops_are_lowered(cases, dtype, sample):
    sample = sample.to("cpu")
    names = [name for name, value in sample.arguments.items() if torch.is_tensor(value)]

    def function(*tensors):
        return cases.function(**(sample.arguments | dict(zip(names, tensors, strict=True))))

    graph = lowered(Calling(function), *(sample.arguments[name] for name in names))
    check_values(cases, sample, dtype, lambda **given: graph(*(given[name] for name in names)))
