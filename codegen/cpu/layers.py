"""Prints the C++ that is particular to a block's experts: their activation, their biases and the routing weight."""

from __future__ import annotations

from moe_compiler.codegen.cpu.constants import TYPES, literal
from moe_compiler.codegen.cpu.matrices import pointer, times
from moe_compiler.codegen.parts.activation import print_expression
from moe_compiler.lowering.ir.block import BlockSpec

# The spelling of each function that is not simply `math::<name>(x)`.
_SPELLINGS = {
    **dict.fromkeys(("maximum", "greatest"), "math::maximum({}, {})"),
    **dict.fromkeys(("minimum", "least"), "math::minimum({}, {})"),
    "less": "math::where({} < {}, 1.0f, 0.0f)",
    "less_equal": "math::where({} <= {}, 1.0f, 0.0f)",
    "where": "math::where({} != 0.0f, {}, {})",
}


def print_layers(spec: BlockSpec) -> str:
    """Return the functions `multiply_first_layer`, `activated` and `weighted`, which `run_experts` calls."""
    names = [symbol.name for symbol in spec.branches]
    activation = print_expression(spec.activation, _SPELLINGS, "math::", {}, literal)
    before, inside, after = (" * weight" if spec.weight_at == place else "" for place in ("input", "inner", "output"))
    products = [
        f"    multiply_strip({name}_of(tensors, expert), up_of(tensors, expert), strip, rows, count, sums[{index}]);"
        for index, name in enumerate(names)
    ]
    branches = [
        f"    Floats {name} = sums[{index}].at(row, at){before}{_plus_bias(spec, name)};"
        for index, name in enumerate(names)
    ]
    result = f"y{_plus_bias(spec, 'down')}"
    lines = [
        *(line for name in spec.named_projections for line in _bias(spec, name)),
        "// The model's own activation.",
        f"INLINE Floats activation({', '.join(f'Floats {name}' for name in names)}) {{",
        f"    return {f'splat({activation})' if spec.activation.is_number else activation};",
        "}",
        "",
        "INLINE void multiply_first_layer(Tensors tensors, int expert, Strip strip, const Inputs* const* rows,",
        "                                 int count, Sums (&sums)[2]) {",
        *products,
        "}",
        "",
        "// Returns a row's activations for LANES outputs: from `output` in the layer, and from `at` in the strip.",
        "INLINE Floats activated(Tensors tensors, int expert, int output, Sums (&sums)[2], int row, int at,",
        "                        float weight) {",
        *branches,
        f"    return activation({', '.join(names)}){inside};",
        "}",
        "",
        "// Returns what a row adds to its token's sum, given its products `y` for LANES outputs of the second layer.",
        "INLINE Floats weighted(Tensors tensors, int expert, int output, Floats y, float weight) {",
        f"    return {f'({result})' if after and spec.down.bias else result}{after};",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _plus_bias(spec: BlockSpec, name: str) -> str:
    return f" + {name}_bias(tensors, expert, output)" if spec.named_projections[name].bias else ""


def _bias(spec: BlockSpec, name: str) -> list[str]:
    """Return the function that reads a projection's bias for LANES outputs, or nothing if it has none."""
    if not (view := spec.named_projections[name].bias):
        return []
    address = pointer(spec, view, TYPES[spec.operands[view.operand].dtype])
    size = "OUT_FEATURES" if name == "down" else "INNER"
    return [
        f"INLINE Floats {name}_bias(Tensors tensors, int expert, int output) {{",
        f"    auto bias = {address} + {times('output', view.out_stride) or 0};",
        f"    return load_floats<{view.out_stride:d}>(bias, within<{size}, LANES>(output));",
        "}",
        "",
    ]
