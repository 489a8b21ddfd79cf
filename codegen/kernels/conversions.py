"""Print the kernels that prepare a matmul's operands: dequantise, transpose, quantise, and find the scales' ranges."""

from __future__ import annotations

from moe_compiler.codegen.formats.reader import BAND
from moe_compiler.codegen.parts.constants import Constant, with_constants
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.products import (
    before_padding,
    dequantized,
    each_run,
    emit_dequantize,
    emit_quantize,
    group_scales,
)
from moe_compiler.codegen.parts.source import Source, as_int64, block_start, counted, load, mask, over, plus, times
from moe_compiler.codegen.parts.weights import (
    expert_start,
    load_scales,
    matrix_offsets,
    scale_address,
    weight_parameters,
)
from moe_compiler.lowering.ir.formats import BLOCK, in_whole_groups
from moe_compiler.lowering.ir.matmuls import single_panels
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.ir.sizes import ceil_div, needs_int64, overhangs
from moe_compiler.lowering.schedule import steps


class DequantizePrinter(Printer[steps.Dequantize]):
    """Prints the kernel that copies a matmul's weights into the tokens' dtype, dequantising them if need be."""

    @property
    def _copies(self) -> list[View]:
        return [projection.weight for _, projection in self.step.dense.projections]

    @property
    def _takes_turns(self) -> bool:
        return self.step.at_once < self.step.spec.experts

    def arguments(self) -> dict[str, str]:
        read = [view for _, each in self.step.stored.projections for view in (each.weight, *each.scaling)]
        copies = weight_parameters(self.step.dense_spec, self._copies)
        return by_name(*weight_parameters(self.step.spec, read), *copies, self._takes_turns and "first_expert")

    def emit(self, source: Source) -> None:
        spec, matmul, tile = self.step.spec, self.step.stored, with_constants(self.step.tile)
        blocks = Constant(ceil_div(matmul.size_k, tile.block_k), "K_TILES")
        emit_dequantize(source, spec, self.settings)
        expert = plus("first_expert" if self._takes_turns else "", "tl.program_id(1)")
        if overhangs(spec.experts, self.step.at_once):  # the spare programs repeat the last expert's work
            expert = f"tl.minimum({expert}, {spec.experts} - 1)"
        with self.kernel(source, "Convert one block of each matrix of one expert."):
            source.add(f"""
                expert, start = {expert}, {block_start("tl.program_id(0)", blocks, tile.block_k) or 0}
                first_column = {over("tl.program_id(0)", blocks)} * {tile.block_n}
                column = first_column + tl.arange(0, {tile.block_n})[None, :]
            """)
            panels = single_panels(matmul.projections)
            readers = [PanelReader(spec, matmul, panel, tile, self.settings.aligned) for panel in panels]
            readers[0].emit_k_indices(source)
            for reader, copy in zip(readers, self._copies, strict=True):
                reader.emit_addresses(source)
                source.add(f"block = {reader.load()}")
                with each_run(source, spec) as (run, start):
                    values, scales = dequantized(reader, "block", run, start), group_scales(source, reader, start)
                    if spec.format and not scales:
                        projection = dict(matmul.projections)[reader.panel.name]
                        scales = load_scales(spec, projection, matmul, self.settings.aligned, tile.block_n, "")
                    source.add(f"feature = {start} + k[:, None]")
                    address = plus(
                        expert_start(self.step.dense_spec, copy, True),
                        matrix_offsets(copy, matmul, "column", "feature"),
                    )
                    masked = mask(
                        overhangs(matmul.width, tile.block_n) and f"(column < {matmul.width})",
                        overhangs(matmul.size_k, tile.block_k) and f"(feature < {matmul.size_k})",
                    )
                    source.add(f"at = {address}")
                    source.add(f"values = {values}.to(tl.float32) * {scales}" if scales else f"values = {values}")
                    source.add(f"tl.store(at, values{masked})")


class TransposePrinter(Printer[steps.Transpose]):
    """Prints the kernel that writes the transpose of a contiguous matrix."""

    def arguments(self) -> dict[str, str]:
        return by_name("matrix", "out")

    def emit(self, source: Source) -> None:
        rows, columns, block = self.step.rows, self.step.columns, Constant(self.step.block, "BLOCK")
        program, across = (
            as_int64("tl.program_id(0)", needs_int64(rows * columns)),
            Constant(ceil_div(columns, block), "N_TILES"),
        )
        inside = mask(
            overhangs(rows, block) and f"(row < {rows})", overhangs(columns, block) and f"(column < {columns})"
        )
        with self.kernel(source, f"Transpose a block of {block} by {block}."):
            source.add(f"""
                row = {over(program, across)} * {block} + tl.arange(0, {block})[:, None]
                column = {plus(block_start(program, across, block), f"tl.arange(0, {block})[None, :]")}
                values = tl.load(matrix + row * {columns} + column{inside})
                tl.store(out + column * {rows} + row, values{inside})
            """)


class QuantizeTokensPrinter(Printer[steps.QuantizeTokens]):
    """Prints the kernel that quantises the tokens to 8 bits, with a scale for each group of `BLOCK` features."""

    def arguments(self) -> dict[str, str]:
        return by_name("x", "x8", "x8_scales", "pairs")

    def emit(self, source: Source) -> None:
        spec, count, size = self.step.spec, Constant(self.step.groups, "BLOCK_M"), Constant(BLOCK, "GROUP_SIZE")
        groups = Constant(ceil_div(spec.hidden, BLOCK), "K_GROUPS")
        assert spec.format
        emit_quantize(source, spec.format, self.settings)
        is_int64 = needs_int64((self.settings.max_tokens + count) * groups * BLOCK)
        in_width = overhangs(spec.hidden, BLOCK) and before_padding("column", spec.hidden, "pairs")
        with self.kernel(source, f"Quantise {count} groups of {BLOCK} features."):
            source.add(f"""
                group = {as_int64("tl.program_id(0)", is_int64)} * {count} + tl.arange(0, {count})
                token = {over("group", groups)}
                is_token = token < pairs // {spec.slots}
                column = {plus(block_start("group[:, None]", groups, size), f"tl.arange(0, {size})[None, :]")}
                at = {times("token[:, None]", spec.hidden)} + column
                values, scale = quantize({load("x + at", "is_token[:, None]", in_width)}.to(tl.float32))
                tl.store(x8 + token[:, None] * {in_whole_groups(spec.hidden)} + column, values, mask=is_token[:, None])
                tl.store(x8_scales + group, scale, mask=is_token)
            """)


class QuantizeRowsPrinter(Printer[steps.QuantizeRows]):
    """Prints the kernel that quantises a matmul's input to 8 bits, with one scale for each row."""

    def arguments(self) -> dict[str, str]:
        tensor = self.step.tensor
        return by_name(tensor, f"{tensor}8", f"{tensor}8_scales", "pairs")

    def emit(self, source: Source) -> None:
        step, spec, stored = self.step, self.step.spec, in_whole_groups(self.step.matmul.size_k)
        assert spec.format
        emit_quantize(source, spec.format, self.settings)
        is_int64 = needs_int64((self.settings.max_tokens * spec.slots + step.rows) * step.columns)
        in_width = overhangs(step.matmul.size_k, step.columns) and before_padding("column", step.matmul.size_k, "pairs")
        rows = load(
            f"{step.tensor} + {times('row[:, None]', step.matmul.size_k)} + column", "is_row[:, None]", in_width
        )
        block_m = Constant(step.rows, "BLOCK_M")
        in_stored = mask("is_row[:, None]", overhangs(stored, step.columns) and f"(column < {stored})")
        with self.kernel(source, f"Quantise {counted(step.rows, 'row')} of `{step.tensor}`."):
            source.add(f"""
                row = {times(as_int64("tl.program_id(0)", is_int64), block_m)} + tl.arange(0, {block_m})
                is_row = row < {over("pairs", spec.slots if step.count == "tokens" else 1)}
                column = tl.arange(0, {Constant(step.columns, "BLOCK_N")})[None, :]
                values, scale = quantize({rows}.to(tl.float32))
                tl.store({step.tensor}8 + row[:, None] * {stored} + column, values{in_stored})
                tl.store({step.tensor}8_scales + row, scale, mask=is_row)
            """)


class ScaleRangesPrinter(Printer[steps.ScaleRanges]):
    """Prints the kernel that finds the largest exponent among each output feature's scales, and their spread.

    The spread is counted in bands of `BAND` exponents. `DequantizeToFp8Loop` runs once for each band.
    """

    @property
    def _scales(self) -> View:
        scales = self.step.matmul.projections[0][1].scales
        assert scales
        return scales

    def arguments(self) -> dict[str, str]:
        return by_name(*weight_parameters(self.step.spec, [self._scales]), f"{self.step.matmul.name}_ranges")

    def emit(self, source: Source) -> None:
        step, view = self.step, self._scales
        assert step.spec.format
        groups, start = ceil_div(step.matmul.size_k, step.spec.format.group), expert_start(step.spec, view, True)
        at_once, block_n = (
            Constant(ceil_div(groups, ceil_div(groups, 32)), "AT_ONCE"),
            Constant(step.columns, "BLOCK_N"),
        )
        in_width = overhangs(step.matmul.outputs, step.columns) and f"output < {step.matmul.outputs}"
        address = scale_address(start, view, "output", "group")
        doc = f"Find the spread of {block_n} outputs' exponents. An exponent of 0 is too small to count."
        with self.kernel(source, doc):
            source.add(f"""
                expert, output = tl.program_id(1), tl.program_id(0) * {block_n} + tl.arange(0, {block_n})
                largest, least = tl.zeros_like(output), tl.zeros_like(output) + 255
            """)
            with source.loop("first", groups, at_once) as first:
                group = f"tl.minimum(first + place, {groups - 1})" if first else "place"
                source.add(f"""
                    for place in tl.static_range({at_once}):
                        group = {group}
                        exponents = {load(address, in_width)}.to(tl.int32)
                        largest = tl.maximum(largest, exponents)
                        least = tl.minimum(least, tl.where(exponents == 0, 255, exponents))
                """)
            source.add(f"""
                last_band = tl.maximum(largest - least, 0) // {BAND}
                at = {step.matmul.name}_ranges + expert * {step.matmul.outputs} + output
                tl.store(at, largest | last_band << 8{mask(in_width)})
            """)
