"""Defines a tile class for each main loop (the loop along K) of a grouped matmul. docs/kernels.md lists the loops."""

from __future__ import annotations

from moe_compiler.lowering.schedule.loops.dequantize import (
    DequantizeAheadTile,
    DequantizeSweepTile,
    DequantizeTile,
    DequantizeToFp8Tile,
)
from moe_compiler.lowering.schedule.loops.eight_bit import (
    EightBitHalvesTile,
    EightBitLateTile,
    EightBitSpecializedTile,
    EightBitSweepTile,
    EightBitTile,
)
from moe_compiler.lowering.schedule.loops.plain import PlainTile, PlainUnrolledTile
from moe_compiler.lowering.schedule.loops.tile import Tile

_CLASSES: tuple[type[Tile], ...] = (
    *(PlainTile, PlainUnrolledTile),
    *(DequantizeTile, DequantizeAheadTile, DequantizeSweepTile, DequantizeToFp8Tile),
    *(EightBitTile, EightBitLateTile, EightBitHalvesTile, EightBitSweepTile, EightBitSpecializedTile),
)
TILES: dict[str, type[Tile]] = {
    vars(each)["loop"]: each for each in _CLASSES
}  # by the loop's name, which tuning results store
