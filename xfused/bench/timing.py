"""Clocks. Every time is a median, in microseconds per call."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Thunk = Callable[[], Any]

ROUNDS = 9
BATCH_SECONDS = 0.003


def _finish(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def as_step(thunk: Thunk, device: str) -> Thunk:
    """On XLA a call only records work; this runs it too, while the result is still held."""
    if device != "xla":
        return thunk
    import torch_xla
    from torch_xla.core import xla_model

    def step() -> Any:
        result = thunk()
        torch_xla.sync(wait=True)
        xla_model.wait_device_ops()
        return result

    return step


def _seconds_per_call(thunk: Thunk, calls: int, device: str) -> float:
    _finish(device)
    start = time.perf_counter()
    for _ in itertools.repeat(None, calls):
        thunk()
    _finish(device)
    return (time.perf_counter() - start) / calls


def race(contenders: Mapping[str, Thunk], device: str) -> dict[str, float]:
    """The contenders take turns, so that a change in the machine's load hits all alike."""
    calls = {}
    for name, thunk in contenders.items():
        warm = min(_seconds_per_call(thunk, 1, device) for _ in range(3))
        calls[name] = max(1, round(BATCH_SECONDS / warm))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, thunk in contenders.items():
            times[name].append(_seconds_per_call(thunk, calls[name], device))
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def in_rotation(thunks: Sequence[Thunk]) -> Thunk:
    if len(thunks) == 1:
        return thunks[0]
    turns = itertools.cycle(thunks)
    return lambda: next(turns)()


def graph_replay_time(thunk: Thunk, calls: int = 16) -> float:
    """CUDA kernel time, without the host's share."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            thunk()
    return race({"replay": graph.replay}, "cuda")["replay"] / calls
