"""Defines `Tile`, the block sizes and options that all main loops have, and `SweepTile`, which two of them share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import in_whole_groups
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.schedule.target import TMA_ALIGNMENT, Target

SCALE_BYTES = 8192  # the shared memory that a loop's scales are taken to need
_BARRIER_BYTES = 1024
_MAX_ACCUMULATOR = 128  # fp32 values for each thread


def fits_registers(values: int, warps: int) -> bool:
    """Tell whether a program's warps have room for so many fp32 accumulators."""
    return values <= 32 * warps * _MAX_ACCUMULATOR


@dataclass(frozen=True)
class Tile(ABC):
    """Describes one Triton program's share of a grouped matmul. Each subclass stands for one main loop.

    `block_n` counts output columns, so a gated tile reads twice as many columns of weights. Methods that take a spec
    expect that of the weights as the matmul reads them: see `choose.as_read`.
    """

    loop: str = field(init=False)  # the loop's name, which each subclass sets
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tail_rows: int = 0  # if set, the height of the shortest tile, for an expert's leftover rows
    programs: int = 0  # the number of persistent programs that loop over the tiles; 0 is a program for each tile
    tma_weights: bool = False
    tma_rows: bool = False  # TMA loads the activations. The first matmul then reads a sorted copy of the tokens
    tma_store: bool = False
    group: int = 8  # the most row tiles of an expert that run together, to share its weights in L2
    epilogue_subtiles: int = 1  # the epilogue is split along N into this many parts, to save shared memory

    swap_ab: ClassVar[bool] = False  # the weights are the left operand, which Hopper can take from registers
    reads_8_bits: ClassVar[bool] = False  # the activations are quantised too
    unroll: ClassVar[int] = 1  # the number of blocks along K in one pipeline stage

    @property
    def tails(self) -> list[int]:
        """The heights of the shorter tiles that take an expert's leftover rows, in ascending order."""
        if not self.tail_rows:
            return []
        return sorted({self.tail_rows, self.block_m // 2}) if self.block_m > 128 else [self.tail_rows]

    @property
    def span(self) -> int:
        """The number of output columns that one program computes."""
        return self.block_n

    def with_loop(self, loop: type[Tile], **changes: Any) -> Tile:
        """Return a tile of another main loop, with the same sizes and options except for `changes`."""
        return loop(**{each.name: getattr(self, each.name) for each in fields(Tile) if each.init} | changes)

    def settled(self) -> Tile:
        """Return this tile, or an equal tile of a related main loop if its sizes and options call for that loop."""
        return self

    @abstractmethod
    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        """Tell whether the loop can compute a matmul with this tile on a GPU, leaving shared memory aside."""
        return (
            self.tail_rows < self.block_m
            and fits_registers(self.block_m * self.block_n * len(matmul.results), self.warps)
            and self.block_n >= 16 * self.epilogue_subtiles
        )

    def tma_can_read(self, spec: Experts, matmul: Matmul) -> bool:
        """Tell whether the layout and dtype of a matmul's weights allow this loop to load them by TMA."""
        for panel in matmul.panels:
            view, operand = panel.view, spec.operands[panel.view.operand]
            inner, outer = sorted((view.in_stride, view.out_stride))
            has_expert_axis = view.expert_stride or operand.per_expert
            if spec.has_shared or operand.dtype.itemsize > 2 or inner != 1 or not has_expert_axis:
                return False
            if operand.dtype != spec.dtype and not (spec.format and operand.dtype.itemsize == 1):
                return False
            steps = [view.offset, view.expert_stride, outer, panel.gap]
            if any(step * operand.dtype.itemsize % TMA_ALIGNMENT for step in steps):
                return False
        return True

    def shared_memory(self, spec: Experts, matmul: Matmul) -> int:
        """Estimate the bytes of shared memory that one program needs.

        If Triton takes more than the GPU has, the launch is retried with smaller tiles.
        """
        stored = sum(spec.operands[each.weight.operand].dtype.itemsize for each in matmul.result_projections)
        weight_bytes = self.block_n * stored / (spec.format.storage.per_word if spec.format else 1)
        row_bytes = self.block_m * (1 if self.reads_8_bits else spec.dtype.itemsize)
        loop = int(self._pipeline_bytes(matmul, row_bytes, weight_bytes)) + self._conversion_bytes(spec, matmul)
        result = self.block_m * self.block_n * spec.dtype.itemsize // self.epilogue_subtiles
        return _BARRIER_BYTES + (loop + result if self._loads_while_it_stores else max(loop, result))

    @property
    def _loads_while_it_stores(self) -> bool:
        return self.programs > 0

    def _pipeline_bytes(self, matmul: Matmul, row_bytes: int, weight_bytes: float) -> float:
        """Return the size of the loop's buffers, given the bytes of activations and of weights at one index along K."""
        return self.stages * self.unroll * self.block_k * (row_bytes + weight_bytes)

    def _conversion_bytes(self, spec: Experts, matmul: Matmul) -> int:
        """Return the shared memory that a block of weights takes once it is converted to the activations' dtype."""
        converted = sum(spec.operands[each.weight.operand].dtype != spec.dtype for each in matmul.result_projections)
        return self.block_k * self.block_n * converted * spec.dtype.itemsize


@dataclass(frozen=True)
class SweepTile(Tile):
    """A tile for a second matmul with a short K. A program loads its rows once, and keeps them for many columns."""

    sweep: int = 4  # the number of blocks of `block_n` columns

    @property
    def span(self) -> int:
        return self.block_n * self.sweep

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        is_short = not matmul.is_first and matmul.size_k <= 512
        return is_short and not (self.programs or matmul.low_rank) and super().is_legal(spec, matmul, target)

    @property
    def _loads_while_it_stores(self) -> bool:
        return True

    def _pipeline_bytes(self, matmul: Matmul, row_bytes: int, weight_bytes: float) -> float:
        return in_whole_groups(matmul.size_k) * (row_bytes + self.stages * weight_bytes)
