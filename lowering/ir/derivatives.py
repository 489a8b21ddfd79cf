"""Differentiates an activation. Where it is not differentiable, the subgradient is that of the installed torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
from sympy import Expr

from moe_compiler.lowering.ir import subgradients
from moe_compiler.lowering.ir.pointwise import call, number

_HALF = number(0.5)


def _gelu_tanh(x: Expr) -> Expr:
    return x * call("sigmoid", number(math.sqrt(8 / math.pi)) * (x + number(0.044715) * x**3))


# These functions are expanded, so that each shares its costly subexpression with its derivative.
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
    """Return an expression that is `chosen` where the condition holds, and `other` elsewhere.

    Unlike a product with the condition, a `where` keeps out an infinite slope on the side that was not taken.
    """
    return chosen if chosen == other else call("where", condition, chosen, other)


def _extreme(is_maximum: bool, share: float, a: Expr, b: Expr, da: Expr, db: Expr) -> Expr:
    """Return the derivative of the maximum or minimum of `a` and `b`, given their derivatives `da` and `db`.

    At a tie, `a` gets the fraction `share` of the gradient, and `b` the rest.
    """
    low, high = (a, b) if is_maximum else (b, a)  # `b` is taken where low < high
    if share in (0, 1):
        return _choose(call("less" if share else "less_equal", low, high), db, da)
    tie = number(share) * da + number(1 - share) * db
    return _choose(call("less", low, high), db, _choose(call("less", high, low), da, tie))


def _clamped(side: subgradients.Side, a: Expr, b: Expr, da: Expr, db: Expr) -> Expr:
    return _extreme(side == "min", subgradients.slope_at_bound(side, not b.is_number), a, b, da, db)


# The derivatives of functions of several arguments. Each rule takes the arguments, and then their derivatives.
_RULES: dict[str, Any] = {
    "maximum": functools.partial(_clamped, "min"),
    "minimum": functools.partial(_clamped, "max"),
    "greatest": functools.partial(_extreme, True, 0.5),
    "least": functools.partial(_extreme, False, 0.5),
    "less": lambda *_: sympy.S.Zero,
    "less_equal": lambda *_: sympy.S.Zero,
    "where": lambda condition, a, b, _, da, db: _choose(condition, da, db),
}


def unfolded(expression: Expr) -> Expr:
    """Return the expression with each SiLU and GELU replaced by its definition."""
    for name, definition in _DEFINITIONS.items():
        expression = expression.replace(sympy.Function(name), definition)
    return expression


@functools.lru_cache(maxsize=1024)
def derivative(expression: Expr, symbol: sympy.Symbol) -> Expr:
    """Return the derivative of a pointwise expression with respect to `symbol`.

    Sympy differentiates only the algebra, with each outermost function call held as a variable. The chain rule for
    those calls is applied here.
    """
    expression = unfolded(expression)
    calls = sorted(expression.atoms(sympy.Function), key=sympy.default_sort_key)
    held = {function: sympy.Dummy() for function in calls}
    algebra = expression.xreplace(held)
    total = algebra.diff(symbol)
    for function in (function for function in calls if algebra.has(held[function])):
        total += _chained(algebra.diff(held[function]), function, symbol)
    return total.xreplace({variable: function for function, variable in held.items()})


def _chained(outer: Expr, function: Expr, symbol: sympy.Symbol) -> Expr:
    """Return `outer` times the derivative of one function call with respect to `symbol`."""
    name, argument = function.func.__name__, function.args[0]
    if name in _RULES:
        return outer * _RULES[name](*function.args, *(derivative(each, symbol) for each in function.args))
    slope, (exponent, logarithm) = _SLOPES[name](argument), argument.as_coeff_Mul()
    is_power = name == "exp" and logarithm.func == sympy.Function("log")
    if is_power:  # by the chain rule, its slope at zero would be 0 / 0
        slope, argument = exponent * call("exp", (exponent - 1) * logarithm), logarithm.args[0]
    inner = derivative(argument, symbol)
    if inner.is_number or not (is_power or name in ("log", "sqrt")):
        return outer * slope * inner
    return _choose(inner, outer * slope * inner, sympy.S.Zero)  # a relu or a clamp inside stops even an infinite slope
