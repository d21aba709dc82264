"""Quick and seeded by default. XFUSED_FUZZ_CASES=N draws N new cases per op, device and test."""

import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.calls import CALLS
from tests.fuzz.picker import Picker
from xfused import registry
from xfused.testing import all_cases

LONG_CASES = int(os.environ.get("XFUSED_FUZZ_CASES", "0"))

each_op = pytest.mark.parametrize("op", sorted(all_cases()))


def fuzzed(test):
    configure = settings(
        max_examples=LONG_CASES or 20,
        derandomize=not LONG_CASES,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return configure(given(data=st.data())(test))


def pick_call(op, data):
    """A picker for one of the op's dtypes, and a valid call's arguments."""
    dtypes = [dtype for dtype in registry.ops[op].dtypes if not dtype.is_complex]
    pick = Picker(data, data.draw(st.sampled_from(dtypes)))
    return pick, CALLS[op](pick)
