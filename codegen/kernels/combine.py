"""Print the kernels that move values between token order and expert order: combine, spread and their relatives.

The table `position` gives the sorted row of each (token, expert) pair. A position outside `[0, pairs)` is a slot with
no expert. It adds exactly zero, whatever its routing weight.
"""

from __future__ import annotations

from typing import TypeVar

from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import routing_weight, scaled
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.source import Source, as_int64, block_start, load, mask, over, plus, times
from moe_compiler.codegen.parts.weights import load_bias, weight_parameters
from moe_compiler.lowering.ir.block import Routing
from moe_compiler.lowering.ir.matmuls import down_matmul
from moe_compiler.lowering.ir.sizes import ceil_div, needs_int64, overhangs
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings

_BLOCK_N = Constant(256, "BLOCK_N")  # the columns in one turn of a loop along whole rows
TokenStep = TypeVar("TokenStep", bound=steps.ByToken, covariant=True)


def _start_of(row: str, routing: Routing, settings: Settings, width: int, columns: int) -> str:
    """Return the expression for the offset of a row in a matrix of `width` columns, in int64 if that is needed."""
    return times(as_int64(row, needs_int64(settings.max_tokens * routing.slots * width + columns)), width)


class _ByToken(Printer[TokenStep]):
    @property
    def block_n(self) -> int:
        return Constant(self.step.columns, "BLOCK_N")

    @property
    def in_width(self) -> str:
        return f"(column < {self.step.width})" if overhangs(self.step.width, self.step.columns) else ""

    def start_of(self, row: str) -> str:
        return _start_of(row, self.step.routing, self.settings, self.step.width, self.step.columns)

    def emit_place(self, source: Source) -> None:
        """Print the kernel lines that set `token` and `column`: the token and features that a thread block handles."""
        columns, blocks = self.block_n, Constant(ceil_div(self.step.width, self.block_n), "N_TILES")
        source.add(f"""
            token = {over("tl.program_id(0)", blocks)}
            column = {plus(block_start("tl.program_id(0)", blocks, columns), f"tl.arange(0, {columns})")}
        """)

    def emit_slot(self, source: Source) -> None:
        """Print the kernel lines that find `row`, the expert-sorted row of a token's top-k choice number `slot`.

        They also set `pair`, the choice's flat index, and masks that are false if the choice has no expert.
        """
        source.add(f"""
            pair = {times("token", self.step.routing.slots)} + slot
            row = tl.load(position + pair)
            is_routed = (row >= 0) & (row < pairs)
            rows = tl.full(({self.block_n},), row, row.dtype)  # Triton 3.9 cannot interpret a scalar mask
            routed = (rows >= 0) & (rows < pairs)
        """)


class CombinePrinter(_ByToken[steps.Combine]):
    """Prints the kernel that sums each token's sorted rows of `y` into `out`, with or without routing weights."""

    def arguments(self) -> dict[str, str]:
        return by_name("y", "position", self.step.weighted and "weights", "out", "pairs")

    def emit(self, source: Source) -> None:
        with self.kernel(source, "Sum each token's rows in fp32, in the order of its slots."):
            self.emit_place(source)
            source.add(f"total = tl.zeros(({self.block_n},), tl.float32)")
            with source.block(f"for slot in tl.static_range({self.step.routing.slots}):"):
                self.emit_slot(source)
                value = load(f"y + {self.start_of('row')} + column", "routed", self.in_width)
                source.add(f"values = {value}.to(tl.float32)")
                weight = f" * tl.where(is_routed, {routing_weight(self.step.routing)}, 0.0)"
                source.add(f"total += values{weight if self.step.weighted else ''}")
            address = f"out + {self.start_of('token')} + column"
            source.add(f"tl.store({address}, {scaled('total', self.step.scale)}{mask(self.in_width)})")


class SpreadPrinter(_ByToken[steps.Spread]):
    """Prints the kernel that copies each token to its sorted rows of `y`, with or without routing weights."""

    def arguments(self) -> dict[str, str]:
        return by_name(self.step.tensor, "position", self.step.weighted and "weights", "y", "pairs")

    def emit(self, source: Source) -> None:
        with self.kernel(source, "Read a token once, and write it to each of its rows."):
            self.emit_place(source)
            source.add(f"values = tl.load({self.step.tensor} + {self.start_of('token')} + column{mask(self.in_width)})")
            with source.block(f"for slot in tl.static_range({self.step.routing.slots}):"):
                self.emit_slot(source)
                value = (
                    f"values.to(tl.float32) * {routing_weight(self.step.routing)}" if self.step.weighted else "values"
                )
                source.add(f"tl.store(y + {self.start_of('row')} + column, {value}{mask('routed', self.in_width)})")


class ClearPrinter(Printer[steps.Clear]):
    """Prints the kernel that zeros the rows of `y` that belong to no (token, expert) pair."""

    def arguments(self) -> dict[str, str]:
        return by_name("y", self.step.table, "pairs")

    def emit(self, source: Source) -> None:
        rows, width = Constant(self.step.rows, "BLOCK_M"), self.step.width
        is_spare = {
            "order": "tl.load(order + row, mask=row < pairs) < 0",
            "starts": f"row >= tl.load(starts + {self.step.routing.experts})",
        }[self.step.table]
        with self.kernel(source, "Zero the rows that belong to no pair."):
            source.add(f"""
                row = tl.program_id(0) * {rows} + tl.arange(0, {rows})[:, None]
                is_spare = (row < pairs) & ({is_spare})
            """)
            with source.block("if tl.max(is_spare.to(tl.int32)):"), source.loop("start", width, _BLOCK_N) as start:
                source.add(f"""
                    column = {plus(start, f"tl.arange(0, {_BLOCK_N})[None, :]")}
                    at = y + row.to(tl.int64) * {width} + column
                    tl.store(at, 0{mask("is_spare", overhangs(width, _BLOCK_N) and f"(column < {width})")})
                """)


class RoutingGradientPrinter(Printer[steps.RoutingGradient]):
    """Prints the kernel that computes the gradient of each (token, expert) pair's routing weight."""

    def arguments(self) -> dict[str, str]:
        block = self.step.bias_of
        bias = ["ids", *weight_parameters(block, [block.down.bias])] if block and block.down.bias else []
        terms = [
            bool(self.step.partials) and "partials",
            bool(self.step.dots_rows or block) and ("d_out" if block else "x"),
            self.step.dots_rows and "y",
            *bias,
        ]
        return by_name(*terms, "position", "d_weights", "pairs")

    def start_of(self, row: str) -> str:
        return _start_of(row, self.step.routing, self.settings, self.step.width, _BLOCK_N)

    def emit(self, source: Source) -> None:
        spec, block, count = self.step.routing, self.step.bias_of, Constant(self.step.pairs, "BLOCK_M")
        with self.kernel(source, f"Compute the gradients of {count} pairs' routing weights."):
            source.add(f"""
                pair = tl.program_id(0) * {count} + tl.arange(0, {count})
                is_pair = pair < pairs
                row = tl.load(position + pair, mask=is_pair, other=-1)
                routed = (row >= 0)[:, None]
                total = tl.zeros(({count},), tl.float32)
            """)
            if partials := Constant(self.step.partials, "PARTIALS"):
                with source.loop("start", partials, 16) as start:
                    address = f"partials + {times('row.to(tl.int64)[:, None]', partials)} + part"
                    source.add(f"part = {plus(start, 'tl.arange(0, 16)[None, :]')}")
                    source.add(f"total += tl.sum({load(address, 'routed', f'(part < {partials})')}, 1)")
            if block:
                source.add("expert = tl.load(ids + pair, mask=row >= 0, other=0).to(tl.int64)[:, None]")
            if self.step.dots_rows or block:
                with source.loop("start", self.step.width, _BLOCK_N) as start:
                    source.add(f"column = {plus(start, f'tl.arange(0, {_BLOCK_N})[None, :]')}")
                    source.add(f"inside = routed & (column < {self.step.width})")
                    tokens = "d_out" if block else "x"
                    ours = load(f"{tokens} + {self.start_of(f'(pair // {spec.slots})[:, None]')} + column", "inside")
                    theirs = load(f"y + {self.start_of('row[:, None]')} + column", "inside") + ".to(tl.float32)"
                    if block and block.down.bias:
                        column = f"(column % {self.step.width})"
                        bias = load_bias(block, block.down.bias, down_matmul(block), self.settings.aligned, column)
                        theirs = f"tl.where(inside, {bias}, 0.0)"
                    source.add(f"left = {ours}.to(tl.float32)\nright = {theirs}\ntotal += tl.sum(left * right, 1)")
            source.add(f"tl.store(d_weights + pair, {scaled('total', self.step.scale)}, mask=is_pair)")
