"""This module builds the function that runs a generic expert graph (chain).

That function sorts the (token, expert) pairs, takes each step on all routed tokens at once, and sums each token's
results.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.chain import Chain, Link, value
from moe_compiler.lowering.replace.fusion import RowOps


@functools.cache
def chain_function(chain: Chain, ops: RowOps) -> Callable[..., Tensor]:
    """Return a function of `(x, ids, weights, others, tensors, length)` that runs and sums experts with these steps.

    `others` are the experts' further per-token inputs, and a group norm takes `length` tokens together. Equal steps get
    the same function. They are in a function of their own, and not in the block's FX graph, so that a backward can
    recompute them.
    """
    graph = Graph()
    x, ids, weights, others, tensors = map(graph.placeholder, ("x", "ids", "weights", "others", "tensors"))
    graph.output(_ChainNodes(graph, chain, ops, tensors, graph.placeholder("length")).build(x, ids, weights, others))
    steps, is_random = type(GraphModule({}, graph)).forward, any(step.kind == "dropout" for step in chain.steps)

    def run_chain(
        x: Tensor, ids: Tensor, weights: Tensor, others: list[Tensor], tensors: list[Tensor], length: int = 1
    ) -> Tensor:
        return ops.run(functools.partial(steps, None), x, ids, weights, others, tensors, is_random, length)

    return run_chain


class _ChainNodes:
    """This class adds the steps of a generic expert graph (chain) to an FX graph."""

    def __init__(self, graph: Graph, chain: Chain, ops: RowOps, tensors: Node, length: Node) -> None:
        self.graph, self.chain, self.ops, self.tensors, self.length = graph, chain, ops, tensors, length
        self.values: dict[sympy.Expr, Node] = {}

    def call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self.graph.call_function(function, args)

    def build(self, x: Node, ids: Node, weights: Node, others: Node) -> Node:
        chain, call, start = self.chain, self.call, 0
        operands = []
        for operand in chain.operands:
            stop = start + (chain.experts if operand.per_expert else 1)
            operands.append(call(stacked, self.tensors, start, stop))
            start = stop
        self.parts = [call(cut, operands[p.operand], p.shape, p.slices, p.order, p.sizes) for p in chain.parts]
        self.pairs = call(self.ops.sort, ids, chain.experts, self.length)
        self.inputs = {"tokens": x, "other": others, "weight": weights}
        for index, step in enumerate(chain.steps):
            self.values[value(index)] = self._step(step)
        rows = self._pointwise(chain.result)
        return call(self.ops.combine, rows, self.pairs, weights if chain.is_weighted else None, chain.out_dtype)

    def _step(self, step: Link) -> Node:
        call, ops, parts = self.call, self.ops, [self.parts[index] for index in step.parts]
        if step.kind in self.inputs:
            given = self.inputs[step.kind]
            given = call(operator.getitem, given, *step.options) if step.kind == "other" else given
            return call(ops.weight if step.kind == "weight" else ops.spread, given, self.pairs)
        if step.kind == "vector":
            return call(ops.vector, parts[0], self.pairs)
        rows = self._pointwise(step.source)
        if step.kind == "linear":
            return call(ops.linear, rows, self.pairs, self.chain.dtype, *parts)
        if step.kind == "group_norm":
            return call(group_norm, rows, self.length, *step.options)
        return call(on_rows, step.kind, rows, *step.options)

    def _pointwise(self, expression: sympy.Expr) -> Any:
        if expression.is_number:
            return float(expression)
        if expression not in self.values:
            is_single = len(expression.args) == 1 and expression.args[0].is_Symbol  # one op needs no upcast
            parts = [self._pointwise(arg) if is_single else self._widened(arg) for arg in expression.args]
            if expression.is_Add or expression.is_Mul:
                combine = functools.partial(self.call, operator.add if expression.is_Add else operator.mul)
                self.values[expression] = functools.reduce(combine, parts)
            elif expression.is_Pow:
                self.values[expression] = self.call(operator.pow, *parts)
            else:
                self.values[expression] = self.call(pointwise.apply, expression.func.__name__, *parts)
        return self.values[expression]

    def _widened(self, expression: sympy.Expr) -> Any:
        """Return an expression's value, upcast to at least the dtype of the original's pointwise arithmetic."""
        node, dtype = self._pointwise(expression), self.chain.pointwise_dtype
        return node if expression.is_number or dtype == self.chain.dtype else self.call(at_least, node, dtype)


def stacked(tensors: list[Tensor], start: int, stop: int) -> Tensor:
    return tensors[start] if stop == start + 1 else torch.stack(tensors[start:stop])


def cut(
    tensor: Tensor,
    shape: tuple[int, ...],
    slices: tuple[tuple[int, int, int], ...],
    order: tuple[int, ...],
    sizes: tuple[int, ...],
) -> Tensor:
    """Cut the experts' matrices or vectors out of a weight tensor: reshape, slice, permute, and reshape to `sizes`."""
    return tensor.reshape(shape)[tuple(slice(*each) for each in slices)].permute(order).reshape(sizes)


def at_least(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Upcast a tensor to the promotion of its own dtype and `dtype`."""
    return rows.to(torch.promote_types(rows.dtype, dtype))


def group_norm(rows: Tensor, length: int, depth: int, groups: int, eps: float) -> Tensor:
    """Normalise groups of features over each `length` rows, which the sort has left one sequence's tokens."""
    sequences = rows.expand(-1, depth).unflatten(0, (-1, length))
    return F.group_norm(sequences.mT, groups, eps=eps).mT.reshape(-1, depth)


def on_rows(kind: str, rows: Tensor, *options: Any) -> Tensor:
    """Apply an expert's step that needs no weights, such as a slice, a norm or dropout, to the routed tokens."""
    if kind == "slice":
        return rows[:, slice(*options)]
    depth, *rest = options
    rows = rows.expand(-1, max(depth, 1))
    if kind == "feature":
        return rows.narrow(1, rest[0], 1)
    if kind == "dropout":
        return F.dropout(rows, *rest)
    if kind == "round":
        return rows.to(*rest).to(rows.dtype)
    if kind == "normalize":
        return F.layer_norm(rows, (depth,), None, None, *rest)
    if kind == "norm":
        return torch.linalg.vector_norm(rows, rest[0], 1, keepdim=True)
    return rows.sum(1, keepdim=True) if kind == "sum" else getattr(rows, kind)(1)
