"""Names tensors, sizes and a router's values, so that generated code says `down_scales` and `HIDDEN`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.ir.router import RouterGraph, RowOp
from moe_compiler.lowering.ir.sizes import Size

_ROUTER_ROLES = {
    "input": "choices",  # of integers
    "top": "choices",
    "softmax": "probabilities",
    "gather": "chosen",
    "sum": "total",
    "take": "regrouped",
    "scatter": "scattered",
    "scatter_add": "summed",
    "range": "indices",
    "unused": "unused",
}


def with_names(spec: BlockSpec, kind_of_weights: str = "weight") -> BlockSpec:
    """Return an equal spec of a block, whose tensors and sizes carry the names that generated code prints for them.

    A tensor is named for its role, such as `gate_up_weight`, unless it has a name already.
    """
    projections = spec.named_projections
    roles = [(name, kind_of_weights, each.weight) for name, each in projections.items()]
    kinds = ("scales", "zeros", "global_scales", "bias", "copy")
    roles += [(name, kind, getattr(each, kind)) for kind in kinds for name, each in projections.items()]
    roles += [(name, "shared", view) for name, view in zip(projections, spec.shared, strict=False)]
    for name, factors in [("up", spec.low_rank(0)), ("down", spec.low_rank(1))]:
        roles += [(name, "lora_a", factors.lora_a), (name, "lora_b", factors.lora_b)] if factors else []
        roles += [(name, "seed", factors.seed)] if factors and factors.seed else []
    names = list(spec.names)
    for index in range(len(names), len(spec.operands)):
        own = [(name, kind) for name, kind, view in roles if view and view.operand == index] or [("unused", str(index))]
        names.append("_".join([*(name for name, kind in own if kind == own[0][1]), own[0][1]]))
    fields = ("experts", "top_k", "hidden", "inner", "out_features")
    changes: dict[str, Any] = {field: Size(getattr(spec, field), field) for field in fields}

    def named(view: View, projection: str, kind: str) -> View:
        def stride(value: int, name: str, side: Size) -> int:
            is_matrix = kind in ("weight", "copy") and not (spec.format and spec.format.storage.is_packed)
            return side if is_matrix and side == value else Size(value, f"{names[view.operand]}_{name}")

        is_down = projection == "down"
        width, size_k = changes["out_features" if is_down else "inner"], changes["inner" if is_down else "hidden"]
        strides = stride(view.out_stride, "out_stride", size_k), stride(view.in_stride, "in_stride", width)
        expert_stride = Size(view.expert_stride, f"{names[view.operand]}_stride")
        return View(view.operand, Size(view.offset, f"{projection}_{kind}_offset"), expert_stride, *strides)

    for name, each in projections.items():
        views: dict[str, Any] = {
            kind: named(view, name, kind) for kind in ("weight", *kinds) if (view := getattr(each, kind))
        }
        changes[name] = replace(each, **views, first_row=Size(each.first_row, f"{name}_first_row"))
    return replace(spec, names=tuple(names), **changes)


def router_names(router: RouterGraph) -> tuple[str, ...]:
    """Return a distinct name for the result of each of a router's ops, such as `logits` or `choices`."""
    return numbered(_role(router.ops, index) for index in range(len(router.ops)))


def _role(ops: tuple[RowOp, ...], index: int) -> str:
    """Return a word for what the router op at `index` computes."""
    op = ops[index]
    if op.dtype == torch.bool:
        return "condition"
    if op.kind == "input" and op.dtype.is_floating_point:
        # A forward's inputs are its first ops. A backward adds the gradients of the outputs after the forward's ops.
        is_gradient = any(each.kind not in ("input", "unused") for each in ops[:index])
        return "gradient" if is_gradient else "extra" if index else "logits"
    if op.kind == "formula":
        if not op.operands:
            return "constant"
        if not op.dtype.is_floating_point:
            return "indices"
        return "weights" if any(ops[each].kind == "gather" for each in op.operands) else "scores"
    return _ROUTER_ROLES[op.kind]


def numbered(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names, with a number after the second and each later use of one."""
    uses, result = Counter[str](), []
    for name in names:
        uses[name] += 1
        result.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return tuple(result)
