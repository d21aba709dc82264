"""Allocates outputs on CPU.

malloc gives a large block back to the system when it is freed, so the next call pays a page fault
for every 4 KB: several times what the kernel itself costs. Large outputs therefore ask for huge
pages, and a bounded set of blocks is kept for reuse, much as PyTorch does on CUDA.
"""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

LARGE_BYTES = 4 << 20
DEFAULT_LIMIT_MB = 512

# What Inductor's generated code calls: it takes half the time of torch.empty_strided.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class _Block(NamedTuple):
    storage: UntypedStorage
    address: int
    size: int

    def holders(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_intact(self) -> bool:
        """False once its user has resized it or moved it to shared memory."""
        extent = self.storage.data_ptr(), self.storage.nbytes()
        return extent == (self.address, self.size) and not self.storage.is_shared()


def _new_block(size: int) -> _Block:
    from xfused._binding import advise_huge_pages

    storage = UntypedStorage(size, device="cpu")
    advise_huge_pages(storage.data_ptr(), size)
    return _Block(storage, storage.data_ptr(), size)


class BlockCache:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.blocks: list[_Block] = []  # least recently used first
        self.lock = threading.Lock()
        self.unheld = _new_block(1).holders()

    def empty(
        self, size: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        # Never waits: the lock may have been held at a fork, by a thread that no longer exists.
        locked = self.lock.acquire(blocking=False)
        try:
            block = self._take(size) if locked else _new_block(size)
            return _empty_strided((0,), (1,), dtype).set_(block.storage, 0, shape, strides)
        finally:
            if locked:
                self.lock.release()

    def _take(self, size: int) -> _Block:
        if size > self.limit:
            return _new_block(size)
        block = self._pop_idle(size)
        while sum(kept.size for kept in self.blocks) + size > self.limit:
            del self.blocks[0]
        self.blocks.append(block or _new_block(size))
        return self.blocks[-1]

    def _pop_idle(self, size: int) -> _Block | None:
        for position in reversed(range(len(self.blocks))):
            block = self.blocks[position]
            if block.size == size and block.holders() == self.unheld:
                del self.blocks[position]
                # NumPy's view of an earlier output leaves its storage unresizable for good.
                return block if block.is_intact() and block.storage.resizable() else None
        return None

    def clear(self) -> None:
        with self.lock:
            self.blocks.clear()


@functools.cache
def block_cache() -> BlockCache:
    text = os.environ.get("XFUSED_CPU_CACHE_MB", "").strip() or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ValueError(f"expected XFUSED_CPU_CACHE_MB to be a whole number, got {text!r}")
    return BlockCache(int(text) << 20)


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """For a dense tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE_BYTES:
        return functools.partial(_empty_strided, shape, strides, dtype)
    return functools.partial(block_cache().empty, size, shape, strides, dtype)
