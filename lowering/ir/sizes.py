"""Arithmetic on sizes, strides and offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy


class Size(int):
    """An integer with a name, which generated kernels use for it. Arithmetic on it gives plain integers.

    An f-string shows it as `<NAME=value>`, which `Source` prints as a constant in a kernel, and as digits elsewhere.
    """

    name: str

    def __new__(cls, value: int, name: str = "size") -> Size:
        size = super().__new__(cls, value)
        size.name = name.upper()
        return size

    def __format__(self, style: str) -> str:
        return int.__format__(self, style) if style else f"<{self.name}={int(self)}>"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Return the least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of storage a strided tensor stretches over."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether two entries of a strided tensor might share an address, as in an expanded tensor."""
    reach = 0
    for stride, size in sorted([(stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1]):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Tell whether a strided tensor is contiguous in some order of its axes, with no gaps and no overlap."""
    axes = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    return all(stride == math.prod(size for _, size in axes[:index]) for index, (stride, _) in enumerate(axes))


def overhangs(extent: int | sympy.Expr, block: int) -> bool:
    """Tell whether the last block of an axis may reach past its extent, so that a kernel needs a mask.

    The answer is False only if sympy shows that the extent is a multiple of the block.
    """
    return sympy.Mod(extent, block) != 0


def needs_int64(largest_offset: int | sympy.Expr) -> bool:
    """Tell whether an offset may overflow int32. The answer is False only if sympy shows that it cannot."""
    return sympy.Lt(largest_offset, 2**31) is not sympy.true
