"""Holds the format version of each kind of data that users store, and the steps that upgrade its earlier versions.

To change a format, append a step to its `History`, and add files of the last release to tests/data/. This module
imports nothing from the package, so that every layer can use it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

Fields = dict[str, Any]


@dataclass(frozen=True)
class History:
    """Lists the versions of one stored format. They count from 1, and each step upgrades the data by one version."""

    subject: str  # the start of the error for an unknown version, which the version's number follows
    steps: tuple[Callable[[Fields], Fields], ...] = ()

    @property
    def version(self) -> int:
        """The latest version."""
        return len(self.steps) + 1

    def check(self, version: Any) -> None:
        """Raise `ValueError` unless this release can read the given version."""
        if version not in range(1, self.version + 1):
            raise ValueError(f"{self.subject} {version}, and this release of moe-compiler reads up to {self.version}")

    def upgrade(self, version: Any, data: Fields) -> Fields:
        """Return data of the given version in the latest one. Raises `ValueError` for an unknown version."""
        self.check(version)
        for step in self.steps[int(version) - 1 :]:
            data = step(data)
        return data


# A block's spec as JSON, which exported graphs, pickles and the keys of tuning results hold.

_PROJECTIONS = ("gate", "up", "down")
_OPTIONAL_VIEWS = ("zeros", "global_scales", "copy")  # of a projection, from version 3; written only where it has them
_SPEC_1 = (  # in the order in which they are written
    *("experts", "top_k", "hidden", "inner", "out_features", "dtype", "out_dtype", "operands", "gate", "up", "down"),
    *("activation", "weight_at", "scale"),
)
# The fields that each later version adds, with the values that they have in an earlier spec.
_SPEC_2: Fields = {"format": None, "shared": (), "sparsity": 1}
_PROJECTION_2: Fields = {"scales": None, "first_row": 0}
_SPEC_3: Fields = {"terms": ((), ()), "factors_at": 0}
_SPEC_4: Fields = {"recomputes": False}
_SPEC_5: Fields = {"rounds_on_cpu": False, "offloaded": ""}


def _spec_to_2(fields: Fields) -> Fields:
    return _SPEC_2 | fields | {name: _PROJECTION_2 | fields[name] for name in _PROJECTIONS if fields[name]}


def _adding(defaults: Fields) -> Callable[[Fields], Fields]:
    return lambda fields: defaults | fields


SPEC = History("it has format version", (_spec_to_2, _adding(_SPEC_3), _adding(_SPEC_4), _adding(_SPEC_5)))


def earliest_spec(fields: Fields) -> Fields:
    """Return a spec's fields in the earliest version that can hold them, led by that version.

    So a block's JSON stays the same from release to release, and its tuning results, which it keys, are still found.
    """
    projections = {name: fields[name] for name in _PROJECTIONS if fields[name]}
    if fields["rounds_on_cpu"] or fields["offloaded"]:
        version = 5
    elif fields["recomputes"]:
        version = 4
    elif any(fields["terms"]) or any(each[view] for each in projections.values() for view in _OPTIONAL_VIEWS):
        version = 3
    else:
        version = 2 if fields["format"] or fields["shared"] or fields["sparsity"] > 1 else 1

    def is_written(key: str, value: Any) -> bool:
        return bool(value) if key in _OPTIONAL_VIEWS else version > 1 or key not in _PROJECTION_2

    written = {key: fields[key] for keys in (_SPEC_1, _SPEC_2, _SPEC_3, _SPEC_4, _SPEC_5)[:version] for key in keys}
    for name, projection in projections.items():
        written[name] = {key: value for key, value in projection.items() if is_written(key, value)}
    return {"version": version, **written}


# A tuning result. The version is its `format_version`. Its reader adds `in_8_bits`, whether the schedule quantises the
# activations, which the main loops of version 1 depend on.

_TILE_NAMES_2 = {"rows": "block_m", "columns": "block_n", "depth": "block_k", "pieces": "epilogue_subtiles"}


def _tuning_to_2(entry: Fields) -> Fields:
    return entry | {side: _tile_to_2(entry["form"], entry["in_8_bits"], **entry[side]) for side in ("up", "down")}


def _tile_to_2(form: str, in_8_bits: bool, /, **old: Any) -> dict[str, Any]:
    """Convert a tile's fields from format 1, in which flags chose the main loop, to format 2, which names the loop."""
    new = {_TILE_NAMES_2.get(name, name): value for name, value in old.items()}
    if form == "Decode":
        return new
    swapped, ahead, halves, _ = (new.pop(name, False) for name in ("swapped", "ahead", "halves", "registers"))
    if new.setdefault("sweep", 1) != 1:
        return new | {"loop": "dequantize_sweep" if swapped else "8_bit_sweep"}
    del new["sweep"]
    if swapped:
        loop = "dequantize_to_fp8" if in_8_bits else "dequantize_ahead" if ahead else "dequantize"
    elif not in_8_bits:
        loop = "plain"
    elif halves:
        loop = "8_bit_halves"
    else:
        is_late = new.get("tma_weights") and new["block_m"] == 128 and not new.get("programs")
        loop = "8_bit_late" if is_late else "8_bit"
    return new | {"loop": loop}


TUNING_RESULT = History("it has format", (_tuning_to_2,))

# A pickled model. The version is an argument of the functions that rebuild a rewritten module and its cache of plans.
MODEL_PICKLE = History("this model was pickled in format")

# The attributes of a pickled or copied weight container. The version is the attribute `version`.
STORE_PICKLE = History("these experts were pickled in format")

# A quantised weight container's tensors by name, in a state dict or in a sharded checkpoint. The version leads the
# entry `format`. A sharded checkpoint has the keys and shapes of the unsharded model, and so no version of its own.
QUANTIZED_TENSORS = History("the weights have format version")

# The `report.json` of a dump. The version is its `format_version`.
DUMP_REPORT = History("this dump has format version")


def with_format_parameter(state: Fields) -> Fields:
    """Return a pickled `QuantizedWeights`' attributes with its dtype as that of the parameter `format`.

    Under the same version, release 0.1 kept it in the attribute `dtype`, and 0.2 in an empty parameter, `like_tokens`.
    """
    parameters = dict(state["_parameters"])
    if "format" not in parameters:
        dtype = state["dtype"] if "dtype" in state else parameters.pop("like_tokens").dtype
        parameters["format"] = nn.Parameter(parameters["w2"].new_empty(3, dtype=dtype), requires_grad=False)
    kept = {name: value for name, value in state.items() if name not in ("dtype", "packing")}  # `packing` is always ""
    return kept | {"_parameters": parameters}


def with_format_and_bytes(state: Fields) -> Fields:
    """Return a pickled `FusedBlock`'s attributes with the two that release 0.1 lacked. Reports have no version."""
    return {"format": None, "bytes": 0} | state


def with_waiting_blocks(state: Fields) -> Fields:
    """Return a pickled `Report`'s attributes with the list of waiting blocks, which earlier releases lacked."""
    return {"waiting": []} | state
