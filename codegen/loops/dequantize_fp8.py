"""Print the K loop for 4-bit weights and e4m3 tokens, which converts the weights to e4m3 exactly.

Each token has one scale. A weight's scale is a power of two, so it goes into the weight's exponent, relative to the
largest scale of its output feature. That leaves nothing to scale inside the loop. e4m3 has room for a band of `BAND`
consecutive exponents. If an output feature's scales spread further, the loop runs again for each band.
"""

from __future__ import annotations

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.formats.reader import BAND, HEADROOM
from moe_compiler.codegen.loops.dequantize import SwapAbLoop, emit_after_last_matmul
from moe_compiler.codegen.parts.printer import by_name
from moe_compiler.codegen.parts.products import emit_scale_of
from moe_compiler.codegen.parts.source import Source, over


class DequantizeToFp8Loop(SwapAbLoop):
    """Prints a K loop that converts 4-bit weights to e4m3 in registers, and multiplies them by e4m3 tokens."""

    def arguments(self) -> dict[str, str]:
        return super().arguments() | by_name(f"{self.matmul.name}_ranges")

    def emit_helpers(self, source: Source) -> None:
        emit_after_last_matmul(source, self.settings)
        emit_scale_of(source, self.form)
        if not source.defines("unpack_to_fp8"):
            reader_of(self.form).emit_unpack_to_fp8(source, self.settings.inline_ptx)

    def emit_loop(self, source: Source) -> None:
        assert self._blocks.first.scales
        exponents = self._blocks.for_outputs(self._blocks.first.scales, over("start + run", self.form.group))
        self._emit_start(source)
        outputs = self.matmul.outputs
        source.add(f"ranges = tl.load({self.matmul.name}_ranges + expert * {outputs} + output).to(tl.int32)")
        source.add("largest = ranges & 255")
        with source.block("for band in range(tl.max(ranges >> 8), -1, -1):"):
            source.add(f"total *= 2.0**-{BAND}")
            with source.block(self.header):
                source.add(f"""
                    block = {self._blocks.block()}
                    exponents = {exponents}
                    rows = {self.rows.load(source, "start")}
                    block = after_last_matmul(block, start)
                    values = unpack_to_fp8(block, largest - {BAND} * band - exponents.to(tl.int32))
                    total = tl.dot(values, rows.T, total)
                """)
        index = "token" if self.matmul.is_first else "row"
        source.add(f"total *= tl.load({self.rows.name}_scales + {index}, row < end, 0.0)[None, :]")
        source.add("total *= scale_of(largest)")
        self._emit_results(source, 2.0**-HEADROOM)
