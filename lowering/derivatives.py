"""Differentiate an activation, with torch's conventions where it has a kink."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
from sympy import Expr

from moe_compiler.lowering.pointwise import call, number

_HALF = number(0.5)


def _gelu_tanh(x: Expr) -> Expr:
    return x * call("sigmoid", number(math.sqrt(8 / math.pi)) * (x + number(0.044715) * x**3))


# Written out, these share their costly part with their derivatives.
_DEFINITIONS: dict[str, Callable[[Expr], Expr]] = {
    "silu": lambda x: x * call("sigmoid", x),
    "gelu": lambda x: _HALF * x * (1 + call("erf", number(math.sqrt(0.5)) * x)),
    "gelu_tanh": _gelu_tanh,
}

_SLOPES: dict[str, Callable[[Expr], Expr]] = {
    "abs": lambda x: call("less", 0, x) - call("less", x, 0),
    "cos": lambda x: -call("sin", x),
    "erf": lambda x: number(2 / math.sqrt(math.pi)) * call("exp", -(x**2)),
    "exp": lambda x: call("exp", x),
    "expm1": lambda x: call("exp", x),
    "log": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "relu": lambda x: 1 - call("less_equal", x, 0),
    "sigmoid": lambda x: call("sigmoid", x) * (1 - call("sigmoid", x)),
    "sin": lambda x: call("cos", x),
    "sqrt": lambda x: _HALF / call("sqrt", x),
    "tanh": lambda x: 1 - call("tanh", x) ** 2,
}


def _choose(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    """Unlike a product with the condition, it keeps out an infinite slope on the side that was not taken."""
    return chosen if chosen == other else call("where", condition, chosen, other)


def _even(a: Expr, b: Expr, where_a_is_less: Expr, where_b_is_less: Expr) -> Expr:
    tie = _HALF * (where_a_is_less + where_b_is_less)
    return _choose(call("less", a, b), where_a_is_less, _choose(call("less", b, a), where_b_is_less, tie))


# From the arguments, and then their derivatives.
_RULES: dict[str, Any] = {
    "maximum": lambda a, b, da, db: _choose(call("less", a, b), db, da),
    "minimum": lambda a, b, da, db: _choose(call("less", b, a), db, da),
    "greatest": lambda a, b, da, db: _even(a, b, db, da),
    "least": _even,
    "less": lambda *_: sympy.S.Zero,
    "less_equal": lambda *_: sympy.S.Zero,
    "where": lambda condition, a, b, _, da, db: _choose(condition, da, db),
}


def unfolded(expression: Expr) -> Expr:
    for name, definition in _DEFINITIONS.items():
        expression = expression.replace(sympy.Function(name), definition)
    return expression


@functools.lru_cache(maxsize=1024)
def derivative(expression: Expr, symbol: sympy.Symbol) -> Expr:
    """Sympy differentiates the algebra, with each outermost function held as a variable. The chain rule is ours."""
    expression = unfolded(expression)
    calls = sorted(expression.atoms(sympy.Function), key=sympy.default_sort_key)
    held = {function: sympy.Dummy() for function in calls}
    algebra = expression.xreplace(held)
    total = algebra.diff(symbol)
    for function in (function for function in calls if algebra.has(held[function])):
        name, inner = function.func.__name__, [derivative(argument, symbol) for argument in function.args]
        slope = _RULES[name](*function.args, *inner) if name in _RULES else _SLOPES[name](*function.args) * inner[0]
        total += algebra.diff(held[function]) * slope
    return total.xreplace({variable: function for function, variable in held.items()})
