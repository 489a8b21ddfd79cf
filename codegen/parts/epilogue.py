"""Print the epilogue that grouped matmuls and matvecs share: biases, activation, routing weights and output scale."""

from __future__ import annotations

from moe_compiler.codegen.parts.activation import literal
from moe_compiler.codegen.parts.source import Source
from moe_compiler.codegen.parts.weights import load_bias
from moe_compiler.lowering.ir.block import BlockSpec, Experts, Routing
from moe_compiler.lowering.ir.matmuls import Matmul


def routing_value(spec: Routing, tensor: str, dtype: str, for_shared: float) -> str:
    """Return the expression that loads the entry of `ids` or `weights` for the (token, expert) pair `pair`.

    A shared expert takes one more slot for each token. Those tensors have no entry for it, so it gets `for_shared`.
    """
    if not spec.has_shared:
        return f"tl.load({tensor} + pair).to({dtype})"
    index = f"pair // {spec.slots} * {spec.top_k} + pair % {spec.slots} % {spec.top_k}"
    return f"tl.where(pair % {spec.slots} < {spec.top_k}, tl.load({tensor} + {index}).to({dtype}), {for_shared})"


def routing_weight(spec: Routing) -> str:
    """Return the expression for the fp32 routing weight of the (token, expert) pair `pair`: 1 for a shared expert."""
    return routing_value(spec, "weights", "tl.float32", 1.0)


def emit_expert_of(source: Source, spec: Routing) -> None:
    """Define `expert_of(ids, pair, inside)`, which returns the expert of each (token, expert) pair.

    A pair whose id is out of range, or for which `inside` is false, gets `spec.all_experts`.
    """
    if source.defines("expert_of"):
        return
    none = spec.all_experts
    with source.kernel("expert_of", ["ids", "pair", "inside"], f"Return a pair's expert as int32, or {none} for none."):
        source.add(f"pair = tl.where(inside, pair, 0)\nchosen = {routing_value(spec, 'ids', 'tl.int64', -1)}")
        source.add(f"chosen = tl.where((chosen >= 0) & (chosen < {spec.experts}), chosen, {none})")
        if spec.has_shared:
            source.add(f"chosen = tl.where(pair % {spec.slots} < {spec.top_k}, chosen, {spec.experts})")
        source.add(f"return tl.where(inside, chosen, {none}).to(tl.int32)")


def emit_biases(
    source: Source, spec: Experts, matmul: Matmul, aligned: bool, column: str, weighs: bool = False, spread: str = ""
) -> None:
    """Print the statements that add `expert`'s biases to the accumulators, which are named after their projections.

    With `weighs`, the accumulators are first multiplied by the routing weight `weight`. `spread` is the subscript that
    broadcasts a bias over the rows.
    """
    for name, projection in matmul.projections:
        if weighs:
            source.add(f"{name} *= weight")
        if projection.bias:
            source.add(f"{name} += {load_bias(spec, projection.bias, matmul, aligned, column)}{spread}")


def inner_values(spec: BlockSpec, matmul: Matmul) -> str:
    """Return the Triton expression that applies the activation to the first matmul's results, such as gate and up.

    It includes the routing weight if the block applies that between the activation and the down projection.
    """
    activated = f"activation({', '.join(matmul.results)})"
    return f"({activated} * weight)" if spec.weight_at == "inner" else activated


def scaled(total: str, scale: float) -> str:
    """Return the expression `total * scale`, or just `total` for a scale of 1."""
    return total if scale == 1 else f"{total} * {literal(scale)}"
