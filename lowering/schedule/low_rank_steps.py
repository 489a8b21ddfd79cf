"""Builds the steps that LoRA adds to a layer.

The forward multiplies its input by lora_A, into `lora_rows`, and the layer's own matmul adds `lora_rows` times lora_B
to its accumulator. The backward does the same with the factors transposed. lora_B's gradient needs the forward's
`lora_rows`: an eager training step keeps it, and a compiled one computes it again.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.low_rank import flipped
from moe_compiler.lowering.ir.matmuls import Matmul, lora_matmul, transposed
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.schedule import tiles
from moe_compiler.lowering.schedule.choose import Grouped
from moe_compiler.lowering.schedule.program import Allocate, Needs, Step
from moe_compiler.lowering.schedule.steps import Factor, LoraMatmul, WeightGradient


@dataclass(frozen=True)
class LowRankSteps:
    """Builds the LoRA steps of one layer's forward and backward. For a layer without LoRA, each list is empty."""

    spec: BlockSpec
    matmul: Matmul
    schedule: Grouped

    def is_trained(self, needs: Needs) -> bool:
        """Tell whether the layer's lora_A or lora_B needs a gradient."""
        return any(view.operand in needs.operands for view in self.matmul.factors)

    def forward(self, inputs: Factor) -> list[Step]:
        """Return the kernel steps that multiply an expert layer's inputs by lora_A, into the rank-wide `lora_rows`."""
        return self._to_rank(self.matmul, inputs)

    def backward(self, d_outputs: Factor) -> list[Step]:
        """Return the kernel steps that multiply a layer's output gradient by lora_B, into the rank-wide `lora_rows`."""
        return self._to_rank(transposed(self.matmul, f"d_{self.matmul.name}"), d_outputs)

    def gradients(self, needs: Needs, inputs: Factor, d_outputs: Factor, is_kept: bool) -> list[Step]:
        """Return the steps that compute the gradients of lora_A and lora_B.

        They must follow the steps of `backward`, whose result lora_A's gradient reads. `is_kept` says that the
        forward's product with lora_A is passed in as `kept`, and need not be computed again.
        """
        if not (factors := self.matmul.low_rank):
            return []
        spec, lora_rows, steps = self.spec, Factor("lora_rows", factors.rank), list[Step]()
        tile = tiles.factor_gradient_tile(spec, spec.rows_per_expert(self.schedule.max_tokens))
        on_input = self.matmul.is_first and spec.weight_at == "input"

        def gradient(view: View, weighted: bool, rows: Factor, thin: Factor) -> WeightGradient:
            return WeightGradient.fitted(spec, f"{spec.names[view.operand]}_gradient", view, weighted, rows, thin, tile)

        if factors.lora_a.operand in needs.operands:
            d_lora_a = gradient(flipped(factors.lora_a), on_input, inputs, lora_rows)
            steps.append(replace(d_lora_a, dropout=factors if factors.seed else None))
        if factors.lora_b.operand not in needs.operands:
            return steps
        if not is_kept:
            return [*steps, *self.forward(inputs), gradient(factors.lora_b, on_input, d_outputs, lora_rows)]
        # `kept` came from the forward's `h`, which unlike the backward's lacks the routing weight and the block's
        # scale.
        on_output = not self.matmul.is_first and spec.weight_at == "output"
        d_lora_b = gradient(factors.lora_b, on_input or on_output, d_outputs, replace(lora_rows, name="kept"))
        return [*steps, d_lora_b if self.matmul.is_first else replace(d_lora_b, scale=spec.scale)]

    def _to_rank(self, matmul: Matmul, rows: Factor) -> list[Step]:
        if not (factors := matmul.low_rank):
            return []
        spec, matmul = replace(self.spec, format=None), lora_matmul(matmul)
        tile = tiles.lora_tile(spec, self.schedule.up.block_m, matmul)
        if factors.masks_inputs and not self.schedule.inline_ptx:
            tile = replace(tile, stages=1)  # for AMD's GPUs, Triton 3.6 cannot prefetch what two matmuls read
        return [
            Allocate("lora_rows", rows.name, ("pairs", matmul.width)),
            LoraMatmul(spec, matmul, tile, rows, factors, parts=self.schedule.up.block_m // tile.block_m),
        ]
