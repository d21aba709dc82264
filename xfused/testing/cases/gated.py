from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from xfused import geglu, silu, swiglu
from xfused.testing.case import BadCall, Draw, OnnxGraph, OnnxNode, OpCases, Sample, Workload


def silu_form(x: Tensor) -> Tensor:
    return functional.silu(x)


def silu_samples(draw: Draw) -> Iterator[Sample]:
    yield Sample("plain", x=draw(3, 128))
    yield Sample("transposed, odd", x=(draw(2, 67, 3) * 3).mT)
    yield Sample("scalar", x=draw())
    yield Sample("empty", x=draw(0, 8))


def silu_bad_calls(draw: Draw) -> Iterator[BadCall]:
    yield BadCall(Sample("integers", x=draw.integers(9, 4)), TypeError, "float64, got int64")


def _silu_nodes(x: str, result: str) -> list[OnnxNode]:
    return [OnnxNode("Sigmoid", [x], ["sigmoid"]), OnnxNode("Mul", [x, "sigmoid"], [result])]


def silu_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    x = draw(tokens, 4096)
    graph = OnnxGraph(_silu_nodes("x", "y"), {"x": x})
    yield Workload(Sample("4096 columns", x=x), {"silu": silu_form}, graph)


def swiglu_form(gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None:
        gate, up = gate.tensor_split(2, -1)
    return functional.silu(gate) * up


def geglu_form(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    if up is None:
        gate, up = gate.tensor_split(2, -1)
    return functional.gelu(gate, approximate=approximate) * up


def gated_samples(draw: Draw, **options: Any) -> Iterator[Sample]:
    yield Sample("plain", gate=draw(3, 128), up=draw(3, 128))
    yield Sample("packed, odd", gate=draw(2, 3, 2 * 75) * 3, **options)
    yield Sample("mixed layouts", gate=draw(70, 3).T, up=draw(3, 1).expand(3, 70), **options)
    yield Sample("empty", gate=draw(0, 256))


def gated_bad_calls(draw: Draw) -> Iterator[BadCall]:
    gate = draw(2, 4)
    yield BadCall(Sample("odd", gate=draw(2, 5)), ValueError, "an even last dimension")
    yield BadCall(Sample("scalar", gate=draw()), ValueError, "an even last dimension")
    yield BadCall(Sample("shapes", gate=gate, up=draw(4)), ValueError, "shape [2, 4], got [4]")
    yield BadCall(Sample("dtypes", gate=gate, up=gate.half()), TypeError, "like gate, got float16")


def geglu_bad_calls(draw: Draw) -> Iterator[BadCall]:
    yield from gated_bad_calls(draw)
    yield BadCall(Sample("option", gate=draw(4), approximate="erf"), ValueError, "'none' or 'tanh'")


def _liger_swiglu(gate: Tensor, up: Tensor) -> Any:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _liger_geglu(gate: Tensor, up: Tensor, approximate: str) -> Any:
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return LigerGELUMulFunction.apply(gate, up)


def _gated_workload(
    sample: Sample,
    form: Callable[..., Tensor],
    activation: list[OnnxNode],
    liger: Callable[..., Any] | None = None,
) -> Workload:
    """`activation` takes "gate" to "activated"."""
    arguments = sample.arguments
    nodes = [*activation, OnnxNode("Mul", ["activated", "up"], ["y"])]
    if "up" in arguments:
        inputs = {"gate": arguments["gate"], "up": arguments["up"]}
    else:
        inputs = {"packed": arguments["gate"]}
        nodes.insert(
            0, OnnxNode("Split", ["packed"], ["gate", "up"], {"axis": 1, "num_outputs": 2})
        )
    return Workload(sample, {"activation, mul": form}, OnnxGraph(nodes, inputs), liger)


def swiglu_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    nodes = _silu_nodes("gate", "activated")
    sample = Sample("4096 columns", gate=draw(tokens, 4096), up=draw(tokens, 4096))
    yield _gated_workload(sample, swiglu_form, nodes, _liger_swiglu)
    sample = Sample("packed, 3420 columns", gate=draw(tokens, 2 * 3420))
    yield _gated_workload(sample, swiglu_form, nodes)


def geglu_workloads(draw: Draw, tokens: int) -> Iterator[Workload]:
    def nodes(approximate: str) -> list[OnnxNode]:
        return [OnnxNode("Gelu", ["gate"], ["activated"], {"approximate": approximate})]

    gate, up = draw(tokens, 4096), draw(tokens, 4096)
    sample = Sample("tanh, 4096 columns", gate=gate, up=up, approximate="tanh")
    yield _gated_workload(sample, geglu_form, nodes("tanh"), _liger_geglu)
    sample = Sample("erf, packed, 3420 columns", gate=draw(tokens, 2 * 3420))
    yield _gated_workload(sample, geglu_form, nodes("none"))


CASES = [
    OpCases(
        "silu",
        silu,
        silu_form,
        silu_samples,
        silu_bad_calls,
        silu_workloads,
        grad_ops=("silu_grad",),
        backward_reads=("x",),
        multi_step=False,
    ),
    OpCases(
        "swiglu",
        swiglu,
        swiglu_form,
        gated_samples,
        gated_bad_calls,
        swiglu_workloads,
        grad_ops=("swiglu_grad",),
        backward_reads=("gate", "up"),
    ),
    OpCases(
        "geglu",
        geglu,
        geglu_form,
        partial(gated_samples, approximate="tanh"),
        geglu_bad_calls,
        geglu_workloads,
        grad_ops=("geglu_grad",),
        backward_reads=("gate", "up"),
    ),
]
