"""Group a projection's matrices into panels: what one accumulator of a GEMM multiplies by."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import sympy

from moe_compiler.lowering.spec import BlockSpec, Projection, View


@dataclass(frozen=True)
class Panel:
    """One matrix, or gate and up together, since one wide matmul is faster than two narrow ones.

    `interleaved`: their columns alternate, and `view` covers both. `halves`: the second lies `gap` elements on.
    """

    names: tuple[str, ...]
    view: View
    pairing: Literal["single", "interleaved", "halves"] = "single"
    gap: int = 0

    @property
    def name(self) -> str:
        return "_".join(self.names)

    @property
    def depth_is_contiguous(self) -> bool:
        return self.view.in_stride == 1


@dataclass(frozen=True)
class Matmul:
    """One of the block's two grouped matmuls: `[rows, depth] @ [depth, width]` for each projection."""

    name: Literal["up", "down"]
    depth: int
    width: int
    projections: tuple[tuple[str, Projection], ...]
    panels: tuple[Panel, ...]


def up_matmul(spec: BlockSpec) -> Matmul:
    projections = tuple((symbol.name, projection) for symbol, projection in spec.branches.items())
    return Matmul("up", spec.hidden, spec.inner, projections, _panels(projections))


def down_matmul(spec: BlockSpec) -> Matmul:
    projections = (("down", spec.down),)
    return Matmul("down", spec.inner, spec.out_features, projections, _panels(projections))


def single_panels(projections: tuple[tuple[str, Projection], ...]) -> tuple[Panel, ...]:
    return tuple(Panel((name,), projection.weight) for name, projection in projections)


def _panels(projections: tuple[tuple[str, Projection], ...]) -> tuple[Panel, ...]:
    singles = single_panels(projections)
    if len(singles) == 1:
        return singles
    first, second = sorted(singles, key=lambda panel: panel.view.offset)
    names, gap = first.names + second.names, second.view.offset - first.view.offset
    if replace(second.view, offset=first.view.offset) != first.view or gap == 0:
        return singles
    if 2 * gap == first.view.out_stride:
        return (Panel(names, replace(first.view, out_stride=gap), "interleaved"),)
    return (Panel(names, first.view, "halves", gap),) if first.depth_is_contiguous else singles


def overhangs(extent: int | sympy.Expr, block: int) -> bool:
    """Can a block reach past the extent? If sympy shows that it cannot, no mask is emitted."""
    return sympy.Mod(extent, block) != 0


def needs_int64(largest_offset: int | sympy.Expr) -> bool:
    return sympy.Lt(largest_offset, 2**31) is not sympy.true
