"""Peak memory."""

import itertools

import torch

import xfused
from xfused.bench.timing import Thunk


def peak_bytes(thunk: Thunk, device: str) -> int:
    """The most tensor memory that the call holds at once, the blocks that xfused keeps included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        thunk()
        return torch.cuda.max_memory_allocated() - before
    xfused.empty_cache()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        thunk()
        xfused.empty_cache()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak: int = max(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return peak
