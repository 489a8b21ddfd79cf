"""Print a spec's activation as a Triton function of fp32 values, or as PyTorch code."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import sympy

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.derivatives import derivative, unfolded

# Functions that are printed inline, as Triton expressions.
_BUILTINS = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "cos", "erf", "exp", "log", "sin", "sqrt")},
    **dict.fromkeys(("maximum", "greatest"), "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)"),
    **dict.fromkeys(("minimum", "least"), "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)"),
    "less": "({} < {}).to(tl.float32)",
    "less_equal": "({} <= {}).to(tl.float32)",
    "where": "tl.where({} != 0, {}, {})",
}
_COMPARISONS = {"less": "<", "less_equal": "<="}

# Functions of `x` that a file defines if it uses them. Near zero, a series keeps the digits that a subtraction loses.
_HELPERS = {
    "sigmoid": "tl.fdiv(1.0, 1.0 + tl.exp2(x * -1.4426950408889634))",
    "silu": "tl.fdiv(x, 1.0 + tl.exp2(x * -1.4426950408889634))",
    "relu": "tl.where(x < 0.0, 0.0, x)",
    "normal_cdf": "tl.where(x < 0.0, tail, 1.0 - tail)",
    "gelu": "x * normal_cdf(x)",
    "gelu_tanh": "tl.fdiv(x, 1.0 + tl.exp2(x * (1.0 + 0.044715 * x * x) * -2.302208198144325))",
    "tanh": "tl.where(tl.abs(x) < 0.1, x * (1 + x * x * (x * x * 2 / 15 - 1 / 3)), 1 - 2 / (1 + tl.exp(2 * x)))",
    "expm1": "tl.where(tl.abs(x) < 0.05, x * (1.0 + x * (0.5 + x * (1 / 6 + x / 24))), tl.exp(x) - 1.0)",
    "log1p": "tl.where(tl.abs(x) < 0.03, x * (1.0 + x * (x * (1 / 3 - x / 4) - 0.5)), tl.log(1.0 + x))",
}
# `tl.erf` takes twice the instructions, which shows in the epilogue of a matmul with a short K. The coefficients are a
# minimax fit. In fp32 they give gelu within 1.1e-7 * |x|, for any x.
_NORMAL_TAIL = """
    # The normal distribution's tail beyond |x| is 2 to the power of a polynomial.
    a = tl.abs(x)
    high = -0.00019170434 + a * (-0.00016129352 + a * (3.373775e-05 + a * -2.3349437e-06))
    tail = tl.exp2(-1.0 + a * (-1.151106 + a * (-0.4591983 + a * (-0.052533615 + a * (0.0071268664 + a * high)))))
"""

# The PyTorch spelling of each function that is not simply `torch.<name>`.
_TORCH = {
    **{name: f"torch.nn.functional.{name}({{}})" for name in ("silu", "gelu")},
    "gelu_tanh": 'torch.nn.functional.gelu({}, approximate="tanh")',
    **dict.fromkeys(("maximum", "greatest"), "torch.clamp({}, min={})"),
    **dict.fromkeys(("minimum", "least"), "torch.clamp({}, max={})"),
    "less": "({} < {}).double()",
    "less_equal": "({} <= {}).double()",
    "where": "torch.where({} != 0, {}, {})",
}


def emit_activation(source: Source, spec: BlockSpec) -> None:
    """Define the Triton function `activation`, which applies the block's activation to the first matmul's results."""
    emit_helpers(source, [spec.activation])
    with source.kernel("activation", [symbol.name for symbol in spec.branches], "Apply the model's own activation."):
        source.add(f"return {print_for_triton(spec.activation)}")


def emit_slopes(source: Source, spec: BlockSpec) -> None:
    """Define `activation_and_slopes`, which returns the block's activation and its derivative by each argument."""
    results = [unfolded(spec.activation), *(derivative(spec.activation, symbol) for symbol in spec.branches)]
    for gelu in spec.activation.atoms(sympy.Function("gelu")):  # its definition has an erf, which costs more
        x = unfolded(gelu.args[0])
        erf, normal_cdf = sympy.Function("erf")(math.sqrt(0.5) * x), sympy.Function("normal_cdf")(x)
        results = [result.xreplace({erf: 2 * normal_cdf - 1}).replace(sympy.Float(1.0), 1) for result in results]
    emit_helpers(source, results)
    common, results = sympy.cse(results, sympy.numbered_symbols("part"))
    doc = "Return the model's own activation, and then its derivative by each argument."
    with source.kernel("activation_and_slopes", [symbol.name for symbol in spec.branches], doc):
        for symbol, part in common:
            source.add(f"{symbol} = {print_for_triton(part)}")
        source.add(f"return {', '.join(print_for_triton(result) for result in results)}")


def emit_helpers(source: Source, expressions: list[sympy.Expr]) -> None:
    """Define the functions that the expressions call and that are not printed inline, such as `silu` and `gelu`."""
    used = {call.func.__name__ for expression in expressions for call in expression.atoms(sympy.Function)}
    if "gelu" in used:
        used.add("normal_cdf")
    for name in sorted(used & _HELPERS.keys()):
        with source.kernel(name, ["x"], f"Compute {name} in fp32."):
            if name == "normal_cdf":
                source.add(_NORMAL_TAIL)
            source.add(f"return {_HELPERS[name]}")


def literal(value: float) -> str:
    """Return Python source for a float, which may be infinite or NaN."""
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def print_for_triton(expression: sympy.Expr, names: Mapping[sympy.Symbol, str] | None = None) -> str:
    """Return a pointwise sympy expression as Triton source, with other `names` for any of its symbols.

    `emit_helpers` defines the functions that it calls.
    """
    return print_expression(expression, _BUILTINS, "", names or {})


def print_for_torch(expression: sympy.Expr) -> str:
    """Return a pointwise sympy expression as PyTorch source."""
    return print_expression(expression, _TORCH, "torch.", {})


def print_expression(
    expression: sympy.Expr,
    spellings: dict[str, str],
    prefix: str,
    names: Mapping[sympy.Symbol, str],
    number: Callable[[float], str] = literal,
) -> str:
    """Return a pointwise sympy expression as source. A function that `spellings` lacks is called after `prefix`."""
    if expression.is_Symbol:
        return names.get(expression, expression.name)
    if expression.is_number:
        return number(float(expression))
    args, name = expression.args, expression.func.__name__
    parts = [print_expression(arg, spellings, prefix, names, number) for arg in args]
    if expression.is_Add:
        return " ".join([parts[0], *map(_signed, args[1:], parts[1:])])
    if expression.is_Mul:
        return " * ".join(f"({part})" if arg.is_Add else part for arg, part in zip(args, parts, strict=True))
    if expression.is_Pow:  # the exponent is always an integer
        count, is_compound = abs(int(expression.exp)), args[0].is_Add or args[0].is_Mul or args[0].is_Pow
        product = " * ".join([f"({parts[0]})" if is_compound else parts[0]] * count)
        return product if expression.exp > 0 else f"(1.0 / {product})" if count == 1 else f"(1.0 / ({product}))"
    if name == "where" and (comparison := _COMPARISONS.get(args[0].func.__name__)):
        left, right = (print_expression(side, spellings, prefix, names, number) for side in args[0].args)
        return f"{prefix or 'tl.'}where({left} {comparison} {right}, {parts[1]}, {parts[2]})"
    return spellings.get(name, f"{prefix}{name}({{}})").format(*parts)


def _signed(term: sympy.Expr, text: str) -> str:
    """Return the text of a sum's later term with its operator, such as `- x` for `-1.0 * x`."""
    if term.is_Add or not text.startswith("-"):
        return f"+ {text}"
    return f"- {text[1:].removeprefix('1.0 * ')}"
