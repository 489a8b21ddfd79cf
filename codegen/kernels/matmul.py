"""Print a grouped matmul: each tile multiplies some of one expert's routed tokens (rows) by that expert's weights.

The class docstring of each `MatmulPrinter` subclass is printed as its kernel's docstring, so editing it changes the
generated files.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TypeVar

from moe_compiler.codegen.parts.eight_bit import EightBitLoop, emit_finished
from moe_compiler.codegen.parts.low_rank import LowRankTerm
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.products import emit_dot_helpers, emit_iteration, emit_widen
from moe_compiler.codegen.parts.rows import Rows, emit_row_indices
from moe_compiler.codegen.parts.source import Source, block_start, over, python_tuple, times
from moe_compiler.codegen.parts.weights import weight_parameters
from moe_compiler.codegen.parts.widening import WideningLoop
from moe_compiler.codegen.parts.widening_fp8 import WideningToFp8
from moe_compiler.lowering.ir.formats import in_whole_groups
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings

MatmulStep = TypeVar("MatmulStep", bound=steps.GroupedMatmul, covariant=True)


class MatmulPrinter(Printer[MatmulStep]):
    """Prints the kernel and its launch. A subclass says where the rows come from, and what becomes of the result."""

    inputs: list[Rows]  # one, or one for each panel of a summed matmul
    others: list[Rows]  # the matrices that the epilogue, `finish`, reads and writes
    tensors: tuple[str | bool, ...] = ()  # further kernel parameters; entries that are False are left out
    reads_tokens = False  # whether the tile defines `pair` and `token` for its rows

    def __init__(self, step: MatmulStep, settings: Settings) -> None:
        super().__init__(step, settings)
        self.spec, self.matmul, self.tile = spec, matmul, tile = step.spec, step.matmul, step.tile
        self.piece = tile.columns // tile.pieces
        self.max_rows = settings.max_tokens * spec.slots + tile.rows
        self._row_width = in_whole_groups(matmul.depth) if step.reads_8_bits else matmul.depth
        self._span = tile.columns * tile.sweep
        self._heights = {"": tile.rows // (1 + tile.halves)} | {f"_{rows}": rows for rows in tile.tails}
        self._readers = [PanelReader(spec, matmul, panel, tile, settings.aligned) for panel in matmul.panels]
        self.low_rank = matmul.low_rank and LowRankTerm(spec, matmul, matmul.low_rank, tile, settings)

    @property
    def _widening(self) -> WideningLoop | None:
        """The printer of the K loop that dequantises in registers, with A and B swapped, or None for other loops."""
        form = self.spec.format
        loop = WideningToFp8 if self.step.widens_to_fp8 else WideningLoop
        return loop(self.step, form, self.settings, self.inputs[0]) if form and self.tile.swapped else None

    @abstractmethod
    def finish(self, source: Source) -> None:
        """Print the epilogue, which stores `self.piece` columns of the tile from `first_column` on.

        The kernel holds the fp32 results under the names in `matmul.results`.
        """

    def sorted_rows(self, name: str, tensor: str = "", part_of: tuple[int, int] | None = None) -> Rows:
        """Return the printer of tile loads from a matmul input whose rows are already sorted by expert."""
        return Rows(name, self._row_width, self.tile.depth, self.max_rows, self.tile.tma_rows, tensor, part_of)

    def gathered_rows(self, name: str) -> Rows:
        """Return the printer of tile loads from a matmul input with a row for each token, which gathers by `token`."""
        return Rows(
            name,
            self._row_width,
            self.tile.depth,
            self.settings.max_tokens,
            index="token",
            saves_registers=self.tile.swapped,
        )

    def result_rows(self, name: str, tensor: str = "", part_of: tuple[int, int] | None = None, copies: int = 1) -> Rows:
        """Return the printer of the epilogue's loads and stores of a tensor whose rows are sorted by expert.

        The tensor has `copies` columns for each output feature of the matmul.
        """
        width, columns = self.matmul.width if copies == 1 else copies * self.matmul.width, copies * self.piece
        return Rows(
            name, width, columns, self.max_rows, self.tile.tma_store, tensor, part_of, reach=columns * self.tile.pieces
        )

    def emit(self, source: Source) -> None:
        self._emit_helpers(source)
        name, tile = self.matmul.name, self.tile
        parameters = [*self._arguments({"": 0}), "expert", "first", "end", "first_column", "ROWS: tl.constexpr"]
        doc = (
            f"Sorted rows [first, first + {'2 * ' if tile.halves else ''}ROWS) of one expert, by {self._span} columns."
        )
        with source.kernel(f"{name}_tile", parameters, doc):
            if tile.sweep > 1:
                self._emit_sweep(source)
            else:
                self._emit_loop(source)
                (self._emit_halves if tile.halves else self._emit_pieces)(source)

        with self.kernel(source, str(type(self).__doc__)):
            count = times("tl.load(tiles)", self.step.column_tiles)
            if tile.programs:
                flatten = "" if tile.tail_rows else ", flatten=True"
                header = f"for tile in tl.range(tl.program_id(0), {count}, {tile.programs}{flatten}):"
            else:
                source.add("tile = tl.program_id(0)")
                header = f"if tile < {count}:"
            with source.block(header):
                self._emit_place(source)
                self.emit_tile(source)

    def _emit_helpers(self, source: Source) -> None:
        emit_dot_helpers(source, self.settings, awaits=self.step.loop in ("widening", "8_bit_halves"))
        if self.low_rank:
            self.low_rank.emit_helpers(source)
        if self.step.loop == "8_bit_late":
            emit_finished(source, self.settings)
        if self._widening:
            self._widening.emit_helpers(source)
        elif not self.step.in_8_bits:
            emit_widen(source, self.spec, self.settings)

    def arguments(self) -> dict[str, str]:
        return self._arguments(self._heights) | by_name("tiles")

    def _arguments(self, heights: dict[str, int]) -> dict[str, str]:
        """Map each parameter of the Triton function that computes one output tile to the expression passed for it.

        `heights` maps the suffix of a TMA descriptor's name to the number of rows in its tiles.
        """
        arguments: dict[str, str] = {}
        for rows in [*self.inputs, *self.others]:
            arguments |= rows.arguments(heights)
        for reader in [self._widening] if self._widening else self._readers:
            arguments |= reader.arguments()
        vectors = [view for _, each in self.matmul.projections for view in (each.bias, *each.scaling) if view]
        arguments |= by_name(*self.low_rank.parameters) if self.low_rank else {}
        return arguments | by_name(*weight_parameters(self.spec, vectors), self.reads_tokens and "order", *self.tensors)

    def _emit_place(self, source: Source) -> None:
        """Print the kernel lines that locate output tile number `tile` of a grouped matmul, from the sort's tile list.

        They set its `expert`, its `first` row and `first_column`, and the `end` of that expert's rows.
        """
        tile, across = self.tile, self.step.column_tiles
        source.add(f"""
            entry = tiles + 4 + {over("tile", across)} * 4
            expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
            place = tile - {times("tl.load(entry + 3)", across)}  # among the expert's own tiles
        """)
        if tile.group == 1:
            source.add(f"first += {over('place', across)} * {tile.rows}")
            source.add(f"first_column = {block_start('place', across, self._span) or 0}")
            return
        source.add(f"""
            # Row tiles run in even groups of at most {tile.group}, which share the weights in L2.
            row_tiles = tl.cdiv(end - first, {tile.rows})
            group_size = tl.cdiv(row_tiles, tl.cdiv(row_tiles, {tile.group}))
            group_start = {over("place", across)} // group_size * group_size
            group_size = tl.minimum(group_size, row_tiles - group_start)
            place -= {times("group_start", across)}
            first += (group_start + place % group_size) * {tile.rows}
            first_column = place // group_size * {self._span}
        """)

    def emit_tile(self, source: Source) -> None:
        """Print the call of the tile function, with a shorter tile if few of the expert's rows are left."""

        def run(suffix: str) -> None:
            arguments = [*self._arguments({suffix: 0}), "expert", "first", "end", "first_column"]
            source.add(f"{self.matmul.name}_tile({', '.join(arguments)}, {self._heights[suffix]})")

        if not self.tile.tail_rows:
            return run("")
        for index, rows in enumerate(self.tile.tails):
            with source.block(f"{'elif' if index else 'if'} end - first <= {rows}:"):
                run(f"_{rows}")
        with source.block("else:"):
            run("")

    def _emit_loop(self, source: Source) -> None:
        """Print the tile's K loop, which leaves the fp32 results under the names in `matmul.results`."""
        matmul, tile = self.matmul, self.tile
        emit_row_indices(source, [*self.inputs, *self.others])
        if self.reads_tokens:
            source.add(f"pair = tl.load(order + row, mask=row < end, other=0)\ntoken = pair // {self.spec.slots}")
        # If a short loop is unrolled, ptxas 12.8 mixes up its matmuls' descriptors with LoRA's, at the same addresses.
        depth = f"tl.minimum(first, 0) + {matmul.depth}" if self.low_rank else f"{matmul.depth}"
        # Triton prefetches the scales only in a loop that is given `num_stages`.
        starts = f"tl.range(0, {depth}, {tile.depth}, num_stages={tile.stages})"
        starts = starts if self.spec.format else f"range(0, {depth}, {tile.depth})"
        if self._widening:
            return self._widening.emit_loop(source, f"for start in {starts}:")
        totals = {reader: matmul.name if matmul.summed else reader.panel.name for reader in self._readers}
        self._readers[0].emit_depths(source)
        for reader in self._readers:
            reader.emit_addresses(source)
        for total, columns in {total: reader.columns for reader, total in totals.items()}.items():
            source.add(f"{total} = tl.zeros((ROWS, {columns}), tl.float32)")
        if self.low_rank and not self.spec.format:  # after the loop, LoRA would slow the first matmul by a fifth
            self.low_rank.emit(source, tile.columns)
        # Two matmuls into one accumulator would wait for each other in one loop.
        loops = [{reader: total} for reader, total in totals.items()] if matmul.summed else [totals]
        for rows, products in zip(self.inputs, loops, strict=True):
            if self.step.in_8_bits:
                index = "token" if self.reads_tokens else "row"
                EightBitLoop(rows, index, self._readers).emit_loop(source, self.step.loop, f"for start in {starts}:")
                continue
            with source.block(f"for start in {starts}:"):
                self.emit_iteration(source, rows, products)
        for panel in matmul.panels:
            if panel.pairing == "interleaved":
                source.add(f"{', '.join(panel.names)} = {panel.name}.reshape(ROWS, {tile.columns}, 2).split()")
            elif panel.pairing == "apart":
                source.add(f"{', '.join(panel.names)} = {split_columns(panel.name, 'ROWS', 2 * tile.columns)}")

    def emit_iteration(self, source: Source, rows: Rows, totals: dict[PanelReader, str]) -> None:
        """Print the default K loop's body, which loads a block of input rows and accumulates its products with weights.

        `totals` maps the printer of each weight matrix's loads to the name of its accumulator.
        """
        emit_iteration(source, self.settings, rows, totals)

    def _emit_sweep(self, source: Source) -> None:
        """Print a tile that loads its rows once, and multiplies them by several blocks of columns in turn."""
        tile, rows = self.tile, self.inputs[0]
        emit_row_indices(source, [rows, *self.others])
        loop = self._widening or EightBitLoop(rows, "row", self._readers)
        loop.emit_kept_rows(source)
        source.add(f"left = first_column\nright = tl.minimum(left + {self._span}, {self.matmul.width})")
        with source.block(f"for column in tl.range(left, right, {tile.columns}, num_stages={tile.stages}):"):
            source.add(
                f"first_column = tl.multiple_of(column, {tile.columns})" if self._widening else "first_column = column"
            )
            loop.emit_unrolled(source)
            self._emit_pieces(source)

    def _emit_halves(self, source: Source) -> None:
        """Print the epilogue twice, for a K loop that has accumulated the tile's rows in two halves."""
        for first in ("first", "first + ROWS"):
            emit_row_indices(source, self.others, first=first)
            if first != "first":
                source.add(f"{self.matmul.name} = lower")
            self.finish(source)

    def _emit_pieces(self, source: Source) -> None:
        """Print the epilogue, split along N into `tile.pieces` parts to save shared memory."""
        if self.tile.pieces == 1:
            return self.finish(source)
        for name in self.matmul.results:
            emit_split(source, name, "ROWS", self.tile.columns, self.tile.pieces)
        with source.block(f"for piece in tl.static_range({self.tile.pieces}):"):
            for name in self.matmul.results:
                source.add(f"{name} = {name}_pieces[piece]")
            self.finish(source)
            source.add(f"first_column += {self.piece}")


def split_columns(value: str, rows: str | int, columns: int) -> str:
    """Return the expression that splits a block into its left and right halves."""
    return f"{value}.reshape({rows}, 2, {columns // 2}).permute(0, 2, 1).split()"


def emit_split(source: Source, name: str, rows: str | int, columns: int, pieces: int) -> None:
    """Define the tuple `{name}_pieces`, which is the block `name` split along its columns into `pieces` parts."""
    parts = [name]
    while len(parts) < pieces:
        for part in parts:
            source.add(f"{part}0, {part}1 = {split_columns(part, rows, columns // len(parts))}")
        parts = [part + side for part in parts for side in "01"]
    source.add(f"{name}_pieces = {python_tuple(parts)}")
