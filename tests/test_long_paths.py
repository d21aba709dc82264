"""The short path goes round PyTorch's dispatcher, and must notice whatever that would have handled.

Each test first makes a plain call, so that a cached route is there to be taken by mistake.
"""

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.params import first_sample
from xfused.testing.case import Draw, tensors_in
from xfused.testing.compare import assert_close
from xfused.testing.verify import check_gradients, check_values, differentiable_inputs, in_float64


def inputs_of(cases, sample):
    return differentiable_inputs(cases, sample, ())


def check_both(cases, sample, dtype, function):
    cases.function(**sample.to("cpu").arguments)
    check_values(cases, sample.to("cpu"), dtype, function)
    if names := inputs_of(cases, sample):
        check_gradients(cases, sample.to("cpu"), dtype, names, function)
        if fused := differentiable_inputs(cases, sample, cases.decomposed_gradients):
            check_gradients(cases, sample.to("cpu"), dtype, fused, function)


def of_floats(function, sample, names):
    """The call as a function of the named tensors, which returns its floating results."""

    def call(*tensors):
        result = function(**(sample.arguments | dict(zip(names, tensors, strict=True))))
        return tuple(out for out in tensors_in(result) if out.is_floating_point())

    return call, tuple(sample.arguments[name] for name in names)


def like(tensors):
    draw = Draw(torch.float64, seed=1)
    return tuple(draw(*tensor.shape).to(tensor.dtype) for tensor in tensors)


def halved(tensors):
    return tuple(x * 0.5 for x in tensors)


def stacked(firsts, seconds):
    return [torch.stack(pair) for pair in zip(firsts, seconds, strict=True)]


def first_three(call):
    return lambda *inputs: call(*inputs)[0].flatten()[:3]


def dual_numbers(call, inputs):
    with forward_ad.dual_level():
        results = call(*map(forward_ad.make_dual, inputs, like(inputs)))
        return [forward_ad.unpack_dual(result).tangent for result in results]


def plainly(call, inputs):
    return call(*inputs)


def tangents(call, inputs):
    return functional.jvp(call, inputs, like(inputs))[1]


def jacobian(call, inputs):
    return functional.jacobian(first_three(call), inputs)


# Each is a transform, and the plain way to the same numbers that is applied to the reference.
TRANSFORMS = {
    "vjp": (
        lambda call, inputs: torch.func.vjp(call, *inputs)[1](like(call(*inputs))),
        lambda call, inputs: functional.vjp(call, inputs, like(call(*inputs)))[1],
    ),
    "jvp": (lambda call, inputs: torch.func.jvp(call, inputs, like(inputs))[1], tangents),
    "dual numbers": (dual_numbers, tangents),
    "vmap": (
        lambda call, inputs: torch.func.vmap(call)(*stacked(inputs, halved(inputs))),
        lambda call, inputs: stacked(call(*inputs), call(*halved(inputs))),
    ),
    "jacrev": (
        lambda call, inputs: torch.func.jacrev(first_three(call), tuple(range(len(inputs))))(
            *inputs
        ),
        jacobian,
    ),
    "batched gradients": (
        lambda call, inputs: functional.jacobian(first_three(call), inputs, vectorize=True),
        jacobian,
    ),
    "functionalize": (lambda call, inputs: torch.func.functionalize(call)(*inputs), plainly),
    "jit.trace": (lambda call, inputs: torch.jit.trace(call, halved(inputs))(*inputs), plainly),
    "make_fx": (lambda call, inputs: make_fx(call)(*halved(inputs))(*inputs), plainly),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", TRANSFORMS)
@first_sample([torch.float64], where=inputs_of)
def test_transform(cases, dtype, sample, name):
    names, (transform, plain) = inputs_of(cases, sample), TRANSFORMS[name]
    cases.function(**sample.to("cpu").arguments)
    actual = transform(*of_floats(cases.function, sample.to("cpu"), names))
    expected = plain(*of_floats(cases.reference, in_float64(sample), names))
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert_close(cases.op, got, wanted, dtype, sample.condition)


class SeeDispatch(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen += 1
        return function(*args, **(kwargs or {}))


class SeeFunctions(TorchFunctionMode):
    seen = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen += function.__name__ != "__get__"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [SeeDispatch, SeeFunctions])
@first_sample()
def test_a_mode_sees_the_call(cases, dtype, sample, mode):
    def watched(**arguments):
        with mode() as watcher:
            result = cases.function(**arguments)
        assert watcher.seen
        return result

    check_both(cases, sample, dtype, watched)


@first_sample()
def test_another_default_device_and_dtype(cases, dtype, sample):
    def call(**arguments):
        torch.set_default_dtype(torch.float16)
        try:
            with torch.device("meta"):
                return cases.function(**arguments)
        finally:
            torch.set_default_dtype(torch.float32)

    check_both(cases, sample, dtype, call)


def changing_floats(cases, change, change_back=lambda result: result):
    def call(**arguments):
        for name, value in arguments.items():
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_float and name not in cases.mutated:
                arguments[name] = change(value)
        return pytree.tree_map_only(torch.Tensor, change_back, cases.function(**arguments))

    return call


@first_sample()
def test_the_negative_bit(cases, dtype, sample):
    check_both(cases, sample, dtype, changing_floats(cases, lambda x: torch._neg_view(-x)))


class Tagged(torch.Tensor):
    pass


@first_sample(where=inputs_of)
def test_a_subclass_comes_back_as_itself(cases, dtype, sample):
    def untag(result):
        assert isinstance(result, Tagged)
        return result.as_subclass(torch.Tensor)

    check_both(cases, sample, dtype, changing_floats(cases, lambda x: x.as_subclass(Tagged), untag))


@first_sample(where=inputs_of)
def test_a_wrapper_subclass(cases, dtype, sample):
    call = changing_floats(cases, lambda x: TwoTensor(x.clone(), x.clone()), lambda two: two.b)
    cases.function(**sample.to("cpu").arguments)
    check_values(cases, sample.to("cpu"), dtype, call)


@first_sample(where=inputs_of)
def test_a_zero_tensor_without_memory(cases, dtype, sample):
    zeros = sample.to("cpu")
    main = inputs_of(cases, sample)[0]
    zeros.arguments[main].zero_()

    def call(**arguments):
        return cases.function(
            **arguments | {main: torch._efficientzerotensor(arguments[main].shape)}
        )

    check_values(cases, zeros, dtype, call)


@first_sample(where=inputs_of)
def test_a_sparse_input_is_refused(cases, dtype, sample):
    main = inputs_of(cases, sample)[0]
    cases.function(**sample.to("cpu").arguments)
    with pytest.raises(TypeError, match="to be a dense tensor"):
        cases.function(**sample.arguments | {main: sample.arguments[main].to_sparse()})


@first_sample(where=inputs_of)
def test_an_input_whose_storage_is_gone_is_refused(cases, dtype, sample):
    arguments = sample.to("cpu").arguments
    cases.function(**arguments)
    arguments[inputs_of(cases, sample)[0]].untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"memory|storage"):
        cases.function(**arguments)


@first_sample(where=inputs_of)
def test_checkpointing(cases, dtype, sample):
    def call(**arguments):
        return checkpoint(cases.function, use_reentrant=False, **arguments)

    check_both(cases, sample, dtype, call)


@first_sample()
def test_inference_mode(cases, dtype, sample):
    cases.function(**sample.to("cpu").arguments)
    with torch.inference_mode():
        result = check_values(cases, sample.to("cpu"), dtype)
    assert all(out.is_inference() for out in tensors_in(result))


@first_sample(where=inputs_of)
def test_a_cached_route_follows_requires_grad(cases, dtype, sample):
    arguments = sample.to("cpu").arguments
    leaf = arguments[inputs_of(cases, sample)[0]]
    for enabled, required in [(True, False), (True, True), (False, True), (True, True)]:
        leaf.requires_grad_(required)
        with torch.set_grad_enabled(enabled):
            assert tensors_in(cases.function(**arguments))[0].requires_grad == (
                enabled and required
            )
