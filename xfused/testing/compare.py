"""The one tolerance that every result is held to."""

import torch
from torch import Tensor

# Of the working precision, at the size of the largest value.
ARITHMETIC_EPSILONS = 4


def allowed_error(
    expected: Tensor, dtype: torch.dtype, working: torch.dtype, condition: float, term_size: float
) -> Tensor:
    """One rounding to `dtype`, plus a few of `working` for the arithmetic before it."""
    size = expected.abs().nan_to_num(0, 0, 0)
    stored = torch.finfo(dtype)
    rounding = stored.eps / 2 * size.clamp(min=stored.smallest_normal)
    largest = size.max().clamp(min=term_size)
    return rounding + ARITHMETIC_EPSILONS * condition * torch.finfo(working).eps * largest


def assert_close(
    what: str,
    actual: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    condition: float = 1.0,
    term_size: float = 0.0,
) -> None:
    """`expected` comes from a float64 reference; `dtype` is the dtype under test."""
    actual, expected = actual.detach().cpu(), expected.detach()
    if actual.shape != expected.shape:
        raise AssertionError(f"{what}: shape {list(actual.shape)}, not {list(expected.shape)}")
    if actual.numel() == 0:
        return
    if actual.is_floating_point():
        working = torch.float64 if actual.dtype == dtype == torch.float64 else torch.float32
        wide = actual.double()
        error = (wide - expected).abs()
        right = error <= allowed_error(expected, actual.dtype, working, condition, term_size)
        if not right.all():
            rounded = expected.to(actual.dtype).double()  # may overflow to infinity
            right |= (wide == rounded) | (wide.isnan() & expected.isnan())
    else:
        right = actual == expected
    if not right.all():
        first = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: {int((~right).sum())} of {right.numel()} elements are wrong; at "
            f"{list(first)} got {actual[first].item()!r}, expected {expected[first].item()!r}"
        )


def same_bits(a: Tensor, b: Tensor) -> bool:
    def raw(tensor: Tensor) -> Tensor:
        flat = tensor.detach().cpu().reshape(-1)
        return flat.new_empty(flat.shape).copy_(flat).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(raw(a), raw(b))
