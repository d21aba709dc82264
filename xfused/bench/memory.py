"""Peak memory."""

import itertools
import os
from collections.abc import Callable

import torch

import xfused
from xfused.bench.timing import Thunk


def peak_bytes(prepare: Callable[[], Thunk], device: str) -> int:
    """The most that the thunk adds to the tensor memory held, blocks that xfused keeps included."""
    if device == "cuda":
        thunk = prepare()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        thunk()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    xfused.empty_cache()
    # The profiler sees a block freed only if it saw it allocated, so it watches `prepare` too.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        thunk = prepare()
        xfused.empty_cache()
        with torch.profiler.record_function("measured"):
            thunk()
        del thunk
        xfused.empty_cache()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    measured = itertools.dropwhile(lambda event: event.name() != "measured", events)
    changes = (event.nbytes() for event in measured if event.name() == "[memory]")
    peak: int = max(itertools.accumulate(changes, initial=0))
    return peak
