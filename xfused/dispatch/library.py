"""Registers an op with torch.library, as two overloads.

`torch.ops.xfused.<op>` is the whole op. It is composite, so tracing it runs our routing, which ends
in the decomposition or in `torch.ops.xfused.<op>.kernel`, the overload that compilers call as is.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor

from xfused.dispatch import routes

if TYPE_CHECKING:
    from xfused.dispatch.op import Op

LIBRARY = torch.library.Library("xfused", "DEF")


def _schema(op: type["Op"]) -> str:
    aliases = {name: f"(a{index}!)" for index, name in enumerate(op.mutates)}
    parameters = ", ".join(each.schema(aliases.get(each.name, "")) for each in op.parameters)
    returned = op.decompose.__annotations__["return"]
    if returned is Tensor:
        return f"({parameters}) -> Tensor"
    if ... in get_args(returned):
        return f"({parameters}) -> Tensor[]"
    return f"({parameters}) -> ({', '.join('Tensor' for _ in get_args(returned))})"


def register(
    op: type["Op"],
    whole: Callable[..., Any],
    kernel: Callable[..., Any],
    kernel_autograd: Callable[..., Any],
    coerce: Callable[[tuple[Any, ...]], tuple[Any, ...]],
) -> Any:
    def fake(*args: Any) -> Any:
        call = op(*coerce(args))
        routes.check(call)
        return call.allocate()

    for name in (op.name, f"{op.name}.kernel"):
        LIBRARY.define(name + _schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(op.name, whole, "CompositeImplicitAutograd")
    LIBRARY.impl(op.name, whole, "FuncTorchBatchedDecomposition")
    LIBRARY.impl(f"{op.name}.kernel", kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(f"{op.name}.kernel", kernel_autograd, "Autograd")
    torch.library.register_fake(f"xfused::{op.name}.kernel", fake, lib=LIBRARY)
    return getattr(torch.ops.xfused, op.name)
