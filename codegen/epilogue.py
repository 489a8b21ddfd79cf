"""What happens to a matmul's fp32 results before they are stored or summed. Shared by both kernel forms."""

from __future__ import annotations

from moe_compiler.codegen.activation import literal
from moe_compiler.codegen.source import Source
from moe_compiler.codegen.weights import load_bias
from moe_compiler.lowering.panels import Matmul
from moe_compiler.lowering.spec import BlockSpec


def weighs_rows(spec: BlockSpec, matmul: Matmul) -> bool:
    return matmul.name == "up" and spec.weight_at != "output"


def emit_epilogue(source: Source, spec: BlockSpec, matmul: Matmul, aligned: bool, column: str, spread: str = "") -> str:
    """Finish the accumulators, which are named after their projections, and return the result's expression.

    Reads `expert`, and `weight` if `weighs_rows`. `spread` is the index that broadcasts a bias over the rows.
    """
    for name, projection in matmul.projections:
        if matmul.name == "up" and spec.weight_at == "input":
            source.add(f"{name} *= weight")
        if projection.bias:
            source.add(f"{name} += {load_bias(spec, projection.bias, matmul, aligned, column)}{spread}")
    if matmul.name == "down":
        return "down"
    activated = f"activation({', '.join(name for name, _ in matmul.projections)})"
    return f"({activated} * weight)" if spec.weight_at == "inner" else activated


def scaled(spec: BlockSpec, total: str) -> str:
    return total if spec.scale == 1 else f"{total} * {literal(spec.scale)}"
