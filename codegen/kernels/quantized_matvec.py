"""Print the K loop of a matrix-vector kernel over quantised weights.

K is cut into chunks of `LANES` stored words (lanes). Blocks have the axes [column, slot, chunk, lane], or have column
and chunk exchanged: whichever makes Triton give each thread the lanes of one chunk for all columns. A thread converts
its inputs once and sums their products by itself. It then scales the sum, which is right because the features of one
sum lie within one scale group.
"""

from __future__ import annotations

from dataclasses import dataclass

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.products import dequantization, runs_of
from moe_compiler.codegen.parts.source import Source, grouped, load, over, plus, times
from moe_compiler.codegen.parts.weights import (
    as_scale,
    expert_start,
    k_offset,
    matrix_offsets,
    scale_address,
    scale_row,
)
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.tiles import LANES, Strip

_LANES = Constant(LANES, "LANES")


def read_column(matmul: Matmul, strip: Strip) -> str:
    """Return the name of the kernel's variable with the columns to read, which wrap around past the last column."""
    return "read_column" if overhangs(matmul.width, strip.block_n) else "column"


@dataclass(frozen=True)
class QuantizedStrips:
    """Prints the dot products of one thread block's columns (its strip) in a matvec over quantised weights."""

    spec: BlockSpec
    form: Format
    settings: Settings
    matmul: Matmul
    strip: Strip
    columns_first: bool

    def emit_sums(self, source: Source, rows: str) -> None:
        """Print the K loop, and define each projection's result for the input vector at the pointer `rows`.

        The surrounding kernel must define `expert`, and the variable that `read_column` names.
        """
        self._emit_addresses(source, rows)
        if self._has_slots:
            source.add("# Only `h` comes from the previous kernel, so the first weights load while it still runs.")
        self._emit_loads(source, "")
        source.follow_previous_kernel(self.settings.dependent_launch and self._has_slots)
        self._emit_products(source, "")
        if self.matmul.size_k > self.strip.block_k:
            with source.block(f"for start in range({self.strip.block_k}, {self.matmul.size_k}, {self.strip.block_k}):"):
                self._emit_loads(source, "start")
                self._emit_products(source, "start")
        factor = reader_of(self.form).left_out(dequantization(self.spec, self.form, self.settings, in_matvec=True))
        for name, projection in self.matmul.projections:
            terms = f"{name}_terms" if self.form.group else f"{name}_terms * tl.load({name}_scales_at).to(tl.float32)"
            if projection.global_scales:
                terms += f" * tl.load({name}_global_scales_at)"
            chunks = f"tl.sum({terms}, 3)"
            total = f"tl.sum({chunks}, 2).T" if self.columns_first else f"tl.sum({chunks}, 0)"
            total = total if self._has_slots else f"tl.sum({total}, 0)"
            source.add(f"{name} = {total} * {factor}" if factor != 1 else f"{name} = {total}")

    @property
    def _has_slots(self) -> bool:
        """Whether a thread block computes all of a token's slots at once, as it does in the second matmul."""
        return not self.matmul.is_first

    @property
    def _is_packed(self) -> bool:
        return self.form.storage.is_packed

    def _by_slot(self, value: str) -> str:
        return f"{grouped(value)}[None, :, :, None]" if self._has_slots else value

    def _emit_addresses(self, source: Source, rows: str) -> None:
        chunks, in_block = self.strip.block_k // (LANES * len(runs_of(self.spec))), self.form.storage.words // LANES
        first = (
            f"chunk // {in_block} * {BLOCK} + chunk % {in_block} * {_LANES}" if self._is_packed else f"chunk * {_LANES}"
        )
        axes = ["[:, None, None, None]", "[None, None, :, None]"]
        of_rows, of_chunks = axes if self.columns_first else reversed(axes)
        source.add(f"""
            chunk = tl.arange(0, {Constant(chunks, "CHUNKS")}){of_chunks}
            row = {read_column(self.matmul, self.strip)}{of_rows}
            lane = tl.arange(0, {_LANES})[None, None, None, :]
            first = {first}
            k = first + lane
            rows_at = {self._by_slot(rows)} + k
        """)
        for name, projection in self.matmul.projections:
            entry = f"(chunk // {in_block})" if self._is_packed else "k"
            words = f"chunk % {in_block} * {_LANES} + lane" if self._is_packed else ""
            offsets = matrix_offsets(projection.weight, self.matmul, "row", entry)
            source.add(f"{name}_at = {plus(self._start(projection.weight), offsets, words)}")
            for kind in ("scales", "zeros", "global_scales"):
                if view := getattr(projection, kind):
                    source.add(f"{name}_{kind}_at = {self._of_rows(view, projection)}")

    def _start(self, view: View) -> str:
        start = expert_start(self.spec, view, self.settings.aligned)
        return self._by_slot(start) if view.expert_stride else start

    def _of_rows(self, view: View, projection: Projection) -> str:
        """Return the expression for the addresses of the scales or zero points of a thread block's output features.

        The addresses are those of the first scale group along K.
        """
        rows, columns = self.form.storage.scale_rows, self.strip.block_n
        is_shared = rows > 1 and rows % columns == 0 and projection.first_row % columns == 0
        output = times("tl.program_id(0)", columns) if is_shared else "row"
        return scale_address(self._start(view), view, scale_row(self.form.storage, output, projection.first_row))

    def _k_mask(self, feature: str, size_k: int) -> str | bool:
        return overhangs(size_k, self.strip.block_k) and f"({feature} < {size_k})"

    def _emit_loads(self, source: Source, start: str) -> None:
        size_k, routed = self.form.padded(self.matmul.size_k), self._has_slots and self._by_slot("routed")
        for name, projection in self.matmul.projections:
            step = start and k_offset(
                projection.weight, self.matmul, f"({start} // {BLOCK})" if self._is_packed else start
            )
            block = load(plus(f"{name}_at", step), routed, self._k_mask(plus(start, "k"), size_k))
            source.add(f"{name}_block = {block}")
            assert projection.scales
            for run in runs_of(self.spec):
                feature = plus(start, "first", run * self.form.storage.words)
                if self.form.group:
                    scale = self._load_for_group(f"{name}_scales_at", projection.scales, feature)
                    source.add(f"{name}_scale{run} = {as_scale(self.form, scale)}")
                if projection.zeros:
                    zero = self._load_for_group(f"{name}_zeros_at", projection.zeros, feature)
                    source.add(f"{name}_zero{run} = {zero}.to(tl.float32)")

    def _load_for_group(self, pointer: str, view: View, feature: str) -> str:
        if not self.form.group:
            return load(pointer)
        inside = view.in_stride != 0 and self._k_mask(feature, self.form.padded(self.matmul.size_k))
        return load(scale_address(pointer, view, group=over(feature, self.form.group)), inside)

    def _emit_products(self, source: Source, start: str) -> None:
        routed = self._has_slots and self._by_slot("routed")
        for run in runs_of(self.spec):
            skip = run * self.form.storage.words
            k_mask = self._k_mask(plus(start, "k", skip), self.matmul.size_k)
            source.add(f"values = {load(plus('rows_at', start, skip), routed, k_mask)}.to(tl.float32)")
            for name in self.matmul.results:
                weights = f"{reader_of(self.form).dequantized(f'{name}_block', run)}.to(tl.float32)"
                term = f"tl.sum(values * {weights}, 3, keep_dims=True)"
                if self.form.storage.has_zeros:
                    term = f"({term} - tl.sum(values, 3, keep_dims=True) * {name}_zero{run})"
                scale = f" * {name}_scale{run}" if self.form.group else ""
                source.add(f"{name}_terms {'+=' if start or run else '='} {term}{scale}")
