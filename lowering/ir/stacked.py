"""Builds the spec of experts that are stored as `w13 [E, 2 * I, H]`, gate rows first, and `w2 [E, H, I]`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import Format
from moe_compiler.lowering.ir.operands import Operand, Projection, View


def stacked_spec(block: BlockSpec, operands: Mapping[str, Operand], form: Format | None = None) -> BlockSpec:
    """Return a copy of a block's spec whose weights lie in the stacked operands `w13` and `w2`, in format `form`."""
    return replace(block, **stacked_fields(operands, block.inner if block.gate else 0, form))


def stacked_fields(operands: Mapping[str, Operand], gate_rows: int, form: Format | None) -> dict[str, Any]:
    """Return the `BlockSpec` arguments for experts stacked in the tensors `w13` (gate, then up) and `w2` (down).

    They give the offset and strides of each projection's weights, and of any biases, scales and zero points.
    """

    def view(name: str, first_row: int = 0, rows_at: int = 0) -> View | None:
        if name not in operands:
            return None
        strides = operands[name].strides
        if rows_at:
            strides = (strides[0], strides[2], strides[1])
        return View(list(operands).index(name), first_row * strides[1], *strides)

    def projection(suffix: str, first_row: int = 0) -> Projection:
        name, (values_axis, scales_axis) = f"w{suffix}", (row_axis(form, each) if form else 0 for each in (False, True))
        weight, scales = view(name, first_row, values_axis), view(f"{name}_scale", 0, scales_axis)
        assert weight
        extras = view(f"{name}_zero", 0, scales_axis), view(f"{name}_global_scale")
        return Projection(weight, view(f"b{suffix}", first_row), scales, first_row if scales else 0, *extras)

    gate, up = projection("13") if gate_rows else None, projection("13", gate_rows)
    return {"operands": tuple(operands.values()), "gate": gate, "up": up, "down": projection("2"), "format": form}


def row_axis(form: Format, is_scale: bool) -> int:
    """Return the axis that counts output features, in one matrix's stored values or (with `is_scale`) its scales."""
    return form.storage.scale_axes.index("rows") if is_scale else int(form.storage.is_packed)
