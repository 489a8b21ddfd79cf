"""Expresses the numbers that a block computes from tensors' sizes in terms of the call's token axes."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.size_expressions import Counts, Expression, TokenCount, apply, evaluate, is_constant
from moe_compiler.lowering.verify.drops import ProbeRun

_FEW = (1, 2, 3, 8, 64)  # the sizes of the other token axes, while one is long
_LENGTHS = (*range(1, 34), *(2**power for power in range(6, 25)), *(3 * 2**power + 1 for power in range(4, 23)))


class SizeFits:
    """Finds the expression, in the sizes of the token axes, behind each Python number in the probes' traces.

    Arithmetic is in the trace. The size of a tensor is not, so it is fitted to its values in all the probes.
    """

    def __init__(self, example: Example, nodes: Mapping[ProbeRun, Sequence[Node]], fixed: set[int]) -> None:
        """Fit a formula in the token axes' sizes to each tensor size that is read among each probe's `nodes`.

        `fixed` has the sizes that belong to the model, such as its numbers of features and experts.
        """
        self._fixed, self._products = fixed, _products(example)
        self._expressions: dict[Node, Expression | None] = {}
        values: dict[Hashable, set[tuple[Counts, float]]] = defaultdict(set)
        numbers = [(run, node) for run, each in nodes.items() for node in each if is_number(node)]
        ragged: dict[Hashable, set[float]] = defaultdict(set)
        for run, node in numbers:
            if _is_size(node) and not facts(node).from_values:
                values[_identity(node)].add((run.counts, facts(node).value))
            elif node.target == "size":
                ragged[_identity(node)].add(facts(node).value)
        self._fits = {identity: self.fit(seen) for identity, seen in values.items()}
        # An expert's rows vary in number, but not in their features.
        self._features = {identity: min(seen) for identity, seen in ragged.items() if len(seen) == 1 and seen <= fixed}

        # A buffer's size may be one that the code has computed, such as a capacity.
        computed = {self.of(node) for _, node in numbers if not _is_size(node)} - {None}
        for identity in [identity for identity, fit in self._fits.items() if fit is None]:
            self._fits[identity] = _first_fitting(sorted(computed, key=repr), values[identity])
        self._expressions.clear()

    def of(self, node: Node) -> Expression | None:
        """Return a traced Python number as a formula in the token axes' sizes, or None if routing decides it."""
        if node not in self._expressions:
            self._expressions[node] = self._build(node)
        return self._expressions[node]

    def _build(self, node: Node) -> Expression | None:
        if not is_number(node) or facts(node).ops:
            return None
        if _is_size(node):
            return (self._features if facts(node).from_values else self._fits).get(_identity(node))
        if any(self.of(source) is None for source in node.all_input_nodes):
            return None
        operands = [self.of(arg) if isinstance(arg, Node) else arg for arg in node.args]
        if node.target is targets.escape:
            return self.of(node.all_input_nodes[0])
        assert callable(node.target)
        return apply(node.target, *operands)

    def fit(self, seen: set[tuple[Counts, float]]) -> Expression | None:
        """Return a constant or a formula in the token axes' sizes that gives each (shape, value) in `seen`, or None."""
        counts, value = min(seen)
        multiples = [
            apply(operator.mul, value // size, product)
            for product in self._products
            if (size := evaluate(product, counts)) and value > size and not value % size
        ]
        if len({counts for counts, _ in seen}) > 1:
            return _first_fitting([value, *self._products, *multiples], seen)
        # One shape cannot tell, so a size counts as growing unless the model has it.
        growing = self._products if value in self._fixed else [*self._products, *multiples]
        return _first_fitting([*growing, value], seen)


def is_number(node: Node) -> bool:
    """Tell whether a traced node's value is a Python number."""
    return isinstance(facts(node).value, (int, float))


def sample_shapes(rank: int, constants: Iterable[float] = ()) -> list[Counts]:
    """List sizes of the token axes, from one token to millions, with some on both sides of each constant."""
    near = {int(abs(constant)) + step for constant in constants if abs(constant) < 2**31 for step in (-1, 0, 1)}
    shapes = {
        tuple(length if each == axis else other for each in range(rank))
        for axis, length, other in itertools.product(range(rank), {*_LENGTHS, *near}, _FEW)
        if length > 0
    }
    return sorted(shapes)


def _is_size(node: Node) -> bool:
    """Tell whether the number is a tensor's size or an argument, and not the result of arithmetic."""
    return node.op != "call_function" or facts(node).is_item


def _identity(node: Node) -> tuple[Any, ...]:
    """Return a key for a node that reads a tensor's size, which is equal in all traces and all iterations of a loop."""
    arguments = [arg.target for arg in node.all_input_nodes if arg.op == "placeholder"]
    return facts(node).place.site, node.target, *arguments, *node.args[1:]


def _products(example: Example) -> list[Expression]:
    """List expressions that a tensor's size might equal: the token axes' sizes, and their products and quotients."""
    counts = [TokenCount(axes) for axes in example.visible_axes]
    products = [apply(operator.mul, *pair) for pair in itertools.combinations_with_replacement(counts, 2)]
    quotients = [
        apply(operator.floordiv, whole, part)
        for whole, part in itertools.permutations(counts, 2)
        if set(part.axes) < set(whole.axes)
    ]
    return [example.token_count, *counts, *products, *quotients]


def _first_fitting(options: Iterable[Expression | None], seen: set[tuple[Counts, float]]) -> Expression | None:
    fitting = (each for each in options if each is not None and all(evaluate(each, c) == value for c, value in seen))
    return next(fitting, None)


def grows(expression: Expression | None) -> bool:
    """Tell whether an expression depends on the sizes of the token axes."""
    return expression is not None and not is_constant(expression)
