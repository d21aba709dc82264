"""What an op supplies to be tested and timed."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class Draw:
    """Seeded random CPU tensors, by default in the dtype under test."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if dtype.is_floating_point:
            wide = torch.float64 if dtype == torch.float64 else torch.float32
            return torch.randn(shape, generator=self.generator, dtype=wide).to(dtype)
        if dtype.is_complex:
            return torch.randn(shape, generator=self.generator, dtype=dtype)
        if dtype == torch.bool:
            return self.integers(2, *shape).bool()
        return torch.randint(-100, 100, shape, generator=self.generator).to(dtype)

    def integers(self, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """From 0 up to `limit`."""
        return torch.randint(limit, shape, generator=self.generator, dtype=dtype)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class Sample:
    """One call of a public function, with every argument by keyword.

    Args:
        condition: how many times the arithmetic's own rounding the inputs magnify, for calls that
            are ill-conditioned whatever the kernel does.
        term_size: how large the terms are, if a result may be a small difference of them.
        result_dtype: of the floating results, if not the dtype under test.
    """

    def __init__(
        self,
        name: str,
        /,
        *,
        condition: Any = 1.0,
        term_size: Any = 0.0,
        result_dtype: Any = None,
        **arguments: Any,
    ) -> None:
        self.name, self.condition, self.result_dtype = name, condition, result_dtype
        self.term_size, self.arguments = term_size, arguments

    def map(self, change: Callable[[Tensor], Any]) -> "Sample":
        changed = copy.copy(self)
        changed.arguments = pytree.tree_map_only(Tensor, change, self.arguments)
        return changed

    def to(self, device: str) -> "Sample":
        """A copy that keeps its tensors' strides, on devices that have strides."""

        def moved(tensor: Tensor) -> Tensor:
            if device == "xla" or tensor.numel() == 0:
                return tensor.detach().to(device, copy=True)
            elements = tensor.untyped_storage().nbytes() // tensor.element_size()
            storage = tensor.detach().as_strided((elements,), (1,), 0).to(device, copy=True)
            view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return view.detach()

        return self.map(moved)


class BadCall(NamedTuple):
    """A call that must raise `error`, with text that `match` finds, and change nothing."""

    sample: Sample
    error: type[Exception]
    match: str


class OnnxNode(NamedTuple):
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = {}


class OnnxGraph(NamedTuple):
    """The same computation for ONNX Runtime. Node outputs that no node reads are its results."""

    nodes: Sequence[OnnxNode]
    inputs: Mapping[str, Tensor]


@dataclass
class Workload:
    """A model-sized call, and how people compute it without xfused."""

    sample: Sample
    peers: Mapping[
        str, Callable[..., Any]
    ]  # take the sample's arguments; the first is compiled too
    onnx: OnnxGraph | None = None
    liger: Callable[..., Any] | None = None
    forward_bytes: int | None = None  # the least traffic, if not every input and output once


@dataclass
class OpCases:
    op: str
    function: Callable[..., Any]
    reference: Callable[..., Any]  # takes the same arguments, with floats in float64
    samples: Callable[[Draw], Iterable[Sample]]  # the first is small and ordinary
    bad_calls: Callable[[Draw], Iterable[BadCall]]
    workloads: Callable[[Draw, int], Iterable[Workload]]  # for a number of tokens
    grad_ops: tuple[str, ...] = ()  # the ops that its backward pass runs
    decomposed_gradients: tuple[str, ...] = ()  # arguments whose gradient no kernel gives
    constants: tuple[str, ...] = ()  # floating arguments that take no gradient
    mutated: tuple[str, ...] = ()  # arguments that a call may write to
    backward_reads: tuple[str, ...] = ()  # for the bench's floor; "result" names the outputs
    multi_step: bool = True  # whether PyTorch needs several kernels for it
    index_errors: Callable[[Draw], Iterable[Sample]] = field(default=lambda draw: ())
