"""This module finds the tensors in a trace that may say which experts run, and what is known of their values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from moe_compiler.lowering.capture.fake import Argument, Op, aten, leaves, storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.region import like_tokens, origin_of, tensor
from moe_compiler.lowering.ir.arrangement import Arrangement
from moe_compiler.lowering.ir.grouping import groupings_of
from moe_compiler.lowering.ir.selection import Form

# The ops that rank values, each with the position of its `dim` argument.
_CHOOSERS = {aten.topk: 2, aten.sort: 1, aten.argmax: 1, aten.argmin: 1, aten.max: 1, aten.min: 1}
_MOVES = (aten.index, aten.index_select, aten.gather, aten.clone, aten._to_copy, aten.repeat, aten.cat, aten.stack)


@dataclass(frozen=True)
class Provenance:
    """A provenance states what is guaranteed about expert ids by the op that made them, such as a top-k.

    The verifier's probe routings try whatever is not guaranteed, such as repeated ids or ids out of range.
    """

    choices: int | None = None  # the ids are in range(choices)
    distinct: bool = False  # no token chooses an expert twice
    is_masked: bool = False  # some ids were overwritten, for example to send padding tokens to no expert


@dataclass(frozen=True)
class Choice:
    """A choice is a guess at the traced tensor that says which experts run, with the form in which it says so."""

    nodes: tuple[Node, ...]  # several if each top-k slot has a tensor of its own
    form: Form
    width: int  # the number of slots for each token
    provenance: Provenance = field(default_factory=Provenance)
    axes: tuple[int, int] = (0, 0)  # as in `Layout`


def ids_for_tokens(trace: Trace, flow: Dataflow, tokens: int, way: Arrangement) -> Iterator[Choice]:
    """Yield each integer tensor that could be `[tokens, top_k]` expert ids, for tokens in the arrangement `way`.

    Such a tensor has a fixed shape with a row for each token, and depends on the inputs or on random numbers.
    """
    for node in flow.nodes:
        if (width := columns(node, tokens, way)) and _is_integer(node) and flow.follows_inputs(node):
            own = like_tokens(way, tensor(node))
            provenance = _provenance_along(trace, node, own.order[-1]) if own else _provenance(trace, node)
            yield Choice((node,), Form.SLOTS, width, provenance)


def shared_choices(trace: Trace, flow: Dataflow, tokens: int, batch: int, experts: int) -> Iterator[Choice]:
    """Yield the tensors that may hold ids for each sequence or for the whole batch, the latest first.

    No family has more than `experts` matrices.
    """
    for node in filter(_is_integer, reversed(flow.made_once)):
        value = tensor(node)
        is_by_sequence = 1 < batch < tokens and value.shape[:1] == (batch,) and not columns(node, tokens)
        if is_by_sequence and (width := columns(node, batch)):
            yield Choice((node,), Form.SEQUENCES, width, _provenance(trace, node))
        if 0 < value.numel() == max(value.shape, default=1) < experts:
            op, provenance = _maker(trace, node), _provenance_along(trace, node, -1)
            if node.op == "placeholder" or (op and op.inputs[0].tensor.numel() == provenance.choices):
                yield Choice((node,), Form.BATCH, value.numel(), provenance)


def groupings(flow: Dataflow, experts: set[int]) -> Iterator[tuple[Choice, int]]:
    """Yield each vector that may divide sorted rows among experts, with the number of those rows, the earliest first.

    `experts` are the possible numbers of experts.
    """
    sizes = {len(value) for node in flow.nodes if is_float(node) and (value := tensor(node)).dim() == 2}
    vectors = [node for node in flow.made_once if _is_integer(node) and tensor(node).dim() == 1]
    for node in (node for node in vectors if {len(tensor(node)), len(tensor(node)) - 1} & experts):
        value = tensor(node)
        for rows in dict.fromkeys([] if value.is_meta else [int(value.sum()), int(value[-1])]):
            for grouping in groupings_of(value, rows) if rows and rows in sizes else ():
                if (count := grouping.experts(value)) in experts:
                    yield Choice((node,), Form.GROUPED, 1, Provenance(count, True), (grouping, count)), rows


def routed_counts(trace: Trace, experts: set[int]) -> list[int]:
    """Return each number of tokens that some router in the trace appears to route.

    A router here is a top-k, a sort or an argmax along a last axis whose size is one of the counts in `experts`.
    """
    ops = [op for node in trace.graph.nodes for op in _choosers(facts(node).ops)]
    scores = [op.inputs[0].tensor for op in ops if _chosen_axis(op) == op.inputs[0].tensor.dim() - 1 > 0]
    return list(dict.fromkeys(each.shape[:-1].numel() for each in scores if each.shape[-1] in experts and each.numel()))


def repeated_choices(usual: list[Choice]) -> Iterator[Choice]:
    """Yield guesses at the ids of a router that takes one argmax for each slot, and never joins them in one tensor.

    Each guess groups the one-slot id tensors in `usual` that choose among the same number of experts.
    """
    firsts: dict[int, Choice] = {}
    for each in usual:
        if each.width == 1 and is_choice(origin_of(each.nodes[0])) and each.provenance.distinct:
            firsts.setdefault(storage_of(tensor(each.nodes[0])), each)
    for provenance in dict.fromkeys(each.provenance for each in firsts.values()):
        if len(nodes := [each.nodes[0] for each in firsts.values() if each.provenance == provenance]) > 1:
            yield Choice(tuple(nodes), Form.SLOTS, len(nodes), Provenance(provenance.choices))


def other_choices(trace: Trace, flow: Dataflow, tokens: int, counts: set[int]) -> Iterator[Choice]:
    """Yield the tensors that may choose experts in another form than `[tokens, top_k]` ids, the latest first.

    The forms are tables of flags or gates, and lists of tokens for each expert. `counts` are
    the possible numbers of experts: the sizes of the families of alike weight matrices.
    """
    for node in reversed(flow.made_once):
        value, width = tensor(node), columns(node, tokens)
        if width and 2 * width > max(counts) and width in counts and value.dim() > 1:
            provenance, is_gates = Provenance(width, distinct=True), node in flow.from_floats
            yield Choice((node,), Form.GATES if is_gates else Form.TABLE, width, provenance)
            if is_gates and holds_floating_flags(node):
                yield Choice((node,), Form.TABLE, width, provenance)
            if not is_gates:
                yield Choice((node,), Form.LAST, 1, provenance)
        if not _is_integer(node):
            continue
        for axes in _axes_of_lists(trace, node, tokens):
            if (width := value.shape[axes[1]]) in counts:
                yield Choice((node,), Form.LISTS, width, Provenance(width, distinct=True), axes)


def sparse_softmax_behind(trace: Trace, gates: Node) -> list[Node]:
    """Return the softmax that made a table of gates and the node of its logits, if some gates came out as zero.

    Otherwise return an empty list. A softmax passes no gradient through such a gate, so its expert can be left out.
    """
    maker, written = gates, {storage for node in trace.graph.nodes for storage in facts(node).writes}
    if tensor(gates).is_meta or not (tensor(gates) == 0).any():
        return []
    while (storage := storage_of(tensor(maker))) not in written:
        about = facts(maker := trace.creators[storage])
        packet = about.ops[-1].traits.packet if about.ops else None
        if packet is not aten._to_copy or len(about.ops) > 1:
            return [maker, *about.reads] if packet is aten._softmax else []
        maker = maker.all_input_nodes[0]
    return []


def holds_floating_flags(table: Node) -> bool:
    """Tell whether a floating tensor is an argument whose values the code only moves, and compares with zero or one."""
    if table.op != "placeholder":
        return False
    copies, is_scaled = {storage_of(tensor(table))}, False
    for op in (op for node in table.graph.nodes for op in facts(node).ops):
        given = [each for each in op.inputs if storage_of(each.tensor) in copies]
        if not given or _tests_flags(op, is_scaled):
            continue
        others = (each.tensor for each in op.inputs if each not in given)
        packet = getattr(op.target, "overloadpacket", None)
        is_masking = packet is aten.mul and len(op.inputs) == 2 and len(given) == 1
        if not (packet in _MOVES or is_masking) or any(each.is_floating_point() for each in others):
            return False
        if torch.promote_types(given[0].tensor.dtype, op.result.tensor.dtype) != op.result.tensor.dtype:
            return False  # a cast that rounds may make zeros
        copies.add(storage_of(op.result.tensor))
        is_scaled |= is_masking
    return True


def _tests_flags(op: Op, is_scaled: bool) -> bool:
    """Tell whether an op only compares values with zero, or with one unless they may have been scaled by integers."""
    packet = getattr(op.target, "overloadpacket", None)
    if packet in (aten._to_copy, aten.any, aten.all, aten.logical_and, aten.logical_not):
        return op.result.tensor.dtype == torch.bool
    constants = (0, 1) if packet is aten.eq and not is_scaled else (0,) if packet in (aten.eq, aten.ne, aten.gt) else ()
    return packet is aten.nonzero or (bool(constants) and op.args[1] in constants)


def _axes_of_lists(trace: Trace, node: Node, tokens: int) -> Iterator[tuple[int, int]]:
    """Yield each (token axis, expert axis) by which a tensor may be read as a list of tokens for each expert.

    Only the indices of a top-k over tokens, or the start of a sort of tokens, qualify.
    """
    op, value = _maker(trace, node), tensor(node)
    if op is None or not _choosers([op]) or not isinstance(op.result, tuple) or (axis := _chosen_axis(op)) is None:
        return
    source, indices = op.inputs[0].tensor, op.result[1].tensor
    is_indices = source.is_floating_point() or storage_of(value) == storage_of(indices)
    # With the strides and the dtype of the op's own indices, no list holds a token twice.
    if is_indices and value.stride() == indices.stride() and value.dtype == indices.dtype:
        others = [other for other in range(value.dim()) if other != axis]
        if all(value.shape[other] == source.shape[other] for other in others):
            yield from ((axis, other) for other in others if source.numel() == source.shape[other] * tokens)


def is_choice(node: Node) -> bool:
    """Tell whether a node takes a top-k, a sort or an argmax of floating values."""
    return any(op.inputs[0].tensor.is_floating_point() for op in _choosers(facts(node).ops))


def finds_a_flag(flow: Dataflow, node: Node) -> bool:
    """Tell whether a node takes the argmax of floating values that were made from integers, such as cast flags.

    That finds a position, as an argmax of the integers would, and chooses nothing.
    """
    ranks = any(op.target.overloadpacket in (aten.topk, aten.sort) for op in _choosers(facts(node).ops))
    return not ranks and not flow.from_floats.intersection(facts(node).reads)


def chooses_for_each_token(node: Node, tokens: int) -> bool:
    """Tell whether a node ranks each token's own scores, as a router does.

    A capacity limit, in contrast, ranks the values of different tokens.
    """
    sources = [(op.inputs[0].tensor, _chosen_axis(op)) for op in _choosers(facts(node).ops)]
    return any(each.shape[:-1].numel() == tokens and axis == each.dim() - 1 for each, axis in sources)


def columns(node: Node, tokens: int, way: Arrangement | None = None) -> int | None:
    """Return how many values a node's tensor has for each token, or None if it has no row for each token.

    That is `n` for `[tokens, n]` or `[*token axes, n]`, and 1 for `[*token axes]`. An argument of the traced function
    may also be flattened, as `[tokens * n]` or `[tokens * n, 1]`. If the tokens come in the arrangement `way`, a
    tensor of their rank has its axes in their order.
    """
    value = tensor_of(node)
    if value is None or not value.dim():
        return None
    value = like_tokens(way, value).of(value) if way else value
    if node.op == "placeholder" and value.numel() == value.shape[0] and not value.numel() % tokens:
        return value.numel() // tokens
    return 1 if value.numel() == tokens else value.shape[-1] if value.shape[:-1].numel() == tokens else None


def _is_integer(node: Node) -> bool:
    return not tensor(node).is_floating_point() and tensor(node).dtype != torch.bool


def _choosers(ops: list[Op]) -> list[Op]:
    return [op for op in ops if getattr(op.target, "overloadpacket", None) in _CHOOSERS and len(op.inputs) == 1]


def _chosen_axis(op: Op) -> int | None:
    place, rank = _CHOOSERS[op.target.overloadpacket], op.inputs[0].tensor.dim()
    dim = op.args[place] if len(op.args) > place else op.kwargs.get("dim", -1)
    return dim % rank if isinstance(dim, int) and rank else None


def _maker(trace: Trace, ids: Node) -> Op | None:
    """Return the op that made an integer tensor, looking through copies and casts.

    Return None if the tensor is also written in place, or if no op in the trace made it.
    """
    storage = storage_of(tensor(ids))
    if any(storage in facts(node).writes for node in trace.graph.nodes):
        return None
    for op in reversed([op for node in trace.graph.nodes for op in facts(node).ops]):
        if storage in (storage_of(result.tensor) for result in leaves(op.result, Argument)) and op.inputs:
            if getattr(op.target, "overloadpacket", None) not in (aten._to_copy, aten.clone):
                return op
            storage = storage_of(op.inputs[0].tensor)
    return None


def _provenance(trace: Trace, ids: Node) -> Provenance:
    if (op := _maker(trace, ids)) is None:
        return Provenance(is_masked=any(storage_of(tensor(ids)) in facts(node).writes for node in trace.graph.nodes))
    if getattr(op.target, "overloadpacket", None) in (aten.where, aten.masked_fill, aten.index_put):
        return Provenance(is_masked=True)
    return made_by(op)


def _provenance_along(trace: Trace, ids: Node, axis: int) -> Provenance:
    """Return what is guaranteed about ids whose slots lie along `axis`, if a top-k or an argmax made them."""
    op, value = _maker(trace, ids), tensor(ids)
    if op is None or not _choosers([op]) or (chosen := _chosen_axis(op)) is None:
        return Provenance()
    source, indices = op.inputs[0].tensor, leaves(op.result, Argument)[-1].tensor
    if not source.is_floating_point() or (not indices.dim() and source.numel() > source.shape[chosen]):
        return Provenance()
    if not value.dim() or value.shape[axis] == 1:
        return Provenance(source.shape[chosen], distinct=True)
    is_view = storage_of(value) == storage_of(indices) and indices.dim() == source.dim()
    is_along = is_view and value.stride(axis) == indices.stride(chosen) and value.shape[axis] <= indices.shape[chosen]
    return Provenance(source.shape[chosen], distinct=is_along and not value.storage_offset())


def made_by(op: Op) -> Provenance:
    """Return what an op guarantees about the ids that it makes: nothing, unless it ranks or takes a remainder."""
    if getattr(op.target, "overloadpacket", None) is aten.remainder and isinstance(op.args[1], int) and op.args[1] > 0:
        return Provenance(op.args[1])
    source = op.inputs[0].tensor
    if _choosers([op]) and source.dim() > 1 and _chosen_axis(op) == source.dim() - 1:
        return Provenance(source.shape[-1], distinct=True)
    return Provenance()
