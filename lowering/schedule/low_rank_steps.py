"""The steps that LoRA adds to a layer.

Each direction narrows its rows to the rank, into `narrowed`, and the layer's own matmul widens them in its accumulator.
The backward narrows the layer's inputs once more, for the wide factor's gradient, so that the forward saves nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.low_rank import flipped
from moe_compiler.lowering.ir.matmuls import Matmul, narrowing, transposed
from moe_compiler.lowering.schedule import tiles
from moe_compiler.lowering.schedule.choose import Grouped
from moe_compiler.lowering.schedule.program import Allocate, Needs, Step
from moe_compiler.lowering.schedule.steps import Factor, Narrow, WeightGradient


@dataclass(frozen=True)
class LowRankSteps:
    """There are none for a layer without LoRA."""

    spec: BlockSpec
    matmul: Matmul
    schedule: Grouped

    def is_trained(self, needs: Needs) -> bool:
        return any(view.operand in needs.operands for view in self.matmul.factors)

    def forward(self, inputs: Factor) -> list[Step]:
        return self._narrow(self.matmul, inputs)

    def backward(self, d_outputs: Factor) -> list[Step]:
        return self._narrow(transposed(self.matmul, f"d_{self.matmul.name}"), d_outputs)

    def gradients(self, needs: Needs, inputs: Factor, d_outputs: Factor, weighted: bool) -> list[Step]:
        """These follow `backward`, whose result the first of them reads."""
        if not (factors := self.matmul.low_rank):
            return []
        spec, narrowed, steps = self.spec, Factor("narrowed", factors.rank), list[Step]()
        tile = tiles.factor_gradient_tile(spec, spec.rows_per_expert(self.schedule.max_tokens))
        for view, rows, dropout, before in [
            (flipped(factors.narrow), inputs, factors if factors.seed else None, []),
            (factors.wide, d_outputs, None, self.forward(inputs)),
        ]:
            if view.operand in needs.operands:
                name = f"{spec.names[view.operand]}_gradient"
                gradient = WeightGradient.fitted(spec, name, view, weighted, rows, narrowed, tile)
                steps += [*before, replace(gradient, dropout=dropout)]
        return steps

    def _narrow(self, matmul: Matmul, rows: Factor) -> list[Step]:
        if not (factors := matmul.low_rank):
            return []
        spec, matmul = replace(self.spec, format=None), narrowing(matmul)
        tile = tiles.narrowing_tile(spec, self.schedule.up.rows, matmul)
        if factors.masks_inputs and not self.schedule.inline_ptx:
            tile = replace(tile, stages=1)  # for AMD's cards, Triton 3.6 cannot fetch ahead what two matmuls read
        narrow = Narrow(spec, matmul, tile, "plain", rows, factors)
        return [Allocate("narrowed", rows.name, ("pairs", matmul.width)), narrow]
