"""View the experts' weights as PyTorch matrices, and multiply routed tokens (rows), sorted by expert, by them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK
from ..lowering.ir.low_rank import LowRank
from ..lowering.ir.matmuls import Matmul, Panel, columns_of, segments, single_panels
from ..lowering.ir.operands import View
from ..lowering.ir.sizes import ceil_div
from . import dropout, old_exports, rounding
from .typed_bytes import typed


class GroupSizes(dict[int, int]):
    """Maps each expert in a range of sorted rows to its number of rows, in order. The range starts at `first_row`."""

    def __init__(self, first_row: int) -> None:
        self.first_row = first_row


def part_of(group: Sequence[Tensor], view: View, expert: int, *shape: int) -> Tensor:
    """Return a strided view of one expert's matrix or vector.

    `group` has the tensors of the view's operand: one stacked tensor, or one for each expert.
    """
    tensor = group[expert % len(group)]
    offset = tensor.storage_offset() + view.offset + expert * view.expert_stride
    return tensor.as_strided(shape, (view.out_stride, view.in_stride)[: len(shape)], offset)


class Matrices:
    """Reads the experts' matrices from a block's tensors, and computes grouped matmuls with PyTorch's own ops."""

    def __init__(self, spec: BlockSpec, tensors: Sequence[Tensor], operands: Sequence[int] | None = None) -> None:
        if spec.offloaded:  # only a second or a batched derivative comes here with keys in place of weights
            raise RuntimeError("offloaded experts have no second derivative, and no batched one")
        self.spec, self._groups = spec, spec.group(typed(spec, tensors, operands), operands)

    def read(self, view: View, expert: int, *shape: int) -> Tensor:
        """Return a strided view of one expert's matrix or vector. Expert number `spec.experts` is the shared expert."""
        if expert == self.spec.experts and (shared_view := self.spec.shared_expert_view(view)):
            view = shared_view
        return part_of(self._groups[view.operand], view, expert, *shape)

    def dense(self, matmul: Matmul, segment: Panel, expert: int) -> Tensor:
        """Return one expert's weights as an `[outputs, inputs]` matrix in the tokens' dtype, dequantised if need be.

        `segment` is one projection, or gate and up where they form one matrix.
        """
        form, width = self.spec.format, len(segment.names) * matmul.width
        if form is None:
            matrix = self.read(segment.view, expert, width, matmul.size_k)
            return matrix if matrix.dtype == self.spec.dtype else matrix.to(self.spec.dtype)
        values, scales = (stacked[expert] for stacked in self.quantized(matmul, segment))
        values = old_exports.in_documented_layout(values, form.packing) if form.packing else values
        projection = dict(matmul.projections)[segment.names[0]]
        zeros = self.read(projection.zeros, expert, *scales.shape) if projection.zeros else None
        factors = self.read(projection.global_scales, expert, width, 1) if projection.global_scales else None
        return rounding.dequantize(values, scales, form, matmul.size_k, self.spec.dtype, zeros, factors)

    def project(self, matmul: Matmul, rows: Tensor, sizes: GroupSizes) -> list[Tensor]:
        """Multiply sorted rows by their experts' weights.

        Return each projection's result, with its LoRA and its bias.
        """
        results: dict[str, Tensor] = {}
        for segment in single_panels(matmul.projections) if self.spec.shared else segments(matmul):
            both = self.product(matmul, segment, rows, sizes)
            is_interleaved, width = segment.pairing == "interleaved", matmul.width
            parts = [
                both[:, n::2] if is_interleaved else both.narrow(1, n * width, width) for n in range(len(segment.names))
            ]
            results.update(zip(segment.names, parts, strict=True))
        if matmul.low_rank:
            delta = self.low_rank_product(matmul.low_rank, rows, sizes, len(matmul.projections) * matmul.width)
            results = {name: results[name] + delta[:, columns] for name, columns in columns_of(matmul).items()}
        for name, projection in matmul.projections:
            if projection.bias:
                results[name] += self.bias_rows(projection.bias, matmul.width, sizes).to(rows.dtype)
        return [results[name] for name, _ in matmul.projections]

    def project_back(self, matmul: Matmul, d_results: Tensor, sizes: GroupSizes) -> Tensor:
        """Return the gradient of a matmul's input rows, given the gradient of its results.

        The columns of `d_results` are in the order of `columns_of`.
        """
        parts = zip(segments(matmul), d_results.chunk(len(segments(matmul)), 1), strict=True)
        terms = [self.product_back(matmul, segment, part, sizes) for segment, part in parts]
        if matmul.low_rank:
            terms.append(self.low_rank_product(matmul.low_rank.transposed, d_results, sizes, matmul.size_k))
        return sum(terms[1:], terms[0])

    def low_rank_product(self, factors: LowRank, rows: Tensor, sizes: GroupSizes, width: int) -> Tensor:
        """Return what LoRA adds to a layer's result for these sorted rows, with each adapter's dropout and scale."""
        narrowed = self.narrowed(factors, rows, sizes)
        if not factors.masks_outputs:
            return self.times(factors.lora_b, narrowed, sizes, width)
        products = (self.times(factors.lora_b, each, sizes, width) for each in each_term(factors, narrowed))
        first, *rest = (self.dropped(factors, term, product, sizes) for term, product in enumerate(products))
        return sum(rest, first)

    def narrowed(self, factors: LowRank, rows: Tensor, sizes: GroupSizes) -> Tensor:
        """Return LoRA's first product, from the rows down to the rank, with each adapter's dropout and scale."""
        parts, product = [], None
        for index, (term, own) in enumerate(zip(factors.terms, factors.places, strict=True)):
            if product is None or factors.masks_inputs:
                inputs = self.dropped(factors, index, rows, sizes) if factors.masks_inputs else rows
                product = self.times(factors.lora_a, inputs, sizes, factors.rank)
            parts.append(product[:, own.start : own.stop] * term.factor)
        return torch.cat(parts, 1)

    def dropped(self, factors: LowRank, term: int, rows: Tensor, sizes: GroupSizes) -> Tensor:
        """Return a layer's inputs, or their gradients, with zeros for the features that LoRA adapter `term` drops."""
        if not (factors.seed and (threshold := factors.terms[term].threshold)):
            return rows
        (seed,), places = self._groups[factors.seed.operand], range(sizes.first_row, sizes.first_row + len(rows))
        return rows.where(dropout.draws(seed, places, rows.shape[1], term, factors.layer) >= threshold, 0)

    def times(self, view: View, rows: Tensor, sizes: GroupSizes, width: int) -> Tensor:
        """Multiply each expert's rows by its unquantised matrix in `view`, which has `width` output features."""
        inputs = zip(sizes, rows.split(list(sizes.values())), strict=True)
        return _joined([F.linear(each, self.read(view, expert, width, rows.shape[1])) for expert, each in inputs])

    def bias_rows(self, bias: View, width: int, sizes: GroupSizes) -> Tensor:
        """Return the experts' biases as `[rows, width]`, each repeated for that expert's token count in `sizes`."""
        return _joined([self.read(bias, expert, width).expand(count, width) for expert, count in sizes.items()])

    def product(self, matmul: Matmul, segment: Panel, rows: Tensor, sizes: GroupSizes) -> Tensor:
        """Multiply sorted rows by their experts' matrices for one segment."""
        inputs = zip(sizes, rows.split_with_sizes(list(sizes.values())), strict=True)
        return _joined([F.linear(each, self.dense(matmul, segment, expert)) for expert, each in inputs])

    def product_back(self, matmul: Matmul, segment: Panel, rows: Tensor, sizes: GroupSizes) -> Tensor:
        """Return the gradient of the rows that `product` took, given as `rows` the gradient of its result."""
        inputs = zip(sizes, rows.split_with_sizes(list(sizes.values())), strict=True)
        return _joined([each @ self.dense(matmul, segment, expert) for expert, each in inputs])

    def quantized(self, matmul: Matmul, segment: Panel) -> tuple[Tensor, Tensor]:
        """Return views of all experts' quantised weights, and of their scales as `[experts, blocks of rows, groups]`.

        `segment` is one projection, or gate and up as one matrix. It must start at the first row of its scales.
        """
        form, width = self.spec.format, len(segment.names) * matmul.width
        projection = dict(matmul.projections)[segment.names[0]]
        assert form and projection.scales and not projection.first_row
        scales = self._stacked(projection.scales, ceil_div(width, form.storage.scale_rows), form.groups(matmul.size_k))
        if not form.storage.is_packed:
            return self._stacked(segment.view, width, matmul.size_k), scales
        entries = form.padded(matmul.size_k) // BLOCK
        return self._stacked(segment.view, width, entries, form.storage.words).transpose(1, 2), scales

    def _stacked(self, view: View, *shape: int) -> Tensor:
        (tensor,), strides = self._groups[view.operand], (view.expert_stride, view.out_stride, view.in_stride, 1)
        return tensor.as_strided(
            (self.spec.experts, *shape), strides[: 1 + len(shape)], tensor.storage_offset() + view.offset
        )


def each_term(factors: LowRank, narrowed: Tensor) -> Iterator[Tensor]:
    """Yield a copy of `narrowed`, the inputs times lora_A, for each adapter, with other adapters' columns zeroed."""
    for own in factors.places:
        yield F.pad(narrowed[:, own.start : own.stop], (own.start, factors.rank - own.stop))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
