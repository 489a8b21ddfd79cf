"""This module proposes regions (traced expert loops) from dataflow alone. They are guesses, which `verify` tests."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.fake import storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.decline import Decline, NoExperts
from moe_compiler.lowering.detect import arrangements, choices
from moe_compiler.lowering.detect.choices import Choice, is_choice
from moe_compiler.lowering.detect.cuts import Cuts, Tokens
from moe_compiler.lowering.detect.cuts import Extent as Extent
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.families import (
    attention_in_experts,
    expert_projections,
    in_first_call,
    why_no_projections,
)
from moe_compiler.lowering.detect.provenance import Provenance as Provenance
from moe_compiler.lowering.detect.region import Region, makes_zeros, tensor
from moe_compiler.lowering.ir.arrangement import Arrangement
from moe_compiler.lowering.ir.block import MAX_EXPERTS, MAX_TOP_K
from moe_compiler.lowering.ir.selection import Form

MAX_OF_A_FORM = 3  # how many tensors are tried as each of the rarer forms


@dataclass
class Candidate:
    """A candidate is a proposed region (traced expert loop) that has not been verified yet."""

    region: Region
    experts: int
    ids: Provenance
    projections: int  # the experts' matmuls, as a bit set
    extent: Extent


@dataclass
class Proposals:
    """Proposals hold the candidate regions that were found in one trace, and why other guesses failed."""

    candidates: list[Candidate]  # the likeliest first
    failures: list[Decline]  # why other regions did not close
    rarer: Callable[[], list[Candidate]] = list  # seeks more candidates on demand: with masks, or not routed by ids


def propose(
    module: nn.Module,
    trace: Trace,
    counts: tuple[int, ...],
    extent: Extent = Extent.EXPERTS,
    is_replaced: bool = True,
    seeks_rarer: bool = True,
) -> Proposals:
    """Return guesses at which nodes of a module's trace form its loop over experts, the likeliest first.

    `counts` are the sizes of the token axes. With `is_replaced`, the nodes that steer Python control flow count as part
    of the loop. Raises `NoExperts` if nothing in the trace looks like routing to experts.
    """
    proposer = _Proposer(module, trace, counts, extent, is_replaced)
    refusals = proposer.leave_out_attention()
    if not proposer.projections:
        return Proposals([], refusals)
    usual = list(choices.ids_for_tokens(trace, proposer.flow, proposer.tokens, Arrangement()))
    candidates, failures = proposer.candidates(usual)
    failures = refusals + failures
    proposals = Proposals(candidates, failures)
    if seeks_rarer and extent is Extent.EXPERTS:
        proposals.rarer = functools.cache(lambda: proposer.rarer(usual))
    if not candidates:
        proposals = Proposals(proposals.rarer(), failures)
    if not proposals.candidates and not failures:
        first = next(iter(proposer.projections))
        raise NoExperts(
            "how it chooses among its experts, or hands them tokens, is not understood", facts(first).source
        )
    return proposals


def propose_grouped_rows(module: nn.Module, trace: Trace, is_replaced: bool) -> list[Candidate]:
    """Return guesses at an expert loop over rows that are sorted by expert, with a vector of counts or offsets."""
    with suppress(NoExperts):
        proposer = _Proposer(module, trace, (1,), Extent.EXPERTS, is_replaced)
        options = choices.groupings(proposer.flow, set(proposer.projections.values()))
        groups = (proposer.candidates([choice], tokens=Tokens(rows))[0] for choice, rows in options)
        return [each for group in itertools.islice(filter(None, groups), MAX_OF_A_FORM) for each in group[:2]]
    return []


def propose_first_loop(module: nn.Module, trace: Trace, counts: tuple[int, ...]) -> list[Candidate]:
    """Return guesses at the expert loop in the first of several calls of one function, such as one for each layer."""
    proposer = _Proposer(module, trace, counts, Extent.EXPERTS, is_replaced=False)
    if not (first := in_first_call(list(proposer.projections))):
        return []
    proposer.projections = {node: proposer.projections[node] for node in first}
    return proposer.candidates(choices.ids_for_tokens(trace, proposer.flow, proposer.tokens, Arrangement()))[0]


class _Proposer:
    """A proposer turns guesses at a trace's expert ids into ranked candidate regions."""

    def __init__(
        self, module: nn.Module, trace: Trace, counts: tuple[int, ...], extent: Extent, is_replaced: bool
    ) -> None:
        self.trace, self.extent, self.is_replaced = trace, extent, is_replaced
        self.flow, self.batch, self.tokens = Dataflow(trace), counts[0], torch.Size(counts).numel()
        self.projections = expert_projections(module, self.flow)
        if not self.projections:
            raise why_no_projections(self.flow)

    def leave_out_attention(self) -> list[Decline]:
        """Pass over the experts that apply attention, since no loop over those can fuse. List that reason, if any."""
        attention = attention_in_experts(self.flow, self.projections)
        for node in [node for node in self.projections if not attention.keys().isdisjoint(facts(node).call.chain)]:
            del self.projections[node]
        reason = "its experts apply attention, and a fused expert takes each token on its own"
        return [Decline(reason, facts(node).source) for node in attention.values()][-1:]

    def rarer(self, usual: list[Choice]) -> list[Candidate]:
        """Return guesses at the expert loop for less common ways to route, such as masks, tables and token lists."""
        counts = set(self.projections.values())
        others = list(choices.other_choices(self.trace, self.flow, self.tokens, counts))
        # Gates that no test or limit reads, and that no mask makes zero, are a soft mixture: every expert runs anyway.
        others = [each for each in others if each.form is not Form.GATES or self._is_tested(each.nodes[0])]
        found = self.candidates(choices.repeated_choices(usual))[0][:MAX_OF_A_FORM]
        found += self.candidates(usual, with_masks=True)[0][:MAX_OF_A_FORM]
        found += self.candidates(usual, with_others=True)[0][:2]
        single = _one_view_of_each(each for each in reversed(usual) if each.width == 1)
        found += self.candidates(single, around_moves=True)[0][:MAX_OF_A_FORM]
        found += self._shared(Tokens(self.tokens), Form.SEQUENCES)
        for form in (Form.LISTS, Form.TABLE, Form.LAST, Form.GATES):
            distinct = _one_view_of_each(each for each in others if each.form is form)
            groups = (self.candidates([each])[0] or self.candidates([each], True)[0] for each in distinct)
            found += [each for group in itertools.islice(filter(None, groups), MAX_OF_A_FORM) for each in group[:2]]
        return found + self._shared(Tokens(self.tokens), Form.BATCH) + self._rearranged()

    def _shared(self, tokens: Tokens, form: Form) -> list[Candidate]:
        """Return guesses at an expert loop in which a sequence's tokens, or all tokens, share their experts."""
        options = choices.shared_choices(
            self.trace, self.flow, tokens.number, self.batch, max(self.projections.values())
        )
        distinct = _one_view_of_each(each for each in options if each.form is form)
        likeliest = sorted(distinct, key=lambda each: not each.provenance.distinct)
        groups = (_weighted_first(self._with_any_inputs(each, tokens)) for each in likeliest)
        return [each for group in itertools.islice(filter(None, groups), MAX_OF_A_FORM) for each in group[:2]]

    def _with_any_inputs(self, choice: Choice, tokens: Tokens) -> list[Candidate]:
        """Return the expert loops for one guess at the ids; or if there are none, those with a mask or more inputs."""
        return (
            self.candidates([choice], tokens=tokens)[0]
            or (self.candidates([choice], with_masks=True, tokens=tokens)[0] if tokens.way is None else [])
            or self.candidates([choice], tokens=tokens, with_others=True)[0]
        )

    def _rearranged(self) -> list[Candidate]:
        """Return guesses at an expert loop whose input or result is not `[*token axes, features]`, such as images."""
        found: list[Candidate] = []
        for way, count in arrangements.of_inputs(self.flow, list(self.projections), self.batch):
            for routing in dict.fromkeys([Arrangement(way.order), Arrangement()] if count == self.tokens else ()):
                ids = reversed(list(choices.ids_for_tokens(self.trace, self.flow, count, routing)))
                found += self.candidates(_one_view_of_each(ids), tokens=Tokens(count, way, routing))[0][:2]
            found += self._shared(Tokens(count, way), Form.SEQUENCES) + self._shared(Tokens(count, way), Form.BATCH)
        return [each for each in found if each.region.is_rearranged or each.region.tokens != self.tokens]

    def _is_tested(self, gates: Node) -> bool:
        flow = self.flow
        flags = (node for node in flow.nodes if tensor_of(node) is not None and not is_float(node))
        return any(flow.feeds(gates, node) for node in flags) or bool(choices.sparse_softmax_behind(self.trace, gates))

    def candidates(
        self,
        options: Iterable[Choice],
        with_masks: bool = False,
        around_moves: bool = False,
        tokens: Tokens | None = None,
        with_others: bool = False,
    ) -> tuple[list[Candidate], list[Decline]]:
        """Return the expert loops that follow from guesses at the ids, the likeliest first, and why others failed."""
        flow = self.flow
        found, failures, fused, too_many = [], [], _inputs_of_fused_blocks(flow), None
        for choice in options:
            ids, top_k, provenance = choice.nodes[0], choice.width, choice.provenance
            if top_k > MAX_TOP_K:
                too_many = Decline(f"it chooses {top_k} experts for each token; at most {MAX_TOP_K} are supported")
                continue
            if storage_of(tensor(ids)) in fused or not (experts := self._experts_after(ids)):
                continue
            count = min(*(self.projections[node] for node in experts), provenance.choices or MAX_EXPERTS + 1)
            cuts = Cuts(
                self.trace, flow, tokens or Tokens(self.tokens), choice, experts, count, around_moves, self.batch
            )
            try:
                for rank, region in enumerate(cuts.regions(self.extent, self.is_replaced, with_masks, with_others)):
                    # Prefer the earliest ids if a top-k chose them, and the latest if arithmetic computed them.
                    place = (not provenance.distinct, facts(ids).index * (1 if provenance.distinct else -1))
                    ranks_values = any(map(is_choice, region.nodes))
                    order = (ranks_values, -len(experts), len(region.inlined), top_k, rank, place)
                    found.append((order, Candidate(region, count, provenance, flow.bits(experts), self.extent)))
            except Decline as decline:
                failures.append(decline)
        if too_many and not found:
            failures.append(too_many)
        distinct: dict[Hashable, Candidate] = {}  # a view of the same ids is the same guess
        for _, candidate in sorted(found, key=lambda entry: entry[0]):
            region, value = candidate.region, tensor(candidate.region.ids)
            distinct.setdefault(
                (storage_of(value), value.numel(), region.weights, region.layout, region.edges.mask, region.out),
                candidate,
            )
        return list(distinct.values()), failures

    def _experts_after(self, ids: Node) -> list[Node]:
        """Return the matmuls of the experts that a tensor of ids may route to."""
        flow = self.flow
        later = _first_two_layers(flow, [node for node in self.projections if not flow.feeds(node, ids)])
        if routed := [node for node in later if flow.feeds(ids, node)]:
            feeding = flow.ancestors(routed)
            return [node for node in later if flow.bits([node]) & feeding]
        # Every expert runs on every token. A smaller family beside them is shared experts.
        most = max((self.projections[node] for node in later), default=0)
        return [node for node in later if 2 * self.projections[node] > most]


def _weighted_first(candidates: list[Candidate]) -> list[Candidate]:
    """Move the first guess that has routing weights to the front, if the whole batch shares a choice.

    The result of a single chosen expert already looks like a loop's, before its routing weights multiply it. A guess
    that also adds it to zeros is better still, since the fused block then makes no zeros.
    """
    weighted = [each for each in candidates if each.region.weights and each.region.layout.form is Form.BATCH]
    weighted = ([each for each in weighted if any(map(makes_zeros, each.region.nodes))] or weighted)[:1]
    return weighted + [each for each in candidates if not any(each is first for first in weighted)]


def _one_view_of_each(latest_first: Iterable[Choice]) -> Iterable[Choice]:
    """Deduplicate guesses at the expert ids, keeping the earliest in the trace of those that share a storage."""
    return {storage_of(tensor(each.nodes[0])): each for each in latest_first}.values()


def _inputs_of_fused_blocks(flow: Dataflow) -> set[int]:
    """Return the storages that this package's own ops read. In an FX graph, some blocks may be fused already."""
    ops = (op for node in flow.nodes for op in facts(node).ops if getattr(op.target, "namespace", "") == "moe_compiler")
    return {storage_of(argument.tensor) for op in ops for argument in op.inputs}


def _first_two_layers(flow: Dataflow, projections: list[Node]) -> list[Node]:
    """Return the matmuls of the first two layers among `projections`. Deeper ones belong to later blocks."""
    everything, first = flow.bits(projections), flow.bits(flow.earliest(projections))
    return [node for node in projections if not flow.any_of(node, everything & ~first & ~flow.bits([node]))]
