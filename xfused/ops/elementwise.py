"""Broadcasting arithmetic, fused with scales and an activation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from xfused.dispatch import Gradients, Op
from xfused.dispatch.parameters import REALS, Number
from xfused.dispatch.watchers import has_host_values
from xfused.dtypes import FLOATS, INDICES, compute_dtype, dtype_name
from xfused.ops.activations import NAMED, Activation
from xfused.ops.checks import require_same_dtype

QUANTIZED = (torch.int8, torch.uint8)
SCALES = ("scale_x", "scale_y", "scale_out", "fused_output_scale")
OPERATORS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}


class Elementwise(Op):
    x: Tensor
    y: Tensor | None
    number: Number | None  # y, if that is not a tensor
    axis: int
    fuse_activation: str
    fuse_alpha: float | None
    fuse_beta: float | None
    fused_output_scale: float
    fused_unsqueeze2_axes: tuple[int, ...]
    scale_x: float
    scale_y: float
    scale_out: float

    operator: ClassVar[str]
    gradient_op: ClassVar[type[Op]]
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (*FLOATS, *QUANTIZED, *INDICES)
    overwritable = ("x", "y")
    differentiable: ClassVar[tuple[str, ...]] = ("x", "y")

    def promotes(self) -> bool:
        groups = (FLOATS, INDICES)
        return self.y is not None and any({self.x.dtype, self.y.dtype} <= {*g} for g in groups)

    @property
    def kernel_dtype(self) -> torch.dtype:
        """The result's. As in PyTorch, a tensor with no dimensions yields to one with some."""
        x, y = self.x, self.y
        if y is None or x.dtype == y.dtype or not self.promotes():
            return x.dtype
        if (x.ndim == 0) != (y.ndim == 0):
            return x.dtype if x.ndim else y.dtype
        return torch.promote_types(x.dtype, y.dtype)

    @property
    def activation(self) -> Activation:
        return NAMED[self.fuse_activation].with_parameters(self.fuse_alpha, self.fuse_beta)

    @property
    def is_linear(self) -> bool:
        """Whether the gradients do not depend on the operands' values."""
        return self.operator in ("add", "sub") and not self.fuse_activation

    def inline_below(self) -> int:
        if self.fuse_activation == "gelu":  # the compiler's erf is slow
            return 1 << 14
        return super().inline_below() if self.fuse_activation else 1 << 22

    def operands(self) -> dict[str, Tensor]:
        return {"x": self.x} if self.y is None else {"x": self.x, "y": self.y}

    def aligned_shape(self, operand: Tensor) -> list[int]:
        """Its shape, padded with ones to the result's rank."""
        rank = max(each.ndim for each in self.operands().values())
        spare = rank - operand.ndim
        before = spare if self.axis == -1 else min(self.axis, spare)
        shape = [*[1] * before, *operand.shape, *[1] * (spare - before)]
        final = rank + len(self.fused_unsqueeze2_axes)
        for axis in sorted(axis % final for axis in self.fused_unsqueeze2_axes):
            shape.insert(axis, 1)
        return shape

    def aligned(self, operand: Tensor) -> Tensor:
        shape = self.aligned_shape(operand)
        return operand if len(shape) == operand.ndim else operand.view(shape)

    @property
    def shape(self) -> list[int]:
        shapes = [self.aligned_shape(each) for each in self.operands().values()]
        return [b if a == 1 else a for a, b in zip(shapes[0], shapes[-1], strict=True)]

    def check(self) -> None:
        if self.y is None and self.number is None:
            raise self.invalid("y to be a tensor or a number", None, TypeError)
        if not self.promotes():
            require_same_dtype(self, "y")
        self._check_attributes()
        if self.kernel_dtype in INDICES:
            self._check_exact()
        self._check_shapes()

    def _check_attributes(self) -> None:
        if self.fuse_activation not in NAMED:
            expected = f"fuse_activation to be '' or one of {', '.join(filter(None, NAMED))}"
            raise self.invalid(expected, repr(self.fuse_activation))
        formula, alpha, beta = self.activation
        if formula == "clip" and not alpha <= beta:
            raise self.invalid("fuse_alpha to be at most fuse_beta", f"{alpha} and {beta}")
        for name in ("scale_x", "scale_y"):
            if not 0 < abs(getattr(self, name)) < math.inf:
                raise self.invalid(f"{name} to be finite and not 0", getattr(self, name))

    def _check_exact(self) -> None:
        dtype = dtype_name(self.kernel_dtype)
        if self.fuse_activation:
            raise self.invalid(f"no fuse_activation with {dtype}", repr(self.fuse_activation))
        for name in SCALES:
            if getattr(self, name) != 1:
                raise self.invalid(f"{name} to be 1 with {dtype}", getattr(self, name))
        if self.number is None:
            return
        if isinstance(self.number, (float, torch.SymFloat)):
            raise self.invalid(f"y to be an int with {dtype}", self.number, TypeError)
        limits = torch.iinfo(self.kernel_dtype)
        if not limits.min <= self.number <= limits.max:
            raise self.invalid(f"y to fit in {dtype}", self.number)
        if self.operator == "div" and self.number == 0:
            raise self.invalid("y to have no zeros", 0, ZeroDivisionError)

    def _check_shapes(self) -> None:
        ranks = [each.ndim for each in self.operands().values()]
        spare = max(ranks) - (0 if self.y is None else min(ranks))
        y_shape = [] if self.y is None else list(self.y.shape)
        shapes = f"x {list(self.x.shape)} and y {y_shape}"
        if not -1 <= self.axis <= spare:
            raise self.invalid(f"axis to be from -1 to {spare} for {shapes}", self.axis)
        axes = self.fused_unsqueeze2_axes
        final = max(ranks) + len(axes)
        if len({int(axis) % final for axis in axes if -final <= axis < final}) != len(axes):
            expected = f"fused_unsqueeze2_axes to be distinct dimensions of a result with {final}"
            raise self.invalid(expected, list(axes))
        for operand in self.operands().values():
            sizes = zip(self.aligned_shape(operand), self.shape, strict=True)
            if any(size != full and size != 1 for size, full in sizes):
                raise self.invalid(f"shapes that broadcast at axis {self.axis}", shapes)

    def allocate(self) -> Any:
        shape, dtype = self.shape, self.kernel_dtype
        for operand in self.operands().values():
            if self.aligned_shape(operand) == shape:
                return torch.empty_like(self.aligned(operand), dtype=dtype)
        return self.x.new_empty(shape, dtype=dtype)

    def _scaled_operands(self) -> tuple[Tensor, Tensor]:
        dtype = self.kernel_dtype
        working = torch.float32 if dtype in QUANTIZED else compute_dtype(dtype)
        x = self.aligned(self.x).to(working)
        number: Any = self.number
        # A product, since XLA would compile the value of `full` into the graph.
        y = x.new_ones(()) * number if self.y is None else self.aligned(self.y).to(working)
        return _over(x, self.scale_x), _over(y, self.scale_y)

    def _combined(self, x: Tensor, y: Tensor) -> Tensor:
        return _times(OPERATORS[self.operator](x, y), self.scale_out)

    def decompose(self) -> Tensor:
        x, y = self._scaled_operands()
        dtype = self.kernel_dtype
        if dtype in INDICES and self.operator == "div":
            require_divisors(self, y.expand(self.shape))
            return exact_quotient(x, y)
        z = _times(self.activation.apply(self._combined(x, y)), self.fused_output_scale)
        if dtype in QUANTIZED:
            limits = torch.iinfo(dtype)
            z = torch.where(z.isnan(), 0, z).clamp(limits.min, limits.max).round()
        return z.to(dtype)

    def backward_reads_inputs(self, needed: frozenset[str]) -> bool:
        return not self.is_linear

    def save(self, result: Tensor) -> tuple[Any, ...]:
        args = self.arguments()
        if not self.is_linear:
            return args
        # Like torch.add, this neither keeps its operands alive nor minds if they change.
        x, y = (None if t is None else t.new_empty(()).expand(t.shape) for t in args[:2])
        return (x, y, *args[2:])

    def passed_through(self, needed: frozenset[str], grad: Tensor) -> dict[str, Tensor]:
        """The gradients that are `grad` itself."""
        if not self.is_linear or any(getattr(self, name) != 1 for name in SCALES):
            return {}
        added = self.operands() if self.operator == "add" else {"x": self.x}
        return {
            name: grad
            for name, x in added.items()
            if name in needed and x.shape == grad.shape and x.dtype == grad.dtype
        }

    @classmethod
    def backward(cls, needed: frozenset[str], grads: Sequence[Tensor], *saved: Any) -> Gradients:
        grad = grads[0]
        fuse_activation = saved[4]  # asked first, since building the call would show in a short one
        passed = {} if fuse_activation else cls(*saved).passed_through(needed, grad)
        of_x, of_y = "x" in needed and "x" not in passed, "y" in needed and "y" not in passed
        if not (of_x or of_y):
            return passed
        computed = cls.gradient_op.call(*saved, grad, of_x, of_y)
        return {"x": computed[0], "y": computed[-1], **passed}


class ElementwiseGrad(Elementwise):
    """Gives the gradients that are asked for, each summed to its operand's shape."""

    grad: Tensor
    of_x: bool
    of_y: bool

    dtypes = FLOATS
    differentiable = ()

    def wanted(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.operands().items() if getattr(self, f"of_{name}")}

    def check(self) -> None:
        super().check()
        if not self.wanted():
            raise self.invalid("of_x, or of_y and a tensor y", "no gradient to give")
        if list(self.grad.shape) != self.shape or self.grad.dtype != self.kernel_dtype:
            expected = f"grad to be {dtype_name(self.kernel_dtype)} {self.shape}"
            raise self.invalid(expected, f"{dtype_name(self.grad.dtype)} {list(self.grad.shape)}")

    def allocate(self) -> tuple[Tensor, ...]:
        # Gradients of one shape share a layout, so that a kernel writes both along its rows.
        models = [*([self.grad] if self.is_linear else []), *self.operands().values()]
        return tuple(
            torch.empty_like(next(each for each in models if each.shape == x.shape), dtype=x.dtype)
            for x in self.wanted().values()
        )

    def decompose(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        x, y = self._scaled_operands()
        grad = _times(self.grad.to(x.dtype), self.fused_output_scale)
        dz = _times(self.activation.pull_back(self._combined(x, y), grad), self.scale_out)

        def gradient(name: str, operand: Tensor) -> Tensor:
            if self.operator == "mul":
                terms = dz * (y if name == "x" else x)
            elif self.operator == "div":
                terms = dz / y if name == "x" else -(dz / y) * (x / y)
            else:
                terms = -dz if (self.operator, name) == ("sub", "y") else dz
            summed = terms.sum_to_size(self.aligned_shape(operand)).reshape(operand.shape)
            return _over(summed, getattr(self, f"scale_{name}")).to(operand.dtype, copy=True)

        return tuple(gradient(*each) for each in self.wanted().items())


def _times(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _over(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x / scale


def require_divisors(call: Op, y: Tensor) -> None:
    """Raises as the CPU kernel does, wherever that needs no sync."""
    if has_host_values(y) and not y.all():
        raise call.invalid("y to have no zeros", 0, ZeroDivisionError)


def exact_quotient(x: Tensor, y: Tensor) -> Tensor:
    """Toward zero. The overflowing quotient wraps, and a zero divisor gives -1."""
    divisor = torch.where((y == 0) | (y == -1), 1, y)  # either can trap
    if x.device.type == "xla":
        # torch-xla divides integers as floats. So underestimate, then divide what is left over.
        multiple, wide = x - torch.fmod(x, divisor), divisor.double()
        estimate = (multiple.double() / wide * (1 - 2**-50)).to(x.dtype)
        quotient = estimate + ((multiple - estimate * divisor).double() / wide).round().to(x.dtype)
    else:
        quotient = torch.div(x, divisor, rounding_mode="trunc")
    return torch.where(y == 0, -1, torch.where(y == -1, -quotient, quotient))


def _define(operator: str, symbol: str) -> tuple[type[Elementwise], Callable[..., Tensor]]:
    """The op, and its public function."""
    name = f"fused_elementwise_{operator}"
    title = f"FusedElementwise{operator.title()}"
    shared = {"operator": operator, "__module__": __name__}
    grad_op = type(f"{title}Grad", (ElementwiseGrad,), shared, name=f"{name}_grad")
    op: Any = type(title, (Elementwise,), {**shared, "gradient_op": grad_op}, name=name)

    def function(
        x: Tensor,
        y: Tensor | float,
        *,
        axis: int = -1,
        fuse_activation: str = "",
        fuse_alpha: float | None = None,
        fuse_beta: float | None = None,
        fused_output_scale: float = 1.0,
        fused_unsqueeze2_axes: Sequence[int] = (),
        scale_x: float = 1.0,
        scale_y: float = 1.0,
        scale_out: float = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """`activation(scale_out * ((x / scale_x) OP (y / scale_y))) * fused_output_scale`.

        Args:
            axis: the dimension of the other operand at which the one of lower rank starts; -1
                aligns their last dimensions.
            fuse_alpha, fuse_beta: the activation's parameters; None gives the textbook values.
            fused_unsqueeze2_axes: dimensions of size 1 to insert, counted in the final shape.
        """
        is_number = not isinstance(y, Tensor) and isinstance(y, REALS)
        args = (
            x,
            None if is_number else y,
            y if is_number else None,
            axis,
            fuse_activation,
            fuse_alpha,
            fuse_beta,
            fused_output_scale,
            fused_unsqueeze2_axes,
            scale_x,
            scale_y,
            scale_out,
        )
        result: Tensor = op.call(*args) if out is None else op.call_into((out,), *args)
        return result

    # torch.compile caches by code object, and would count four functions' graphs as one's.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = function.__doc__ and function.__doc__.replace("OP", symbol)
    return op, function


Add, fused_elementwise_add = _define("add", "+")
Sub, fused_elementwise_sub = _define("sub", "-")
Mul, fused_elementwise_mul = _define("mul", "*")
Div, fused_elementwise_div = _define("div", "/")

FORWARD_OPS = (Add, Sub, Mul, Div)
GRADIENT_OPS = tuple(op.gradient_op for op in FORWARD_OPS)
