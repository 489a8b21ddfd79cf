"""Print the backward pass's two grouped matmuls, which give the gradients of the pre-activations and the tokens."""

from __future__ import annotations

from moe_compiler.codegen.kernels.forward import PreActivations
from moe_compiler.codegen.kernels.matmul import MatmulPrinter
from moe_compiler.codegen.parts.activation import emit_slopes
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import routing_weight, scaled
from moe_compiler.codegen.parts.printer import by_name
from moe_compiler.codegen.parts.source import Source, times, triton_type
from moe_compiler.lowering.ir.matmuls import up_matmul
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings


class InnerGradientPrinter(MatmulPrinter[steps.InnerGradient]):
    """Gather the result's gradient, multiply by the second matrix, and go back through the activation."""

    reads_tokens = True

    def __init__(self, step: steps.InnerGradient, settings: Settings) -> None:
        super().__init__(step, settings)
        spec, self.partials = step.spec, Constant(step.partials, "N_TILES")
        self.pre = PreActivations(self, up_matmul(spec), "pre")
        self.d_pre = PreActivations(self, up_matmul(spec), "d_pre") if step.stores_d_pre else None
        d_pre = [*self.d_pre.parts.values()] if self.d_pre else []
        self.d_h = d_pre.pop(0) if step.aliases_d_pre else self.result_rows("d_h")
        self.h = self.result_rows("h") if step.stores_h else None
        self.inputs = [self.gathered_rows("d_out")]
        self.others = [self.d_h, *self.pre.parts.values(), *d_pre, *([self.h] if self.h else [])]
        self.tensors = ("weights", "factors", bool(step.partials) and "partials")
        self._passed = [*by_name(*(rows.pointer for rows in self.others), *self.tensors[1:]), "first_column", "first"]

    def finish(self, source: Source) -> None:
        self.emit_low_rank(source)
        weight = "1.0" if self.step.spec.weight_at == "input" else routing_weight(self.step.spec)
        source.add("# The product waits in L2, so that the rest can be a loop whose loads run ahead.")
        self.d_h.store(source, "first_column", f"back.to({triton_type(self.step.spec.dtype)})")
        source.add(f"tl.store(factors + row, {scaled(weight, self.step.spec.scale)}, mask=row < end)")

    def emit_tile(self, source: Source) -> None:
        super().emit_tile(source)
        end = f"tl.minimum(end, first + {self.tile.block_m})"
        rows = Constant(self.step.rows_at_once, "SUBTILE_M")
        source.add(f"tl.debug_barrier()\nthrough_activation({', '.join(self._passed)}, {end}, {rows})")

    def emit(self, source: Source) -> None:
        spec, dtype = self.step.spec, triton_type(self.step.spec.dtype)
        emit_slopes(source, spec)
        names = [symbol.name for symbol in spec.branches]
        doc = f"Take the product in `{self.d_h.pointer}` back through the activation, ROWS at a time."
        with (
            source.kernel("through_activation", [*self._passed, "end", "ROWS: tl.constexpr"], doc),
            source.block(f"for start in tl.range(first, end, ROWS, num_stages={self.tile.stages}):"),
        ):
            source.add("""
                row = start + tl.arange(0, ROWS)
                factor = tl.load(factors + row, mask=row < end, other=0.0)[:, None]
            """)
            source.add(f"back = {self.d_h.load(source, 'first_column')}.to(tl.float32)")
            self.pre.load(source)
            slopes = ", ".join(f"{name}_slope" for name in names)
            source.add(f"value, {slopes} = activation_and_slopes({', '.join(names)})")
            if self.h:
                self.h.store(source, "first_column", f"(value * factor).to({dtype})")
            if self.d_pre:
                self.d_pre.store(source, "(back * factor * {}_slope)", dtype)
            if self.partials:
                terms = "back * value"
                if overhangs(spec.inner, self.subtile_n):
                    terms = (
                        f"tl.where(first_column + tl.arange(0, {self.subtile_n})[None, :] < {spec.inner}, {terms}, 0.0)"
                    )
                address = f"partials + {times('row.to(tl.int64)', self.partials)} + first_column // {self.subtile_n}"
                source.add(f"tl.store({address}, tl.sum({terms}, 1), mask=row < end)")
        super().emit(source)


class TokenGradientPrinter(MatmulPrinter[steps.TokenGradient]):
    """Multiply the gradient of the pre-activations by the first matrices."""

    def __init__(self, step: steps.TokenGradient, settings: Settings) -> None:
        super().__init__(step, settings)
        matmul = step.matmul
        size_k, stride = matmul.size_k, matmul.size_k * len(matmul.panels)
        self.inputs = [
            self.sorted_rows(f"d_{panel.name}", "d_pre", (index * size_k, stride))
            for index, panel in enumerate(matmul.panels)
        ]
        self.others = [self.result_rows("y")]

    def finish(self, source: Source) -> None:
        self.emit_low_rank(source)
        self.others[0].store(source, "first_column", f"tokens.to({triton_type(self.step.spec.dtype)})")
