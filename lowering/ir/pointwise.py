"""The pointwise functions that an activation is written in, as sympy expressions.

They are opaque to sympy, whose own `Max` or `sqrt` would be simplified as exact maths and lose torch's
treatment of NaN. Sums, products and integer powers are sympy's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from sympy.printing.str import StrPrinter

GATE, UP = sympy.symbols("gate up")

TORCH_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "abs": torch.abs,
    "cos": torch.cos,
    "erf": torch.erf,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "log": torch.log,
    "log1p": torch.log1p,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    # At a tie, the first two have the slope of the installed torch.clamp. The others halve it, as torch.maximum does.
    "maximum": lambda a, b: torch.clamp(a, min=b),
    "minimum": lambda a, b: torch.clamp(a, max=b),
    "greatest": lambda a, b: torch.maximum(a, b if torch.is_tensor(b) else a.new_full((), b)),
    "least": lambda a, b: torch.minimum(a, b if torch.is_tensor(b) else a.new_full((), b)),
    # Comparisons give 1.0 or 0.0, so that every expression is a number.
    "less": lambda a, b: (a < b).to(torch.result_type(a, b)),
    "less_equal": lambda a, b: (a <= b).to(torch.result_type(a, b)),
    "where": lambda condition, a, b: torch.where(
        condition != 0, a if torch.is_tensor(a) else torch.full_like(condition, a), b
    ),
}


def call(name: str, *args: sympy.Expr | float) -> sympy.Expr:
    """Return the expression for a call of a named pointwise function. A call on constants is evaluated at once."""
    if name not in TORCH_FUNCTIONS:
        raise ValueError(f"unknown pointwise function {name!r}")
    operands = [arg if isinstance(arg, sympy.Expr) else number(arg) for arg in args]
    if all(operand.is_number for operand in operands):
        return number(TORCH_FUNCTIONS[name](*(torch.tensor(float(a), dtype=torch.float64) for a in operands)).item())
    if name in ("maximum", "minimum", "greatest", "least") and operands[0].is_number:
        operands.reverse()  # torch.clamp wants the tensor first
    return sympy.Function(name)(*operands)


def apply(name: str, *args: Any) -> torch.Tensor:
    """Run a named pointwise function on torch tensors."""
    return TORCH_FUNCTIONS[name](*args)


def number(value: float) -> sympy.Expr:
    """Return a constant as a sympy number: an integer if it is whole and small, and otherwise a double."""
    is_small_integer = float(value).is_integer() and abs(value) < 2**24
    return sympy.Integer(int(value)) if is_small_integer else sympy.Float(value, precision=53)


@functools.lru_cache(maxsize=1024)
def evaluator(expression: sympy.Expr) -> Callable[[Mapping[sympy.Symbol, Any]], Any]:
    """Compile an expression into a function that evaluates it, given a torch tensor for each symbol.

    The function is cached, since walking sympy's tree is slow.
    """
    if expression.is_Symbol:
        return operator.itemgetter(expression)
    if expression.is_number:
        constant = float(expression)
        return lambda _: constant
    parts = [evaluator(arg) for arg in expression.args]
    if expression.is_Add or expression.is_Mul:
        combine = operator.add if expression.is_Add else operator.mul
        return lambda values: functools.reduce(combine, [part(values) for part in parts])
    function = operator.pow if expression.is_Pow else TORCH_FUNCTIONS[expression.func.__name__]
    return lambda values: function(*[part(values) for part in parts])


def to_json(expression: sympy.Expr) -> Any:
    """Convert an expression to JSON data. Sympy's own text form could be read back only by `eval`."""
    if expression.is_Symbol:
        return expression.name
    if expression.is_number:
        return float(expression)
    return [expression.func.__name__, *map(to_json, expression.args)]


def from_json(data: Any) -> sympy.Expr:
    """Rebuild an activation's expression from the data that `to_json` gave."""
    if isinstance(data, str):
        return {GATE.name: GATE, UP.name: UP}[data]
    if not isinstance(data, list):
        return number(data)
    build = {"Add": sympy.Add, "Mul": sympy.Mul, "Pow": sympy.Pow}.get(data[0], functools.partial(call, data[0]))
    return build(*map(from_json, data[1:]))


def describe(expression: sympy.Expr) -> str:
    """Format an expression for people to read."""
    return StrPrinter({"full_prec": False}).doprint(expression)
