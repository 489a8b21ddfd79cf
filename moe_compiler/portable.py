"""Run a spec with PyTorch's own ops: the CPU path, and the fallback on devices with no kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from .lowering import pointwise
from .lowering.panels import Matmul, down_matmul, up_matmul
from .lowering.spec import BlockSpec, View

BATCH_ELEMENTS = 2**17  # experts with few rows share their pointwise ops, in batches that stay in cache


class Portable:
    def __init__(self, spec: BlockSpec) -> None:
        self.spec, self._up, self._down = spec, up_matmul(spec), down_matmul(spec)
        self._activation = pointwise.evaluator(spec.activation)
        self._batch_rows = max(1, BATCH_ELEMENTS // max(spec.hidden, spec.inner, spec.out_features))

    def __call__(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        if torch.is_autocast_enabled(x.device.type):  # the spec has fixed the dtypes
            with torch.autocast(x.device.type, enabled=False):
                return self(x, ids, weights, tensors)
        spec, operands = self.spec, self.spec.group(tensors)
        total = x.new_zeros((x.shape[0], spec.out_features), dtype=torch.promote_types(spec.dtype, torch.float32))
        chosen, order = ids.flatten().sort(stable=True)
        tokens, pair_weights = order // spec.top_k, weights.flatten()[order, None].to(total.dtype)
        for rows, sizes in self._batches(chosen):
            token, weight = tokens[rows], pair_weights[rows]
            values = x.index_select(0, token)
            if spec.weight_at == "input":
                values = (values * weight).to(spec.dtype)
            branches = self._project(self._up, values, sizes, operands)
            values = self._activation(dict(zip(spec.branches, branches, strict=True)))
            if spec.weight_at == "inner":
                values = values * weight
            (values,) = self._project(self._down, values.to(spec.dtype), sizes, operands)
            values = values.to(total.dtype)
            total.index_add_(0, token, values.mul_(weight) if spec.weight_at == "output" else values)
        return (total if spec.scale == 1 else total.mul_(spec.scale)).to(spec.out_dtype)

    def _batches(self, chosen: torch.Tensor) -> list[tuple[slice, dict[int, int]]]:
        """Runs of sorted rows, each with the row count of every expert in it."""
        experts, counts = chosen.unique_consecutive(return_counts=True)
        batches: list[tuple[slice, dict[int, int]]] = []
        end = 0
        for expert, count in zip(experts.tolist(), counts.tolist(), strict=True):
            sizes: dict[int, int] = {}
            start, end = end, end + count
            if not 0 <= expert < self.spec.experts:
                continue
            if batches and end - batches[-1][0].start <= self._batch_rows:
                rows, sizes = batches.pop()
                start = rows.start
            sizes[expert] = count
            batches.append((slice(start, end), sizes))
        return batches

    def _project(
        self, matmul: Matmul, rows: torch.Tensor, sizes: dict[int, int], operands: list[Sequence[torch.Tensor]]
    ) -> list[torch.Tensor]:
        def read(view: View, expert: int, *shape: int) -> torch.Tensor:
            group = operands[view.operand]
            tensor = group[expert % len(group)]
            offset = tensor.storage_offset() + view.offset + expert * view.expert_stride
            part = tensor.as_strided(shape, (view.out_stride, view.in_stride)[: len(shape)], offset)
            return part if part.dtype == rows.dtype else part.to(rows.dtype)

        def each_expert(parts: list[torch.Tensor]) -> torch.Tensor:
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        width = matmul.width
        results: dict[str, torch.Tensor] = {}
        inputs = list(zip(sizes, rows.split_with_sizes(list(sizes.values())), strict=True))
        for panel in matmul.panels:
            adjacent = panel.pairing == "interleaved" or panel.gap == width * panel.view.out_stride
            if adjacent:
                both = each_expert([F.linear(part, read(panel.view, e, 2 * width, matmul.depth)) for e, part in inputs])
                halves = (both[:, ::2], both[:, 1::2]) if panel.pairing == "interleaved" else both.chunk(2, 1)
                results.update(zip(panel.names, halves, strict=True))
        for name, projection in matmul.projections:
            if name not in results:
                parts = [F.linear(part, read(projection.weight, e, width, matmul.depth)) for e, part in inputs]
                results[name] = each_expert(parts)
            if projection.bias:
                for expert, part in zip(sizes, results[name].split_with_sizes(list(sizes.values())), strict=True):
                    part += read(projection.bias, expert, width)
        return [results[name] for name, _ in matmul.projections]
