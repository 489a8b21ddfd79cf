"""Print a backward matmul's loads of packed weights and their scales, `block_k` output features at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.products import emit_scale_of
from moe_compiler.codegen.parts.source import Source, as_int64, load, over, plus, pointing_to, times, triton_type
from moe_compiler.codegen.parts.weights import as_scale, expert_start, weight_parameters
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.ir.sizes import ceil_div, needs_int64, overhangs
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.steps import GroupedMatmul

_POWERS_OF_TWO = """
    # Shift two of a word's bytes into the exponents of two bf16 values. The least power is subnormal.
    CODE: tl.constexpr = (
        "{ .reg .b32 a, b; prmt.b32 a, $2, 0, $3; shl.b32 a, a, 7; mov.b32 b, 0x00400040; max.bf16x2 a, a, b; "
        "mov.b32 {$0, $1}, a; }"
    )
    inputs = [fours[:, :, :, None], 0x4140 + 0x202 * tl.arange(0, 2)[None, None, None, :]]
    even, odd = tl.inline_asm_elementwise(CODE, "=h,=h,r,r", inputs, (tl.bfloat16, tl.bfloat16), True, 1)
    return tl.join(even, odd).reshape(fours.shape[0], fours.shape[1], 4 * fours.shape[2]).to(tl.float32)
"""


@dataclass(frozen=True)
class TransposedBlocks:
    """Prints the addresses and the loads of one tile's packed weights, scales and zero points, for `UnpackTransposed`.

    The matmul's views are transposed: `in_stride` steps along K, and `out_stride` over entries or groups of scales. The
    surrounding kernel must define `expert` and `first_column`.
    """

    step: GroupedMatmul
    form: Format
    settings: Settings
    scales_in_entry: int  # that are loaded for each output feature

    @property
    def entries(self) -> int:
        """The number of packed entries, of `BLOCK` features each, in a tile's columns."""
        return Constant(self.step.tile.block_n // BLOCK, "BLOCK_ENTRIES")

    def arguments(self) -> dict[str, str]:
        """Return the kernel's parameters for the weights, as pointers or as a TMA descriptor, with their values."""
        spec, matmul, view, words = self.step.spec, self.step.matmul, self._projection.weight, self.form.storage.words
        if not self.step.tile.tma_weights:
            return {name: name for name in weight_parameters(spec, [view])}
        shape = [spec.experts, self._stored_entries, matmul.size_k, words]
        strides = [view.expert_stride, view.out_stride, view.in_stride, 1]
        block = [1, self.entries, self.step.tile.block_k, words]
        return {f"{matmul.name}_blocks": f"TensorDescriptor({spec.names[view.operand]}, {shape}, {strides}, {block})"}

    def emit_helpers(self, source: Source) -> None:
        """Define the Triton functions that decode scales and zero points."""
        if self._decodes_exponents_by_ptx:
            with source.kernel("powers_of_two", ["fours"], "Return 2^(byte - 127) for each byte, along the last axis."):
                return source.add(_POWERS_OF_TWO)
        emit_scale_of(source, self.form, self.settings.native_fp8)
        if any(view and self._loads_in_fours(view) for view in (self._projection.scales, self._projection.zeros)):
            doc = "Return four values for each int32 along the last axis, whose low bits are its bytes."
            with source.kernel("bytes_of", ["fours"], doc):
                source.add("""
                    shifted = fours[:, :, :, None] >> 8 * tl.arange(0, 4)[None, None, None, :]
                    return shifted.reshape(fours.shape[0], fours.shape[1], 4 * fours.shape[2])
                """)

    def emit_indices(self, source: Source) -> None:
        """Print the lines that set the indices that the loads use."""
        entry, count = f"first_column // {BLOCK} + tl.arange(0, {self.entries})", self.scales_in_entry
        if overhangs(self._stored_entries, self.entries):
            entry = f"({entry}) % {self._stored_entries}"
        source.add(f"""
            entry = {entry}
            run = entry[:, None] * {BLOCK} + tl.arange(0, {count})[None, :] * {BLOCK // count}  # its first feature
            k = tl.arange(0, {self.step.tile.block_k})
            fourth = tl.arange(0, {self.step.tile.block_k} // 4)[None, None, :]
        """)

    def emit_loads(self, source: Source) -> None:
        """Print the lines that set `block`, `scales` and any `zeros`, from K index `start` on."""
        group, words = self.form.group, self.form.storage.words
        source.add(f"block = {self._block()}")
        if 0 < group < words:  # two scale groups per code position
            self._emit_scales(source, "early_scales", "run")
            self._emit_scales(source, "late_scales", f"run + {group}")
            source.add(f"""
                is_early = tl.arange(0, {words})[None, None, :, None] < {group}
                scales = tl.where(is_early, early_scales, late_scales)
            """)
        else:
            self._emit_scales(source, "scales", "run")
        if view := self._projection.zeros:
            source.add(f"zeros = {self._by_group(view, 'run')}.to(tl.float32)[:, :, None, :]")

    @property
    def _projection(self) -> Projection:
        return self.step.matmul.projections[0][1]

    @property
    def _stored_entries(self) -> int:
        return ceil_div(self.step.matmul.width, BLOCK)

    def _block(self) -> str:
        view, tile, words = self._projection.weight, self.step.tile, self.form.storage.words
        if tile.tma_weights:
            block = f"{self.step.matmul.name}_blocks.load([expert, first_column // {BLOCK}, start, 0])"
            return f"{block}.reshape({self.entries}, {tile.block_k}, {words})"
        entry = as_int64("entry[:, None, None]", needs_int64(2 * self._stored_entries * view.out_stride))
        output, word = "(start + k)[None, :, None]", f"tl.arange(0, {words})[None, None, :]"
        address = plus(self._start(view), times(entry, view.out_stride), times(output, view.in_stride), word)
        return load(address, self._inside(output))

    def _emit_scales(self, source: Source, name: str, feature: str) -> None:
        """Print the lines that set `name` to the fp32 scales of the runs that start at `feature`, times any global."""
        assert self._projection.scales
        if self._decodes_exponents_by_ptx:
            source.add(f"{name} = powers_of_two({self._fours(self._projection.scales, feature)})")
        else:
            source.add(f"{name} = {as_scale(self.form, self._by_group(self._projection.scales, feature))}")
        if view := self._projection.global_scales:
            factors = load(plus(self._start(view), times("(start + k)", view.in_stride)), self._inside("start + k"))
            source.add(f"{name} *= {factors}[None, None, :]")
        count, runs, block_k = self.scales_in_entry, self.form.storage.per_word, self.step.tile.block_k
        if count < runs:
            source.add(f"""
                {name} = {name}[:, :, None, :].broadcast_to({self.entries}, {count}, {runs // count}, {block_k})
                {name} = {name}.reshape({self.entries}, {runs}, {block_k})
            """)
        source.add(f"{name} = {name}[:, :, None, :]")

    def _by_group(self, view: View, feature: str) -> str:
        """Return the expression that loads a scale or a zero point for each entry, run and index along K."""
        if self._loads_in_fours(view):
            dtype = triton_type(self.step.spec.operands[view.operand].dtype)
            return f"bytes_of({self._fours(view, feature)}).to({dtype})"
        output = "(start + k)[None, None, :]"
        return load(plus(self._group_start(view, feature), times(output, view.in_stride)), self._inside(output))

    def _fours(self, view: View, feature: str) -> str:
        """Return the expression that loads what `_by_group` does, with four bytes along K in each int32."""
        first = pointing_to(torch.int32, plus(self._group_start(view, feature), "start"))
        return load(f"{first} + fourth", self._inside("start + 4 * fourth"))

    def _group_start(self, view: View, feature: str) -> str:
        group = times(f"({over(feature, self.form.group)})[:, :, None]", view.out_stride) if self.form.group else ""
        return plus(self._start(view), group)

    @property
    def _decodes_exponents_by_ptx(self) -> bool:
        """Whether PTX decodes scales that are exponents. A thread has many here, so each instruction counts."""
        assert self._projection.scales
        are_exponents = self.form.storage.scale_code == "e8m0" and not self._projection.zeros
        return are_exponents and self.settings.inline_ptx and self._loads_in_fours(self._projection.scales)

    def _loads_in_fours(self, view: View) -> bool:
        """Tell whether scales or zero points of one byte are loaded as int32. Triton prefetches no narrower load."""
        are_bytes = self.step.spec.operands[view.operand].dtype.itemsize == 1 and view.in_stride == 1
        steps = view.expert_stride, view.out_stride, self.step.matmul.size_k
        return are_bytes and self.settings.aligned and math.gcd(*steps) % 4 == 0

    def _inside(self, index: str) -> str | bool:
        """Return the condition that an index along K lies inside the matrix, or False if it always does."""
        size_k = self.step.matmul.size_k
        return overhangs(size_k, self.step.tile.block_k) and f"{index} < {size_k}"

    def _start(self, view: View) -> str:
        return expert_start(self.step.spec, view, self.settings.aligned)
