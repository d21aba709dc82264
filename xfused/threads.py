"""How many threads the CPU kernels may use."""

import os

import torch

# Taken at import, which may be long before the CPU backend loads.
_FIRST_PROCESS = os.getpid()


def usable() -> int:
    """PyTorch's count, but one after a fork: OpenMP's threads are gone, and it would hang."""
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1
