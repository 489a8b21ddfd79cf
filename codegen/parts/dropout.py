"""Print LoRA's dropout.

Masks are never stored: each kernel draws them again, as `ir/low_rank.py` specifies. The surrounding kernel must define
`row`.
"""

from __future__ import annotations

from collections.abc import Iterator

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.low_rank import LowRank


def seed_parameter(spec: Experts, factors: LowRank) -> str:
    """Return the name of the kernel parameter that holds the seed of LoRA's dropout."""
    assert factors.seed
    return spec.names[factors.seed.operand]


def emit_dropout(source: Source) -> None:
    """Define the Triton function `dropout`, which zeros the features of a block that one LoRA adapter drops."""
    if source.defines("dropout"):
        return
    parameters = ["block", "seed", "row", "first_feature", "term", "layer", "threshold"]
    with source.kernel("dropout", parameters, "Return the block, with zeros for the features that the term drops."):
        source.add("""
            counter = first_feature // 32 * 4 + tl.arange(0, (block.shape[1] + 31) // 32 * 4)
            counter, row = tl.broadcast(counter[None, :], row[:, None])
            first, second, third, fourth = tl.philox(tl.load(seed), counter, row, term, layer)
            if block.shape[1] == 16:
                is_early = first_feature % 32 == 0
                words = tl.join(tl.where(is_early, first, third), tl.where(is_early, second, fourth))
                words = words.reshape(block.shape[0], 1, 4, 2)
            else:
                words = tl.join(tl.join(first, third), tl.join(second, fourth))
                words = words.reshape(block.shape[0], block.shape[1] // 32, 4, 4)
            draws = tl.join(words & 0xFFFF, words >> 16).permute(0, 1, 3, 2, 4).reshape(block.shape)
            return tl.where(draws >= threshold, block, tl.zeros_like(block))
        """)


def masked_terms(spec: Experts, factors: LowRank, first_feature: str, rank: str) -> Iterator[tuple[str, str]]:
    """Yield two `str.format` templates for each LoRA adapter (term) of a layer.

    The first applies the adapter's dropout to a block of features. The second zeros the entries of a block whose index
    `rank` belongs to another adapter.
    """
    for index, (term, own) in enumerate(zip(factors.terms, factors.places, strict=True)):
        place = f"{seed_parameter(spec, factors)}, row, {first_feature}, {index}, {factors.layer}"
        bounds = []
        if own.start > 0:
            bounds.append(f"({rank} >= {own.start})")
        if own.stop < factors.rank:
            bounds.append(f"({rank} < {own.stop})")
        yield (
            f"dropout({{0}}, {place}, {term.threshold})" if term.threshold else "{0}",
            f"tl.where({' & '.join(bounds)}, {{0}}, tl.zeros_like({{0}}))" if bounds else "{0}",
        )
