"""Print the kernels that lie between PyTorch's matmuls, for experts that all tokens run through.

Their tensors are `[slots, tokens, features]`, so a token's `row` in one is `slot * tokens + token`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from moe_compiler.codegen.parts.activation import emit_activation, emit_slopes
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import inner_values, scaled
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.slots import branches, emit_slots_pointer, existing, in_fp32, slot_weight
from moe_compiler.codegen.parts.source import Source, block_start, mask, over, plus, times
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.matmuls import up_matmul
from moe_compiler.lowering.schedule import dense_steps
from moe_compiler.lowering.schedule.dense_steps import Linear, in_slots, linears


class ActivatePrinter(Printer[dense_steps.Activate]):
    """Prints the kernel that applies the activation to every expert's pre-activations."""

    def arguments(self) -> dict[str, str]:
        pre = [each.pre for each in linears(self.step.spec)[:-1]]
        return by_name(*pre, self.step.spec.weight_at == "inner" and "weights", "h", "tokens")

    def emit(self, source: Source) -> None:
        spec, inside = self.step.spec, existing(self.step.width, self.step.columns)
        emit_activation(source, spec)
        with self.kernel(source, "Compute some columns of one expert's activations for a token."):
            _emit_place(source, self.step)
            source.add(
                f"slot = tl.program_id(1).to(tl.int64)\nrow = slot * tokens + token\nweight = {slot_weight(spec)}"
            )
            _emit_pre_activations(source, spec, inside)
            source.add(
                f"tl.store(h + row * {spec.inner} + column, {inner_values(spec, up_matmul(spec))}{mask(inside)})"
            )


class SumSlotsPrinter(Printer[dense_steps.SumSlots]):
    """Prints the kernel that sums the experts' results for each token, with any routing weights that remain."""

    def arguments(self) -> dict[str, str]:
        return by_name("y", self.step.spec.weight_at == "output" and "weights", "out", "tokens")

    def emit(self, source: Source) -> None:
        spec, width, inside = self.step.spec, self.step.width, existing(self.step.width, self.step.columns)
        weight = f" * {slot_weight(spec)}" if spec.weight_at == "output" else ""
        with self.kernel(source, "Sum some columns of a token's rows in fp32, in the order of its slots."):
            _emit_place(source, self.step)
            source.add(f"row = token\ntotal = tl.zeros(({Constant(self.step.columns, 'BLOCK_N')},), tl.float32)")
            with source.block(f"for slot in tl.static_range({spec.top_k}):"):
                source.add(f"total += {in_fp32(f'y + row * {width} + column', inside)}{weight}\nrow += tokens")
            source.add(f"tl.store(out + token * {width} + column, {scaled('total', spec.scale)}{mask(inside)})")


class ActivationGradientPrinter(Printer[dense_steps.ActivationGradient]):
    """Prints the kernel that goes back through the routing weights and the activation, and sums for the biases."""

    @property
    def _biases(self) -> list[str]:
        """The names of the down projection's biases, if the kernel reads them."""
        bias = self.step.spec.down.bias
        return in_slots(self.step.spec, bias.operand) if bias and self.step.weighs_bias else []

    @property
    def _columns(self) -> int:
        return Constant(self.step.columns, "BLOCK_N")

    @property
    def _inner_strips(self) -> int:
        return Constant(self.step.inner_strips, "INNER_TILES")

    def arguments(self) -> dict[str, str]:
        step, pre = self.step, [each.pre for each in linears(self.step.spec)[:-1]]
        inputs = "d_h", *pre, "weights", step.reads_d_out and "d_out", *self._biases
        d_pre = [f"d_{name}" for name in pre]
        sums = step.stores_dots and "dots", bool(step.summed) and "bias_sums"
        return by_name(*inputs, *d_pre, step.stores_h and "h", *sums, "tokens")

    def emit(self, source: Source) -> None:
        step, strips = self.step, Constant(self.step.strips, "N_TILES")
        emit_slopes(source, step.spec)
        with self.kernel(source, "Take a tile of one expert's rows back through the activation, and sum its terms."):
            source.add(f"""
                block, strip = {over("tl.program_id(0).to(tl.int64)", strips)}, tl.program_id(0) % {strips}
                slot, first = tl.program_id(1).to(tl.int64), block * {Constant(step.rows, "BLOCK_M")}
                end = tl.minimum(first + {Constant(step.rows, "BLOCK_M")}, tokens)
                sums = bias_sums + (block * {step.spec.top_k} + slot) * {_width(step.summed)}
            """)
            if not step.reads_d_out:
                return self._emit_inner_strip(source)
            with source.block(f"if strip < {self._inner_strips}:"):
                self._emit_inner_strip(source)
            with source.block("else:"):
                self._emit_output_strip(source)

    def _emit_inner_strip(self, source: Source) -> None:
        step, spec, inside = self.step, self.step.spec, existing(self.step.spec.inner, self.step.columns)
        names = [symbol.name for symbol in spec.branches]
        summed = [(name, layer, column) for name, layer, column in branches(spec) if layer in step.summed]
        source.add(f"column = strip * {self._columns} + tl.arange(0, {self._columns})")
        for name, _, _ in summed:
            source.add(f"{name}_sum = tl.zeros(({self._columns},), tl.float32)")
        with self._for_each_token(source):
            source.add(f"back = {in_fp32(f'd_h + row * {spec.inner} + column', inside)}")
            _emit_pre_activations(source, spec, inside)
            slopes = ", ".join(f"{name}_slope" for name in names)
            source.add(f"value, {slopes} = activation_and_slopes({', '.join(names)})")
            if step.stores_h:
                source.add(f"tl.store(h + row * {spec.inner} + column, value * factor{mask(inside)})")
            for name, layer, column in branches(spec):
                source.add(f"d_{name} = back * factor * {name}_slope")
                source.add(f"tl.store(d_{layer.pre} + row * {layer.outputs} + {column}, d_{name}{mask(inside)})")
                if layer in step.summed:
                    source.add(f"{name}_sum += d_{name}")
            if step.stores_dots:  # past the last column, the activation of zero need not be finite
                self._emit_dot(source, f"tl.where({inside}, back * value, 0.0)" if inside else "back * value")
        for name, layer, column in summed:
            source.add(f"tl.store({self._sums_of(layer)} + {column}, {name}_sum{mask(inside)})")

    def _emit_output_strip(self, source: Source) -> None:
        step, spec, down = self.step, self.step.spec, linears(self.step.spec)[-1]
        inside = existing(spec.out_features, step.columns)
        source.add(f"column = (strip - {self._inner_strips}) * {self._columns} + tl.arange(0, {self._columns})")
        source.add(f"down_sum = tl.zeros(({self._columns},), tl.float32)")
        if self._biases:
            emit_slots_pointer(source, "bias_at", self._biases)
            source.add(f"bias = {in_fp32('bias_at + column', inside)}")
        with self._for_each_token(source):
            source.add(f"d_y = {in_fp32(f'd_out + token * {spec.out_features} + column', inside)}")
            if down in step.summed:
                source.add(f"down_sum += {'d_y * factor' if spec.weight_at == 'output' else scaled('d_y', spec.scale)}")
            if self._biases:
                self._emit_dot(source, "d_y * bias")
        if down in step.summed:
            source.add(f"tl.store({self._sums_of(down)} + column, down_sum{mask(inside)})")

    @contextmanager
    def _for_each_token(self, source: Source) -> Iterator[None]:
        """Put the lines added inside the `with` in a loop over a program's tokens."""
        with source.block("for token in range(first, end):"):
            source.add(
                f"row = slot * tokens + token\nfactor = {scaled(slot_weight(self.step.spec), self.step.spec.scale)}"
            )
            yield

    def _emit_dot(self, source: Source, terms: str) -> None:
        at = plus("dots", times("(strip.to(tl.int64) * tokens + token)", self.step.spec.top_k), "slot")
        source.add(f"tl.store({at}, {scaled(f'tl.sum({terms})', self.step.spec.scale)})")

    def _sums_of(self, layer: Linear) -> str:
        """Return the expression for a pointer to a program's sums for the gradient of a layer's bias."""
        return plus("sums", _width(self.step.summed[: self.step.summed.index(layer)]))


class FinishSumsPrinter(Printer[dense_steps.FinishSums]):
    """Prints the kernel that adds up the partial sums for the gradients of the biases and of the routing weights."""

    def arguments(self) -> dict[str, str]:
        biases = ("bias_sums", "d_biases") if self.step.source.summed else ()
        return by_name(*biases, *(("dots", "d_weights") if self.step.source.stores_dots else ()), "tokens")

    def emit(self, source: Source) -> None:
        strips = Constant(self.step.bias_strips, "BIAS_TILES")
        with self.kernel(source, "Add up the partial sums of some biases' or routing weights' gradients, in fp32."):
            if self.step.source.summed:
                with source.block(f"if tl.program_id(0) < {strips}:"):
                    self._emit_biases(source)
            if self.step.source.stores_dots:
                with source.block(f"if tl.program_id(0) >= {strips}:"):
                    self._emit_routing_weights(source, f"tl.program_id(0) - {strips}")

    def _emit_biases(self, source: Source) -> None:
        rows, columns = Constant(self.step.rows, "BLOCK_M"), Constant(self.step.columns, "BLOCK_N")
        width = self.step.source.bias_width
        assert width % columns == 0
        source.add(f"""
            blocks = tl.cdiv(tokens, {self.step.source.rows})
            column = tl.program_id(0) * {columns} + tl.arange(0, {columns})
            sums = tl.zeros(({rows}, {columns}), tl.float32)
            for first in range(0, blocks, {rows}):
                block = first + tl.arange(0, {rows})[:, None].to(tl.int64)
                sums += {in_fp32(f"bias_sums + block * {width} + column[None, :]", "block < blocks")}
            tl.store(d_biases + column, tl.sum(sums, 0))
        """)

    def _emit_routing_weights(self, source: Source, index: str) -> None:
        size = Constant(self.step.pairs, "BLOCK_PAIRS")
        source.add(f"""
            pairs = {times("tokens.to(tl.int64)", self.step.source.spec.top_k)}
            pair = ({index}).to(tl.int64) * {size} + tl.arange(0, {size})
            total = tl.zeros(({size},), tl.float32)
            for strip in range({self.step.source.dot_strips}):
                total += {in_fp32("dots + strip * pairs + pair", "pair < pairs")}
            tl.store(d_weights + pair, total, mask=pair < pairs)
        """)


def _emit_place(source: Source, step: dense_steps.ByToken) -> None:
    """Print the lines that set a program's `token` and `column`."""
    columns, strips = Constant(step.columns, "BLOCK_N"), Constant(step.strips, "N_TILES")
    source.add(f"""
        token = {over("tl.program_id(0).to(tl.int64)", strips)}
        column = {plus(block_start("tl.program_id(0)", strips, columns), f"tl.arange(0, {columns})")}
    """)


def _emit_pre_activations(source: Source, spec: BlockSpec, inside: str) -> None:
    for name, layer, column in branches(spec):
        source.add(f"{name} = {in_fp32(f'{layer.pre} + row * {layer.outputs} + {column}', inside)}")


def _width(layers: tuple[Linear, ...]) -> int:
    return sum(each.outputs for each in layers)
