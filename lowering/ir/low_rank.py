"""Describes the LoRA adapters in a block's spec.

For each adapter (a term), a layer adds `scale * dropout(rows) @ lora_a[e].T @ lora_b[e].T` to its product. `lora_a` is
`[experts, rank, inputs]`, and `lora_b` is `[experts, outputs, rank]`. Both are contiguous, have the tokens' dtype, and
hold the ranks of all terms side by side. The first layer's outputs are in the order of `columns_of`.

Dropout's masks are never stored. Philox4x32-10, keyed by the operand `seed`, gives four words for the counter
`(feature // 32 * 4 + feature % 8 // 2, sorted row, term, layer)`. A feature takes word `feature % 32 // 8`, the low
half if it is even, and is kept if those 16 bits reach the term's threshold. A counter so serves the eight features that
one thread holds in a tensor core's matmul.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from moe_compiler.lowering.ir.operands import Operand, View
from moe_compiler.lowering.ir.sizes import ceil_div

RANK_STEP = 16  # a rank is padded with zeros to a multiple of this, the least K of a tensor core's matmul
DRAWS = 2**16  # the number of values that a feature's random draw for dropout can take
SEED = Operand((1,), (1,), torch.int64)


class Term(NamedTuple):
    """One LoRA adapter on one matrix."""

    rank: int
    scale: float = 1.0
    dropout: float = 0.0

    @property
    def threshold(self) -> int:
        """The least random 16-bit draw with which dropout keeps a feature."""
        return round(self.dropout * DRAWS)

    @property
    def factor(self) -> float:
        """The multiplier of the adapter's product: its scale, divided by the share of features that dropout keeps."""
        return self.scale / (1 - self.threshold / DRAWS) if self.threshold < DRAWS else 0.0


Terms = tuple[Term, ...]


@dataclass(frozen=True)
class LowRank:
    """Locates the LoRA factors of one layer. `lora_a` is applied first, so in a backward it is lora_B's transpose."""

    terms: Terms
    lora_a: View
    lora_b: View
    layer: int
    seed: View | None = None  # if a term has dropout
    is_transposed: bool = False  # for the backward, where the dropout masks apply to the outputs

    @classmethod
    def at(cls, operand: int, terms: Terms, inputs: int, outputs: int, layer: int, seed: int) -> LowRank:
        """Build a layer's LoRA factors, with lora_A in the operand at index `operand` and lora_B in the next one."""
        rank = padded_rank(terms)
        views = View(operand, 0, rank * inputs, inputs, 1), View(operand + 1, 0, outputs * rank, rank, 1)
        return cls(terms, *views, layer, View(seed, 0, 0, 0) if has_dropout(terms) else None)

    @property
    def rank(self) -> int:
        return padded_rank(self.terms)

    @property
    def places(self) -> list[range]:
        """The range of the rank axis that each adapter occupies. The last range includes the padding."""
        starts = [0, *itertools.accumulate(term.rank for term in self.terms[:-1]), self.rank]
        return [range(*bounds) for bounds in itertools.pairwise(starts)]

    @property
    def masks_inputs(self) -> bool:
        return bool(self.seed) and not self.is_transposed

    @property
    def masks_outputs(self) -> bool:
        return bool(self.seed) and self.is_transposed

    @property
    def transposed(self) -> LowRank:
        """The factors for the backward, exchanged and transposed, which map the outputs' gradient to the inputs'."""
        return replace(self, lora_a=flipped(self.lora_b), lora_b=flipped(self.lora_a), is_transposed=True)


def padded_rank(terms: Sequence[Term]) -> int:
    """Return the sum of the adapters' ranks, rounded up to a multiple of `RANK_STEP`."""
    return ceil_div(sum(term.rank for term in terms), RANK_STEP) * RANK_STEP


def has_dropout(terms: Sequence[Term]) -> bool:
    return any(term.threshold for term in terms)


def factor_operands(experts: int, rank: int, inputs: int, outputs: int, dtype: torch.dtype) -> tuple[Operand, Operand]:
    """Return the contiguous layouts of lora_A, `[experts, rank, inputs]`, and of lora_B, `[experts, outputs, rank]`."""
    lora_a = Operand((experts, rank, inputs), (rank * inputs, inputs, 1), dtype)
    return lora_a, Operand((experts, outputs, rank), (outputs * rank, rank, 1), dtype)


def flipped(view: View) -> View:
    """Return the view of a matrix's transpose."""
    return replace(view, out_stride=view.in_stride, in_stride=view.out_stride)
