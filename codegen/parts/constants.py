"""Name the block sizes in generated kernels, so that they read `BLOCK_N` and not `128`.

A block's own sizes, such as `HIDDEN`, hold for a whole file and are `Size`s. Block sizes differ from kernel to kernel,
so each Triton function defines those that it uses in its first lines.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.tiles import Strip

Blocks = TypeVar("Blocks", Tile, Strip)


class Constant(int):
    """An integer that a Triton function defines as a `tl.constexpr`. Arithmetic on it gives plain integers.

    An f-string shows it as `<NAME:value>`, which `Source` prints as the name in a kernel, and as digits elsewhere.
    """

    text: str

    def __new__(cls, value: int, name: str = "CONSTANT") -> Constant:
        constant = super().__new__(cls, value)
        constant.text = f"<{name}:{int(value)}>"
        return constant

    def __format__(self, style: str) -> str:
        return int.__format__(self, style) if style else self.text


def multiple(count: int, size: int) -> int:
    """Return `count * size`, which prints as that product. It has no brackets, so never divide by it."""
    if count == 1:
        return size
    product = Constant(count * size)
    product.text = f"{count} * {size}"
    return product


def with_constants(tile: Blocks) -> Blocks:
    """Return an equal tile or strip, whose block sizes print as `BLOCK_M`, `BLOCK_N` and `BLOCK_K`."""
    sizes = [name for name in ("block_m", "block_n", "block_k") if hasattr(tile, name)]
    return replace(tile, **{name: Constant(getattr(tile, name), name.upper()) for name in sizes})  # type: ignore[arg-type]
