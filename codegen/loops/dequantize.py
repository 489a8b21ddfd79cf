"""Print the main loops that dequantise a matmul's weights in registers.

A and B are swapped: the weights are the left operand, which tensor cores can take from registers. An iteration loads
one block of weights, dequantises it, and multiplies it by the routed tokens.
"""

from __future__ import annotations

import math

from moe_compiler.codegen.loops.loop import MainLoop, Surroundings, SweepLoop
from moe_compiler.codegen.loops.unpack import Unpack
from moe_compiler.codegen.loops.weight_blocks import WeightBlocks
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.products import emit_dequantize, emit_scale_of
from moe_compiler.codegen.parts.source import Source, over
from moe_compiler.codegen.parts.weights import as_scale
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.schedule.loops.dequantize import SwapAbTile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.steps import GroupedMatmul


def emit_after_last_matmul(source: Source, settings: Settings) -> None:
    """Define `after_last_matmul(block, start)`, which returns the block once the previous `wgmma` has finished."""
    if source.defines("after_last_matmul"):
        return
    doc = "Return the block once the last matmul is done, since that still reads the registers it will go to."
    with source.kernel("after_last_matmul", ["block", "start"], doc):
        if not settings.inline_ptx:
            return source.add("return block")
        source.add("""
            # The wait returns 1, so that whatever uses the result comes after it.
            WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 1;"
            is_done = tl.inline_asm_elementwise(WAIT, "=r,r", [start], tl.int32, False, 1)
            return tl.where(is_done == 1, block, tl.zeros_like(block))
        """)


def emit_load_directly(source: Source) -> None:
    """Define `load_directly(at)`, which loads fp32 values with inline PTX, so that Triton does not pipeline them."""
    if not source.defines("load_directly"):
        with source.kernel("load_directly", ["at"], "Load fp32 values into registers, unseen by Triton's pipeline."):
            source.add("# This is a plain load through the read-only cache.")
            source.add(
                'return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [at], tl.float32, True, 1)'
            )


def emit_times(source: Source, factor: float) -> None:
    """Print the line that multiplies the accumulator `total` by a constant, unless that is 1."""
    if factor != 1:
        exponent = math.log2(factor)
        source.add(f"total *= 2.0**{exponent:.0f}" if exponent.is_integer() else f"total *= {factor!r}")


class SwapAbLoop(MainLoop):
    """The base of the printers whose loop dequantises the weights in registers."""

    def __init__(self, step: GroupedMatmul, settings: Settings, around: Surroundings) -> None:
        super().__init__(step, settings, around)
        assert step.spec.format and isinstance(step.tile, SwapAbTile)
        self.form = form = step.spec.format
        loads = step.tile.weight_loads(step.spec, step.matmul, settings)
        words, self._prefetches_scales = loads.words_at_once, loads.prefetches_scales
        self._scales_in_block = loads.scales_in_block or form.storage.per_word
        self._blocks = WeightBlocks(step, form.storage, settings.aligned, words)
        self._unpack = Unpack.of(form, step.spec.dtype, loads, settings)

    @property
    def adds_low_rank(self) -> bool:
        """Whether the accumulator starts from LoRA's product. It cannot if the result is scaled by output feature."""
        return self.around.low_rank is not None and self.spec.dtype.itemsize == 2 and not self.form.scales_outputs

    def arguments(self) -> dict[str, str]:
        return self._blocks.arguments()

    def emit_helpers(self, source: Source) -> None:
        if self._prefetches_scales:
            emit_load_directly(source)
        emit_scale_of(source, self.form, self.settings.native_fp8)
        if not self._unpack.pair:
            emit_dequantize(source, self.spec, self.settings)
        self._unpack.emit(source)

    def _rounded(self, factor: str) -> str:
        return tf32.rounded(factor, self.spec.dtype, self.settings)

    def _emit_start(self, source: Source) -> None:
        storage = self.form.storage
        self._blocks.emit_addresses(source)
        if storage.is_packed and self.form.group:
            count = self._scales_in_block
            source.add(f"run = tl.arange(0, {count})[None, :] * {BLOCK // count}  # its first feature")
        source.add(f"total = tl.zeros(({self._blocks.outputs}, ROWS), tl.float32)")
        if self.around.low_rank and self.adds_low_rank:
            self.around.low_rank.emit_swapped(source, "output")
            emit_times(source, 1 / self._unpack.shortfall)

    def _emit_loads(self, source: Source, scales_ahead: bool = False) -> None:
        blocks, form = self._blocks, self.form
        feature = "start + run" if form.storage.is_packed else "start"
        source.add(f"block = {blocks.block()}")
        if form.storage.is_packed and 0 < form.group < form.storage.words:  # two scale groups per code position
            source.add(f"""
                early_scales = {self._scales(feature)}
                late_scales = {self._scales(f"{feature} + {form.group}")}
                is_early = tl.arange(0, {blocks.across})[None, None, :] < {blocks.across} // 2
                scales = tl.where(is_early, early_scales, late_scales)
            """)
        elif scales_ahead:
            following = f"tl.minimum(start + {self.tile.block_k}, {self.matmul.size_k} - 1)"
            source.add(f"scales = next_scales\nnext_scales = {self._scales(following)}")
        elif form.group:
            source.add(f"scales = {self._scales(feature)}")
        if view := blocks.first.zeros:
            zeros = blocks.for_outputs(view, over(feature, form.group) if form.group else "")
            source.add(f"zeros = {zeros}.to(tl.float32)[:, :, None]")

    def _scales(self, feature: str) -> str:
        view, group = self._blocks.first.scales, over(feature, self.form.group)
        assert view
        if self._prefetches_scales:
            return f"load_directly({self._blocks.address_for_outputs(view, group)})[:, :, None]"
        scales = f"{as_scale(self.form, self._blocks.for_outputs(view, group))}[:, :, None]"
        outputs, count, runs = self._blocks.outputs, self._scales_in_block, self.form.storage.per_word
        repeated = f"{scales}.broadcast_to({outputs}, {count}, {runs // count}).reshape({outputs}, {runs})[:, :, None]"
        return repeated if count < runs else scales

    def _emit_product(self, source: Source, rows: str) -> None:
        source.add(f"values = {self._rounded(self._unpack.call)}")
        source.add(f"total = tl.dot(values, {rows}.T, total{tf32.precision(self.spec.dtype, self.settings)})")

    def _emit_results(self, source: Source, factor: float) -> None:
        emit_times(source, factor)
        if view := self._blocks.first.global_scales:
            source.add(f"total *= {self._blocks.for_outputs(view)}")
        self._blocks.emit_results(source, "total")


class DequantizeLoop(SwapAbLoop):
    """Prints the loop that dequantises a block, multiplies, and waits for the product."""

    awaits = True

    def emit_loop(self, source: Source) -> None:
        self._emit_start(source)
        if self._prefetches_scales:
            source.add(f"start = 0\nnext_scales = {self._scales('start')}")
        with source.block(self.header):
            self._emit_loads(source, scales_ahead=self._prefetches_scales)
            source.add(f"rows = {self._rounded(self.rows.load(source, 'start'))}")
            self._emit_awaited_product(source)
        self._emit_results(source, self._unpack.shortfall)

    def _emit_awaited_product(self, source: Source) -> None:
        """Print an iteration's product, and the wait that keeps a running matmul's registers from being overwritten."""
        self._emit_product(source, "rows")
        source.add("total = awaited(total)  # or the next iteration would overwrite its left factor")


class DequantizeAheadLoop(DequantizeLoop):
    """Prints the loop that waits for a product only after it has issued the next iteration's loads."""

    awaits = False

    def emit_helpers(self, source: Source) -> None:
        emit_after_last_matmul(source, self.settings)
        super().emit_helpers(source)

    def _emit_awaited_product(self, source: Source) -> None:
        source.add("block = after_last_matmul(block, start)")
        self._emit_product(source, "rows")


class DequantizeSweepLoop(SweepLoop, SwapAbLoop):
    """Prints a tile that keeps its activations, and dequantises the weights of one block of columns after another."""

    def emit_kept_rows(self, source: Source) -> None:
        for name, start in self._iterations.items():
            source.add(f"{name} = {self._rounded(self.rows.load(source, f'{start}'))}")

    def emit_loop(self, source: Source) -> None:
        source.add(f"first_column = tl.multiple_of(column, {self.tile.block_n})")
        self._emit_start(source)
        for name, start in self._iterations.items():
            source.add(f"start = {start}")
            self._emit_loads(source)
            self._emit_product(source, name)
        self._emit_results(source, self._unpack.shortfall)

    @property
    def _iterations(self) -> dict[str, int]:
        starts = range(0, self.matmul.size_k, self.tile.block_k)
        return {f"rows{index}": start for index, start in enumerate(starts)}
