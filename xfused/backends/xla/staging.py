"""Lowers a call to XLA once, so that later calls like it add one node to the graph.

torch-xla spends about 10 microseconds recording each PyTorch call, and a lowering makes dozens.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from xfused.dispatch import Op
from xfused.dispatch.autograd import Runner
from xfused.dispatch.writes import as_tuple


def _leaves_the_device(call: Op, run: Runner) -> bool:
    """Traces the call and drops the result, to see if torch-xla falls back to the CPU for it."""
    from torch_xla.debug import metrics

    def transfers() -> int:
        count: int = (metrics.metric_data("TransferFromDeviceTime") or (0,))[0]
        return count

    def transfers_once() -> bool:
        before = transfers()
        with torch.no_grad():
            spared = {name: x.clone() for name, x in call.tensors().items() if name in call.mutates}
            run(dataclasses.replace(call, **spared).arguments())  # type: ignore[type-var]
        return transfers() != before

    # The first call in a process may only be probing the device's bfloat16 gather.
    return transfers_once() and transfers_once()


def stage(call: Op, run: Runner) -> Runner:
    """`run`, for calls with these shapes and attributes. It carries no gradient."""
    from torch_xla import _XLAC
    from torch_xla.core import xla_builder

    args = call.arguments()
    if any(x.dtype not in xla_builder._PT_XLA_TYPE_MAP for x in call.tensors().values()):
        return run  # the builder has no float8 placeholder
    if _leaves_the_device(call, run):  # reading a placeholder would abort the process
        return run
    stand_ins = {
        at: xla_builder.create_placeholder_tensor(arg.shape, arg.dtype)
        for at, arg in enumerate(args)
        if isinstance(arg, Tensor)
    }
    written = [at for at in stand_ins if call.parameters[at].name in call.mutates]
    given = stand_ins | {at: stand_ins[at].clone() for at in written}
    with torch.no_grad(), torch.autocast("xla", enabled=False):
        model = run(tuple(given.get(at, arg) for at, arg in enumerate(args)))
    single, count = isinstance(model, Tensor), len(as_tuple(model))

    context = _XLAC.lowering.LoweringContext(call.name)
    context.build([*as_tuple(model), *(given[at] for at in written)])
    computation = xla_builder.computation_from_module_proto(call.name, context.hlo())
    # Its parameters are the arguments that it reads, and the scalars that tracing made tensors of.
    hoisted = context.device_parameter_id_tensor_mapping()
    positions = {context.tensor_parameter_id(tensor): at for at, tensor in stand_ins.items()}
    sources = [positions.get(number, hoisted[number]) for number in range(len(hoisted))]
    node, user_computation = f"xfused::{call.name}", _XLAC._xla_user_computation

    def staged(args: tuple[Any, ...]) -> Any:
        operands = [args[source] if type(source) is int else source for source in sources]
        results = user_computation(node, operands, computation)
        for at, value in zip(written, results[count:], strict=True):
            args[at].copy_(value)
        return results[0] if single else tuple(results[:count]) or None

    return staged if sources else run
