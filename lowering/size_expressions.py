"""Arithmetic on the sizes of a call's token axes, which can be evaluated for any call and printed in a guard."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Axes = tuple[int, ...]  # the token axes that a size is proportional to: (0,) is the batch, and (0, 1) all tokens
Counts = tuple[int, ...]  # the size of each token axis

_SYMBOLS: dict[Any, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.and_: "&",
    operator.or_: "|",
}


@dataclass(frozen=True)
class TokenCount:
    """The product of the sizes of some token axes."""

    axes: Axes


@dataclass(frozen=True)
class Apply:
    """An expression that calls a Python function on other expressions."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


Expression = int | float | TokenCount | Apply


def apply(function: Callable[..., Any], *operands: Any) -> Expression:
    """Return a symbolic size expression that applies `function` to `operands`, or its value if all are constants."""
    if all(map(is_constant, operands)):
        return function(*operands)
    return Apply(function, operands)


def is_constant(expression: Any) -> bool:
    return not isinstance(expression, (TokenCount, Apply))


def evaluate(expression: Expression, counts: Counts) -> Any:
    """Return the value of a symbolic size expression when the token axes have the sizes `counts`.

    Where the arithmetic fails, as on a division by zero, the result is NaN.
    """
    if isinstance(expression, TokenCount):
        return math.prod(counts[axis] for axis in expression.axes)
    if not isinstance(expression, Apply):
        return expression
    try:
        return expression.function(*(evaluate(operand, counts) for operand in expression.operands))
    except (ArithmeticError, ValueError, TypeError):
        return math.nan


def parts(expression: Expression) -> Iterator[Expression]:
    """Yield a symbolic size expression and then, recursively, each of its operands."""
    yield expression
    if isinstance(expression, Apply):
        for operand in expression.operands:
            yield from parts(operand)


def to_source(expression: Expression, size_name: Callable[[Axes], str], constant_name: Callable[[Any], str]) -> str:
    """Return Python source text for a symbolic expression in the sizes of the token axes.

    `size_name` gives the text for a product of token axes, and `constant_name` the text for a constant or a function.
    """
    if isinstance(expression, TokenCount):
        return size_name(expression.axes)
    if not isinstance(expression, Apply):
        return constant_name(expression)
    operands = [to_source(operand, size_name, constant_name) for operand in expression.operands]
    if symbol := _SYMBOLS.get(expression.function):
        return f"({operands[0]} {symbol} {operands[1]})"
    return f"{constant_name(expression.function)}({', '.join(operands)})"
