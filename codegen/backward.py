"""The two matmuls that take gradients back through an expert."""

from __future__ import annotations

from moe_compiler.codegen.activation import literal
from moe_compiler.codegen.epilogue import routing_weight
from moe_compiler.codegen.forward import PreActivations
from moe_compiler.codegen.matmul import GroupedMatmul
from moe_compiler.codegen.source import Source, triton_type
from moe_compiler.lowering.panels import down_matmul, overhangs, transposed, up_matmul
from moe_compiler.lowering.schedule import Training
from moe_compiler.lowering.spec import BlockSpec
from moe_compiler.lowering.tiles import ceil_div


class InnerGradient(GroupedMatmul):
    """Gather the result's gradient, multiply by the second matrix, and go back through the activation."""

    def __init__(
        self, spec: BlockSpec, schedule: Training, for_pre: bool, for_routing: bool, for_weights: bool
    ) -> None:
        super().__init__(spec, schedule.forward, transposed(down_matmul(spec), "back"), schedule.inner_gradient)
        self.pre = PreActivations(self, up_matmul(spec), "pre")
        self.d_pre = PreActivations(self, up_matmul(spec), "d_pre") if for_pre else None
        self.h = self.result_rows("h") if for_weights else None
        self.partials = ceil_div(spec.inner, self.tile.columns) * self.tile.pieces if for_routing else 0
        self.inputs = [self.gathered_rows("d_out")]
        self.others = [*self.pre.parts.values(), *(self.d_pre.parts.values() if self.d_pre else ())]
        self.others += [self.h] if self.h else []
        self.tensors = ("weights",) * (spec.weight_at != "input") + ("partials",) * for_routing

    def finish(self, source: Source) -> None:
        spec, dtype = self.spec, triton_type(self.spec.dtype)
        names = [symbol.name for symbol in spec.branches]
        self.pre.load(source)
        source.add(f"value, {', '.join(f'{name}_slope' for name in names)} = activation_and_slopes({', '.join(names)})")
        if self.partials:
            terms = "back * value"
            if overhangs(spec.inner, self.tile.columns):
                terms = f"tl.where(first_column + tl.arange(0, {self.piece})[None, :] < {spec.inner}, {terms}, 0.0)"
            address = f"partials + row.to(tl.int64) * {self.partials} + first_column // {self.piece}"
            source.add(f"tl.store({address}, tl.sum({terms}, 1), mask=row < end)")
        factors = [f"{routing_weight(spec)}[:, None]"] * (spec.weight_at != "input")
        factors += [literal(spec.scale)] * (spec.scale != 1)
        source.add(f"factor = {' * '.join(factors) or '1.0'}")
        if self.h:
            self.h.store(source, "first_column", f"(value * factor).to({dtype})")
        if self.d_pre:
            self.d_pre.store(source, "(back * factor * {}_slope)", dtype)

    def launch(self, source: Source) -> None:
        if self.d_pre:
            source.add("d_pre = pre.new_empty(pre.shape)")
        if self.h:
            source.add(f"h = pre.new_empty((pairs, {self.spec.inner}))")
        if self.partials:
            source.add(f"partials = pre.new_empty((pairs, {self.partials}), dtype=torch.float32)")
        super().launch(source)


class TokenGradient(GroupedMatmul):
    """Multiply the gradient of the pre-activations by the first matrices."""

    def __init__(self, spec: BlockSpec, schedule: Training) -> None:
        matmul = transposed(up_matmul(spec), "tokens")
        super().__init__(spec, schedule.forward, matmul, schedule.token_gradient)
        depth, stride = matmul.depth, matmul.depth * len(matmul.panels)
        self.inputs = [
            self.sorted_rows(f"d_{panel.name}", f"d_pre[:, {index * depth}:{(index + 1) * depth}]", stride)
            for index, panel in enumerate(matmul.panels)
        ]
        self.others = [self.result_rows("y")]

    def finish(self, source: Source) -> None:
        self.others[0].store(source, "first_column", f"tokens.to({triton_type(self.spec.dtype)})")
