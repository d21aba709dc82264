"""Clocks. Every time is a median, in microseconds per call."""

import itertools
import statistics
import time
import warnings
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


def can_be_captured(thunk: Thunk) -> bool:
    """A CUDA graph cannot hold a call that waits for the device."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the debug mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            thunk()
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return True


def graph_replay_times(contenders: Mapping[str, Thunk], calls: int) -> dict[str, float]:
    """CUDA kernel time, without the host's share."""
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, thunk in contenders.items():
            torch.cuda.synchronize()
            graphs[name].capture_begin()  # torch.cuda.graph would also collect garbage each time
            for _ in range(calls):
                thunk()
            graphs[name].capture_end()
    times = race({name: graph.replay for name, graph in graphs.items()}, "cuda")
    return {name: time / calls for name, time in times.items()}
