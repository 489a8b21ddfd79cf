"""Defines the base classes of the main loops' printers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.low_rank import LowRankTerm
from moe_compiler.codegen.parts.rows import RowBlock, emit_row_indices
from moe_compiler.codegen.parts.source import Source, python_tuple
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.steps import GroupedMatmul


class Surroundings(NamedTuple):
    """Holds what a grouped matmul's kernel gives its main loop: the activations, and the epilogue to run."""

    inputs: list[RowBlock]  # the activations: one matrix, or one for each panel of a summed matmul
    others: list[RowBlock]  # the matrices that the epilogue reads and writes
    reads_tokens: bool  # whether the tile must define `pair` and `token` for its rows
    low_rank: LowRankTerm | None
    finish: Callable[[Source], None]  # prints the epilogue of one subtile


class MainLoop(ABC):
    """Prints the body of the Triton function that computes one tile: the loop along K, and then the epilogue.

    That function's parameters include `expert`, `first`, `end`, `first_column` and `ROWS`.
    """

    awaits = False  # whether the loop calls `awaited`
    turns = 1  # the loop takes the tile's rows in this many turns, of `ROWS` each

    def __init__(self, step: GroupedMatmul, settings: Settings, around: Surroundings) -> None:
        self.step, self.settings, self.around = step, settings, around
        self.spec, self.matmul, self.tile, self.rows = step.spec, step.matmul, step.tile, around.inputs[0]

    @property
    def adds_low_rank(self) -> bool:
        """Whether the loop adds LoRA's product to its results. If not, the epilogue does."""
        return False

    @abstractmethod
    def arguments(self) -> dict[str, str]:
        """Return the kernel's parameters for the weights, each with the expression that `run` passes for it."""

    @abstractmethod
    def emit_helpers(self, source: Source) -> None:
        """Define the Triton functions that the loop calls."""

    @abstractmethod
    def emit_loop(self, source: Source) -> None:
        """Print the loop along K, which leaves the fp32 results under the names in `matmul.results`."""

    def emit(self, source: Source) -> None:
        """Print the whole body: the rows' indices, the loop and the epilogue."""
        emit_row_indices(source, [*self.around.inputs, *self.around.others])
        if self.around.reads_tokens:
            source.add(f"pair = tl.load(order + row, mask=row < end, other=0)\ntoken = pair // {self.spec.slots}")
        self.emit_loop(source)
        self.emit_epilogue(source)

    def emit_epilogue(self, source: Source) -> None:
        """Print the epilogue, once for each subtile along N."""
        subtiles = self.tile.epilogue_subtiles
        if subtiles == 1:
            return self.around.finish(source)
        for name in self.matmul.results:
            emit_split(source, name, "ROWS", self.tile.block_n, subtiles)
        with source.block(f"for subtile in tl.static_range({subtiles}):"):
            for name in self.matmul.results:
                source.add(f"{name} = {name}_subtiles[subtile]")
            self.around.finish(source)
            source.add(f"first_column += {subtile_n(self.tile)}")

    @property
    def header(self) -> str:
        """The `for` line of the loop along K."""
        # If a short loop is unrolled, ptxas 12.8 mixes up its matmuls' descriptors with LoRA's, at the same addresses.
        end = f"tl.minimum(first, 0) + {self.matmul.size_k}" if self.around.low_rank else f"{self.matmul.size_k}"
        if self.spec.format:  # Triton prefetches the scales only in a loop that is given `num_stages`
            unroll = f", loop_unroll_factor={self.tile.unroll}" if self.tile.unroll > 1 else ""
            return f"for start in tl.range(0, {end}, {self.tile.block_k}, num_stages={self.tile.stages}{unroll}):"
        return f"for start in range(0, {end}, {self.tile.block_k}):"


class SweepLoop(MainLoop):
    """Prints a tile that loads its rows once, and multiplies them by several blocks of columns in turn.

    A subclass's `emit_loop` is unrolled, and uses the rows that `emit_kept_rows` has loaded.
    """

    @abstractmethod
    def emit_kept_rows(self, source: Source) -> None:
        """Print the loads of the tile's activations for all of K."""

    def emit(self, source: Source) -> None:
        tile = self.tile
        emit_row_indices(source, [self.rows, *self.around.others])
        self.emit_kept_rows(source)
        source.add(
            f"left = first_column\nright = tl.minimum(left + {Constant(tile.span, 'SWEEP_N')}, {self.matmul.width})"
        )
        with source.block(f"for column in tl.range(left, right, {tile.block_n}, num_stages={tile.stages}):"):
            self.emit_loop(source)
            self.emit_epilogue(source)


def subtile_n(tile: Tile) -> int:
    """Return the number of columns that the epilogue takes at a time."""
    subtiles = tile.epilogue_subtiles
    return tile.block_n if subtiles == 1 else Constant(tile.block_n // subtiles, "SUBTILE_N")


def split_columns(value: str, rows: str | int, half: str | int) -> str:
    """Return the expression that splits a block into its left and right halves, of `half` columns each."""
    return f"{value}.reshape({rows}, 2, {half}).permute(0, 2, 1).split()"


def emit_split(source: Source, name: str, rows: str | int, columns: int, subtiles: int) -> None:
    """Define the tuple `{name}_subtiles`, which is the block `name` split along its columns into `subtiles` parts."""
    parts = [name]
    while len(parts) < subtiles:
        for part in parts:
            source.add(f"{part}0, {part}1 = {split_columns(part, rows, f'{columns} // {2 * len(parts)}')}")
        parts = [part + side for part in parts for side in "01"]
    source.add(f"{name}_subtiles = {python_tuple(parts)}")
