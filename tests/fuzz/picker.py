"""Random choices, made through hypothesis so that a failure shrinks."""

import math

import torch
from hypothesis import strategies as st

from tests.layouts import placed
from xfused.dtypes import FLOATS
from xfused.testing.case import Draw

# Around the vector, pack, warp and block sizes.
WIDTHS = (
    1,
    2,
    3,
    7,
    8,
    15,
    16,
    17,
    31,
    32,
    33,
    40,
    64,
    80,
    96,
    128,
    129,
    255,
    256,
    520,
    1031,
    2056,
)
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0)


class Picker:
    def __init__(self, data, dtype):
        self.data, self.cache_dtype = data, dtype
        self.dtype = torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype  # only caches are
        self.draw = Draw(self.dtype, self.integer(0, 2**16))

    def integer(self, low, high):
        return self.data.draw(st.integers(low, high))

    def one_of(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.data.draw(st.booleans())

    def rarely(self):
        return self.integer(0, 5) == 5

    def maybe(self, value):
        return value if self.flag() else None

    def order(self, count):
        return self.data.draw(st.permutations(range(count)))

    def size(self):
        return self.one_of(2, 1, 3, 4, 5, 9, 3, 2, 1, 0)

    def sizes(self, least=0, most=3):
        return [self.size() for _ in range(self.integer(least, most))]

    def width(self, most=WIDTHS[-1]):
        return self.one_of(*[width for width in WIDTHS if width <= most])

    def indices(self, limit, *shape):
        return self.draw.integers(limit, *shape, dtype=self.one_of(torch.int64, torch.int32))

    def weight(self, *shape):
        """Usually in the dtype under test."""
        return self.draw(*shape, dtype=self.one_of(*FLOATS) if self.rarely() else None)

    def layout(self, tensor, may_expand=False):
        """The tensor with any order of dimensions, step, padding and offset."""
        if not self.flag():
            return tensor.clone()
        if may_expand and tensor.ndim and tensor.numel() and self.rarely():
            return tensor.narrow(self.integer(0, tensor.ndim - 1), 0, 1).clone().expand_as(tensor)
        order = self.order(tensor.ndim) if self.flag() else range(tensor.ndim)[::-1]
        strides, step, padding = [0] * tensor.ndim, self.one_of(1, 1, 2), self.one_of(0, 1, 8, 16)
        for dim in order:
            strides[dim] = step
            step = step * max(tensor.shape[dim], 1) + padding
        return placed(tensor, strides, self.one_of(0, 1, 3, 8, 32))

    def with_special_values(self, tensor):
        if not tensor.is_floating_point() or tensor.numel() == 0:
            return tensor
        values = tensor.flatten().clone()
        for _ in range(self.integer(1, 3)):
            values[self.integer(0, len(values) - 1)] = self.one_of(*SPECIAL_VALUES)
        return values.view(tensor.shape)
