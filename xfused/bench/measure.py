"""Measures one cell: an op, dtype, shape and direction."""

import functools
import importlib.util
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xfused import registry
from xfused.bench.memory import peak_bytes
from xfused.bench.onnx_peer import onnx_runtime_time
from xfused.bench.timing import (
    Thunk,
    as_step,
    can_be_captured,
    graph_replay_times,
    in_rotation,
    race,
)
from xfused.dtypes import dtype_name
from xfused.integrations.arrays import as_array
from xfused.testing.case import OpCases, Sample, Workload, tensors_in
from xfused.testing.verify import check_values, differentiable_inputs, forward_for_backward

PEERS = ("eager", "compile", "onnx", "liger")
INTERFACES = ("eager", "compile", "numpy")
OURS, FLOOR = "xfused", "copy"
TARGET_SPEED_UP, TARGET_OVER_FLOOR = 2.0, 1.25
CUDA_SMALL_TOKENS, CUDA_SHARE_OF_FLOOR = 256, 0.9
ROTATED_BYTES, MAX_COPIES = 256 << 20, 16  # on CUDA, so that L2 is not what is measured


@dataclass
class Measurement:
    op: str
    workload: str
    device: str
    dtype: str
    tokens: int
    direction: str
    interface: str
    kernel: str
    multi_step: bool
    bytes: int
    microseconds: dict[str, float]
    kernel_microseconds: dict[str, float] = field(default_factory=dict)  # under CUDA graph replay
    peak_bytes: dict[str, int] = field(default_factory=dict)  # ours, and the first eager peer's

    @property
    def fastest_peer(self) -> str:
        peers = [name for name in self.microseconds if name not in (OURS, FLOOR)]
        return min(peers, key=self.microseconds.__getitem__)

    @property
    def speed_up(self) -> float:
        return self.microseconds[self.fastest_peer] / self.microseconds[OURS]

    @property
    def over_floor(self) -> float:
        return self.microseconds[OURS] / self.microseconds[FLOOR]

    @property
    def has_target(self) -> bool:
        """PyTorch's kernels, and one token of a one-kernel op, answer only for call overhead."""
        return self.kernel != "torch" and (self.multi_step or self.tokens > 1)

    @property
    def meets_target(self) -> bool:
        if self.device == "xla":
            return self.speed_up >= 1
        if self.device == "cuda" and self.tokens <= CUDA_SMALL_TOKENS:
            return self.speed_up >= TARGET_SPEED_UP
        if self.device == "cuda":  # by the kernels' times, which a slow host would hide
            times = self.kernel_microseconds or self.microseconds
            fastest = min(time for name, time in times.items() if name != FLOOR)
            return times[OURS] == fastest and times[FLOOR] >= CUDA_SHARE_OF_FLOOR * times[OURS]
        return self.speed_up >= TARGET_SPEED_UP or self.over_floor <= TARGET_OVER_FLOOR


def _contenders(
    cases: OpCases, workload: Workload, device: str, peers: Collection[str], interface: str
) -> dict[str, Callable[..., Any]]:
    functions = {OURS: cases.function, **workload.peers}
    if interface == "compile" or "compile" in peers:
        torch.compiler.reset()
    if interface == "compile":
        backend = "openxla" if device == "xla" else "inductor"
        functions[OURS] = torch.compile(cases.function, dynamic=False, backend=backend)
    if "compile" in peers and device != "xla":
        functions["torch.compile"] = torch.compile(
            next(iter(workload.peers.values())), dynamic=False
        )
    if (
        "liger" in peers
        and device == "cuda"
        and workload.liger
        and importlib.util.find_spec("liger_kernel")
    ):
        functions["Liger-Kernel"] = workload.liger
    return functions


def _check_peer(name: str, result: Any, ours: Any) -> None:
    """Only that it computes the same thing: peers round more often than we do."""
    for theirs, mine in zip(tensors_in(result), tensors_in(ours), strict=False):
        wide = mine.cpu().float()
        if not (theirs.cpu().float() - wide).norm() <= 0.05 * wide.norm():
            raise AssertionError(f"the peer {name} computes something else")


def _thunk(function: Callable[..., Any], sample: Sample, names: list[str]) -> Thunk:
    if not names:
        return functools.partial(function, **sample.arguments)
    results, leaves = forward_for_backward(function, sample, names)
    live = [position for position, result in enumerate(results) if result.requires_grad]
    incoming = [torch.randn_like(results[position]) for position in live]
    arguments = sample.arguments | dict(zip(names, leaves, strict=True))

    def forward_and_backward() -> Any:
        result = function(**arguments)
        outputs = (
            [result] if isinstance(result, Tensor) else [result[position] for position in live]
        )
        return result, torch.autograd.grad(outputs, leaves, incoming)

    return forward_and_backward


def _least_bytes(cases: OpCases, workload: Workload, result: Any, names: list[str]) -> int:
    """Each input read once, and each output written once, in each direction."""
    tensors = {**workload.sample.arguments, "result": result}

    def size(*keys: str) -> int:
        return sum(tensor.nbytes for key in keys for tensor in tensors_in(tensors.get(key)))

    forward = workload.forward_bytes or size(*tensors)
    return forward + (size("result", *names, *cases.backward_reads) if names else 0)


def _copy_thunk(total_bytes: int, device: str) -> Thunk:
    source = torch.rand(max(total_bytes // 8, 1)).to(device)
    if device == "xla":  # it has no buffers to copy into, and would drop a plain copy
        return source.neg
    if device == "cuda":  # its memcpy is several times slower at some sizes; a kernel never is
        return functools.partial(torch.neg, source, out=torch.zeros_like(source))
    return functools.partial(torch.zeros_like(source).copy_, source)


def measure(
    cases: OpCases,
    workload: Workload,
    device: str,
    dtype: torch.dtype,
    tokens: int,
    direction: str,
    peers: Collection[str] = PEERS,
    interface: str = "eager",
) -> Measurement | None:
    """None for the backward pass of a call that has none."""
    backward = direction == "backward"
    names = (
        differentiable_inputs(cases, workload.sample, cases.decomposed_gradients)
        if backward
        else []
    )
    if backward and (not names or interface == "numpy"):
        return None
    functions = _contenders(cases, workload, device, peers, interface)
    ours = check_values(cases, workload.sample.to(device), dtype, functions[OURS])
    total_bytes = _least_bytes(cases, workload, ours, names)
    for name, function in functions.items():
        if name != OURS and not backward:
            _check_peer(name, function(**workload.sample.to(device).arguments), ours)
    del ours

    copies = min(ROTATED_BYTES // total_bytes + 1, MAX_COPIES) if device == "cuda" else 1
    samples = [workload.sample.to(device) for _ in range(copies)]
    thunks = {
        name: in_rotation([_thunk(function, sample, names) for sample in samples])
        for name, function in functions.items()
    }
    if interface == "numpy":
        thunks[OURS] = _thunk(cases.function, samples[0].map(as_array), names)
    thunks[FLOOR] = in_rotation([_copy_thunk(total_bytes, device) for _ in samples])
    times = race({name: as_step(thunk, device) for name, thunk in thunks.items()}, device)
    graph = workload.onnx if "onnx" in peers and device == "cpu" and not backward else None
    if graph and (microseconds := onnx_runtime_time(graph)) is not None:
        times["ONNX Runtime"] = microseconds
    kernel = registry.select(cases.op, device, dtype).kind
    cell = (cases.op, workload.sample.name, device, dtype_name(dtype), tokens, direction)
    measurement = Measurement(*cell, interface, kernel, cases.multi_step, total_bytes, times)
    if device != "xla":
        measured = (OURS, next(iter(workload.peers)))
        measurement.peak_bytes = {
            name: peak_bytes(functools.partial(thunks.__getitem__, name), device)
            for name in measured
        }
    if device == "cuda" and can_be_captured(thunks[OURS]):
        capturable = {name: thunk for name, thunk in thunks.items() if can_be_captured(thunk)}
        measurement.kernel_microseconds = graph_replay_times(capturable, max(copies, 4))
    return measurement
