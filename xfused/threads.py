"""How many threads the CPU kernels may use."""

import os

import torch

_forks: list[None] = []

# Registered at import, which may be long before the CPU backend loads.
os.register_at_fork(after_in_child=lambda: _forks.append(None))


def usable() -> int:
    """PyTorch's count, but one after a fork: OpenMP's threads are gone, and it would hang."""
    return 1 if _forks else torch.get_num_threads()
