"""The CPU block cache never hands out memory that anything can still see."""

import pytest
import torch

import xfused
from xfused.backends.cpu.memory import LARGE_BYTES, BlockCache, block_cache

ROW = torch.arange(1024.0)[None]
ROWS = LARGE_BYTES // ROW.nbytes


def large(value):
    return xfused.gather_rows(torch.full_like(ROW, value), torch.zeros(ROWS, dtype=torch.int64))


@pytest.fixture(autouse=True)
def empty():
    xfused.empty_cache()


def test_a_dropped_output_is_reused():
    large(1)
    large(2)
    assert len(block_cache().blocks) == 1
    xfused.empty_cache()
    assert block_cache().blocks == []


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda x: x, torch.as_tensor),
        (lambda x: x[5:].detach(), torch.as_tensor),
        (lambda x: x.numpy(), torch.as_tensor),
        (lambda x: x.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
        (torch.to_dlpack, torch.from_dlpack),
        (torch._lazy_clone, torch.as_tensor),
        (lambda x: x * torch.ones((), requires_grad=True), lambda y: y.grad_fn._saved_self),
    ],
    ids=["tensor", "view", "numpy", "storage", "dlpack", "copy-on-write", "saved by autograd"],
)
def test_a_held_output_is_left_alone(hold, read):
    held = hold(large(1))
    assert large(2).eq(2).all()
    assert read(held).eq(1).all()


def test_storage_that_its_user_changed_is_not_reused():
    large(1).share_memory_()
    assert not large(2).is_shared()
    large(3).untyped_storage().resize_(0)
    assert large(4).eq(4).all()
    large(5).numpy()
    assert large(6).resize_(2 * ROWS, 1024)[0, 0] == 6


def test_the_limit_holds():
    cache = BlockCache(limit=1000)
    for count in (100, 120, 140, 300):
        assert cache.empty(4 * count, (count,), (1,), torch.float32).shape == (count,)
        assert sum(block.size for block in cache.blocks) <= 1000
