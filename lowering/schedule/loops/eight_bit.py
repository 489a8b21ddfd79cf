"""Defines the tiles of the main loops that multiply 8-bit activations by 8-bit weights, and scale each product."""

from __future__ import annotations

from dataclasses import dataclass, field

from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.schedule.loops.tile import SCALE_BYTES, SweepTile, Tile
from moe_compiler.lowering.schedule.target import Target

_EPILOGUE_BYTES = 33_000  # through which two warpgroups change their results' layout, and the barriers


def _has_8_bit_operands(spec: Experts) -> bool:
    """Tell whether the matmuls' activations and their weights are both in 8 bits."""
    return bool(spec.format and spec.format.quantizes_tokens and not spec.format.storage.is_packed)


@dataclass(frozen=True)
class In8Bits(Tile):
    """The base of the tiles whose operands are both in 8 bits. Their activations have a scale for each group."""

    reads_8_bits = True

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        if not _has_8_bit_operands(spec):
            return False
        # An iteration takes one block of scales, and the first matmul's columns are one group of the second's.
        if self.block_k != BLOCK or self.block_n > BLOCK:
            return False
        if matmul.is_first and (self.block_n, self.epilogue_subtiles) != (BLOCK, 1):
            return False
        return self.block_m <= 128 and super().is_legal(spec, matmul, target)

    def _conversion_bytes(self, spec: Experts, matmul: Matmul) -> int:
        return SCALE_BYTES


@dataclass(frozen=True)
class EightBitTile(In8Bits):
    """A tile whose loop multiplies, and then scales the product."""

    loop: str = field(default="8_bit", init=False)

    def settled(self) -> Tile:
        # Triton cannot carry a running product into the next iteration of a loop that it merges with that over tiles.
        can_scale_late = self.tma_weights and self.block_m == 128 and not self.programs
        return self.with_loop(EightBitLateTile if can_scale_late else EightBitTile)


@dataclass(frozen=True)
class EightBitLateTile(EightBitTile):
    """A tile whose loop issues the next loads while a product runs. `settled` picks it wherever it is possible."""

    loop: str = field(default="8_bit_late", init=False)


@dataclass(frozen=True)
class EightBitHalvesTile(In8Bits):
    """A tile of a second matmul whose two halves along M are multiplied in turn, by half as many warps."""

    loop: str = field(default="8_bit_halves", init=False)

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        is_whole = (self.block_m, self.tail_rows, self.epilogue_subtiles) == (128, 0, 1)
        return is_whole and not matmul.is_first and super().is_legal(spec, matmul, target)


@dataclass(frozen=True)
class EightBitSweepTile(SweepTile, In8Bits):
    """A tile that keeps its 8-bit rows for many columns."""

    loop: str = field(default="8_bit_sweep", init=False)


@dataclass(frozen=True)
class EightBitSpecializedTile(In8Bits):
    """A tile for which one warpgroup loads and two multiply. `warps` counts those of one.

    The two have room for 256 columns: gate and up, or two subtiles of a second matmul.
    """

    loop: str = field(default="8_bit_specialized", init=False)

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        subtiles = 1 if matmul.is_first else self.epilogue_subtiles
        sizes = self.block_m, self.block_n, self.block_k, self.warps, self.tail_rows
        return (
            target.specializes_warps
            and _has_8_bit_operands(spec)
            and sizes == (128, subtiles * BLOCK, BLOCK, 4, 0)
            and self.programs in (0, target.multiprocessors)
            and subtiles == self.epilogue_subtiles
            and (self.tma_weights, self.tma_rows, self.tma_store) == (True, False, False)
        )

    def tma_can_read(self, spec: Experts, matmul: Matmul) -> bool:
        # The tensor cores take the blocks as they are loaded, and take 8-bit ones only with K contiguous.
        is_stacked = not any(spec.operands[each.view.operand].per_expert for each in matmul.panels)
        return is_stacked and all(each.k_is_contiguous for each in matmul.panels) and super().tma_can_read(spec, matmul)

    def shared_memory(self, spec: Experts, matmul: Matmul) -> int:
        stage = (self.block_m + self.block_n * len(matmul.results)) * self.block_k + 4 * self.block_m
        return self.stages * stage + _EPILOGUE_BYTES
