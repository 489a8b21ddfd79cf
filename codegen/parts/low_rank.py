"""Print LoRA's second product, by lora_B, which is added to a matmul's accumulators.

The tensor `lora_rows` holds the first product, by lora_A, for each routed token. In a backward matmul, the two factors
change places.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.constants import Constant, multiple
from moe_compiler.codegen.parts.dropout import emit_dropout, masked_terms, seed_parameter
from moe_compiler.codegen.parts.rows import RowBlock
from moe_compiler.codegen.parts.source import Source, as_int64, plus, times
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.low_rank import RANK_STEP, LowRank
from moe_compiler.lowering.ir.matmuls import Matmul, Panel, columns_of
from moe_compiler.lowering.ir.sizes import needs_int64, overhangs
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.tiles import rank_block


@dataclass(frozen=True)
class LowRankTerm:
    """Prints the code that multiplies `lora_rows`, LoRA's first product, by the second factor within a matmul's tile.

    The surrounding kernel must define `expert`, `row`, `end` and `first_column`.
    """

    spec: Experts
    matmul: Matmul
    factors: LowRank
    tile: Tile
    settings: Settings

    @property
    def rows(self) -> RowBlock:
        rank, block = self.factors.rank, Constant(rank_block(self.factors.rank), "BLOCK_RANK")
        return RowBlock("lora_rows", rank, block, self.settings.max_tokens * self.spec.slots + self.tile.block_m)

    @property
    def parameters(self) -> list[str]:
        seed = [seed_parameter(self.spec, self.factors)] if self.factors.masks_outputs else []
        return [self.rows.name, self.spec.names[self.factors.lora_b.operand], *seed]

    def emit_helpers(self, source: Source) -> None:
        if self.factors.masks_outputs:
            emit_dropout(source)

    def emit(self, source: Source, columns: int) -> None:
        """Print the code that adds LoRA's product to the accumulators, for `columns` outputs of each projection."""
        if self.factors.rank == (block := self.rows.columns):
            return self._emit_block(source, columns, "")
        with source.block(f"for rank in range(0, {self.factors.rank}, {block}):"):
            self._emit_block(source, columns, "rank")

    def emit_swapped(self, source: Source, outputs: str, is_reordered: bool = False) -> None:
        """Print the code that adds LoRA's product to `total`, an accumulator with the axes (output feature, row).

        `outputs` is the expression for a column of output features. With `is_reordered`, the accumulator has them
        in the order that the file's function `reordered` gives.
        """
        view, rows = self.factors.lora_b, self.rows
        # Unless the product is in a loop, Triton keeps its factors in shared memory beside the main loop's buffers.
        if self.factors.rank == rows.columns:
            rows = replace(rows, columns=Constant(RANK_STEP, "BLOCK_RANK"))
        with source.loop("rank", self.factors.rank, rows.columns) as start:
            rank = times(f"({plus(start, f'tl.arange(0, {rows.columns})')})[None, :]", view.in_stride)
            factor = f"tl.load({plus(self._factor_start, times(outputs, view.out_stride), rank)})"
            source.add(f"low_rank_rows = {rows.load(source, start)}")
            source.add(f"low_rank_factor = {factor}")
            if is_reordered:
                source.add(f"low_rank_factor = reordered(low_rank_factor, {rows.columns})")
            source.add("total = tl.dot(low_rank_factor, low_rank_rows.T, total)")
            source.add("total = awaited(total)  # or the next block would overwrite its left factor")

    @property
    def _factor_start(self) -> str:
        """The expression for a pointer to `expert`'s second factor."""
        stride = self.factors.lora_b.expert_stride
        return plus(self.parameters[1], times(as_int64("expert", needs_int64(self.spec.experts * stride)), stride))

    def _emit_block(self, source: Source, columns: int, start: str) -> None:
        view, rows, dtype = self.factors.lora_b, self.rows, self.spec.dtype
        rank = f"({plus(start, f'tl.arange(0, {rows.columns})')})[:, None]"
        source.add(f"low_rank_rows = {tf32.rounded(rows.load(source, start), dtype, self.settings)}")
        totals = {self.matmul.name: None} if self.matmul.summed else {each.name: each for each in self.matmul.panels}
        for total, panel in totals.items():
            outputs = times(f"({self._outputs(panel, columns)})[None, :]", view.out_stride)
            factor = f"tl.load({plus(self._factor_start, times(rank, view.in_stride), outputs)})"
            source.add(f"low_rank_factor = {tf32.rounded(factor, dtype, self.settings)}")
            precision = tf32.precision(dtype, self.settings)
            if self.factors.masks_outputs:
                for dropped, own in masked_terms(self.spec, self.factors, "first_column", rank):
                    source.add(f"product = tl.dot(low_rank_rows, {own.format('low_rank_factor')}{precision})")
                    source.add(f"{total} += {dropped.format('product')}")
                continue
            source.add(f"{total} = tl.dot(low_rank_rows, low_rank_factor, {total}{precision})")
            if self.settings.tf32:
                source.add(f"{total} = awaited({total})  # or the next block would overwrite its left factor")

    def _outputs(self, panel: Panel | None, columns: int) -> str:
        """Return the expression for the row of LoRA's second factor that belongs to each column of an accumulator.

        Columns past the last wrap around.
        """
        width, count = self.matmul.width, len(panel.names) if panel else 1

        def wrapped(column: str, limit: int) -> str:
            return f"({column}) % {limit}" if overhangs(width, self.tile.block_n) else column

        if panel and panel.pairing == "interleaved":
            return wrapped(f"2 * first_column + tl.arange(0, {multiple(2, columns)})", 2 * width)
        places = [columns_of(self.matmul)[name] for name in panel.names] if panel else [slice(0, width, 1)]
        index = f"tl.arange(0, {multiple(count, columns)})"
        column = wrapped(f"first_column + {index}" + (f" % {columns}" if count == 2 else ""), width)
        second = f"{index} // {columns} * {places[1].start - places[0].start}" if count == 2 else ""
        return plus(times(f"({column})", places[0].step), second, places[0].start)
