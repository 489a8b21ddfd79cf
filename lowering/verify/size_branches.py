"""Accounts for the code's branches on sizes. Each way through them is probed, and the guard admits only those ways."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from moe_compiler.lowering.decline import Decline, SourceLine
from moe_compiler.lowering.size_expressions import Apply, Counts, Expression, apply, evaluate, is_constant, parts
from moe_compiler.lowering.verify.sizes import sample_shapes

MAX_WAYS = 8
_SMOOTH = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pos, operator.pow, float)
_ROUNDINGS = (int, round, math.ceil, math.floor, math.trunc)

Way = tuple[Any, ...]  # the outcome of each test


class SizeTest(NamedTuple):
    """A condition that the guard puts on a call's sizes, and why a call that fails it cannot be fused."""

    condition: Expression
    refusal: Decline


class SizeBranches:
    """Holds the tests that the code makes on sizes, and the way (their outcomes) that each sample shape takes."""

    def __init__(self, tests: dict[Expression, SourceLine | None], own: Counts, fixed: set[int]) -> None:
        """Work out which path through the code's branches on token counts each of many sample input shapes takes.

        `own` is the shape of the call that is being analysed, and `fixed` has the model's own sizes.
        """
        constants = {each for test in tests for each in _constants(test)}
        # A test may divide a size by one constant, and compare it with another.
        constants |= {math.prod(pair) for test in tests for pair in itertools.combinations(_constants(test), 2)}
        self.shapes = [*sample_shapes(len(own), constants), own]
        # A test with the same outcome for every shape only checks the model's sizes, unless it has a constant of its
        # own.
        self._tests = {
            test: source
            for test, source in tests.items()
            if not _constants(test) <= {0, 1, *fixed} or len({evaluate(test, shape) for shape in self.shapes}) > 1
        }
        self._ways = {shape: self.way(shape) for shape in self.shapes}

    def way(self, shape: Counts) -> Way:
        """Return the outcome of each of the code's branch conditions, for token axes of the given sizes."""
        return tuple(evaluate(test, shape) for test in self._tests)

    def shapes_like(self, shapes: Sequence[Counts]) -> list[Counts]:
        """List the given input shapes, and sample shapes on which the code's size branches go as for one of them."""
        ways = set(map(self.way, shapes))
        return [*shapes, *(shape for shape in self.shapes if self._ways[shape] in ways)]

    def within(self, can_probe: Callable[[Counts], bool]) -> dict[Way, list[Counts]]:
        """Group the sample input shapes that `can_probe` accepts by the outcomes of the code's branches on sizes.

        Raises `Decline` if there are more than `MAX_WAYS` groups.
        """
        ways: dict[Way, list[Counts]] = {}
        for shape in filter(can_probe, self.shapes):
            ways.setdefault(self._ways[shape], []).append(shape)
        if len(ways) > MAX_WAYS:
            outcomes = [len({way[index] for way in ways}) for index in range(len(self._tests))]
            source = list(self._tests.values())[outcomes.index(max(outcomes))]
            raise Decline(f"it rounds a size, or branches on sizes, in more than {MAX_WAYS} ways", source)
        return ways

    def guard(self, probed: Sequence[Way]) -> Iterator[SizeTest]:
        """Yield conditions on a call's sizes that hold only if its size branches have one of the `probed` outcomes."""
        varying = []
        for index, (test, source) in enumerate(self._tests.items()):
            if len({way[index] for way in probed}) > 1:
                varying.append((index, test, source))
            else:
                yield SizeTest(_has_outcome(test, probed[0][index]), _unprobed(source))
        are_flags = all(isinstance(way[index], bool) for way in probed for index, *_ in varying)
        if varying and not (are_flags and len(probed) == 2 ** len(varying)):
            each_way = [
                _joined(operator.and_, [_has_outcome(test, way[index]) for index, test, _ in varying]) for way in probed
            ]
            yield SizeTest(_joined(operator.or_, each_way), _unprobed(varying[0][2]))


def steps_in(expression: Expression, known: set[Expression], rank: int) -> Iterator[Expression]:
    """Yield an expression for each rounding, `min` or `max` in a size formula, whose value tells its pieces apart.

    These are the places where the formula may jump or bend. Its `known` subexpressions are skipped.
    """
    if not isinstance(expression, Apply) or expression in known:
        return
    if expression.function in (min, max) and len(expression.operands) == 2:
        yield apply(operator.ge, *expression.operands)
    elif expression.function not in _SMOOTH and not _rounds_nothing(expression, rank):
        yield expression
        return
    for operand in expression.operands:
        yield from steps_in(operand, known, rank)


@functools.lru_cache(maxsize=256)
def _rounds_nothing(expression: Apply, rank: int) -> bool:
    """Tell whether a rounding is of a whole number at every size, as in `tokens * top_k // top_k`."""
    if expression.function is operator.floordiv:
        exact = apply(operator.truediv, *expression.operands)
    elif expression.function in _ROUNDINGS:
        exact = expression.operands[0]
    else:
        return False
    return all(evaluate(exact, shape) == evaluate(expression, shape) for shape in sample_shapes(rank))


def _constants(expression: Expression) -> set[float]:
    return {abs(each) for each in parts(expression) if is_constant(each) and isinstance(each, (int, float))}


def _has_outcome(test: Expression, outcome: Any) -> Expression:
    if outcome is True:
        return test
    return apply(operator.not_, test) if outcome is False else apply(operator.eq, test, outcome)


def _joined(function: Callable[..., Any], operands: list[Expression]) -> Expression:
    return functools.reduce(functools.partial(apply, function), operands)


def _unprobed(source: SourceLine | None) -> Decline:
    return Decline("it branches on a size, in a way that no probe reaches", source)
