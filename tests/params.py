"""Test parameters, from the registry and each op's cases."""

import dataclasses
import functools
from contextlib import contextmanager, nullcontext

import pytest
import torch

import xfused
from tests.targets import kernels_restored
from xfused import registry
from xfused.dtypes import dtype_name
from xfused.testing import all_cases
from xfused.testing.case import Draw


@functools.cache
def _drawn(op, dtype, kind):
    return list(getattr(all_cases()[op], kind)(Draw(dtype)))


def each_sample(dtypes=None, *, kind="samples", limit=None, where=lambda cases, sample: True):
    """Parametrizes `cases`, `dtype` and `sample`. Samples are shared: use `sample.to(device)`."""
    parameters = [
        pytest.param(
            cases,
            dtype,
            sample,
            id=f"{op}-{dtype_name(dtype)}-{getattr(sample, 'sample', sample).name}",
        )
        for op, cases in all_cases().items()
        for dtype in registry.ops[op].dtypes
        if dtypes is None or dtype in dtypes
        for sample in [each for each in _drawn(op, dtype, kind) if where(cases, each)][:limit]
    ]
    return pytest.mark.parametrize(("cases", "dtype", "sample"), parameters)


def first_sample(dtypes=(torch.float32,), **options):
    return each_sample(dtypes, limit=1, **options)


def kernel_forced(op, device, dtype):
    """strict(), unless the matrix itself says that the op has only its decomposition here."""
    has_kernel = registry.select(op, device, dtype).kernel is not None
    return xfused.strict() if has_kernel else nullcontext()


@contextmanager
def native_when_watched():
    """Lets a dispatch mode see our kernels where it would otherwise get PyTorch's."""
    with kernels_restored():
        for key, kernel in registry.kernels.items():
            if kernel.when_watched:
                registry.kernels[key] = dataclasses.replace(kernel, when_watched=None)
        yield
