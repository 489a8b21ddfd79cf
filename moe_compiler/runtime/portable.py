"""Run a block's experts with PyTorch's own ops: the fallback where there are no kernels, and second derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir import pointwise
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.derivatives import derivative
from ..lowering.ir.matmuls import Matmul, columns_of, down_matmul, segments, up_matmul
from ..lowering.ir.operands import View
from ..lowering.ir.pairs import SortedPairs, tiles_size
from ..lowering.schedule.program import Needs
from .matrices import GroupSizes, Matrices, each_term, part_of
from .runner import ForwardResult, Tensors, UpResult

BATCH_ELEMENTS = 2**17  # experts with few rows share their pointwise ops, in batches that stay in cache


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function whose dtypes are already fixed, so that it runs with autocast off.

    The device type is that of the function's first tensor argument.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        device_type = next(value for value in args if isinstance(value, Tensor)).device.type
        if not torch.is_autocast_enabled(device_type):
            return function(*args, **kwargs)
        with torch.autocast(device_type, enabled=False):
            return function(*args, **kwargs)

    return wrapper


def sort_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the (token, expert) pairs sorted by expert, and the number of pairs for each expert.

    Pairs whose id is outside `[0, experts)` are left out.
    """
    ids = ids.flatten().long()
    chosen, order = torch.where((ids >= 0) & (ids < experts), ids, experts).sort(stable=True)
    counts = chosen.bincount(minlength=experts + 1)[:experts]
    return order[: int(counts.sum())], counts


class Portable:
    """A `Runner` that uses PyTorch's own ops. `Runner` documents its methods."""

    def __init__(self, spec: BlockSpec) -> None:
        self.spec, self._up, self._down = spec, up_matmul(spec), down_matmul(spec)
        self._wide = torch.promote_types(spec.dtype, torch.float32)
        self._columns = {symbol: columns_of(self._up)[symbol.name] for symbol in spec.branches}
        self._activation = pointwise.evaluator(spec.activation)
        self._batch_rows = max(1, BATCH_ELEMENTS // max(spec.hidden, spec.inner, spec.out_features))

    @without_autocast
    def infer(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        spec, matrices = self.spec, self._matrices(tensors)
        if spec.shared:
            ids = F.pad(torch.where(ids < spec.experts, ids.long(), -1), (0, 1), value=spec.experts)
            weights = F.pad(weights, (0, 1), value=1)
        order, counts = sort_pairs(ids, spec.all_experts)
        total = x.new_zeros((len(x), spec.out_features), dtype=self._wide)
        tokens, row_weights = order // spec.slots, self._row_weights(weights, order)
        for rows, sizes in self._batches(counts):
            token, weight = tokens[rows], row_weights[rows]
            _, h = self._first_layer(matrices, x.index_select(0, token), weight, sizes)
            total.index_add_(0, token, self._second_layer(matrices, h, weight, sizes))
        return self._finished(total) if out is None else out.copy_(self._finished(total))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> ForwardResult:
        groups = self.spec.group(tensors)
        first, second = ([it for index in each.operands for it in groups[index]] for each in (self._up, self._down))
        pre, h, pairs = self.up(x, ids, weights, first)
        return ForwardResult(self.down(h, weights, pairs, second), pre, pairs)

    @without_autocast
    def up(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> UpResult:
        spec, pairs, (order, counts) = self.spec, ids.numel(), sort_pairs(ids, self.spec.experts)
        pre, h = x.new_zeros((pairs, len(spec.branches) * spec.inner)), x.new_zeros((pairs, spec.inner))
        matrices, row_weights = self._matrices(tensors, self._up.operands), self._row_weights(weights, order)
        for rows, sizes in self._batches(counts):
            branches, h[rows] = self._first_layer(matrices, x[order[rows] // spec.top_k], row_weights[rows], sizes)
            for columns, values in zip(self._columns.values(), branches, strict=True):
                pre[rows, columns] = values
        position = order.new_full((pairs,), -1).index_copy_(0, order, torch.arange(len(order), device=x.device))
        parts = [F.pad(order, (0, pairs - len(order))), position, F.pad(counts.cumsum(0), (1, 0))]
        tiles = x.new_zeros(tiles_size(pairs, spec.experts), dtype=torch.int32)
        return UpResult(pre, h, SortedPairs(*(part.int() for part in [*parts, tiles])))

    @without_autocast
    def down(self, h: Tensor, weights: Tensor, pairs: SortedPairs, tensors: Tensors) -> Tensor:
        matrices = self._matrices(tensors, self._down.operands)
        total = h.new_zeros((len(weights), self.spec.out_features), dtype=self._wide)
        for rows, sizes, _, token, weight in self._sorted_batches(pairs, weights):
            total.index_add_(0, token, self._second_layer(matrices, h[rows], weight, sizes))
        return self._finished(total)

    @without_autocast
    def down_backward(
        self,
        d_out: Tensor,
        pre: Tensor,
        ids: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        spec, matrices = self.spec, self._matrices(tensors, self._down.operands)
        d_pre, d_weights = pre.new_zeros(pre.shape if needs.rows else 0), weights.new_zeros(weights.shape)
        gradients = _Gradients(spec, self._down, needs, pre.device)
        for rows, sizes, pair, token, weight in self._sorted_batches(pairs, weights):
            d_y = d_out[token].to(spec.dtype)
            branches = {symbol: pre[rows, columns].to(self._wide) for symbol, columns in self._columns.items()}
            value, factor = self._activation(branches), spec.scale * (1 if spec.weight_at == "input" else weight)
            if needs.rows or needs.routing:
                back = matrices.project_back(self._down, d_y, sizes).to(self._wide)
            for symbol, columns in self._columns.items() if needs.rows else ():
                d_pre[rows, columns] = (
                    back * factor * pointwise.evaluator(derivative(spec.activation, symbol))(branches)
                )
            if needs.routing:
                dots = (back * value).sum(1)
                if spec.down.bias and spec.weight_at == "output":
                    dots += (d_y.to(self._wide) * matrices.bias_rows(spec.down.bias, spec.out_features, sizes)).sum(1)
                d_weights.view(-1)[pair] = (spec.scale * dots).to(weights.dtype)
            bias_factor = factor if spec.weight_at == "output" else spec.scale
            gradients.fill(matrices, d_y, (value * factor).to(spec.dtype), sizes, bias_factor)
        return ([d_pre] if needs.rows else []) + ([d_weights] if needs.routing else []) + gradients.tensors

    @without_autocast
    def up_backward(
        self,
        d_pre: Tensor,
        x: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        spec, matrices = self.spec, self._matrices(tensors, self._up.operands)
        d_x, d_weights = x.new_zeros((len(weights), spec.hidden), dtype=self._wide), weights.new_zeros(weights.shape)
        gradients, is_weighted = _Gradients(spec, self._up, needs, x.device), spec.weight_at == "input"
        for rows, sizes, pair, token, weight in self._sorted_batches(pairs, weights):
            inputs = x[token] if len(x) else x.new_zeros((len(token), spec.hidden))  # `x` is saved only if needed
            if needs.rows or needs.routing:
                back = matrices.project_back(self._up, d_pre[rows], sizes).to(self._wide)
                d_x.index_add_(0, token, back * weight if is_weighted else back)
            if needs.routing:
                d_weights.view(-1)[pair] = (back * inputs).sum(1).to(weights.dtype)
            inputs = (inputs * weight).to(spec.dtype) if is_weighted else inputs
            gradients.fill(matrices, d_pre[rows], inputs, sizes, 1)
        return ([d_x.to(x.dtype)] if needs.rows else []) + ([d_weights] if needs.routing else []) + gradients.tensors

    @without_autocast
    def to_pre_activations(self, pairs: SortedPairs, x: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        """Recompute the pre-activations from the tokens, with ops that autograd can differentiate."""
        pre = x.new_zeros((weights.numel(), len(self.spec.branches) * self.spec.inner))
        matrices = self._matrices(tensors, self._up.operands)
        for rows, sizes, _, token, weight in self._sorted_batches(pairs, weights):
            for columns, values in zip(
                self._columns.values(), self._branches(matrices, x[token], weight, sizes), strict=True
            ):
                pre[rows, columns] = values
        return pre

    @without_autocast
    def from_pre_activations(self, pairs: SortedPairs, pre: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        """Recompute the block's output from the pre-activations, with ops that autograd can differentiate."""
        h = pre.new_zeros((len(pre), self.spec.inner))
        for rows, *_, weight in self._sorted_batches(pairs, weights):
            h[rows] = self._activated([pre[rows, columns] for columns in self._columns.values()], weight)
        return self.down(h, weights, pairs, tensors)

    def _matrices(self, tensors: Tensors, operands: Sequence[int] | None = None) -> Matrices:
        return Matrices(self.spec, tensors, operands)

    def _first_layer(self, matrices: Matrices, x: Tensor, weight: Tensor, sizes: GroupSizes) -> tuple[Tensors, Tensor]:
        return (branches := self._branches(matrices, x, weight, sizes)), self._activated(branches, weight)

    def _branches(self, matrices: Matrices, x: Tensor, weight: Tensor, sizes: GroupSizes) -> Tensors:
        return matrices.project(self._up, (x * weight).to(x.dtype) if self.spec.weight_at == "input" else x, sizes)

    def _activated(self, branches: Tensors, weight: Tensor) -> Tensor:
        h = self._activation(dict(zip(self.spec.branches, branches, strict=True)))
        return (h * weight if self.spec.weight_at == "inner" else h).to(self.spec.dtype)

    def _second_layer(self, matrices: Matrices, h: Tensor, weight: Tensor, sizes: GroupSizes) -> Tensor:
        y = matrices.project(self._down, h, sizes)[0].to(self._wide)
        return y.mul_(weight) if self.spec.weight_at == "output" else y

    def _finished(self, total: Tensor) -> Tensor:
        return (total if self.spec.scale == 1 else total.mul_(self.spec.scale)).to(self.spec.out_dtype)

    def _row_weights(self, weights: Tensor, order: Tensor) -> Tensor:
        return weights.flatten()[order, None].to(self._wide)

    def _sorted_batches(
        self, pairs: SortedPairs, weights: Tensor
    ) -> list[tuple[slice, GroupSizes, Tensor, Tensor, Tensor]]:
        """Split the sorted (token, expert) pairs into batches of whole experts.

        Return each batch's range of rows, its experts' row counts, and its pairs, tokens and routing weights.
        """
        order = pairs.order[: int(pairs.starts[-1])].long()  # kernels leave the rest unwritten
        tokens, row_weights = order // self.spec.top_k, self._row_weights(weights, order)
        batches = self._batches(pairs.starts.diff())
        return [(rows, sizes, order[rows], tokens[rows], row_weights[rows]) for rows, sizes in batches]

    def _batches(self, counts: Tensor) -> list[tuple[slice, GroupSizes]]:
        """Split the sorted rows into batches of whole experts.

        Return each batch's range and its experts' row counts.
        """
        batches: list[tuple[slice, GroupSizes]] = []
        end = 0
        for expert, count in ((expert, count) for expert, count in enumerate(counts.tolist()) if count):
            sizes, start, end = GroupSizes(end), end, end + count
            if batches and end - batches[-1][0].start <= self._batch_rows:
                rows, sizes = batches.pop()
                start = rows.start
            sizes[expert] = count
            batches.append((slice(start, end), sizes))
        return batches


class _Gradients:
    """Holds the requested gradients of one matmul's weights, biases and LoRA factors, which start as zeros."""

    def __init__(self, spec: BlockSpec, matmul: Matmul, needs: Needs, device: torch.device) -> None:
        layouts = [spec.operands[index].stacked(spec.experts) for index in needs.operands]
        self.tensors = [
            torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=device).zero_() for each in layouts
        ]
        self._matmul, self._wide = matmul, torch.promote_types(spec.dtype, torch.float32)
        self._groups = {
            index: tensor.unbind() if spec.operands[index].per_expert else [tensor]
            for index, tensor in zip(needs.operands, self.tensors, strict=True)
        }

    def fill(
        self, matrices: Matrices, d_results: Tensor, inputs: Tensor, sizes: GroupSizes, bias_factor: Tensor | float
    ) -> None:
        """Write the requested weight, bias and LoRA gradients of the experts in `sizes` into this object's tensors.

        They are computed from one matmul's `inputs` and the gradient of its results, both sorted by expert.
        """
        matmul, counts, columns = self._matmul, list(sizes.values()), columns_of(self._matmul)
        parts = d_results.chunk(len(segments(matmul)), 1)
        for segment, part in zip(segments(matmul), parts, strict=True):
            self._fill_matrix(segment.view, part, inputs, sizes)
        if factors := matmul.low_rank:
            d_narrowed = matrices.narrowed(factors.transposed, d_results, sizes)
            for term, part in enumerate(each_term(factors, d_narrowed) if factors.seed else [d_narrowed]):
                self._fill_matrix(factors.lora_a, part, matrices.dropped(factors, term, inputs, sizes), sizes)
            self._fill_matrix(factors.lora_b, d_results, matrices.narrowed(factors, inputs, sizes), sizes)
        for name, projection in matmul.projections:
            if projection.bias and (group := self._groups.get(projection.bias.operand)):
                terms = d_results[:, columns[name]].to(self._wide) * bias_factor
                for expert, rows in zip(sizes, terms.split(counts), strict=True):
                    part_of(group, projection.bias, expert, matmul.width).copy_(rows.sum(0))

    def _fill_matrix(self, view: View, d_results: Tensor, inputs: Tensor, sizes: GroupSizes) -> None:
        if group := self._groups.get(view.operand):
            counts = list(sizes.values())
            for expert, left, right in zip(sizes, d_results.split(counts), inputs.split(counts), strict=True):
                part_of(group, view, expert, left.shape[1], right.shape[1]).add_(left.T @ right)
