"""Ways to lay out the same values in memory. Gaps hold a pattern that must survive the call."""

import torch

GAP = 77


def placed(tensor, strides, offset):
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    memory = torch.full((offset + max(extent, 0) + 64,), GAP, device=tensor.device).to(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor).detach()


def _strides(shape, step=1, padding=0):
    strides = []
    for size in reversed(shape):
        strides.insert(0, step)
        step = step * max(size, 1) + padding
    return strides


def reversed_dims(tensor):
    return placed(tensor, _strides(tensor.shape[::-1])[::-1], 0)


def misaligned(tensor):
    return placed(tensor, _strides(tensor.shape), 1)


def odd_padding(tensor):
    return placed(tensor, _strides(tensor.shape, padding=3), 0)


def aligned_padding(tensor):
    return placed(tensor, _strides(tensor.shape, padding=16), 32)


def every_other(tensor):
    return placed(tensor, _strides(tensor.shape, step=2), 2)


LAYOUTS = [reversed_dims, misaligned, odd_padding, aligned_padding, every_other]


def gaps_are_intact(tensor):
    """Call it last: it overwrites the tensor."""
    tensor.copy_(torch.tensor(GAP).to(tensor.dtype))
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return bool((memory.cpu().double() == torch.tensor(GAP).to(tensor.dtype).double()).all())
