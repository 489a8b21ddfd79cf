"""The steps that LoRA adds to a layer.

Each direction narrows its rows to the rank, into `narrowed`, and the layer's own matmul widens them in its accumulator.
The wide factor's gradient needs the forward's `narrowed`. An eager step keeps it; a compiled one narrows again.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.low_rank import flipped
from moe_compiler.lowering.ir.matmuls import Matmul, narrowing, transposed
from moe_compiler.lowering.ir.operands import View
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

    def gradients(self, needs: Needs, inputs: Factor, d_outputs: Factor, is_kept: bool) -> list[Step]:
        """These follow `backward`, whose result the first of them reads. `is_kept`: the tensor `kept` is given."""
        if not (factors := self.matmul.low_rank):
            return []
        spec, narrowed, steps = self.spec, Factor("narrowed", factors.rank), list[Step]()
        tile = tiles.factor_gradient_tile(spec, spec.rows_per_expert(self.schedule.max_tokens))
        on_input = self.matmul.is_first and spec.weight_at == "input"

        def gradient(view: View, weighted: bool, rows: Factor, thin: Factor) -> WeightGradient:
            return WeightGradient.fitted(spec, f"{spec.names[view.operand]}_gradient", view, weighted, rows, thin, tile)

        if factors.narrow.operand in needs.operands:
            narrow = gradient(flipped(factors.narrow), on_input, inputs, narrowed)
            steps.append(replace(narrow, dropout=factors if factors.seed else None))
        if factors.wide.operand not in needs.operands:
            return steps
        if not is_kept:
            return [*steps, *self.forward(inputs), gradient(factors.wide, on_input, d_outputs, narrowed)]
        # The backward's `h` has the routing weight and the block's scale in it, and the forward's had not.
        on_output = not self.matmul.is_first and spec.weight_at == "output"
        wide = gradient(factors.wide, on_input or on_output, d_outputs, replace(narrowed, name="kept"))
        return [*steps, wide if self.matmul.is_first else replace(wide, scale=spec.scale)]

    def _narrow(self, matmul: Matmul, rows: Factor) -> list[Step]:
        if not (factors := matmul.low_rank):
            return []
        spec, matmul = replace(self.spec, format=None), narrowing(matmul)
        tile = tiles.narrowing_tile(spec, self.schedule.up.rows, matmul)
        if factors.masks_inputs and not self.schedule.inline_ptx:
            tile = replace(tile, stages=1)  # for AMD's cards, Triton 3.6 cannot fetch ahead what two matmuls read
        narrow = Narrow(spec, matmul, tile, "plain", rows, factors)
        return [Allocate("narrowed", rows.name, ("pairs", matmul.width)), narrow]
