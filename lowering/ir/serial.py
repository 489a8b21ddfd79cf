"""Writes a block spec's fields as JSON, and reads them back. Exported graphs and pickles hold this text."""

from __future__ import annotations

import json
from typing import Any

import torch

from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.formats import FORMATS, Format
from moe_compiler.lowering.ir.low_rank import Term
from moe_compiler.lowering.ir.operands import FLOAT_DTYPES, Operand, Projection, View, dtype_name

# A spec is written in the earliest version that can hold it.
# Version 2 adds `format`, scales, `shared` and `sparsity`, and version 3 `terms`, `factors_at` and `_LATER_VIEWS`.
# Version 4 adds `recomputes`, which only the calls of a training step have.
FORMAT_VERSION = 4
_LATER_VIEWS = ("zeros", "global_scales", "copy")  # of a projection; written only where it has them
_KEYS = (  # in the order in which they are written
    *("experts", "top_k", "hidden", "inner", "out_features", "dtype", "out_dtype", "operands", "gate", "up", "down"),
    *("activation", "weight_at", "scale", "format", "shared", "sparsity"),
)


def to_json(fields: dict[str, Any]) -> str:
    """Write a `BlockSpec`'s fields as JSON, in the earliest format version that can hold them."""
    version = 3 if any(fields["terms"]) else 2 if fields["format"] or fields["shared"] or fields["sparsity"] > 1 else 1
    for projection in filter(None, (fields["gate"], fields["up"], fields["down"])):
        projection |= (later := {name: view for name in _LATER_VIEWS if (view := projection.pop(name))})
        version = 3 if later else version
    version = 4 if fields["recomputes"] else version
    added = {3: ("terms", "factors_at"), 4: ("terms", "factors_at", "recomputes")}.get(version, ())
    fields = {key: fields[key] for key in (*_KEYS, *added)}
    if version == 1:
        del fields["format"], fields["shared"], fields["sparsity"]
        for projection in filter(None, (fields["gate"], fields["up"], fields["down"])):
            del projection["scales"], projection["first_row"]
    return json.dumps({"version": version, **fields}, default=dtype_name, separators=(",", ":"))


def from_json(text: str) -> dict[str, Any]:
    """Parse a spec's JSON into the keyword arguments of `BlockSpec`."""
    fields = json.loads(text)
    if (version := fields.pop("version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")
    dtypes = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    stored_dtypes = dtypes | {dtype_name(each.dtype): each.dtype for each in FORMATS.values()}
    stored_dtypes |= {"uint8": torch.uint8, "int64": torch.int64}

    # Every number goes through int() or float(): a spec may come from a file, and is printed into code.
    def view(data: dict[str, Any]) -> View:
        return View(**{name: int(value) for name, value in data.items()})

    def projection(data: dict[str, Any]) -> Projection:
        bias, scales, *rest = (view(data[key]) if data.get(key) else None for key in ("bias", "scales", *_LATER_VIEWS))
        return Projection(view(data["weight"]), bias, scales, int(data.get("first_row", 0)), *rest)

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
        format=format_of(fields["format"]) if fields.get("format") else None,
        shared=tuple(map(view, fields.get("shared", ()))),
        sparsity=max(1, int(fields.get("sparsity", 1))),
        terms=tuple(tuple(term(*each) for each in layer) for layer in fields.get("terms", ((), ()))),
        factors_at=int(fields.get("factors_at", 0)),
        recomputes=bool(fields.get("recomputes", False)),
    )
