"""Print the kernels that lie between PyTorch's matmuls, for experts that all tokens run through.

Their tensors are `[slots, tokens, features]`, so a token's `row` in one is `slot * tokens + token`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from moe_compiler.codegen.parts.activation import emit_activation, emit_slopes
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import inner_values, scaled
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.source import Source, block_start, load, mask, over, plus, times
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.matmuls import up_matmul
from moe_compiler.lowering.ir.sizes import ceil_div, overhangs
from moe_compiler.lowering.schedule import dense
from moe_compiler.lowering.schedule.dense import Linear, in_slots, linears

TileStep = TypeVar("TileStep", bound=dense.InTiles, covariant=True)


def _branches(spec: BlockSpec) -> list[tuple[str, Linear, str]]:
    """Return, for each argument of the activation: its name, its layer, and where `column` lies in that one's rows."""
    return [
        (name, layer, plus(*(("2 * column", index) if layer.is_interleaved else ("column", index * spec.inner))))
        for layer in linears(spec)[:-1]
        for index, name in enumerate(layer.names)
    ]


def _emit_pre_activations(source: Source, spec: BlockSpec) -> None:
    for name, layer, column in _branches(spec):
        source.add(f"{name} = {load(f'{layer.pre} + row * {layer.outputs} + {column}', 'inside')}.to(tl.float32)")


def _weight(spec: BlockSpec) -> str:
    """Return the expression for the fp32 routing weight of each `token` in `slot`."""
    return f"{load(plus('weights', times('token', spec.top_k), 'slot'), 'token < tokens')}.to(tl.float32)"


def _inside(width: int, columns: int) -> str:
    return f"(token < tokens) & (column < {width})" if overhangs(width, columns) else "token < tokens"


class _InTiles(Printer[TileStep]):
    def emit_tile(self, source: Source) -> None:
        """Print the lines that set a program's `token` and `column`, and the mask `inside`."""
        rows, columns = Constant(self.step.rows, "BLOCK_M"), Constant(self.step.columns, "BLOCK_N")
        across = Constant(ceil_div(self.step.width, columns), "N_TILES")
        source.add(f"""
            token = {over("tl.program_id(0).to(tl.int64)", across)} * {rows} + tl.arange(0, {rows})[:, None]
            column = {plus(block_start("tl.program_id(0)", across, columns), f"tl.arange(0, {columns})[None, :]")}
            inside = {_inside(self.step.width, columns)}
        """)


class ActivatePrinter(_InTiles[dense.Activate]):
    """Prints the kernel that applies the activation to every expert's pre-activations."""

    def arguments(self) -> dict[str, str]:
        spec = self.step.spec
        return by_name(
            *(each.pre for each in linears(spec)[:-1]), spec.weight_at == "inner" and "weights", "h", "tokens"
        )

    def emit(self, source: Source) -> None:
        spec = self.step.spec
        emit_activation(source, spec)
        with self.kernel(source, "Compute a tile of one expert's activations."):
            self.emit_tile(source)
            source.add(f"slot = tl.program_id(1).to(tl.int64)\nrow = slot * tokens + token\nweight = {_weight(spec)}")
            _emit_pre_activations(source, spec)
            source.add(f"tl.store(h + row * {spec.inner} + column, {inner_values(spec, up_matmul(spec))}, mask=inside)")


class SumSlotsPrinter(_InTiles[dense.SumSlots]):
    """Prints the kernel that sums the experts' results for each token, with any routing weights that remain."""

    def arguments(self) -> dict[str, str]:
        return by_name("y", self.step.spec.weight_at == "output" and "weights", "out", "tokens")

    def emit(self, source: Source) -> None:
        spec, shape = (
            self.step.spec,
            f"({Constant(self.step.rows, 'BLOCK_M')}, {Constant(self.step.columns, 'BLOCK_N')})",
        )
        with self.kernel(source, "Sum a tile of the experts' results in fp32, in the order of their slots."):
            self.emit_tile(source)
            source.add(f"row = token\ntotal = tl.zeros({shape}, tl.float32)")
            with source.block(f"for slot in tl.static_range({spec.top_k}):"):
                values = f"{load(f'y + row * {spec.out_features} + column', 'inside')}.to(tl.float32)"
                source.add(
                    f"total += {values} * {_weight(spec)}" if spec.weight_at == "output" else f"total += {values}"
                )
                source.add("row += tokens")
            source.add(
                f"tl.store(out + token * {spec.out_features} + column, {scaled('total', spec.scale)}, mask=inside)"
            )


class ActivationGradientPrinter(Printer[dense.ActivationGradient]):
    """Prints the kernel that goes back through the routing weights and the activation, and sums for the biases."""

    @property
    def _biases(self) -> list[str]:
        """The names of the down projection's biases, if the kernel reads them."""
        bias = self.step.spec.down.bias
        return in_slots(self.step.spec, bias.operand) if bias and self.step.weighs_bias else []

    @property
    def _shape(self) -> tuple[int, int]:
        """The rows and columns that a program takes at a time."""
        return Constant(self.step.rows_at_once, "SUBTILE_M"), Constant(self.step.columns, "BLOCK_N")

    def arguments(self) -> dict[str, str]:
        step, pre = self.step, [each.pre for each in linears(self.step.spec)[:-1]]
        inputs = "d_h", *pre, "weights", step.reads_d_out and "d_out", *self._biases
        d_pre = [f"d_{name}" for name in pre if step.stores_d_pre]
        sums = step.stores_dots and "dots", bool(step.summed) and "bias_sums"
        return by_name(*inputs, *d_pre, step.stores_h and "h", *sums, "tokens")

    def emit(self, source: Source) -> None:
        step, rows, strips = self.step, Constant(self.step.rows, "BLOCK_M"), Constant(self.step.strips, "N_TILES")
        emit_slopes(source, step.spec)
        with self.kernel(
            source, "Take a tile of one expert's rows back through the activation, or sum one of `d_out`."
        ):
            source.add(f"""
                block, strip = {over("tl.program_id(0)", strips)}, tl.program_id(0) % {strips}
                slot, first = tl.program_id(1).to(tl.int64), block.to(tl.int64) * {rows}
                end = tl.minimum(first + {rows}, tokens)
                sums = bias_sums + (block.to(tl.int64) * {step.spec.top_k} + slot) * {_width(step.summed)}
            """)
            if not step.reads_d_out:
                return self._emit_inner_strip(source)
            with source.block(f"if strip < {Constant(step.inner_strips, 'INNER_TILES')}:"):
                self._emit_inner_strip(source)
            with source.block("else:"):
                self._emit_output_strip(source)

    def _emit_inner_strip(self, source: Source) -> None:
        step, spec, (rows, columns) = self.step, self.step.spec, self._shape
        names = [symbol.name for symbol in spec.branches]
        source.add(f"column = strip * {columns} + tl.arange(0, {columns})[None, :]")
        summed = [(name, layer, column) for name, layer, column in _branches(spec) if layer in step.summed]
        for name, _, _ in summed:
            source.add(f"{name}_sum = tl.zeros(({rows}, {columns}), tl.float32)")
        with self._loop(source, spec.inner):
            source.add(f"back = {load(f'd_h + row * {spec.inner} + column', 'inside')}.to(tl.float32)")
            _emit_pre_activations(source, spec)
            slopes = ", ".join(f"{name}_slope" for name in names)
            source.add(f"value, {slopes} = activation_and_slopes({', '.join(names)})")
            if step.stores_h:
                source.add(f"tl.store(h + row * {spec.inner} + column, value * factor, mask=inside)")
            for name, layer, column in _branches(spec):
                source.add(f"d_{name} = back * factor * {name}_slope")
                if step.stores_d_pre:
                    source.add(f"tl.store(d_{layer.pre} + row * {layer.outputs} + {column}, d_{name}, mask=inside)")
                if layer in step.summed:
                    source.add(f"{name}_sum += tl.where(inside, d_{name}, 0.0)")
            if step.stores_dots:
                self._emit_dots(source, "tl.where(inside, back * value, 0.0)")
        for name, layer, column in summed:
            self._emit_sum(source, layer, f"{name}_sum", column, spec.inner)

    def _emit_output_strip(self, source: Source) -> None:
        step, spec, (rows, columns) = self.step, self.step.spec, self._shape
        down, width, first = linears(spec)[-1], spec.out_features, Constant(step.inner_strips, "INNER_TILES")
        source.add(f"""
            column = (strip - {first}) * {columns} + tl.arange(0, {columns})[None, :]
            down_sum = tl.zeros(({rows}, {columns}), tl.float32)
        """)
        for slot, name in enumerate(self._biases):
            source.add(f"bias_at = tl.where(slot == {slot}, {name}, bias_at)" if slot else f"bias_at = {name}")
        if self._biases:
            source.add(f"bias = {load('bias_at + column', f'column < {width}')}.to(tl.float32)")
        with self._loop(source, width):
            source.add(f"d_y = {load(f'd_out + token * {width} + column', 'inside')}.to(tl.float32)")
            if down in step.summed:
                source.add(f"down_sum += {'d_y * factor' if spec.weight_at == 'output' else scaled('d_y', spec.scale)}")
            if self._biases:
                self._emit_dots(source, "d_y * bias")
        if down in step.summed:
            self._emit_sum(source, down, "down_sum", "column", width)

    @contextmanager
    def _loop(self, source: Source, width: int) -> Iterator[None]:
        """Put the lines added inside the `with` in a loop over a program's rows, which have `width` columns in all."""
        spec, (rows, columns) = self.step.spec, self._shape
        with source.block(f"for start in range(first, end, {rows}):"):
            source.add(f"""
                token = start + tl.arange(0, {rows})[:, None]
                row = slot * tokens + token
                inside = {_inside(width, columns)}
                factor = {scaled(_weight(spec), spec.scale)}
            """)
            yield

    def _emit_dots(self, source: Source, terms: str) -> None:
        spec, total = self.step.spec, f"tl.sum({terms}, 1, keep_dims=True)"
        at = plus("dots", times("(strip.to(tl.int64) * tokens + token)", spec.top_k), "slot")
        source.add(f"tl.store({at}, {scaled(total, spec.scale)}, mask=token < tokens)")

    def _emit_sum(self, source: Source, layer: Linear, terms: str, column: str, width: int) -> None:
        """Print the store of the sum of `terms` over a program's rows, for the gradient of a layer's bias."""
        at = plus("sums", _width(self.step.summed[: self.step.summed.index(layer)]), column)
        masked = mask(overhangs(width, self.step.columns) and f"column < {width}")
        source.add(f"tl.store({at}, tl.sum({terms}, 0, keep_dims=True){masked})")


def _width(layers: tuple[Linear, ...]) -> int:
    return sum(each.outputs for each in layers)
