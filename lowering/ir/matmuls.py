"""Describes a block's grouped matmuls, and their panels: the weights that one GEMM accumulator multiplies by."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.low_rank import LowRank, flipped
from moe_compiler.lowering.ir.operands import InTurns, Operand, Projection, View
from moe_compiler.lowering.ir.sizes import Size, ceil_div, is_dense

MAX_COPY_BYTES = 2**29  # of a temporary copy of a matmul's weights, unless one expert's take more

Named = tuple[tuple[str, Projection], ...]


@dataclass(frozen=True)
class Panel:
    """The weights that one GEMM accumulator multiplies by: one matrix, or gate and up together.

    Gate and up are paired because one wide matmul is faster than two narrow ones. If they are `interleaved`, their
    columns alternate, and `view` covers both. If they are `apart`, the second starts `gap` elements after the first.
    """

    names: tuple[str, ...]
    view: View
    pairing: Literal["single", "interleaved", "apart"] = "single"
    gap: int = 0

    @property
    def name(self) -> str:
        return "_".join(self.names)

    @property
    def k_is_contiguous(self) -> bool:
        return self.view.in_stride == 1


@dataclass(frozen=True)
class Matmul:
    """A grouped matmul: `[rows, size_k] @ [size_k, width]` for each projection."""

    name: str
    size_k: int
    width: int
    projections: Named
    panels: tuple[Panel, ...]
    summed: bool = False  # each panel has its own left operand, and all the products add up to one result
    is_first: bool = False  # the forward's first matmul, whose left operand is the tokens
    low_rank: LowRank | None = None

    @property
    def results(self) -> list[str]:
        """The names of the matmul's results: one for each projection, or just one if their products are summed."""
        return [self.name] if self.summed else [name for name, _ in self.projections]

    @property
    def result_projections(self) -> list[Projection]:
        """One projection for each result: all of them, or the first if their products are summed."""
        return [projection for _, projection in self.projections[: len(self.results)]]

    @property
    def outputs(self) -> int:
        """The number of output features of all projections together."""
        return len(self.projections) * self.width

    @property
    def views(self) -> list[View]:
        """Every view that the matmul reads: weights, their copies, biases, scales, LoRA factors and any seed."""
        own = [view for _, each in self.projections for view in (each.weight, each.copy, each.bias, *each.scaling)]
        return [view for view in (*own, *self.factors, self.low_rank and self.low_rank.seed) if view]

    @property
    def factors(self) -> list[View]:
        """The views of lora_A and lora_B, or an empty list without LoRA."""
        return [self.low_rank.lora_a, self.low_rank.lora_b] if self.low_rank else []

    @cached_property
    def operands(self) -> list[int]:
        return sorted({view.operand for view in self.views})


def up_matmul(spec: BlockSpec) -> Matmul:
    """Return a block's first matmul, from the tokens to the pre-activations of gate and up."""
    projections = tuple((symbol.name, projection) for symbol, projection in spec.branches.items())
    panels = _paired(single_panels(projections))
    if spec.format or spec.shared or (panels[0].pairing == "apart" and not panels[0].k_is_contiguous):
        panels = single_panels(projections)
    return Matmul("up", spec.hidden, spec.inner, projections, panels, is_first=True, low_rank=spec.low_rank(0))


def down_matmul(spec: BlockSpec) -> Matmul:
    """Return a block's second matmul, from the activations to the experts' outputs."""
    projections = (("down", spec.down),)
    panels = single_panels(projections)
    return Matmul("down", spec.inner, spec.out_features, projections, panels, low_rank=spec.low_rank(1))


def lora_matmul(matmul: Matmul) -> Matmul:
    """Return the first LoRA product of a matmul: its left operand times lora_A, with one column for each rank."""
    assert matmul.low_rank
    projections = (("total", Projection(matmul.low_rank.lora_a)),)
    size_k = matmul.size_k * len(matmul.panels) if matmul.summed and len(matmul.panels) > 1 else matmul.size_k
    return Matmul(f"{matmul.name}_lora", size_k, matmul.low_rank.rank, projections, single_panels(projections))


def single_panels(projections: Named) -> tuple[Panel, ...]:
    """Return a `Panel`, the weights that one matmul accumulator multiplies by, for each projection on its own."""
    return tuple(Panel((name,), projection.weight) for name, projection in projections)


def _paired(singles: tuple[Panel, ...]) -> tuple[Panel, ...]:
    """Merge the descriptions of the gate and up weights into one, so that a single wider matmul computes both.

    They are returned unchanged unless they lie at different offsets in the same tensor, with the same strides.
    """
    if len(singles) < 2:
        return singles
    first, second = sorted(singles, key=lambda panel: panel.view.offset)
    names, gap = first.names + second.names, second.view.offset - first.view.offset
    if replace(second.view, offset=first.view.offset) != first.view or gap == 0:
        return singles
    if 2 * gap == first.view.out_stride:
        return (Panel(names, replace(first.view, out_stride=gap), "interleaved"),)
    return (Panel(names, first.view, "apart", gap),)


def _joined(singles: tuple[Panel, ...], width: int) -> tuple[Panel, ...]:
    """Merge the descriptions of the gate and up weights into one, if they form one strided matrix with no gap.

    Their rows may be concatenated or interleaved. Otherwise they are returned unchanged.
    """
    panels = _paired(singles)
    has_hole = panels and panels[0].pairing == "apart" and panels[0].gap != width * panels[0].view.out_stride
    return singles if has_hole else panels


def segments(matmul: Matmul) -> tuple[Panel, ...]:
    """Group a matmul's projections into the fewest plain matrices (segments), of `len(names) * width` rows each.

    Training keeps the pre-activations in this order, so that each segment's gradient is one matmul.
    """
    return _joined(single_panels(matmul.projections), matmul.width)


def bias_segments(matmul: Matmul) -> tuple[Panel, ...]:
    """Group the biases of a matmul's projections into the fewest plain vectors."""
    return _joined(tuple(Panel((name,), each.bias) for name, each in matmul.projections if each.bias), matmul.width)


def columns_of(matmul: Matmul) -> dict[str, slice]:
    """Return the slice of a matmul's output columns that each projection, such as gate or up, occupies, by name.

    Projections whose weights form one matrix keep its order, even if interleaved. Separate ones stand side by side.
    """
    columns: dict[str, slice] = {}
    for segment in segments(matmul):
        start = len(columns) * matmul.width
        for index, name in enumerate(segment.names):
            step = 2 if segment.pairing == "interleaved" else 1
            first = start + (index if step == 2 else index * matmul.width)
            columns[name] = slice(first, first + step * matmul.width, step)
    return columns


def transposed(matmul: Matmul, name: str) -> Matmul:
    """Return the backward of a matmul: the matmul that maps the gradient of its results to that of its input."""
    projections = tuple((segment.name, _transposed_segment(matmul, segment)) for segment in segments(matmul))
    copies = len(matmul.projections) // len(projections)
    size_k = matmul.width if copies == 1 else Size(copies * matmul.width, "pre_width")
    low_rank = matmul.low_rank and matmul.low_rank.transposed
    return Matmul(name, size_k, matmul.size_k, projections, single_panels(projections), True, low_rank=low_rank)


def _transposed_segment(matmul: Matmul, segment: Panel) -> Projection:
    """Return the transpose of one matrix of a matmul, with that of any scales and zero points, and without a bias."""
    first = dict(matmul.projections)[segment.names[0]]
    scales, zeros, factors = (view and flipped(view) for view in (first.scales, first.zeros, first.global_scales))
    return Projection(flipped(segment.view), scales=scales, zeros=zeros, global_scales=factors)


def experts_in_a_copy(spec: BlockSpec, matmul: Matmul) -> int:
    """Return how many experts' weights of a matmul are converted at a time: even shares within `MAX_COPY_BYTES`."""
    most = max(MAX_COPY_BYTES // (matmul.outputs * matmul.size_k * spec.dtype.itemsize), 1)
    return ceil_div(spec.experts, ceil_div(spec.experts, most))


def with_dequantized_weights(spec: BlockSpec) -> BlockSpec:
    """Return a block's spec changed to read dense copies of the weights, dequantised or cast to `spec.dtype`.

    The copies' layouts are appended to `operands`, first layer first. Gate and up share one if they form one matrix.
    """
    operands, copies = list(spec.operands), {}
    for matmul in (up_matmul(spec), down_matmul(spec)):
        experts = experts_in_a_copy(spec, matmul)
        layout = Operand if experts == spec.experts else InTurns
        for segment in segments(matmul):
            rows, size_k = len(segment.names) * matmul.width, matmul.size_k
            for index, name in enumerate(segment.names):
                offset, step = (index, 2) if segment.pairing == "interleaved" else (index * matmul.width, 1)
                view = View(len(operands), offset * size_k, rows * size_k, step * size_k, 1)
                copies[name] = Projection(view, dict(matmul.projections)[name].bias)
            operands.append(layout((experts, rows, size_k), (rows * size_k, size_k, 1), spec.dtype))
    return replace(spec, operands=tuple(operands), format=None, **copies)  # type: ignore[arg-type]


def with_copies(spec: BlockSpec) -> tuple[BlockSpec, list[int]]:
    """Add to a spec a copy in `spec.dtype` of each operand that holds matrices.

    Returns the new spec, and the indices of the operands that were copied.
    """
    copied, named = sorted({each.weight.operand for each in spec.projections}), spec.named_projections.items()
    places = {operand: place for place, operand in enumerate(copied, len(spec.operands))}
    changes = {name: replace(it, copy=replace(it.weight, operand=places[it.weight.operand])) for name, it in named}
    operands = (*spec.operands, *(replace(spec.operands[index], dtype=spec.dtype) for index in copied))
    return replace(spec, operands=operands, **changes), copied  # type: ignore[arg-type]


def through_copies(spec: BlockSpec) -> BlockSpec:
    """Return a block's spec changed to read each weight from its copy in the tokens' dtype, where it records one."""
    changes = {name: replace(it, weight=it.copy, copy=None) for name, it in spec.named_projections.items() if it.copy}
    return replace(spec, **changes)  # type: ignore[arg-type]


def fills_operands(spec: BlockSpec) -> bool:
    """Tell whether the block's weights and biases each cover their whole tensor densely, so no element goes unused.

    Kernels can then write each gradient in place. Only gate and up may share a tensor, and only if they form one matrix
    or vector. Quantised weights are not checked.
    """
    users = []
    for matmul in (up_matmul(spec), down_matmul(spec)):
        parts = [(panel, matmul.size_k) for panel in segments(matmul) if not spec.format]
        for panel, size_k in parts + [(panel, 1) for panel in bias_segments(matmul)]:
            view, operand = panel.view, spec.operands[panel.view.operand]
            shape = (1 if operand.per_expert else spec.experts, len(panel.names) * matmul.width, size_k)
            is_whole = view.offset == 0 and math.prod(shape) == math.prod(operand.shape)
            strides = (view.expert_stride, view.out_stride, view.in_stride)
            if not (is_whole and is_dense(shape, strides) and is_dense(operand.shape, operand.strides)):
                return False
            users.append(view.operand)
    return len(users) == len(set(users))
