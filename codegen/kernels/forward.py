"""Print the two grouped matmuls of the forward pass."""

from __future__ import annotations

from dataclasses import replace

from moe_compiler.codegen.kernels.matmul import MatmulPrinter, MatmulStep
from moe_compiler.codegen.parts.activation import emit_activation
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import emit_biases, inner_values, routing_weight
from moe_compiler.codegen.parts.products import before_padding
from moe_compiler.codegen.parts.rows import RowBlock
from moe_compiler.codegen.parts.source import Source, times, triton_type
from moe_compiler.codegen.parts.weights import load_scales
from moe_compiler.lowering.ir.formats import BLOCK, in_whole_groups
from moe_compiler.lowering.ir.matmuls import Matmul, columns_of, segments
from moe_compiler.lowering.ir.sizes import Size, ceil_div, overhangs
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.loops.dequantize import DequantizeToFp8Tile
from moe_compiler.lowering.schedule.loops.eight_bit import In8Bits
from moe_compiler.lowering.schedule.program import Settings


class _Forward(MatmulPrinter[MatmulStep]):
    def emit_biases(self, source: Source, weight_at: str = "output") -> None:
        """Print the start of the epilogue, which applies per-output scales, a routing weight on the input, and biases.

        Unless the main loop has added LoRA's product, that is added here too, after the scales.
        """
        spec, matmul, aligned = self.spec, self.matmul, self.settings.aligned
        for name, projection in matmul.projections if spec.format and not spec.format.group else ():
            scales = load_scales(spec, projection, matmul, aligned, self.subtile_n, "", self.tile.block_n)
            source.add(f"{name} *= {scales}")
        self.emit_low_rank(source)
        if weight_at != "output":
            source.add(f"weight = {routing_weight(spec)}[:, None]")
        column = f"(first_column + tl.arange(0, {self.subtile_n}))"
        column = f"({column} % {matmul.width})" if overhangs(matmul.width, self.tile.block_n) else column
        emit_biases(source, spec, matmul, aligned, column, weight_at == "input", "[None, :]")


class UpPrinter(_Forward[steps.Up]):
    """Gather each expert's tokens, multiply, and apply the activation."""

    reads_tokens = True

    def __init__(self, step: steps.Up, settings: Settings) -> None:
        super().__init__(step, settings)
        spec, self._quantizes_h = step.spec, isinstance(step.tile, In8Bits)
        tokens = "x8" if step.tile.reads_8_bits else "x"
        self.inputs = [self.sorted_rows(tokens, "y") if self.tile.tma_rows else self.gathered_rows(tokens)]
        self.pre = PreActivations(self, self.matmul, "pre") if step.keeps_pre else None
        h = replace(self.result_rows("h"), width=in_whole_groups(spec.inner) if self._quantizes_h else spec.inner)
        self.others = [h, *(self.pre.parts.values() if self.pre else ())]
        self.tensors = (
            spec.weight_at != "output" and "weights",
            step.tile.reads_8_bits and "x8_scales",
            self._quantizes_h and "h_scales",
        )

    def emit(self, source: Source) -> None:
        emit_activation(source, self.step.spec)
        super().emit(source)

    def finish(self, source: Source) -> None:
        spec, dtype = self.step.spec, triton_type(self.spec.dtype)
        self.emit_biases(source, spec.weight_at)
        if self.pre:
            self.pre.store(source, "{}", dtype)
        result = inner_values(spec, self.matmul)
        if self._quantizes_h:
            if overhangs(spec.inner, BLOCK):
                inside = before_padding(
                    f"first_column + tl.arange(0, {self.tile.block_n})[None, :]", spec.inner, "first"
                )
                result = f"tl.where({inside}, {result}, 0.0)"
            groups = Constant(ceil_div(spec.inner, BLOCK), "N_GROUPS")
            source.add(f"""
                result, scale = quantize({result})
                scale_at = h_scales + {times("row", groups)} + first_column // {self.tile.block_n}
                tl.store(scale_at, scale, mask=row < end)
            """)
        else:
            source.add(f"result = {result}.to({dtype})")
        self.others[0].store(source, "first_column", "result")


class DownPrinter(_Forward[steps.Down]):
    """Multiply each expert's rows of `h`."""

    def __init__(self, step: steps.Down, settings: Settings) -> None:
        super().__init__(step, settings)
        rows = "h8" if isinstance(step.tile, DequantizeToFp8Tile) else "h"
        self.inputs, self.others = [self.sorted_rows(rows)], [self.result_rows("y")]
        self.tensors = (step.tile.reads_8_bits and f"{rows}_scales",)

    def finish(self, source: Source) -> None:
        self.emit_biases(source)
        self.others[0].store(source, "first_column", f"down.to({triton_type(self.spec.dtype)})")


class PreActivations:
    """Prints a tile's loads and stores of the pre-activations (the gate and up results), or of their gradient.

    The tensor's columns are in the order of `columns_of`. `user` is a matmul whose outputs are the inner features.
    """

    def __init__(self, user: MatmulPrinter[steps.GroupedMatmul], up: Matmul, tensor: str) -> None:
        self.width = Size(up.outputs, "pre_width") if len(up.projections) > 1 else up.width
        self._subtile_n = user.subtile_n
        self.parts: dict[tuple[str, ...], RowBlock] = {}
        if (segment := segments(up)[0]).pairing == "interleaved":
            self.parts[segment.names] = user.result_rows(tensor, copies=2)
            return
        for name, columns in columns_of(up).items():
            self.parts[(name,)] = user.result_rows(f"{tensor}_{name}", tensor, (columns.start, self.width))

    def load(self, source: Source) -> None:
        """Define a variable for each projection, such as `gate` and `up`, with the tile's values in fp32."""
        for names, rows in self.parts.items():
            if len(names) == 1:
                source.add(f"{names[0]} = {rows.load(source, 'first_column')}.to(tl.float32)")
            else:
                both = f"{rows.load(source, '2 * first_column')}.to(tl.float32)"
                source.add(f"{', '.join(names)} = {both}.reshape(ROWS, {self._subtile_n}, 2).split()")

    def store(self, source: Source, template: str, dtype: str) -> None:
        """Print the store of each projection's values. `template.format(name)` gives the expression to store."""
        for names, rows in self.parts.items():
            values = [f"{template.format(name)}.to({dtype})" for name in names]
            if len(names) == 1:
                rows.store(source, "first_column", values[0])
            else:
                rows.store(source, "2 * first_column", f"tl.interleave({', '.join(values)})")
