"""Works out what the op that made a tensor of expert ids guarantees about them. The verifier relies on that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from moe_compiler.lowering.capture.fake import Argument, Op, aten, leaves, storage_of
from moe_compiler.lowering.capture.trace import Trace, facts
from moe_compiler.lowering.detect.region import Region, tensor

# The ops that rank values, each with the position of its `dim` argument.
_CHOOSERS = {aten.topk: 2, aten.sort: 1, aten.argmax: 1, aten.argmin: 1, aten.max: 1, aten.min: 1}


@dataclass(frozen=True)
class Provenance:
    """A provenance states what is guaranteed about expert ids by the op that made them, such as a top-k.

    The verifier's probe routings try whatever is not guaranteed, such as repeated ids or ids out of range.
    """

    choices: int | None = None  # the ids are in range(choices)
    distinct: bool = False  # no token chooses an expert twice
    is_masked: bool = False  # some ids were overwritten or shifted, for example to send padding tokens to no expert


def choosers(ops: list[Op]) -> list[Op]:
    """Return the ops that rank the values of one tensor, such as a top-k, a sort or an argmax."""
    return [op for op in ops if op.traits.packet in _CHOOSERS and len(op.inputs) == 1]


def chosen_axis(op: Op) -> int | None:
    """Return the axis along which an op ranks values, or None if that is not known."""
    place, rank = _CHOOSERS[op.traits.packet], op.inputs[0].tensor.dim()
    dim = op.args[place] if len(op.args) > place else op.kwargs.get("dim", -1)
    return dim % rank if isinstance(dim, int) and rank else None


def makers(trace: Trace, ids: Node) -> list[Op]:
    """Return the op that made an integer tensor's values, and then the copies and casts that lead to that tensor.

    The list is empty if any of their results is also written in place, or if no op in the trace made the values.
    """
    storage, found = storage_of(tensor(ids)), list[Op]()
    written = {each for node in trace.graph.nodes for each in facts(node).writes}
    for op in reversed([op for node in trace.graph.nodes for op in facts(node).ops]):
        if storage in written:
            break
        if storage in (storage_of(result.tensor) for result in leaves(op.result, Argument)) and op.inputs:
            found.insert(0, op)
            if op.traits.packet not in (aten._to_copy, aten.clone):
                return found
            storage = storage_of(op.inputs[0].tensor)
    return []


def provenance_of(trace: Trace, ids: Node, as_rows: Callable[[Tensor], Tensor], any_axis: bool = False) -> Provenance:
    """Return what is guaranteed about a tensor of ids. `as_rows` views one of its shape as `[choices, slots]`.

    The ids in a row are distinct only if they are different places of one ranking. Those of several heads are not.
    `any_axis` is as for `made_by`.
    """
    if not (ops := makers(trace, ids)):
        return Provenance(is_masked=any(storage_of(tensor(ids)) in facts(node).writes for node in trace.graph.nodes))
    maker, *copies = ops
    if maker.traits.packet in (aten.where, aten.masked_fill, aten.index_put):
        return Provenance(is_masked=True)
    made = leaves(maker.result, Argument)[-1].tensor
    holders, views = (
        [made, *(op.result.tensor for op in copies)],
        [*(op.inputs[0].tensor for op in copies), tensor(ids)],
    )
    given = made_by(maker, views[0], any_axis)
    is_exact = all(holder.dtype == view.dtype for holder, view in zip(holders, views, strict=True))
    if given.choices is None or not is_exact or not all(_can_hold(each.dtype, given.choices) for each in holders):
        return Provenance()
    if not given.distinct:
        return given

    # Number the places of each ranking in turn, and take those numbers through the same views and copies.
    places = made.numel() * given.choices // maker.inputs[0].tensor.numel()
    axis = (chosen_axis(maker) or 0) if places > 1 else -1
    numbers = torch.arange(made.numel()).view(made.movedim(axis, -1).shape).movedim(-1, axis)
    for holder, view in zip(holders, views, strict=True):
        stored = torch.empty_strided(holder.shape, holder.stride(), dtype=torch.int64).copy_(numbers)
        numbers = stored.as_strided(view.shape, view.stride(), view.storage_offset())
    rows = as_rows(numbers).sort(-1).values
    is_distinct = (rows // places == rows[:, :1] // places).all() and rows.diff().all()
    return Provenance(given.choices, bool(is_distinct))


def range_of(region: Region) -> int | None:
    """Return how many values the op that made a traced loop's ids can give at that trace's sizes, if that is known."""
    ops = makers(region.trace, region.ids)
    return made_by(ops[0], leaves(ops[0].result, Argument)[-1].tensor, any_axis=True).choices if ops else None


def made_by(op: Op, result: Tensor, any_axis: bool = False) -> Provenance:
    """Return what an op guarantees about one of its results: nothing, unless that has indices or remainders.

    Indices are distinct along the axis that the op ranks. That must be the last of several, as it is for a router's
    scores. With `any_axis`, it may be any.
    """
    source = op.inputs[0].tensor
    if op.traits.packet is aten.remainder and not source.is_floating_point():  # a float may round up to the divisor
        return Provenance(op.args[1]) if isinstance(op.args[1], int) and op.args[1] > 0 else Provenance()
    if not choosers([op]) or (axis := chosen_axis(op)) is None or not source.numel():
        return Provenance()
    if not (any_axis or 0 < axis == source.dim() - 1):
        return Provenance()
    *values, indices = (each.tensor for each in leaves(op.result, Argument))
    has_indices = bool(values) or op.traits.packet in (aten.argmax, aten.argmin)
    ranks_one_axis = indices.numel() * source.shape[axis] >= source.numel()  # an argmax without `dim` ranks all of them
    if has_indices and ranks_one_axis and storage_of(result) == storage_of(indices):
        return Provenance(source.shape[axis], distinct=True)
    return Provenance()


def _can_hold(dtype: torch.dtype, choices: int) -> bool:
    """Tell whether a cast to this dtype keeps all ids below `choices` as they are."""
    if dtype.is_floating_point:
        return choices <= 1 / torch.finfo(dtype).eps
    return dtype != torch.bool and choices - 1 <= torch.iinfo(dtype).max
