"""Differentiates a router. The backward is a `RouterGraph` too, so the same printer turns it into a kernel."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import sympy
import torch

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.derivatives import derivative
from moe_compiler.lowering.ir.router import RouterGraph, RowOp, Shape, symbol


def differentiable(router: RouterGraph) -> list[bool]:
    """Return, for each op of a router, whether a gradient can flow through it to an input."""
    found: list[bool] = []
    for op in router.ops:
        has_source = op.kind == "input" or any(found[operand] for operand in op.operands)
        found.append(has_source and op.dtype.is_floating_point and op.has_gradient)
    return found


def gradient_sources(router: RouterGraph) -> frozenset[int]:
    """Return the indices of the router's inputs that the gradient of some output reaches.

    Inputs are the first ops, so an input's index is also that of its op.
    """
    flows, reached = differentiable(router), {op for op, *_ in router.outputs}
    for index in reversed(range(len(router.ops))):
        if index in reached and flows[index]:
            reached.update(router.ops[index].operands)
    return frozenset(index for index in reached if router.ops[index].kind == "input")


def check_trainable(router: RouterGraph) -> None:
    """Raise `Decline` if a fused router could not give every gradient that the original router's ops would."""
    flows = differentiable(router)
    results = {op for op, *_ in router.outputs if flows[op]}
    # If one output feeds another, a hook on the first would miss the gradient through the second.
    for result in results:
        if results & _ancestors(router.ops, router.ops[result].operands):
            raise Decline("other code uses a value from the middle of its router")
    backward(recording(router), tuple(flows[op] for op, *_ in router.outputs))


@functools.lru_cache(maxsize=256)
def recording(router: RouterGraph) -> RouterGraph:
    """Return the router with extra outputs that its backward needs: its top-k choices, and copies of its inputs.

    The copies let the caller change the inputs in place before the backward, as it does to a balancing bias.
    """
    flows = differentiable(router)
    needed = _ancestors(router.ops, tuple(op for op, *_ in router.outputs if flows[op]), stop="top")
    saved = [op for op in sorted(needed) if router.ops[op].kind in ("input", "top")]
    return replace(router, outputs=(*router.outputs, *(_flat(router.ops, op) for op in saved)), saved=len(saved))


@functools.lru_cache(maxsize=256)
def backward(router: RouterGraph, given: tuple[bool, ...]) -> tuple[RouterGraph, tuple[int, ...]]:
    """Build a router's backward graph, and return it with the indices of the inputs whose gradients it computes.

    The graph takes the outputs that `recording` saved, and then the gradient of each output that `given` marks. Each of
    its results has a row for each token, even for an input that all tokens share.
    """
    builder, flows = _Builder(router), differentiable(router)
    for (output, *_), has_gradient in zip(router.outputs, given, strict=False):
        if has_gradient:
            builder.terms[output].append(builder.add_input(router.ops[output].shape))
    results = {}
    for index, op in reversed(list(enumerate(router.ops))):
        if builder.terms[index] and flows[index]:
            total = builder.formula(op.shape, sum(map(symbol, builder.terms[index])))
            if op.kind == "input":
                results[op.detail[0]] = builder.formula(op.shape, symbol(total), op.dtype)
            else:
                builder.go_back(index, total, flows)
    outputs = tuple(_flat(builder.ops, op) for op in results.values())
    return RouterGraph(tuple(builder.ops), outputs, token_axes=1), tuple(results)


class _Builder:
    """Collects the ops of a router's backward graph.

    The first ops have the same indices as the router's, and recompute the forward's values where those are needed.
    """

    def __init__(self, router: RouterGraph) -> None:
        saved = [op for op, *_ in router.outputs[len(router.outputs) - router.saved :]]
        self.terms: list[list[int]] = [[] for _ in router.ops]  # the summands of each op's gradient
        self.ops, self._inputs = list(router.ops), len(saved)
        for index, op in enumerate(router.ops):
            if index in saved:
                self.ops[index] = RowOp("input", op.shape, op.dtype, (), (saved.index(index), True))
            elif op.kind in ("input", "top") or any(self.ops[each].kind == "unused" for each in op.operands):
                self.ops[index] = RowOp("unused", op.shape, op.dtype, (), None)

    def add(self, kind: Any, shape: Shape, *operands: int, detail: Any = None, dtype: Any = torch.float32) -> int:
        self.ops.append(RowOp(kind, shape, dtype, operands, detail))
        return len(self.ops) - 1

    def add_input(self, shape: Shape) -> int:
        self._inputs += 1
        return self.add("input", shape, detail=(self._inputs - 1, True))

    def formula(self, shape: Shape, expression: Any, dtype: torch.dtype = torch.float32) -> int:
        expression = sympy.sympify(expression)
        operands = sorted(int(each.name[1:]) for each in expression.free_symbols)
        return self.add("formula", shape, *operands, detail=expression, dtype=dtype)

    def go_back(self, index: int, gradient: int, flows: list[bool]) -> None:
        """Propagate the gradient of the op at `index` to its operands, by adding a summand to each one's gradient."""
        op = self.ops[index]
        for place, operand in enumerate(op.operands):
            if flows[operand] and (op.kind != "formula" or operand not in op.operands[:place]):
                self.terms[operand].append(self._term(index, place, gradient))

    def _term(self, index: int, place: int, gradient: int) -> int:
        op, d = self.ops[index], symbol(gradient)
        shape, by_group = self.ops[op.operands[place]].shape, (op.shape[0], 1)
        if op.kind == "formula" and shape in (op.shape, by_group):
            term = self.formula(op.shape, d * derivative(op.detail, symbol(op.operands[place])))
            return term if shape == op.shape else self.add("sum", by_group, term)
        if op.kind == "sum":
            return self.formula(shape, d)
        if op.kind == "softmax":
            mean = self.add("sum", by_group, self.formula(shape, d * symbol(index)))
            return self.formula(shape, symbol(index) * (d - symbol(mean)))
        if op.kind == "gather":
            return self.add("scatter_add", shape, op.operands[1], gradient)
        if op.kind == "scatter" and place:
            return self.add("gather", shape, gradient, op.operands[1])
        if op.kind == "scatter":
            places = op.operands[1]
            return self.add("scatter", shape, gradient, places, self.formula(self.ops[places].shape, 0))
        if op.kind == "take" and shape[0] == op.shape[0] == 1:
            return self.add("scatter_add", shape, self.add("range", op.shape, detail=op.detail[::2]), gradient)
        raise Decline("its router's gradient would have to be summed over groups of experts")


def _ancestors(ops: tuple[RowOp, ...], last: tuple[int, ...], stop: str = "") -> set[int]:
    """Return the indices of the router ops in `last`, and of all ops that they depend on, directly or not.

    The inputs of an op whose `kind` is `stop` are not followed.
    """
    found = set(last)
    for index in reversed(range(len(ops))):
        if index in found and ops[index].kind != stop:
            found.update(ops[index].operands)
    return found


def _flat(ops: Any, op: int) -> tuple[int, tuple[int, ...], bool]:
    return op, (math.prod(ops[op].shape),), False
