"""Print a grouped matmul: each tile multiplies some of one expert's routed tokens (rows) by that expert's weights.

The class docstring of each `MatmulPrinter` subclass is printed as its kernel's docstring, so editing it changes the
generated files.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from moe_compiler.codegen.loops import LOOPS
from moe_compiler.codegen.loops.loop import MainLoop, Surroundings, subtile_n
from moe_compiler.codegen.loops.specialized import SpecializedLoop
from moe_compiler.codegen.parts.constants import Constant, multiple, with_constants
from moe_compiler.codegen.parts.locate import each_tile, emit_locate_tile
from moe_compiler.codegen.parts.low_rank import LowRankTerm
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.products import emit_dot_helpers
from moe_compiler.codegen.parts.rows import RowBlock
from moe_compiler.codegen.parts.source import Source
from moe_compiler.codegen.parts.weights import weight_parameters
from moe_compiler.lowering.ir.formats import in_whole_groups
from moe_compiler.lowering.ir.sizes import Size
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings

MatmulStep = TypeVar("MatmulStep", bound=steps.GroupedMatmul, covariant=True)


class MatmulPrinter(Printer[MatmulStep]):
    """Prints the kernel and its launch. A subclass says where the rows come from, and what becomes of the result."""

    inputs: list[RowBlock]  # one, or one for each panel of a summed matmul
    others: list[RowBlock]  # the matrices that the epilogue, `finish`, reads and writes
    tensors: tuple[str | bool, ...] = ()  # further kernel parameters; entries that are False are left out
    reads_tokens = False  # whether the tile defines `pair` and `token` for its rows

    def __init__(self, step: MatmulStep, settings: Settings) -> None:
        step = replace(step, tile=with_constants(step.tile))
        super().__init__(step, settings)
        self.spec, self.matmul, self.tile = spec, matmul, tile = step.spec, step.matmul, step.tile
        self.subtile_n = subtile_n(tile)
        self.max_rows = settings.max_tokens * spec.slots + tile.block_m
        self._row_width = in_whole_groups(matmul.size_k) if tile.reads_8_bits else matmul.size_k
        self.low_rank = LowRankTerm(spec, matmul, matmul.low_rank, tile, settings) if matmul.low_rank else None

    @property
    def loop_class(self) -> type[MainLoop]:
        """The class that prints the tile's main loop."""
        return LOOPS[self.tile.loop]

    @cached_property
    def _loop(self) -> MainLoop:
        around = Surroundings(self.inputs, self.others, self.reads_tokens, self.low_rank, self.finish)
        return self.loop_class(self.step, self.settings, around)

    @property
    def _heights(self) -> dict[str, int]:
        """The values that `ROWS` takes, each by the suffix of its TMA descriptors' names."""
        tile, half = self.tile, Constant(self.tile.block_m // 2, "HALF_M")
        tails = {f"_{rows}": Constant(rows, "TAIL_M") if rows == tile.tail_rows else half for rows in tile.tails}
        return {"": half if self._loop.turns == 2 else tile.block_m} | tails

    @abstractmethod
    def finish(self, source: Source) -> None:
        """Print the epilogue, which stores `self.subtile_n` columns of the tile from `first_column` on.

        The kernel holds the fp32 results under the names in `matmul.results`.
        """

    def emit_low_rank(self, source: Source) -> None:
        """Print the part of the epilogue that adds LoRA's product, if there is one that the main loop has not added."""
        if self.low_rank and not self._loop.adds_low_rank:
            self.low_rank.emit(source, self.subtile_n)

    def sorted_rows(self, name: str, tensor: str = "", part_of: tuple[int, int] | None = None) -> RowBlock:
        """Return the printer of tile loads from a matmul input whose rows are already sorted by expert."""
        return RowBlock(name, self._row_width, self.tile.block_k, self.max_rows, self.tile.tma_rows, tensor, part_of)

    def gathered_rows(self, name: str) -> RowBlock:
        """Return the printer of tile loads from a matmul input with a row for each token, which gathers by `token`."""
        return RowBlock(
            name,
            self._row_width,
            self.tile.block_k,
            self.settings.max_tokens,
            index="token",
            saves_registers=self.tile.swap_ab,
        )

    def result_rows(
        self, name: str, tensor: str = "", part_of: tuple[int, int] | None = None, copies: int = 1
    ) -> RowBlock:
        """Return the printer of the epilogue's loads and stores of a tensor whose rows are sorted by expert.

        The tensor has `copies` columns for each output feature of the matmul.
        """
        width = self.matmul.width if copies == 1 else Size(copies * self.matmul.width, "pre_width")
        columns = multiple(copies, self.subtile_n)
        return RowBlock(
            name,
            width,
            columns,
            self.max_rows,
            self.tile.tma_store,
            tensor,
            part_of,
            reach=columns * self.tile.epilogue_subtiles,
        )

    def emit(self, source: Source) -> None:
        self._emit_helpers(source)
        if isinstance(self._loop, SpecializedLoop):
            self._loop.emit_warpgroups(source, list(self.arguments()))
            with self.kernel(source, str(type(self).__doc__), in_gluon=True):
                return self._loop.emit_start(source, list(self.arguments()))
        name, tile = self.matmul.name, self.tile
        parameters = [*self._arguments({"": 0}), "expert", "first", "end", "first_column", "ROWS: tl.constexpr"]
        doc = f"Compute sorted rows [first, first + {'2 * ' if self._loop.turns == 2 else ''}ROWS) of one expert"
        with source.kernel(f"{name}_tile", parameters, f"{doc}, by {tile.span} columns."):
            self._loop.emit(source)

        with self.kernel(source, str(type(self).__doc__)), each_tile(source, self.step):
            self.emit_tile(source)

    def _emit_helpers(self, source: Source) -> None:
        awaits = self._loop.awaits or (self.tile.swap_ab and self._loop.adds_low_rank)
        emit_dot_helpers(source, self.settings, awaits)
        if self.low_rank:
            self.low_rank.emit_helpers(source)
        self._loop.emit_helpers(source)
        emit_locate_tile(source)

    def arguments(self) -> dict[str, str]:
        return self._arguments(self._heights) | {"tiles": self.step.tiles}

    def _arguments(self, heights: dict[str, int]) -> dict[str, str]:
        """Map each parameter of the Triton function that computes one output tile to the expression passed for it.

        `heights` maps the suffix of a TMA descriptor's name to the number of rows in its tiles.
        """
        arguments: dict[str, str] = {}
        for rows in [*self.inputs, *self.others]:
            arguments |= rows.arguments(heights)
        arguments |= self._loop.arguments()
        vectors = [view for _, each in self.matmul.projections for view in (each.bias, *each.scaling) if view]
        arguments |= by_name(*self.low_rank.parameters) if self.low_rank else {}
        return arguments | by_name(*weight_parameters(self.spec, vectors), self.reads_tokens and "order", *self.tensors)

    def emit_tile(self, source: Source) -> None:
        """Print the call of the tile function, with a shorter tile if few of the expert's rows are left."""

        def run(suffix: str) -> None:
            arguments = [*self._arguments({suffix: 0}), "expert", "first", "end", "first_column"]
            source.add(f"{self.matmul.name}_tile({', '.join(arguments)}, {self._heights[suffix]})")

        if not self.tile.tail_rows:
            return run("")
        for index, rows in enumerate(self.tile.tails):
            with source.block(f"{'elif' if index else 'if'} end - first <= {self._heights[f'_{rows}']}:"):
                run(f"_{rows}")
        with source.block("else:"):
            run("")
