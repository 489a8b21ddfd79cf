"""Follows expert ids from the router's top-k through the masks, blends and copies that come before an expert loop.

What it finds is used as what is usual for a loop site's ids. It only lets the verifier pass over routings for which
PyTorch defines no result of the loop. Every other routing is still probed.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from moe_compiler.lowering.capture.fake import Argument, Op, leaves, storage_of
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.detect.provenance import Provenance, made_by
from moe_compiler.lowering.detect.region import Region, tensor

_COPIES = ("clone", "_to_copy")
# For each op that only moves values, the positions of the arguments that the values come from.
_SOURCES = {
    **dict.fromkeys((*_COPIES, "cat", "stack", "gather", "index", "index_select", "repeat", "flip", "roll"), (0,)),
    **dict.fromkeys(("masked_fill", "masked_scatter", "index_put"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
    **dict.fromkeys(("copy", "fill"), (0, 1)),
    "where": (1, 2),
}
# What is known of each storage of integers: that it holds ids, the one value that fills it, or nothing.
_Known = dict[int, Provenance | int | None]


def history_of(region: Region, given: Provenance | None = None) -> Provenance | None:
    """Return what is known of a loop's ids if only moves of values or a shift separate them from a top-k, or else None.

    Masked ids count as distinct if those that still name an expert are. `given` is what is known of the integer inputs.
    """
    trace, ids = region.trace, region.ids
    inputs = [tensor_of(node) for node in trace.graph.nodes if given and node.op == "placeholder"]
    known: _Known = {storage_of(each): given for each in inputs if each is not None and not each.is_floating_point()}
    for node in list(trace.graph.nodes)[: facts(ids).index]:
        for op in facts(node).ops:
            for result in (each.tensor for each in op.written or leaves(op.result, Argument)):
                if not result.is_floating_point():
                    known[storage_of(result)] = _after(op, result, known, region.choice_count)
    found = known.get(storage_of(tensor(ids)))
    if not isinstance(found, Provenance):
        return None
    return replace(found, choices=None) if found.is_masked else found


def _after(op: Op, result: Tensor, known: _Known, rows: int) -> Provenance | int | None:
    """Return what is known of an op's integer result, given what is `known` of earlier tensors.

    The loop takes `rows` rows of ids. With more rankings than that, as for several heads, a row may repeat an id.
    """
    name = getattr(getattr(op.target, "overloadpacket", None), "__name__", "").removesuffix("_")
    if not op.inputs:
        return _filling(name, op)
    if name in ("add", "sub") and isinstance(_of(op.args[1], known), int):
        shifted = _of(op.args[0], known)  # its ids may now name no expert, but those that were masked might name one
        return replace(shifted, is_masked=True) if isinstance(shifted, Provenance) and not shifted.is_masked else None
    if name not in _SOURCES:
        made = made_by(op, result)
        if not made.choices or op.written:
            return None
        return replace(made, distinct=made.distinct and op.inputs[0].tensor.numel() <= rows * made.choices)
    if (name == "index_put" and any(op.args[3:])) or "reduce" in op.kwargs:  # it adds values up
        return None
    sources = [_of(each, known) for each in leaves([op.args[place] for place in _SOURCES[name]], (Argument, int))]
    parts, constants = [s for s in sources if isinstance(s, Provenance)], [s for s in sources if isinstance(s, int)]
    if not parts or None in sources:
        return None
    choices = max(each.choices or 0 for each in parts)
    name_no_expert = [not 0 <= value < choices for value in constants]
    is_masked = any(name_no_expert) or any(each.is_masked for each in parts)
    only_masks = bool(constants) and len(parts) == 1 and all(name_no_expert)
    keeps_rows = name in _COPIES or only_masks or (name == "where" and not constants and _picks_rows(op.args[0]))
    return Provenance(choices, keeps_rows and all(each.distinct for each in parts), is_masked)


def _filling(name: str, op: Op) -> int | None:
    """Return the value with which a factory such as `full_like` fills its result, or None for any other op."""
    if "full" in name or name == "scalar_tensor":
        return int(op.args[-1])
    return 0 if "zeros" in name else None


def _of(source: Argument | float, known: _Known) -> Provenance | int | None:
    """Return what is known of an operand. A tensor without axes that no op made is a number, as in `ids[mask] = -1`."""
    if not isinstance(source, Argument):
        return source if isinstance(source, int) else None
    is_number = storage_of(source.tensor) not in known and not source.tensor.dim() and source.version is not None
    return int(source.tensor) if is_number else known.get(storage_of(source.tensor))


def _picks_rows(condition: Argument) -> bool:
    """Tell whether a condition is the same for all slots of a token, by its shape or strides."""
    flags = condition.tensor
    return not flags.dim() or flags.shape[-1] == 1 or flags.stride(-1) == 0
