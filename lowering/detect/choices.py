"""This module finds the tensors in a trace that may say which experts run, and what is known of their values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from moe_compiler.lowering.capture.fake import Op, aten, storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.provenance import Provenance, choosers, chosen_axis, makers, provenance_of
from moe_compiler.lowering.detect.region import like_tokens, origin_of, tensor
from moe_compiler.lowering.ir.arrangement import Arrangement
from moe_compiler.lowering.ir.grouping import groupings_of
from moe_compiler.lowering.ir.selection import Form

_MOVES = (aten.index, aten.index_select, aten.gather, aten.clone, aten._to_copy, aten.repeat, aten.cat, aten.stack)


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

    def as_rows(ids: torch.Tensor) -> torch.Tensor:
        return like_tokens(way, ids).of(ids).reshape(tokens, -1)

    for node in flow.nodes:
        if (width := columns(node, tokens, way)) and _is_integer(node) and flow.follows_inputs(node):
            is_arranged = bool(like_tokens(way, tensor(node)))
            provenance = provenance_of(trace, node, as_rows, any_axis=is_arranged)
            yield Choice((node,), Form.SLOTS, width, provenance)


def shared_choices(trace: Trace, flow: Dataflow, tokens: int, batch: int, experts: int) -> Iterator[Choice]:
    """Yield the tensors that may hold ids for each sequence or for the whole batch, the latest first.

    No family has more than `experts` matrices.
    """
    for node in filter(_is_integer, reversed(flow.made_once)):
        value = tensor(node)
        is_by_sequence = 1 < batch < tokens and value.shape[:1] == (batch,) and not columns(node, tokens)
        if is_by_sequence and (width := columns(node, batch)):
            yield Choice((node,), Form.SEQUENCES, width, provenance_of(trace, node, lambda ids: ids.reshape(batch, -1)))
        if 0 < value.numel() == max(value.shape, default=1) < experts:
            provenance = provenance_of(trace, node, lambda ids: ids.reshape(1, -1), any_axis=True)
            scores = [op.inputs[0].tensor for op in choosers(makers(trace, node))]
            is_ranking = any(each.is_floating_point() and each.numel() == provenance.choices for each in scores)
            if node.op == "placeholder" or is_ranking:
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
    ops = [op for node in trace.graph.nodes for op in choosers(facts(node).ops)]
    scores = [op.inputs[0].tensor for op in ops if chosen_axis(op) == op.inputs[0].tensor.dim() - 1 > 0]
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
    op, value = next(iter(makers(trace, node)), None), tensor(node)
    if op is None or not choosers([op]) or not isinstance(op.result, tuple) or (axis := chosen_axis(op)) is None:
        return
    source, indices = op.inputs[0].tensor, op.result[1].tensor
    is_laid_out_alike = value.stride() == indices.stride() and value.dtype == indices.dtype
    if not is_laid_out_alike or value.dim() != source.dim() or not value.numel():
        return

    def as_lists(lists: torch.Tensor) -> torch.Tensor:
        return lists.movedim(axis, -1).reshape(-1, lists.shape[axis])

    if provenance_of(trace, node, as_lists, any_axis=True).distinct:  # no token is listed twice
        others = [other for other in range(value.dim()) if other != axis]
        if all(value.shape[other] == source.shape[other] for other in others):
            yield from ((axis, other) for other in others if source.numel() == source.shape[other] * tokens)


def is_choice(node: Node) -> bool:
    """Tell whether a node takes a top-k, a sort or an argmax of floating values."""
    return any(op.inputs[0].tensor.is_floating_point() for op in choosers(facts(node).ops))


def finds_a_flag(flow: Dataflow, node: Node) -> bool:
    """Tell whether a node takes the argmax of floating values that were made from integers, such as cast flags.

    That finds a position, as an argmax of the integers would, and chooses nothing.
    """
    ranks = any(op.target.overloadpacket in (aten.topk, aten.sort) for op in choosers(facts(node).ops))
    return not ranks and not flow.from_floats.intersection(facts(node).reads)


def chooses_for_each_token(node: Node, tokens: int) -> bool:
    """Tell whether a node ranks each token's own scores, as a router does.

    A capacity limit, in contrast, ranks the values of different tokens.
    """
    sources = [(op.inputs[0].tensor, chosen_axis(op)) for op in choosers(facts(node).ops)]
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
