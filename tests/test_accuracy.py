"""On model-sized rows, no op is less accurate than PyTorch, to within the final rounding."""

import pytest
import torch

from xfused.bench.accuracy import largest_errors
from xfused.testing import all_cases


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("op", sorted(all_cases()))
def test_no_worse_than_pytorch(target, op, dtype, backward):
    errors = largest_errors(all_cases()[op], target.device, dtype, 16, backward)
    if errors is None:
        pytest.skip("it has no backward pass")
    assert errors.is_no_worse, errors
