"""Defines the tiles of the plain main loop, which multiplies activations by weights in the activations' dtype."""

from __future__ import annotations

from dataclasses import dataclass, field

from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.target import Target


@dataclass(frozen=True)
class PlainTile(Tile):
    """A tile whose loop computes `activations @ weights`. It converts 8-bit weights, but cannot read packed ones."""

    loop: str = field(default="plain", init=False)

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        if form := spec.format:
            if form.storage.is_packed or form.quantizes_tokens:
                return False
            if form.storage.needs_whole_blocks and (self.block_k != BLOCK or self.block_n > BLOCK):
                return False
        return self.block_m <= 128 and super().is_legal(spec, matmul, target)


@dataclass(frozen=True)
class PlainUnrolledTile(PlainTile):
    """A plain tile that loads two blocks at a time, for weights whose groups of scales keep a block from growing."""

    loop: str = field(default="plain_unrolled", init=False)
    unroll = 2

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        has_groups = bool(spec.format and spec.format.storage.needs_whole_blocks) and not matmul.low_rank
        return has_groups and matmul.size_k % (2 * BLOCK) == 0 and super().is_legal(spec, matmul, target)
