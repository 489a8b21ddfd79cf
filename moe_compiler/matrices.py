"""A spec's matrices as PyTorch tensors, and their products with sorted rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .lowering.panels import Matmul, Panel, segments, single_panels
from .lowering.spec import BLOCK, WORDS, BlockSpec, View
from .quantization import cpu, formats

Sizes = dict[int, int]  # how many rows each expert has, in order


def part_of(group: Sequence[Tensor], view: View, expert: int, *shape: int) -> Tensor:
    """One expert's matrix or vector, from the tensors of the view's operand."""
    tensor = group[expert % len(group)]
    offset = tensor.storage_offset() + view.offset + expert * view.expert_stride
    return tensor.as_strided(shape, (view.out_stride, view.in_stride)[: len(shape)], offset)


class Matrices:
    def __init__(self, spec: BlockSpec, tensors: Sequence[Tensor], operands: Sequence[int] | None = None) -> None:
        self.spec, self._groups = spec, spec.group(tensors, operands)

    def read(self, view: View, expert: int, *shape: int) -> Tensor:
        if expert == self.spec.experts and (twin := self.spec.shared_twin(view)):
            view = twin
        return part_of(self._groups[view.operand], view, expert, *shape)

    def dense(self, matmul: Matmul, segment: Panel, expert: int) -> Tensor:
        """`[outputs, inputs]` in the tokens' dtype."""
        form, width = self.spec.format, len(segment.names) * matmul.width
        if form is None:
            matrix = self.read(segment.view, expert, width, matmul.depth)
            return matrix if matrix.dtype == self.spec.dtype else matrix.to(self.spec.dtype)
        values, scales = self._quantized(matmul, segment, expert)
        values = cpu.unpack(values) if form.packing else values
        return formats.dequantize(values, scales, form, matmul.depth, self.spec.dtype)

    def project(self, matmul: Matmul, rows: Tensor, sizes: Sizes) -> list[Tensor]:
        """The result of each projection, with its bias."""
        results: dict[str, Tensor] = {}
        inputs = list(zip(sizes, rows.split_with_sizes(list(sizes.values())), strict=True))
        for segment in single_panels(matmul.projections) if self.spec.shared else segments(matmul):
            both = _joined([self._linear(matmul, segment, expert, part) for expert, part in inputs])
            parts = (
                (both[:, ::2], both[:, 1::2]) if segment.pairing == "interleaved" else both.chunk(len(segment.names), 1)
            )
            results.update(zip(segment.names, parts, strict=True))
        for name, projection in matmul.projections:
            if projection.bias:
                results[name] += self.bias_rows(projection.bias, matmul.width, sizes).to(rows.dtype)
        return [results[name] for name, _ in matmul.projections]

    def project_back(self, matmul: Matmul, d_results: Tensor, sizes: Sizes) -> Tensor:
        """`d_results` has the columns of `panels.columns_of`."""
        terms = []
        for segment, part in zip(segments(matmul), d_results.chunk(len(segments(matmul)), 1), strict=True):
            inputs = zip(sizes, part.split(list(sizes.values())), strict=True)
            terms.append(_joined([rows @ self.dense(matmul, segment, expert) for expert, rows in inputs]))
        return sum(terms[1:], terms[0])

    def bias_rows(self, bias: View, width: int, sizes: Sizes) -> Tensor:
        return _joined([self.read(bias, expert, width).expand(count, width) for expert, count in sizes.items()])

    def _linear(self, matmul: Matmul, segment: Panel, expert: int, rows: Tensor) -> Tensor:
        if form := self.spec.format:
            product = cpu.linear(
                rows, *self._quantized(matmul, segment, expert), form, self._groups[segment.view.operand][0]
            )
            if product is not None:
                return product
        return F.linear(rows, self.dense(matmul, segment, expert))

    def _quantized(self, matmul: Matmul, segment: Panel, expert: int) -> tuple[Tensor, Tensor]:
        """The values, and scales as `[blocks of rows, groups]`. A quantised segment starts at its scales' first row."""
        form, width = self.spec.format, len(segment.names) * matmul.width
        projection = dict(matmul.projections)[segment.names[0]]
        assert form and projection.scales and not projection.first_row
        if form.name == "int4":
            runs = self.read(segment.view, expert, width, form.padded(matmul.depth) // BLOCK).T
            values = runs.as_strided((*runs.shape, WORDS), (*runs.stride(), 1))
        else:
            values = self.read(segment.view, expert, width, matmul.depth)
        return values, self.read(projection.scales, expert, -(-width // form.rows), form.groups(matmul.depth))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
