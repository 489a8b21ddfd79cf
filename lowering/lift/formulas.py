"""This module writes ATen's pointwise ops as sympy expressions. An activation is any composition of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import sympy
import torch
from sympy import Expr

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir import subgradients
from moe_compiler.lowering.ir.pointwise import call, number


def _where(condition: Expr, chosen: Expr | float, other: Expr | float) -> Expr:
    if condition.is_number:
        return _expression(chosen if condition else other)
    return call("where", condition, chosen, other)


def _expression(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else number(value)


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None, by_tensors: bool = False) -> Expr:
    x = x if min is None else _bounded("min", x, min, by_tensors)
    return x if max is None else _bounded("max", x, max, by_tensors)


def _bounded(side: subgradients.Side, x: Expr, bound: Expr, by_tensors: bool) -> Expr:
    """Return the expression for one side of a clamp, with torch's subgradient where `x` equals the bound.

    A constant tensor is a plain number here, but its subgradient at a tie must stay that of a tensor.
    """
    name, even = ("maximum", "greatest") if side == "min" else ("minimum", "least")
    if x.is_number == bound.is_number or not (by_tensors or x.is_number):
        return call(name, x, bound)
    slope = subgradients.slope_at_bound(side, True)
    value, constant, slope = (bound, x, 1 - slope) if x.is_number else (x, bound, slope)
    if slope in (0.5, subgradients.slope_at_bound(side, False)):
        return call(even if slope == 0.5 else name, value, constant)
    low, high = (value, constant) if side == "min" else (constant, value)
    return _where(call("less" if slope else "less_equal", low, high), constant, value)


def _power(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_Integer and abs(exponent) <= 16:
        return base**exponent
    if exponent.is_number and float(2 * exponent) in (-3, -1, 1, 3):
        return call("sqrt", base) ** int(2 * exponent)
    if exponent.is_number and not float(exponent).is_integer():
        return call("exp", exponent * call("log", base))
    if base.is_number and base > 0:
        return call("exp", exponent * math.log(base))
    raise Decline("it raises values to a power that is not a small constant")


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode or b == 0:
        raise Decline("it rounds a quotient, or divides by zero")
    return a * number(1 / float(b)) if b.is_number else a / b


def _softplus(x: Expr, beta: Expr = sympy.S.One, threshold: Expr | float = 20) -> Expr:
    return _where(call("less", threshold, beta * x), x, _divide(call("log1p", call("exp", beta * x)), beta))


def _elu(x: Expr, alpha: Expr | float = 1, scale: Expr | float = 1, input_scale: Expr | float = 1) -> Expr:
    return scale * _where(call("less", 0, x), x, alpha * call("expm1", input_scale * x))


def _hardtanh(x: Expr, min_val: Expr | float = -1, max_val: Expr | float = 1) -> Expr:
    """Return the expression for hardtanh. Its gradient is zero at both limits, whatever a clamp's is there."""
    return _where(call("less_equal", x, min_val), min_val, _where(call("less_equal", max_val, x), max_val, x))


def _hardsigmoid(x: Expr) -> Expr:
    return _divide(_hardtanh(x, -3, 3) + 3, number(6))


def _equal(a: Expr, b: Expr) -> Expr:
    return call("less_equal", a, b) * call("less_equal", b, a)


_AS_THEY_ARE = "abs cos erf exp expm1 log log1p relu sigmoid silu sin sqrt tanh"

FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(call, name) for name in _AS_THEY_ARE.split()},
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "neg": lambda x: -x,
    "reciprocal": lambda x: _divide(sympy.S.One, x),
    "rsqrt": lambda x: _divide(sympy.S.One, call("sqrt", x)),
    "pow": _power,
    "exp2": lambda x: call("exp", x * math.log(2)),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "maximum": functools.partial(call, "greatest"),
    "minimum": functools.partial(call, "least"),
    "clamp": _clamp,
    "clamp_min": lambda x, min, by_tensors=False: _clamp(x, min, None, by_tensors),
    "clamp_max": lambda x, max, by_tensors=False: _clamp(x, None, max, by_tensors),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "gelu": lambda x, approximate="none": call("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "leaky_relu": lambda x, negative_slope=0.01: _where(call("less", 0, x), x, negative_slope * x),
    "_prelu_kernel": lambda x, weight: _where(call("less", 0, x), x, weight * x),
    "elu": _elu,
    "celu": lambda x, alpha=sympy.S.One: _elu(x, alpha, 1, _divide(sympy.S.One, alpha)),
    "softplus": _softplus,
    "mish": lambda x: x * call("tanh", _softplus(x)),
    "log_sigmoid_forward": lambda x: call("least", x, 0) - call("log1p", call("exp", -call("abs", x))),
    "threshold": lambda x, threshold, value: _where(call("less_equal", x, threshold), value, x),
    "sign": lambda x: call("less", 0, x) - call("less", x, 0),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "fill": lambda x, value: value,
    "zero": lambda x: sympy.S.Zero,
    "lt": lambda a, b: call("less", a, b),
    "le": lambda a, b: call("less_equal", a, b),
    "gt": lambda a, b: call("less", b, a),
    "ge": lambda a, b: call("less_equal", b, a),
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
    "bitwise_not": lambda a: 1 - a,
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: call("maximum", a, b),
}


def formula_of(name: str, op: torch._ops.OpOverload) -> Callable[..., Expr]:
    """Return the function that builds the expression for the pointwise op `name`, with overload `op`'s subgradients."""
    by_tensors = name.startswith("clamp") and str(op).endswith(".Tensor")
    return functools.partial(FORMULAS[name], by_tensors=True) if by_tensors else FORMULAS[name]
