"""The widening loop for rows in e4m3, which have one scale each. The weights are widened to e4m3, and stay exact.

A weight's scale is a power of two, so it goes into the weight's exponent, relative to the largest scale of its output.
That leaves nothing to scale inside the loop. e4m3 has room for one band of such scales; where an output's scales spread
further, the loop runs again for each band.
"""

from __future__ import annotations

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.formats.reader import BAND, HEADROOM
from moe_compiler.codegen.parts.products import emit_scale_of
from moe_compiler.codegen.parts.source import Source, over, plus, times
from moe_compiler.codegen.parts.widening import WideningLoop, emit_after_last_matmul
from moe_compiler.lowering.ir.sizes import ceil_div, power_of_two


class WideningToFp8(WideningLoop):
    def emit_helpers(self, source: Source) -> None:
        emit_after_last_matmul(source, self.settings)
        emit_scale_of(source, self.form)
        if not source.defines("unpack_to_fp8"):
            reader_of(self.form).emit_unpack_to_fp8(source, self.settings.inline_ptx)

    def emit_loop(self, source: Source, header: str) -> None:
        assert self._first.scales
        self._emit_start(source)
        self._emit_range(source)
        with source.block(f"for band in range(tl.max(largest - least) // {BAND}, -1, -1):"):
            source.add(f"total *= {2.0**-BAND}")
            with source.block(header):
                source.add(f"""
                    block = {self._block()}
                    exponents = {self._for_outputs(self._first.scales, over("start + run", self.form.group))}
                    rows = {self.rows.load("start")}
                    block = after_last_matmul(block, start)
                    values = unpack_to_fp8(block, largest - {BAND} * band - exponents.to(tl.int32))
                    total = tl.dot(values, rows.T, total)
                """)
        index = "token" if self.step.matmul.is_first else "row"
        source.add(f"total *= tl.load({self.rows.name}_scales + {index}, row < end, 0.0)[None, :] * {2.0**-HEADROOM}")
        source.add("total *= scale_of(largest)")
        self._emit_results(source)

    @property
    def _words_at_once(self) -> int:
        return 4

    def _emit_range(self, source: Source) -> None:
        """Define each output's `largest` and `least` exponent. One of 0 is too small to count."""
        view, groups = self._first.scales, ceil_div(self.step.matmul.depth, self.form.group)
        assert view
        at_once = min(power_of_two(groups), 32)
        source.add("largest, least = tl.zeros_like(output), tl.full(output.shape, 255, tl.int32)")
        with source.block(f"for first_group in range(0, {groups}, {at_once}):"):
            address = plus(self._start(view), times("output", view.out_stride), times("group", view.in_stride))
            source.add(f"""
                group = tl.minimum(first_group + tl.arange(0, {at_once}), {groups - 1})[None, :]
                seen = tl.load({address}).to(tl.int32)
                largest = tl.maximum(largest, tl.max(seen, 1, keep_dims=True))
                least = tl.minimum(least, tl.min(tl.where(seen == 0, 255, seen), 1, keep_dims=True))
            """)
        source.add("least = tl.minimum(least, largest)")
