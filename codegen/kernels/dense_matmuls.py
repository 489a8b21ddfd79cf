"""Print matmuls that serve all slots in one launch, for experts that all tokens run through.

The tensors between them are `[slots, tokens, features]`, so a token's `row` in one is `slot * tokens + token`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from moe_compiler.codegen.parts.activation import emit_activation
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import inner_values, scaled
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.slots import branches, emit_slots_pointer, existing, in_fp32, slot_weight
from moe_compiler.codegen.parts.source import Source, block_start, grouped, load, mask, over, plus, times, triton_type
from moe_compiler.codegen.parts.weights import expert_start, weight_parameters
from moe_compiler.lowering.ir.matmuls import up_matmul
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.schedule import dense_steps
from moe_compiler.lowering.schedule.dense_steps import Linear, in_slots, linears

MatmulStep = TypeVar("MatmulStep", bound=dense_steps.DenseMatmul, covariant=True)


class _MatmulPrinter(Printer[MatmulStep]):
    """Prints what these matmuls share: a tile's place, and its product with the matrices of the expert in `slot`."""

    @property
    def _inside(self) -> str:
        return existing(self.step.width, self.step.columns)

    @property
    def _store_mask(self) -> str:
        return mask("is_real", self._inside and f"({self._inside})")

    @property
    def _zeros(self) -> str:
        rows, columns = Constant(self.step.rows, "BLOCK_M"), Constant(self.step.columns, "BLOCK_N")
        return f"tl.zeros(({rows}, {columns}), tl.float32)"

    def _tensors(self, layers: Sequence[Linear]) -> list[str]:
        """Return the names of the arguments that lead to the layers' matrices and biases, for every slot."""
        views = [view for layer in layers for view in (layer.weight, layer.bias) if view]
        if self.step.is_inference:
            return ["ids", *weight_parameters(self.step.spec, views)]
        return [name for view in views for name in in_slots(self.step.spec, view.operand)]

    def _emit_pointer(self, source: Source, name: str, view: View) -> None:
        """Print the lines that point `name` at a matrix or a bias of the expert in `slot`."""
        if self.step.is_inference:
            source.add(f"{name} = {expert_start(self.step.spec, view, self.settings.aligned)}")
        else:
            emit_slots_pointer(source, name, in_slots(self.step.spec, view.operand))

    @contextmanager
    def _for_slots_expert(self, source: Source) -> Iterator[None]:
        """Make the lines that are added inside the `with` run only if `slot` has an `expert`, as all do in training."""
        if not self.step.is_inference:
            yield
            return
        experts = self.step.spec.experts
        source.add("expert = tl.load(ids + slot).to(tl.int64)")
        if self.step.ids_wrap:
            source.add(f"expert = tl.where(expert < 0, expert + {experts}, expert)")
        with source.block(f"if (expert >= 0) & (expert < {experts}):"):
            yield

    def _emit_place(self, source: Source) -> None:
        """Print the lines that set a tile's `token`s and `column`s, and flag the tokens that exist."""
        rows, columns = Constant(self.step.rows, "BLOCK_M"), Constant(self.step.columns, "BLOCK_N")
        strips = Constant(self.step.strips, "N_TILES")
        source.add(f"""
            token = {grouped(over("tl.program_id(0).to(tl.int64)", strips))} * {rows} + tl.arange(0, {rows})[:, None]
            column = {plus(block_start("tl.program_id(0)", strips, columns), f"tl.arange(0, {columns})[None, :]")}
            is_real = token < tokens
            token = tl.minimum(token, tokens - 1)  # so that loads need no mask for rows
        """)

    def _emit_products(self, source: Source, rows: str, products: Sequence[tuple[str, Linear, str]]) -> None:
        """Print the lines that run the input rows at the pointers `rows` through linear layers, biases included.

        Each of `products` has the name of an fp32 tile to add to, its layer, and the layer's outputs that it takes.
        """
        size_k, block_k = products[0][1].inputs, Constant(self.step.depth, "BLOCK_K")
        source.add(f"k = tl.arange(0, {block_k})\ninputs_at = {rows} + k[None, :]")
        for name, layer, column in products:
            self._emit_pointer(source, f"{name}_matrix", layer.weight)
            places = times(grouped(column), layer.weight.out_stride), times("k[:, None]", layer.weight.in_stride)
            source.add(f"{name}_at = {plus(f'{name}_matrix', *places)}")
        with source.block(f"for _ in range(0, {size_k}, {block_k}):"):
            # With few tokens, a mask is quicker than reading the last token again for most of a tile's rows.
            inputs = load("inputs_at", "is_real" if self.step.has_few_tokens else "")
            source.add(f"inputs = {inputs}\ninputs_at += {block_k}")
            for name, layer, _ in products:
                source.add(f"{name} = tl.dot(inputs, {load(f'{name}_at', self._inside)}, {name})")
                source.add(f"{name}_at += {times(f'{block_k}', layer.weight.in_stride)}")
        for name, layer, column in products:
            if layer.bias:
                self._emit_pointer(source, f"{name}_bias_at", layer.bias)
                source.add(f"{name} += {in_fp32(f'{name}_bias_at + {column}', self._inside)}")


class DenseUpPrinter(_MatmulPrinter[dense_steps.DenseUp]):
    """Prints the kernel that runs every expert's first layers and activation."""

    def arguments(self) -> dict[str, str]:
        spec, first = self.step.spec, linears(self.step.spec)[:-1]
        pre = [] if self.step.is_inference else [each.pre for each in first]
        return by_name("x", spec.weight_at == "inner" and "weights", *self._tensors(first), *pre, "h", "tokens")

    def emit(self, source: Source) -> None:
        spec = self.step.spec
        emit_activation(source, spec)
        results = "activations" if self.step.is_inference else "pre-activations and activations"
        with self.kernel(source, f"Compute a tile of one expert's {results}."):
            self._emit_place(source)
            source.add("slot = tl.program_id(1).to(tl.int64)\nrow = slot * tokens + token")
            with self._for_slots_expert(source):
                for name, _, _ in branches(spec):
                    source.add(f"{name} = {self._zeros}")
                self._emit_products(source, f"x + token * {spec.hidden}", branches(spec))
                if not self.step.is_inference:
                    self._emit_pre_activations(source)
                source.add(f"weight = {slot_weight(spec)}")
                values = inner_values(spec, up_matmul(spec))
                source.add(f"tl.store(h + row * {spec.inner} + column, {values}{self._store_mask})")

    def _emit_pre_activations(self, source: Source) -> None:
        for name, layer, column in branches(self.step.spec):
            source.add(f"""
                {name} = {name}.to({triton_type(self.step.spec.dtype)})
                tl.store({layer.pre} + row * {layer.outputs} + {column}, {name}{self._store_mask})
                {name} = {name}.to(tl.float32)  # rounded, as the backward will read it
            """)


class DenseDownPrinter(_MatmulPrinter[dense_steps.DenseDown]):
    """Prints the kernel that runs every expert's down projection, and sums the results for each token."""

    def arguments(self) -> dict[str, str]:
        spec = self.step.spec
        return by_name(
            "h", spec.weight_at == "output" and "weights", *self._tensors(linears(spec)[-1:]), "out", "tokens"
        )

    def emit(self, source: Source) -> None:
        spec = self.step.spec
        with self.kernel(source, "Compute a tile of the result, summed in fp32 in the order of the slots."):
            self._emit_place(source)
            source.add(f"total = {self._zeros}")
            with source.block(f"for slot in range({spec.top_k}):"), self._for_slots_expert(source):
                source.add(f"row = slot * tokens.to(tl.int64) + token\ndown = {self._zeros}")
                self._emit_products(source, f"h + row * {spec.inner}", [("down", linears(spec)[-1], "column")])
                source.add(f"total += down * {slot_weight(spec)}" if spec.weight_at == "output" else "total += down")
            result = scaled("total", spec.scale)
            source.add(f"tl.store(out + token * {spec.out_features} + column, {result}{self._store_mask})")


class DenseInnerGradientPrinter(_MatmulPrinter[dense_steps.DenseInnerGradient]):
    """Prints the kernel that multiplies the result's gradient by every expert's down matrix."""

    def arguments(self) -> dict[str, str]:
        return by_name("d_out", *self._tensors([linears(self.step.spec)[-1].transposed]), "d_h", "tokens")

    def emit(self, source: Source) -> None:
        spec, down = self.step.spec, linears(self.step.spec)[-1]
        with self.kernel(source, "Compute a tile of the result's gradient times one expert's down matrix."):
            self._emit_place(source)
            source.add(f"slot = tl.program_id(1).to(tl.int64)\nrow = slot * tokens + token\nback = {self._zeros}")
            self._emit_products(source, f"d_out + token * {spec.out_features}", [("back", down.transposed, "column")])
            source.add(f"tl.store(d_h + row * {spec.inner} + column, back{self._store_mask})")


class DenseTokenGradientPrinter(_MatmulPrinter[dense_steps.DenseTokenGradient]):
    """Prints the kernel that goes back through every expert's first layers, and sums the results for each token."""

    def arguments(self) -> dict[str, str]:
        first = linears(self.step.spec)[:-1]
        matrices = self._tensors([each.transposed for each in first])
        return by_name(*(f"d_{each.pre}" for each in first), *matrices, "d_x", "tokens")

    def emit(self, source: Source) -> None:
        spec = self.step.spec
        with self.kernel(source, "Compute a tile of the tokens' gradient, summed in fp32 in the order of the slots."):
            self._emit_place(source)
            source.add(f"total = {self._zeros}")
            with source.block(f"for slot in range({spec.top_k}):"):
                source.add("row = slot * tokens.to(tl.int64) + token")
                for layer in linears(spec)[:-1]:
                    rows = f"d_{layer.pre} + row * {layer.outputs}"
                    self._emit_products(source, rows, [("total", layer.transposed, "column")])
            source.add(f"tl.store(d_x + token * {spec.hidden} + column, total{self._store_mask})")
