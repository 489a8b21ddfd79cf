"""Names a block's tensors and sizes, so that generated code says `down_scales` and `HIDDEN`, not `w3` and `2048`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.ir.sizes import Size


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
        roles += [(name, "lora_a", factors.narrow), (name, "lora_b", factors.wide)] if factors else []
        roles += [(name, "seed", factors.seed)] if factors and factors.seed else []
    names = list(spec.names)
    for index in range(len(names), len(spec.operands)):
        own = [(name, kind) for name, kind, view in roles if view and view.operand == index] or [("unused", str(index))]
        names.append("_".join([*(name for name, kind in own if kind == own[0][1]), own[0][1]]))
    fields = ("experts", "top_k", "hidden", "inner", "out_features")
    changes: dict[str, Any] = {field: Size(getattr(spec, field), field) for field in fields}

    def named(view: View, projection: str, kind: str) -> View:
        def stride(value: int, name: str, side: Size) -> int:
            return side if side == value else Size(value, f"{names[view.operand]}_{name}")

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
