"""Print the K loop of a matmul that dequantises its weights in registers.

A and B are swapped: the weights are the left operand, which tensor cores can take from registers. An iteration loads
one block of weights, dequantises it, and multiplies it by the routed tokens.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.formats.reader import PAIR_TYPES
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.products import emit_scale_of, emit_widen
from moe_compiler.codegen.parts.rows import Rows
from moe_compiler.codegen.parts.source import Source, over
from moe_compiler.codegen.parts.unpack import Unpack
from moe_compiler.codegen.parts.weight_blocks import WeightBlocks
from moe_compiler.codegen.parts.weights import as_scale
from moe_compiler.lowering.ir.formats import Format
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.steps import GroupedMatmul


def emit_after_last_matmul(source: Source, settings: Settings) -> None:
    """Define `after_last_matmul(block, start)`, which returns the block once the previous `wgmma` has finished."""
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


def emit_load_directly(source: Source) -> None:
    """Define `load_directly(at)`, which loads fp32 values with inline PTX, so that Triton does not pipeline them."""
    if not source.defines("load_directly"):
        with source.kernel("load_directly", ["at"], "Load fp32 values into registers, unseen by Triton's pipeline."):
            source.add(
                'return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [at], tl.float32, True, 1)'
            )


@dataclass(frozen=True)
class WideningLoop:
    """Prints a K loop that dequantises the weights in registers, and defines each projection's fp32 result.

    The surrounding kernel must define `expert` and `first_column`.
    """

    step: GroupedMatmul
    form: Format
    settings: Settings
    rows: Rows

    def arguments(self) -> dict[str, str]:
        return self._blocks.arguments()

    def emit_helpers(self, source: Source) -> None:
        """Define the Triton helpers with which a K loop dequantises weights, loads scales and awaits matmuls."""
        if self.step.loop == "widening_ahead":
            emit_after_last_matmul(source, self.settings)
        if self._fetches_scales_itself:
            emit_load_directly(source)
        emit_scale_of(source, self.form, self.settings.native_fp8)
        if not self._unpack.pair:
            emit_widen(source, self.step.spec, self.settings)
        self._unpack.emit(source)

    def emit_loop(self, source: Source, header: str) -> None:
        """Print the K loop, and define each projection's result. `header` is the line of the `for` statement."""
        self._emit_start(source)
        if self._fetches_scales_itself:
            source.add(f"start = 0\nnext_scales = {self._scales('start')}")
        with source.block(header):
            self._emit_loads(source, scales_ahead=self._fetches_scales_itself)
            source.add(f"rows = {self._rounded(self.rows.load('start'))}")
            if self.step.loop == "widening_ahead":
                source.add("block = after_last_matmul(block, start)")
            self._emit_product(source, "rows")
            if self.step.loop == "widening":
                source.add("total = awaited(total)  # or the next iteration would overwrite its left factor")
        self._emit_results(source, self._unpack.shortfall)

    def emit_kept_rows(self, source: Source) -> None:
        """Print the loads of a tile's input activations for all of K, for several blocks of output columns to reuse."""
        for name, start in self._iterations.items():
            source.add(f"{name} = {self._rounded(self.rows.load(f'{start}'))}")

    def emit_unrolled(self, source: Source) -> None:
        """Print an unrolled K loop that dequantises a column block of weights and multiplies preloaded tokens by it."""
        self._emit_start(source)
        for name, start in self._iterations.items():
            source.add(f"start = {start}")
            self._emit_loads(source)
            self._emit_product(source, name)
        self._emit_results(source, self._unpack.shortfall)

    @property
    def _iterations(self) -> dict[str, int]:
        starts = range(0, self.step.matmul.depth, self.step.tile.depth)
        return {f"rows{index}": start for index, start in enumerate(starts)}

    @property
    def _fetches_scales_itself(self) -> bool:
        """Whether the loop prefetches its scales with inline PTX, and not through Triton's pipeline.

        If a block has fewer scales than the thread block has threads, Triton 3.6 fetches each scale 16 times over.
        """
        view, are_few = self._blocks.first.scales, self._blocks.outputs < 32 * self.step.tile.warps
        is_fp32 = view is not None and self.step.spec.operands[view.operand].dtype == torch.float32
        return self.form.scales_in_fp32 and is_fp32 and are_few and self._unpack.pair is not None

    @property
    def _single_words(self) -> WeightBlocks:
        return WeightBlocks(self.step, self.form.storage, self.settings.aligned)

    @property
    def _blocks(self) -> WeightBlocks:
        """The printer of the loads of quantised weights, which loads two words at once if PTX decodes in pairs.

        If the words were loaded singly, Triton would pass them through shared memory to pair them later.
        """
        return replace(self._single_words, words_at_once=2 if self._unpack.pair else 1)

    @property
    def _unpack(self) -> Unpack:
        dtype = self.step.spec.dtype
        in_pairs = self.settings.inline_ptx and dtype in PAIR_TYPES and self._single_words.has_pairs
        pair = (
            reader_of(self.form).pair_code(torch.float16 if self.form.scales_in_fp32 else dtype) if in_pairs else None
        )
        return Unpack(self.form, dtype, pair)

    def _rounded(self, factor: str) -> str:
        return tf32.rounded(factor, self.step.spec.dtype, self.settings)

    def _emit_start(self, source: Source) -> None:
        storage = self.form.storage
        self._blocks.emit_addresses(source)
        if storage.is_packed and self.form.group:
            source.add(f"run = tl.arange(0, {storage.per_word})[None, :] * {storage.words}  # its first feature")
        source.add(f"total = tl.zeros(({self._blocks.outputs}, ROWS), tl.float32)")

    def _emit_loads(self, source: Source, scales_ahead: bool = False) -> None:
        blocks, form = self._blocks, self.form
        feature = "start + run" if form.storage.is_packed else "start"
        source.add(f"block = {blocks.block()}")
        if form.storage.is_packed and 0 < form.group < form.storage.words:  # two scale groups per code position
            source.add(f"""
                early_scales = {self._scales(feature)}
                late_scales = {self._scales(f"{feature} + {form.group}")}
                is_early = tl.arange(0, {blocks.across})[None, None, :] < {blocks.across // 2}
                scales = tl.where(is_early, early_scales, late_scales)
            """)
        elif scales_ahead:
            following = f"tl.minimum(start + {self.step.tile.depth}, {self.step.matmul.depth} - 1)"
            source.add(f"scales = next_scales\nnext_scales = {self._scales(following)}")
        elif form.group:
            source.add(f"scales = {self._scales(feature)}")
        if view := blocks.first.zeros:
            zeros = blocks.for_outputs(view, over(feature, form.group) if form.group else "")
            source.add(f"zeros = {zeros}.to(tl.float32)[:, :, None]")

    def _scales(self, feature: str) -> str:
        view, group = self._blocks.first.scales, over(feature, self.form.group)
        assert view
        if self._fetches_scales_itself:
            return f"load_directly({self._blocks.address_for_outputs(view, group)})[:, :, None]"
        return f"{as_scale(self.form, self._blocks.for_outputs(view, group))}[:, :, None]"

    def _emit_product(self, source: Source, rows: str) -> None:
        values = f"{self._unpack.name}({', '.join(self._unpack.parameters)})"
        source.add(f"values = {self._rounded(values)}")
        source.add(f"total = tl.dot(values, {rows}.T, total{tf32.precision(self.step.spec.dtype, self.settings)})")

    def _emit_results(self, source: Source, power_of_two: float) -> None:
        if power_of_two != 1:
            source.add(f"total *= 2.0**{math.log2(power_of_two):.0f}")
        if view := self._blocks.first.global_scales:
            source.add(f"total *= {self._blocks.for_outputs(view)}")
        self._blocks.emit_results(source, "total")
