"""Makes native plans allocate poisoned outputs, between guard bytes."""

from contextlib import contextmanager
from unittest import mock

import torch

from xfused import registry
from xfused.backends.cpu import CpuLibrary
from xfused.backends.native.library import Library

GUARD_BYTES = 256
POISON = 0xFF  # a NaN in every float


@contextmanager
def guarded_outputs():
    blocks = []

    def allocator(self, like, device):
        def allocate():
            block = torch.full(
                (like.nbytes + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device
            )
            blocks.append(block)
            placement = GUARD_BYTES // like.itemsize, like.shape, like.stride()
            return torch.empty(0, dtype=like.dtype, device=device).set_(
                block.untyped_storage(), *placement
            )

        return allocate

    registry.forget_routes()
    try:
        with (
            mock.patch.object(Library, "allocator", allocator),
            mock.patch.object(CpuLibrary, "allocator", allocator),
        ):
            yield
    finally:
        registry.forget_routes()
    for block in blocks:
        guards = torch.cat([block[:GUARD_BYTES], block[-GUARD_BYTES:]])
        assert guards.eq(POISON).all(), "a kernel wrote outside its output"
