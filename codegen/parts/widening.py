"""The loop of a matmul whose quantised weights are its left factor, which tensor cores take from registers.

An iteration loads one block of `[outputs, depth]`, widens and scales it there, and multiplies it by the rows. Gate and
up alternate in runs of 8 outputs, which leaves both results for a column with the same thread.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.formats.reader import PAIR_TYPES
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.products import emit_scale_of, emit_widen
from moe_compiler.codegen.parts.rows import Rows
from moe_compiler.codegen.parts.source import Source, grouped, load, over, plus, times, triton_type, wide
from moe_compiler.codegen.parts.unpack import emit_unpack, factors_of
from moe_compiler.codegen.parts.weights import as_scale, depth_step, expert_start, spans_int32, weight_parameters
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.steps import GroupedMatmul

_RUN = 8


def emit_after_last_matmul(source: Source, settings: Settings) -> None:
    if source.defines("after_last_matmul"):
        return
    doc = "The block, once the last matmul is done. Triton would widen it into registers which that one still reads."
    with source.kernel("after_last_matmul", ["block", "start"], doc):
        if not settings.inline_ptx:
            return source.add("return block")
        source.add("""
            WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 1;"
            is_done = tl.inline_asm_elementwise(WAIT, "=r,r", [start], tl.int32, False, 1)
            return tl.where(is_done == 1, block, tl.zeros_like(block))
        """)


@dataclass(frozen=True)
class WideningLoop:
    """Prints the loop, which defines each projection's result. The code in scope has `expert` and `first_column`."""

    step: GroupedMatmul
    form: Format
    settings: Settings
    rows: Rows

    def arguments(self) -> dict[str, str]:
        if self.step.tile.tma_weights:
            return {f"{self.step.matmul.name}_blocks": self._descriptor()}
        return {name: name for name in weight_parameters(self.step.spec, [self._first.weight])}

    def emit_helpers(self, source: Source) -> None:
        if self.step.loop == "widening_ahead":
            emit_after_last_matmul(source, self.settings)
        emit_scale_of(source, self.form)
        if not self._in_pairs:
            emit_widen(source, self.step.spec, self.settings)
        emit_unpack(source, self.form, self.step.spec.dtype, self._in_pairs)

    def emit_loop(self, source: Source, header: str) -> None:
        self._emit_start(source)
        with source.block(header):
            self._emit_loads(source)
            source.add(f"rows = {tf32.rounded(self.rows.load('start'), self.step.spec.dtype, self.settings)}")
            if self.step.loop == "widening_ahead":
                source.add("block = after_last_matmul(block, start)")
            self._emit_product(source, "rows")
            if self.step.loop == "widening":
                source.add("total = awaited(total)  # or the next iteration would overwrite its left factor")
        self._emit_results(source)

    def emit_kept_rows(self, source: Source) -> None:
        """Load the rows of every iteration, for `emit_unrolled` to use any number of times."""
        for name, start in self._iterations.items():
            source.add(f"{name} = {tf32.rounded(self.rows.load(f'{start}'), self.step.spec.dtype, self.settings)}")

    def emit_unrolled(self, source: Source) -> None:
        self._emit_start(source)
        for name, start in self._iterations.items():
            source.add(f"start = {start}")
            self._emit_loads(source)
            self._emit_product(source, name)
        self._emit_results(source)

    @property
    def _iterations(self) -> dict[str, int]:
        starts = range(0, self.step.matmul.depth, self.step.tile.depth)
        return {f"rows{index}": start for index, start in enumerate(starts)}

    @property
    def _first(self) -> Projection:
        """Any second projection has the same tensors, and starts `width` outputs later."""
        return self.step.matmul.projections[0][1]

    @property
    def _copies(self) -> int:
        return len(self.step.matmul.projections)

    @property
    def _outputs(self) -> int:
        return self._copies * self.step.tile.columns

    @property
    def _in_pairs(self) -> bool:
        """Are the words loaded two at a time? Triton would pass them through shared memory to pair them later."""
        dtype = self.step.spec.dtype
        has_ptx = self.settings.inline_ptx and dtype in PAIR_TYPES and reader_of(self.form).pair_ptx(dtype)
        return bool(has_ptx) and self._is_aligned(self._first.weight, 2)

    @property
    def _words_at_once(self) -> int:
        return 1 + self._in_pairs

    def _is_aligned(self, view: View, elements: int) -> bool:
        """Can so many neighbours be loaded as one? They lie along the words of a block, or along the outputs."""
        steps = [view.expert_stride, view.in_stride, view.out_stride]
        if view is not self._first.weight:
            unit, steps[2] = view.out_stride, self.step.matmul.width
        elif self.form.storage.is_packed:
            unit = 1
        else:
            unit, steps[1] = view.in_stride, self.step.matmul.depth
        return self.settings.aligned and unit == 1 and math.gcd(*steps) % elements == 0

    @property
    def _view(self) -> View:
        """Of the first projection's weights, in the units in which they are loaded."""
        view, unit = self._first.weight, self._words_at_once
        in_stride = view.in_stride // unit if self.form.storage.is_packed else view.in_stride
        return View(view.operand, 0, view.expert_stride // unit, view.out_stride // unit, in_stride)

    @property
    def _loaded_dtype(self) -> torch.dtype:
        return {2: torch.int16, 4: torch.int32, 8: torch.int64}[self._words_at_once * self.form.storage.dtype.itemsize]

    @property
    def _across(self) -> int:
        """So many of those units make one output's row of a block."""
        return self.step.tile.depth // self.form.storage.per_word // self._words_at_once

    def _emit_start(self, source: Source) -> None:
        matmul, view, is_packed = self.step.matmul, self._view, self.form.storage.is_packed
        column = f"place // {2 * _RUN} * {_RUN} + place % {_RUN}" if self._copies == 2 else "place"
        column = f"first_column + {column}"
        column = f"({column}) % {matmul.width}" if overhangs(matmul.width, self.step.tile.columns) else column
        source.add(f"place = tl.arange(0, {self._outputs})[:, None]")
        source.add(f"output = {plus(column, self._copies == 2 and f'place // {_RUN} % 2 * {matmul.width}')}")
        if not self.step.tile.tma_weights:
            is_wide = spans_int32(view, matmul, matmul.width * view.out_stride)
            source.add(f"k = tl.arange(0, {self._across})[None, :]")
            across = "k" if is_packed else times(wide("k", is_wide), view.in_stride)
            start = f"{self._start(self._first.weight)}"
            start = (
                f"({start}).to(tl.pointer_type({triton_type(self._loaded_dtype)}))"
                if self._words_at_once > 1
                else start
            )
            down = times(wide("output", is_wide), view.out_stride)
            source.add(f"block_at = {plus(start, down, across)}")
        if is_packed and self.form.group:
            runs, words = self.form.storage.per_word, self.form.storage.words
            source.add(f"run = tl.arange(0, {runs})[None, :] * {words}  # its first feature")
        source.add(f"total = tl.zeros(({self._outputs}, ROWS), tl.float32)")

    def _emit_loads(self, source: Source) -> None:
        first, form, kind = self._first, self.form, triton_type(self.step.spec.dtype)
        source.add(f"block = {self._block()}")

        def scales(feature: str) -> str:
            assert first.scales
            return as_scale(form, self._for_outputs(first.scales, over(feature, form.group)))

        if not form.storage.is_packed:
            return source.add(f"scales = {scales('start')}[:, :, None]") if form.group else None
        if 0 < form.group < form.storage.words:  # each half of a run has its own
            source.add(f"""
                early_scales = {scales("start + run")}.to({kind})[:, :, None]
                late_scales = {scales(f"start + run + {form.group}")}.to({kind})[:, :, None]
                is_early = tl.arange(0, {self._across})[None, None, :] < {self._across // 2}
                scales = tl.where(is_early, early_scales, late_scales)
            """)
        elif form.group:
            source.add(f"scales = {scales('start + run')}.to({kind})[:, :, None]")
        if first.zeros:
            zeros = self._for_outputs(first.zeros, over("start + run", form.group) if form.group else "")
            source.add(f"zeros = {zeros}.to({kind})[:, :, None]")

    def _block(self) -> str:
        matmul, tile, view = self.step.matmul, self.step.tile, self._view
        is_packed, shape = self.form.storage.is_packed, f"{self._outputs}, {self._across}"
        if not tile.tma_weights and is_packed:
            return f"tl.load(block_at + {depth_step(view, matmul, f'(start // {BLOCK})')})"
        start = over("start", self._words_at_once)
        if not tile.tma_weights:
            in_depth = overhangs(matmul.depth, tile.depth) and f"{start} + k < {matmul.depth // self._words_at_once}"
            return load(plus("block_at", depth_step(view, matmul, start)), in_depth)
        place = f"start // {BLOCK}, 0, first_column, 0" if is_packed else f"0, first_column, {start}"
        block = f"{matmul.name}_blocks.load([expert, {place}])"
        if self._copies == 2:
            block += f".reshape(2, {tile.columns // _RUN}, {_RUN}, {self._across}).permute(1, 0, 2, 3)"
        return f"{block}.reshape({shape})"

    def _emit_product(self, source: Source, rows: str) -> None:
        dtype = self.step.spec.dtype
        values = f"unpack{'_pairs' * self._in_pairs}({', '.join(['block', *factors_of(self.form)])})"
        source.add(f"values = {tf32.rounded(values, dtype, self.settings)}")
        source.add(f"total = tl.dot(values, {rows}.T, total{tf32.precision(dtype, self.settings)})")

    def _emit_results(self, source: Source) -> None:
        names, columns = self.step.matmul.results, self.step.tile.columns
        if view := self._first.global_scales:
            source.add(f"total *= {self._for_outputs(view, '')}")
        if self._copies == 1:
            return source.add(f"{names[0]} = total.T")
        source.add(f"""
            total = total.reshape({columns // _RUN}, 2, {_RUN}, ROWS).permute(3, 0, 2, 1)
            {", ".join(names)} = total.reshape(ROWS, {columns}, 2).split()
        """)

    def _start(self, view: View) -> str:
        return expert_start(self.step.spec, view, self.settings.aligned)

    def _for_outputs(self, view: View, group: str) -> str:
        """Load a scale or a zero point for each output, and for each run if `group` depends on that."""
        dtype = self.step.spec.operands[view.operand].dtype
        # Triton fetches nothing ahead of which a thread loads under four bytes. So it takes its neighbours' too.
        is_too_short = self._outputs * self.form.storage.per_word < 4 * 32 * self.step.tile.warps
        if group and dtype.itemsize == 1 and is_too_short and self._is_aligned(view, 4):
            start = f"({plus(self._start(view), times(group, view.in_stride))}).to(tl.pointer_type(tl.int32))"
            return f"(tl.load({start} + output // 4) >> place % 4 * 8).to({triton_type(dtype)})"
        row = grouped(over("output", self.form.storage.scale_rows))
        return load(plus(self._start(view), times(row, view.out_stride), group and times(group, view.in_stride)))

    def _descriptor(self) -> str:
        spec, matmul, tile, view = self.step.spec, self.step.matmul, self.step.tile, self._view
        # (size, stride, block) of each axis
        outputs = [(self._copies, matmul.width * view.out_stride, self._copies)]
        outputs.append((matmul.width, view.out_stride, tile.columns))
        if self.form.storage.is_packed:
            entries = self.form.padded(matmul.depth) // BLOCK
            axes = [(entries, view.in_stride, 1), *outputs, (self._across, 1, self._across)]
        else:
            axes = [*outputs, (matmul.depth // self._words_at_once, 1, self._across)]
        shape, strides, block = map(list, zip((spec.experts, view.expert_stride, 1), *axes, strict=True))
        view_as = f".view({self._loaded_dtype})" if self._words_at_once > 1 else ""
        return f"TensorDescriptor({spec.names[view.operand]}{view_as}, {shape}, {strides}, {block})"
