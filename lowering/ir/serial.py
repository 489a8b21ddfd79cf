"""Writes a block spec's fields as JSON, and reads them back. Exported graphs and pickles hold this text."""

from __future__ import annotations

import json
from typing import Any

import torch

from moe_compiler import migrations
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.formats import FORMATS, Format
from moe_compiler.lowering.ir.low_rank import Term
from moe_compiler.lowering.ir.operands import FLOAT_DTYPES, Operand, Projection, View, dtype_name


def to_json(fields: dict[str, Any]) -> str:
    """Write a `BlockSpec`'s fields as JSON, in the earliest format version that can hold them."""
    if fields["format"]:
        fields = fields | {"format": {key: it for key, it in fields["format"].items() if key != "keeps_float_tokens"}}
    return json.dumps(migrations.earliest_spec(fields), default=dtype_name, separators=(",", ":"))


def from_json(text: str) -> dict[str, Any]:
    """Parse a spec's JSON into the keyword arguments of `BlockSpec`."""
    fields = json.loads(text)
    fields = migrations.SPEC.upgrade(fields.pop("version"), fields)
    dtypes = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    stored_dtypes = dtypes | {dtype_name(each.dtype): each.dtype for each in FORMATS.values()}
    stored_dtypes |= {"uint8": torch.uint8, "int64": torch.int64}

    # Every number goes through int() or float(): a spec may come from a file, and is printed into code.
    def view(data: dict[str, Any]) -> View:
        return View(**{name: int(value) for name, value in data.items()})

    def projection(data: dict[str, Any]) -> Projection:
        keys = ("bias", "scales", "zeros", "global_scales", "copy")
        bias, scales, *rest = (view(data[key]) if data.get(key) else None for key in keys)
        return Projection(view(data["weight"]), bias, scales, int(data["first_row"]), *rest)

    def format_of(data: dict[str, Any]) -> Format:
        options = bool(data["quantizes_tokens"]), bool(data["power_of_two"]), str(data["packing"])
        return Format(data["name"], int(data["group"]), *options)

    def term(rank: Any, scale: Any, dropout: Any) -> Term:
        return Term(int(rank), float(scale), float(dropout))

    def operand(data: dict[str, Any]) -> Operand:
        shape, strides = tuple(map(int, data["shape"])), tuple(map(int, data["strides"]))
        return Operand(shape, strides, stored_dtypes[data["dtype"]], bool(data["per_expert"]))

    if fields["weight_at"] not in ("input", "inner", "output"):
        raise ValueError(f"unknown weight_at {fields['weight_at']!r}")
    return dict(
        **{name: int(fields[name]) for name in ("experts", "top_k", "hidden", "inner", "out_features")},
        dtype=dtypes[fields["dtype"]],
        out_dtype=dtypes[fields["out_dtype"]],
        operands=tuple(map(operand, fields["operands"])),
        gate=projection(fields["gate"]) if fields["gate"] else None,
        up=projection(fields["up"]),
        down=projection(fields["down"]),
        activation=pointwise.from_json(fields["activation"]),
        weight_at=fields["weight_at"],
        scale=float(fields["scale"]),
        format=format_of(fields["format"]) if fields["format"] else None,
        shared=tuple(map(view, fields["shared"])),
        sparsity=max(1, int(fields["sparsity"])),
        terms=tuple(tuple(term(*each) for each in layer) for layer in fields["terms"]),
        factors_at=int(fields["factors_at"]),
        recomputes=bool(fields["recomputes"]),
        offloaded={"": "", "pinned": "pinned", "pageable": "pageable"}[fields["offloaded"]],
        rounds_on_cpu=bool(fields["rounds_on_cpu"]),
    )
