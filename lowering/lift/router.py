"""This module reads a router's arithmetic, from its logits to the ids and weights, as a graph of ops on one token.

No kind of router has a rule of its own: any sequence of the ops below, along the last axis, becomes one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from moe_compiler.lowering.capture.fake import Argument, Op, leaves, storage_of
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.region import Region, is_alias, tensor
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.router import MAX_CHOICES, MAX_WIDTH, ROUTERS, RouterGraph, RowOp, Shape, symbol
from moe_compiler.lowering.ir.router_gradient import check_trainable
from moe_compiler.lowering.lift.formulas import FORMULAS, formula_of

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FULLS = ("full", "full_like", "new_full")


@dataclass
class Router:
    """This class holds a router that was found in a trace: its nodes, its inputs, and its steps for one token."""

    nodes: list[Node]
    inputs: list[Node]
    steps: list[RowOp]
    results: dict[int, int]  # the step that gives each storage's last value
    tokens: int

    def program(self, outputs: Sequence[Node]) -> RouterGraph:
        """Return the router's graph of per-token ops, with the values of the `outputs` nodes as its results.

        Each output must have the token axes of the first input, or a single token axis. Raises `Decline` otherwise.
        """
        leading = _split(tensor(self.inputs[0]).shape, self.tokens)[0]
        results = []
        for value in map(tensor, outputs):
            step = self.results[storage_of(value)]
            own, tail = _split(value.shape, self.tokens)
            if not value.is_contiguous() or math.prod(tail) != math.prod(self.steps[step].shape):
                raise Decline("a part of a router's value is used outside it")
            if own not in (leading, (self.tokens,)):
                raise Decline("a router reshapes its tokens")
            results.append((step, tail, own == leading))
        return RouterGraph(tuple(self.steps), tuple(results), len(leading))


def find_router(region: Region) -> Router:
    """Return the router that computes the ids and routing weights of a traced expert loop (region).

    Raises `Decline` if the choice of experts cannot be one kernel.
    """
    flow = Dataflow(region.trace)
    writers = {storage: node for node in flow.nodes[: facts(region.out).index] for storage in facts(node).writes}
    edges = [edge for edge in (region.ids, region.weights) if edge]
    pending, nodes = [*edges, *(writers.get(storage_of(tensor(edge)), edge) for edge in edges)], set[Node]()
    while pending:
        about = facts(node := pending.pop())
        is_fill = any(_name(op) in (*_FILLS, *_FULLS) for op in about.ops)
        is_known = all(_name(op) in (*FORMULAS, *_FILLS, *_FULLS) or hasattr(_Reader, _method(op)) for op in about.ops)
        is_step = (
            node.op != "placeholder" and not isinstance(about.value, (int, float)) and about.call in region.inlined
        )
        if node not in nodes and is_step and is_known and (is_fill or flow.any_of(node, flow.dynamic)):
            nodes.add(node)
            pending += about.reads
    made = {storage_of(result.tensor) for n in nodes for op in facts(n).ops for result in leaves(op.result, Argument)}
    own = [
        node
        for node in flow.nodes
        if (node in nodes and facts(node).ops)
        or (facts(node).is_item and facts(node.all_input_nodes[0]).ops and node.all_input_nodes[0] in nodes)
    ]
    reader = _Reader(region.tokens)
    inputs = _inputs(own, made, flow)
    for node in inputs:
        reader.define_input(tensor(node), is_per_token=flow.any_of(node, flow.dynamic))
    for node in own:
        reader.has_gradient = not facts(node).no_grad
        for op in facts(node).ops:
            reader.run(op)
    if not any(step.kind == "top" for step in reader.steps):
        raise Decline("its experts are not chosen by a top-k that one kernel can repeat")
    _check_undisturbed(own, inputs, made, flow)
    return Router(own, inputs, reader.steps, {storage: reader.values[storage][0] for storage in made}, region.tokens)


def why_router_untrainable(region: Region, key: str) -> str:
    """Return why a router's fused kernel cannot be used in training, or "" if it gives the original ops' gradients.

    `key` is the router's key in `ROUTERS`.
    """
    try:
        own = find_router(region).nodes
        if _hides_history(own, list(region.trace.graph.nodes)):
            raise Decline("its router detaches a value, or changes one under `no_grad`")
        if any(_name(op) == "amax" for node in own for op in facts(node).ops):
            raise Decline("its router takes an `amax`, whose gradient is shared among equal values")
        check_trainable(ROUTERS[key])
    except Decline as decline:
        return decline.reason
    return ""


def _hides_history(own: list[Node], nodes: list[Node]) -> bool:
    """Tell whether a router's traced nodes (`own`) detach a value, or change one in place under `no_grad`.

    The fused router tracks only storages, so it cannot tell a value from a view of it that has no gradient.
    """
    cut_off, without_history = set[Node](), set[int]()
    for node in nodes:
        about, sources = facts(node), node.all_input_nodes
        if node in own and about.no_grad:
            made = (result for op in about.ops if not op.written for result in leaves(op.result, Argument))
            without_history.update(storage_of(result.tensor) for result in made)
            if not without_history.issuperset(about.writes):
                return True
        elif node in own:
            if cut_off.intersection(sources) or about.detaches:
                return True
        elif is_float(node) and sources and is_alias(sources[0], node):
            is_cut_off = about.no_grad or about.detaches or sources[0] in cut_off
            cut_off.update([node] if is_cut_off else [])
    return False


def _inputs(own: list[Node], made: set[int], flow: Dataflow) -> list[Node]:
    """Return the router's input nodes: one for each storage that it reads and does not make.

    Each is the storage's first view in the trace, and so its largest. Inputs with a row for each token come first.
    """
    used = {storage_of(operand.tensor) for node in own for op in facts(node).ops for operand in op.inputs} - made
    views: dict[int, Node] = {}
    for node in flow.nodes:
        if (value := tensor_of(node)) is not None and storage_of(value) in used:
            views.setdefault(storage_of(value), node)
    inputs = sorted(views.values(), key=lambda node: not flow.any_of(node, flow.dynamic))
    if len(views) != len(used) or not inputs or not flow.any_of(inputs[0], flow.dynamic):
        raise Decline("a router reads a tensor of unknown origin")
    return inputs


def _check_undisturbed(own: list[Node], inputs: list[Node], made: set[int], flow: Dataflow) -> None:
    """Decline unless one kernel can stand in for the router's ops without changing what other code sees.

    The kernel runs where the first op did, and gives only the last value of each storage.
    """
    first, last = facts(own[0]).index, facts(own[-1]).index
    written = {storage: facts(node).index for node in own for storage in facts(node).writes}
    read = made | {storage_of(tensor(node)) for node in inputs}
    if any(facts(node).index > first and not facts(node).path for node in inputs) or not written.keys() <= made:
        raise Decline("a router changes its logits in place, or computes them in between")
    for node in (node for node in flow.nodes[first:last] if node not in own):
        about = facts(node)
        seen = [storage_of(operand.tensor) for op in about.ops for operand in op.inputs]
        if read.intersection(about.writes) or any(written.get(storage, 0) > about.index for storage in seen):
            raise Decline("other code uses a router's values while it changes them", about.source)


def _name(op: Op) -> str:
    return getattr(getattr(op.target, "overloadpacket", None), "__name__", "").removesuffix("_")


def _method(op: Op) -> str:
    return f"_aten_{_name(op).lstrip('_')}"


def _split(shape: Sequence[int], tokens: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Split a shape into the leading axes that count tokens, and the rest."""
    for axis in range(len(shape) + 1):
        if math.prod(shape[:axis]) == tokens:
            return tuple(shape[:axis]), tuple(shape[axis:])
    raise Decline("a router's value has no row for each token")


def _block(tail: Sequence[int]) -> Shape:
    """Return the shape of one token's values as (groups, entries in each). Decline if a kernel cannot hold them."""
    if math.prod(tail[:-2]) > 1 or math.prod(tail) > MAX_WIDTH:
        raise Decline(f"a router's value has more than two axes, or {MAX_WIDTH} entries, for each token")
    groups, size = (1, 1, *tail)[-2:]
    return groups, size


class _Reader:
    """This class translates a router's recorded ATen ops into steps on one token's values."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.has_gradient = tokens, True
        self.steps: list[RowOp] = []
        # For each storage: the step that gives its value, its offset, and whether it has a row for each token.
        self.values: dict[int, tuple[int, int, bool]] = {}

    def define_input(self, value: torch.Tensor, is_per_token: bool) -> None:
        if not value.is_contiguous() or not value.is_floating_point() or value.dtype == torch.float64:
            raise Decline("a router's input is not contiguous, or is not in fp32 or a narrower floating dtype")
        shape = _block(_split(value.shape, self.tokens)[1] if is_per_token else value.shape)
        step = self._add("input", shape, value.dtype, detail=(len(self.steps), is_per_token))
        self.values[storage_of(value)] = step, int(value.storage_offset()), is_per_token

    def run(self, op: Op) -> None:
        results = [result.tensor for result in leaves(op.result, Argument)]
        name, shape = _name(op), _block(_split(results[0].shape, self.tokens)[1])
        if results[0].dtype == torch.float64 or "out" in op.kwargs:
            raise Decline("a router computes in float64, or into a given tensor")
        if name in (*_FILLS, *_FULLS):
            fill = pointwise.number(op.args[-1] if name in _FULLS else _FILLS[name])
            steps = [self._add("formula", shape, results[0].dtype, detail=fill)]
        elif name in FORMULAS:
            steps = [self._formula(op, results[0], shape)]
        else:
            steps = getattr(self, _method(op))(results, *op.args, **op.kwargs)
        for result, step in zip(results, steps, strict=True):
            size = math.prod(self.steps[self.values[storage_of(result)][0]].shape) if op.written else math.prod(shape)
            if not result.is_contiguous() or result.numel() != self.tokens * size:
                raise Decline("a router writes to a part of a tensor")
            self.values[storage_of(result)] = step, int(result.storage_offset()), True

    def _add(self, kind: Any, shape: Shape, dtype: torch.dtype, *operands: int, detail: Any = None) -> int:
        self.steps.append(RowOp(kind, shape, dtype, operands, detail, self.has_gradient))
        return len(self.steps) - 1

    def _load(self, operand: Argument, like: torch.Tensor | None = None) -> int:
        """Return the index in `self.steps`, the router's ops on one token, of the step that computes `operand`.

        `operand` is first expanded to `like`'s shape, if given. A slice, reshape or broadcast of an earlier result
        gets a step of its own. Raises `Decline` if one token would read another token's values.
        """
        view = operand.tensor if like is None else operand.tensor.expand(like.shape)
        step, base, is_per_token = self.values[storage_of(view)]
        source, (leading, tail) = self.steps[step], _split(view.shape, self.tokens)
        row = math.prod(source.shape) * is_per_token
        if any(view.stride(axis) != row * math.prod(leading[axis + 1 :]) for axis, n in enumerate(leading) if n > 1):
            raise Decline("a router mixes tokens")
        shape, strides = _block(tail), (0, 0, *view.stride()[len(leading) :])[-2:]
        strides = tuple(stride * (size > 1) for stride, size in zip(strides, shape, strict=True))
        offset = view.storage_offset() - base
        if not 0 <= offset + (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] < math.prod(source.shape):
            raise Decline("a router mixes tokens")
        is_same = all(ours in (1, theirs) for ours, theirs in zip(source.shape, shape, strict=True))
        if is_same and (offset, *strides) == (0, source.shape[1] * (source.shape[0] > 1), source.shape[1] > 1):
            return (
                step if source.shape == shape else self._add("formula", shape, source.dtype, step, detail=symbol(step))
            )
        return self._add("take", shape, source.dtype, step, detail=(offset, *strides))

    def _along_last_axis(self, operand: Argument, dim: int | Sequence[int] | None) -> int:
        rank, dims = operand.tensor.dim(), [dim] if isinstance(dim, int) else dim or []
        if [axis % rank for axis in dims] != [rank - 1] or not _split(operand.tensor.shape, self.tokens)[1]:
            raise Decline("a router works along an axis other than the last")
        return self._load(operand)

    def _formula(self, op: Op, result: torch.Tensor, shape: Shape) -> int:
        operands = {operand: self._load(operand, result) for operand in op.inputs}
        if _name(op).startswith("bitwise") and result.dtype != torch.bool:
            raise Decline("a router does arithmetic on bits")

        def term(value: Any) -> Any:
            if isinstance(value, Argument):
                return symbol(operands[value])
            return pointwise.number(value) if isinstance(value, (int, float)) else value

        keywords = {key: term(value) for key, value in op.kwargs.items()}
        formula = formula_of(_name(op), op.target)(*map(term, op.args), **keywords)
        return self._add("formula", shape, result.dtype, *operands.values(), detail=sympy.sympify(formula))

    def _top(self, source: int, count: int, dtype: torch.dtype) -> list[int]:
        if count > MAX_CHOICES:
            raise Decline(f"a router ranks more than {MAX_CHOICES} values")
        shape = (self.steps[source].shape[0], count)
        indices = self._add("top", shape, torch.int64, source)
        return [self._add("gather", shape, dtype, source, indices), indices]

    # One method for each ATen op that is not pointwise. It takes the results, and then the op's own arguments.

    def _aten_clone(self, results: list[torch.Tensor], source: Argument, **_: Any) -> list[int]:
        step, dtype = self._load(source), results[0].dtype
        if source.tensor.is_floating_point() and not (dtype.is_floating_point or dtype == torch.bool):
            raise Decline("a router truncates values")
        return [self._add("formula", self.steps[step].shape, dtype, step, detail=symbol(step))]

    _aten_to_copy = _aten_clone

    def _aten_softmax(self, results: list[torch.Tensor], source: Argument, dim: int, _: bool) -> list[int]:
        step = self._along_last_axis(source, dim)
        return [self._add("softmax", self.steps[step].shape, results[0].dtype, step)]

    def _aten_sum(
        self, results: list[torch.Tensor], source: Argument, dim: Any = None, *_: Any, **__: Any
    ) -> list[int]:
        step = self._along_last_axis(source, dim)
        return [self._add("sum", (self.steps[step].shape[0], 1), results[0].dtype, step)]

    def _aten_linalg_vector_norm(
        self, results: list[torch.Tensor], source: Argument, order: float = 2, dim: Any = None, *_: Any, **__: Any
    ) -> list[int]:
        if order not in (1, 2):
            raise Decline("a router takes a norm other than the first or the second")
        step = self._along_last_axis(source, dim)
        shape, power = self.steps[step].shape, pointwise.call("abs", symbol(step)) ** int(order)
        terms = self._add("formula", shape, torch.float32, step, detail=power)
        total = self._add("sum", (shape[0], 1), torch.float32, terms)
        # The relu changes no value. It makes the gradient zero where the norm is zero, as in torch.
        root = pointwise.call("sqrt", pointwise.call("relu", symbol(total))) if order == 2 else symbol(total)
        return [self._add("formula", (shape[0], 1), results[0].dtype, total, detail=root)]

    def _aten_topk(
        self, results: list[torch.Tensor], source: Argument, k: int, dim: int = -1, largest: bool = True, *_: Any
    ) -> list[int]:
        if not largest:
            raise Decline("a router takes the smallest values")
        return self._top(self._along_last_axis(source, dim), k, results[0].dtype)

    def _aten_sort(
        self, results: list[torch.Tensor], source: Argument, dim: int = -1, descending: bool = False, **_: Any
    ) -> list[int]:
        return self._aten_topk(results, source, source.tensor.shape[-1], dim, descending)

    def _aten_max(self, results: list[torch.Tensor], source: Argument, dim: Any = None, *_: Any) -> list[int]:
        return self._top(
            self._along_last_axis(source, None if isinstance(dim, Argument) else dim), 1, source.tensor.dtype
        )

    def _aten_amax(self, results: list[torch.Tensor], *args: Any) -> list[int]:
        return self._aten_max(results, *args)[:1]

    def _aten_argmax(self, results: list[torch.Tensor], *args: Any) -> list[int]:
        return self._aten_max(results, *args)[1:]

    def _aten_gather(self, results: list[torch.Tensor], source: Argument, dim: int, index: Argument) -> list[int]:
        values, indices = self._along_last_axis(source, dim), self._load(index)
        if self.steps[values].shape[0] != self.steps[indices].shape[0]:
            raise Decline("a router gathers from a part of a tensor")
        return [self._add("gather", self.steps[indices].shape, results[0].dtype, values, indices)]

    def _aten_scatter(
        self,
        results: list[torch.Tensor],
        base: Argument,
        dim: int,
        index: Argument,
        source: Argument | float,
        **more: Any,
    ) -> list[int]:
        under, indices = self._along_last_axis(base, dim), self._load(index)
        shape, dtype = self.steps[indices].shape, results[0].dtype
        if isinstance(source, Argument):
            values = self._load(source)
        else:
            values = self._add("formula", shape, dtype, detail=pointwise.number(source))
        if more or self.steps[values].shape != shape or self.steps[under].shape[0] != shape[0]:
            raise Decline("a router scatters with a reduction, or to a part of a tensor")
        return [self._add("scatter", self.steps[under].shape, dtype, under, indices, values)]
