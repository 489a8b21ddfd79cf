"""Find the statements that hold a block's expert loop (the loop site), so that they alone are replaced.

One trace of the whole forward shows where the experts' work is done. That is only a guess: the statements are then
analysed as a function of their own, and nothing is assumed of the code around them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from moe_compiler.lowering import budget
from moe_compiler.lowering.capture import capture_past_checks, isolated
from moe_compiler.lowering.capture.forwards import traced_forward
from moe_compiler.lowering.capture.trace import Trace, facts
from moe_compiler.lowering.decline import (
    CannotRun,
    ChecksValues,
    Decline,
    Impure,
    NoExperts,
    NotTwoLayers,
    OverBudget,
    Refuted,
    Undefined,
    Unexamined,
    WrongGuess,
    declining,
)
from moe_compiler.lowering.detect.capacity_buffers import propose_capacity_buffers
from moe_compiler.lowering.detect.choices import columns, is_choice, routed_counts
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.families import expert_projections, matrix_shape, why_no_projections
from moe_compiler.lowering.detect.propose import Candidate, Extent, Proposals, propose, propose_first_loop
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.marks import original_forward
from moe_compiler.lowering.outline.hidden_writes import why_inputs_cannot_be_saved
from moe_compiler.lowering.outline.lasting import LastingPlans
from moe_compiler.lowering.outline.sites import Site as Site
from moe_compiler.lowering.outline.sites import SiteSearch, holds, whole_forward
from moe_compiler.lowering.paths import Item, Path, is_in_block, resolve
from moe_compiler.lowering.plan.block import Plan, distinctive
from moe_compiler.lowering.size_expressions import Axes

MAX_GUESSES = 2  # how many of the likeliest regions in the whole forward's trace are tried


@dataclass(frozen=True)
class Located:
    """A block's loop site, with the plan that can replace it."""

    site: Site
    plan: Plan
    depends_on_modes: bool  # the block asks whether it is training, or whether gradients are on


def locate(
    module: nn.Module, example: Example, plan_for: Callable[[Site], Plan], extent: Extent, owns_weights: bool
) -> Located:
    """Find the statements that hold a block's expert loop, and return them with the fused code that can replace them.

    Spans are tried from the shortest to the whole forward, until `plan_for` fuses one. If none fuses, raise the most
    informative `Decline`. With `owns_weights`, the span also holds all other code that touches the experts' weights,
    since they will be removed.
    """
    try:
        return _located(module, example, plan_for, extent, owns_weights)
    except Decline as decline:
        if not isinstance(decline, OverBudget) and (other := example.with_fixed_vectors()):
            with suppress(Decline):
                return _located(module, other, plan_for, extent, owns_weights)
        raise


def _located(
    module: nn.Module, example: Example, plan_for: Callable[[Site], Plan], extent: Extent, owns_weights: bool
) -> Located:
    with declining(Unexamined):
        whole = whole_forward(module, example)
    if traced_forward(type(module)) is not original_forward(type(module)):  # a library's wrapper around just the loop
        return Located(whole, plan_for(whole), False)
    with budget.one_block(), isolated(example), torch.no_grad():
        with declining(Unexamined):
            sample, trace, failure = _sampled(module, example)
        example = replace(example, has_lists_by_sequence=sample.has_lists_by_sequence)
        reads = {read.path for read in trace.seen.reads}
        depends_on_modes = trace.seen.asks(torch.is_grad_enabled) or any(_asks_for_mode(module, path) for path in reads)
        untrainable = why_inputs_cannot_be_saved(module, trace)
        lasting = LastingPlans(module, trace, lambda site: plan_for(replace(site, untrainable=untrainable)))
        try:
            locator = _Locator(module, lasting.plan_for, extent, owns_weights)
            site, plan = locator.find(example, sample, trace, failure, whole)
        except OverBudget:
            raise
        except Decline as decline:
            if not lasting.passed_over:
                decline.may_depend_on_mode = any(path[-1] in ("training", Item("base_layer")) for path in reads)
                raise
            site, plan = lasting.passed_over[0]
    return Located(replace(site, untrainable=untrainable), plan, depends_on_modes)


@dataclass(frozen=True)
class _Locator:
    """Tries each guess at which rows a block's loop routes, the most common first. The fields are as for `locate`."""

    module: nn.Module
    plan_for: Callable[[Site], Plan]
    extent: Extent
    owns_weights: bool

    def find(
        self, example: Example, sample: Example, trace: Trace, failure: Decline | None, whole: Site
    ) -> tuple[Site, Plan]:
        """Return a loop site and its plan. `trace` is of the call `sample`, and `failure` says why none was resized."""
        try:
            if failure:
                raise failure
            return self._among_tokens(example, sample, trace, whole)
        except Decline as decline:
            if isinstance(decline, OverBudget) or self.extent is not Extent.EXPERTS:
                raise
            failure = decline
        with suppress(Decline), declining(Unexamined):
            if not self.owns_weights:  # the later calls' weights would be left behind
                first = propose_first_loop(self.module, trace, sample.counts)[:1]
                return self._first([SiteSearch(self.module, example, each, False) for each in first], [], [failure])
        failures = [failure]  # the last is the one to report
        rearranged: list[tuple[Example, Candidate]] = []
        with suppress(Decline), declining(Unexamined):
            for call, candidate in _with_own_tokens(self.module, example, sample, trace):
                if candidate.region.is_rearranged:
                    rearranged.append((call, candidate))
                elif found := self._among_own_tokens(call, candidate, failures):
                    return found
        for call in _with_other_token_axes(self.module, example, trace) if isinstance(failure, Unexamined) else ():
            try:
                with declining(Unexamined):
                    other = capture_past_checks(self.module, resized := distinctive(self.module, call))
                return self._among_tokens(call, resized, other, whole_forward(self.module, call))
            except OverBudget:
                raise
            except Decline as decline:
                if not isinstance(decline, Unexamined):
                    failures.append(decline)
                    break
        for call, candidate in rearranged:
            if found := self._among_own_tokens(call, candidate, failures):
                return found
        raise failures[-1]

    def _among_tokens(self, call: Example, sample: Example, trace: Trace, whole: Site) -> tuple[Site, Plan]:
        """Return the site and the plan of a loop that routes the tokens of `call`. `trace` is of its resized copy."""
        with declining(Unexamined):
            proposals = _proposals(self.module, sample, trace, self.extent)
        searches = (SiteSearch(self.module, call, candidate, self.owns_weights) for candidate in _guesses(proposals))
        return self._first(searches, [whole] if proposals.candidates else [], proposals.failures)

    def _among_own_tokens(
        self, call: Example, candidate: Candidate, failures: list[Decline]
    ) -> tuple[Site, Plan] | None:
        """Return the site and the plan of a loop that routes other rows than the block's tokens, or None.

        If no loop has been understood so far, the reason for a None joins `failures`. That for capacity buffers does
        not, since any loop over the parts of a tensor looks like one over those.
        """
        try:
            with declining(Decline):
                search = SiteSearch(self.module, call, candidate, self.owns_weights, has_own_tokens=True)
            return self._first([search], [], failures[-1:])
        except Decline as decline:
            is_news = isinstance(failures[-1], Unexamined) and not isinstance(decline, Unexamined)
            if is_news and candidate.region.layout.form is not Form.CAPACITY_BUFFERS:
                failures.append(decline)
        return None

    def _first(self, searches: Iterable[SiteSearch], last: list[Site], failures: list[Decline]) -> tuple[Site, Plan]:
        return _first_with_plan(searches, last, self.plan_for, failures)


def _with_other_token_axes(module: nn.Module, example: Example, trace: Trace) -> Iterator[Example]:
    """Yield the example call with other axes of its tokens' argument as the token axes than all but the last.

    The features may be on another axis, sequences may lie along the second, and their length may be fixed.
    """
    flow, shape = Dataflow(trace), example.values[example.main].shape
    has_ids = any(map(is_choice, flow.nodes)) or any(not each.is_floating_point() for each in example.tensors)
    if len(shape) < 3 or not has_ids or not expert_projections(module, flow):
        return
    sizes = {size for each in module.parameters() if each.dim() > 1 for size in matrix_shape(each)[-2:]}
    rank, options = len(shape), list[Axes]()
    if rank == 3 and shape[2] in sizes:
        options.append((1, 0))
    if shape[1] in sizes:  # a block may take only one image at a time
        options += [(0, *range(2, rank)), *([tuple(range(2, rank))] if shape[0] == 1 else [])]
    yield from map(example.with_token_axes, [*options, (0,), *([(1,)] if rank == 3 else [])])


def _asks_for_mode(module: nn.Module, path: Path) -> bool:
    """Tell whether a read asks if the block or a part of it is training, other than for a dropout that drops nothing.

    Training may then need other statements than eval mode does, such as some that include the router's top-k.
    """
    if path[-1] != "training" or not is_in_block(path):
        return False
    with suppress(AttributeError, LookupError):  # the trace may have made the owner
        owner = resolve(module, path[:-1])
        return not (type(owner) is nn.Dropout and owner.p == 0)
    return True


def _with_own_tokens(
    module: nn.Module, example: Example, sample: Example, trace: Trace
) -> Iterator[tuple[Example, Candidate]]:
    """Yield (example call, candidate subgraph) for an expert loop whose input is not one row for each block token.

    Its input may be a masked subset of the tokens, more rows than tokens, per-expert capacity buffers, or
    rows that are sorted by expert.
    """
    if not (families := set(expert_projections(module, Dataflow(trace)).values())):
        return
    for rows in [count for count in routed_counts(trace, families) if count != sample.tokens][:MAX_GUESSES]:
        for node in trace.graph.nodes:  # a mask may have picked the rows
            facts(node).ragged &= not columns(node, rows)
        with suppress(NoExperts):
            yield from ((sample, each) for each in _guesses(propose(module, trace, (rows,), is_replaced=False)))
    # Capacity buffers are the last resort, since they leave the dispatch and the combine to the block's own code. The
    # original example is tried too: resizing it may have mistaken the experts' axis for a token axis.
    for call in dict.fromkeys([sample, example]):
        with suppress(NoExperts):
            proposals = propose_capacity_buffers(
                module, trace if call is sample else capture_past_checks(module, call), is_replaced=False
            )
            yield from ((call, each) for each in proposals.candidates)


def _first_with_plan(
    searches: Iterable[SiteSearch], last: list[Site], plan_for: Callable[[Site], Plan], other_failures: list[Decline]
) -> tuple[Site, Plan]:
    """Return the first span of statements that `plan_for` can fuse, with the fused code that it made for the span.

    The spans from `searches` are tried, and then those in `last`. If none fuses, raise the most informative `Decline`.
    """
    failures, tried = list[Decline](), set[Any]()

    def sites() -> Iterator[Site]:
        for search in searches:
            yield from search.sites(lambda: bool(failures) and isinstance(failures[-1], Impure))
        yield from last

    with declining(Decline):
        for site in (site for site in sites() if site.key not in tried):
            tried.add(site.key)
            try:
                return site, plan_for(site)
            except OverBudget:
                raise
            except Decline as decline:
                failures.append(decline)
                if isinstance(decline, Refuted):
                    break
    failures += other_failures
    # A check that fails on made-up values says nothing about the block.
    failures = [each for each in failures if not (isinstance(each, CannotRun) and each.failed_check)] or failures
    failures.sort(key=lambda each: isinstance(each, (ChecksValues, WrongGuess)))
    refuted: list[Decline] = [each for each in failures if isinstance(each, Refuted)]
    refuted += [each for each in failures if isinstance(each, (Undefined, NotTwoLayers))]
    raise [*refuted, *(each for each in failures if not isinstance(each, Unexamined)), failures[-1]][0]


def _proposals(module: nn.Module, sample: Example, trace: Trace, extent: Extent) -> Proposals:
    """Return the subgraphs that may be the expert loop in a trace of a block's whole forward.

    Expert ids that are assigned item by item have no node of their own. If such code gives no candidate, it is traced
    again with a node for each assignment.
    """
    assigned = (node.all_input_nodes[0] for node in trace.graph.nodes if node.target is operator.setitem)
    if any(not is_float(node) for node in assigned):
        with suppress(NoExperts):
            if (proposals := propose(module, trace, sample.counts, extent, is_replaced=False)).candidates:
                return proposals
        trace = capture_past_checks(module, sample, names_writes=True)
    return propose(module, trace, sample.counts, extent, is_replaced=False)


def _guesses(proposals: Proposals) -> Iterator[Candidate]:
    """Yield the subgraphs likeliest to be the expert loop, then the first for each other way to express the routing."""
    yield from proposals.candidates[:MAX_GUESSES]
    firsts: dict[Any, Candidate] = {}
    for candidate in [*proposals.candidates, *proposals.rarer()]:
        edges = candidate.region.edges
        firsts.setdefault(
            (candidate.region.layout.form, bool(edges.mask), len(edges.ids), bool(edges.others)), candidate
        )
    yield from list(firsts.values())[1:]


def _sampled(module: nn.Module, example: Example) -> tuple[Example, Trace, Decline | None]:
    """Trace a module at a token count that no other size is likely to equal, and return (resized call, trace, None).

    If that fails, lists with an item for each sequence are resized too. If the module still fails only at that size,
    return the original call, its trace and the `Decline` that says why.
    """
    sample = distinctive(module, example)
    try:
        return sample, capture_past_checks(module, sample), None
    except CannotRun as decline:
        failure = decline
    if any(map(example.is_as_long_as_the_batch, example.values)):
        with suppress(CannotRun):
            sample = distinctive(module, replace(example, has_lists_by_sequence=True))
            return sample, capture_past_checks(module, sample), None
    trace = capture_past_checks(module, example)
    return example, trace, _why_not_resized(module, example, trace, failure)


def _why_not_resized(module: nn.Module, example: Example, trace: Trace, failure: CannotRun) -> NoExperts:
    """Return the `Decline` for a module that runs on an example call, but not once that is resized.

    The error is blamed on the module only if the resizing may have made a call that it is meant to take.
    """
    if not (projections := expert_projections(module, flow := Dataflow(trace))):
        return why_no_projections(flow)
    width = example.values[example.main].shape[-1]
    if not any(width in matrix_shape(each) for each in module.parameters() if each.dim() > 1):
        reason = f"the last axis of its input, of size {width}, does not hold the features that its matmuls take"
        return NoExperts(reason, facts(next(iter(projections))).source)
    return NoExperts(
        f"the analysis cannot resize its inputs (at another number of tokens, {failure.reason})", failure.source
    )


def runs_experts_elsewhere(module: nn.Module, example: Example, sites: Sequence[Site], only: bool = False) -> bool:
    """Tell whether tracing the example call shows an expert matmul outside all the given spans of statements (sites).

    With `only`, it must show none inside them. Return False if the call cannot be traced.
    """
    if any(site.statements is None and site.function is original_forward(type(module)) for site in sites):
        return False  # a trace may skip a library's wrapper, and then would not show that this site holds everything
    with suppress(Decline), budget.one_block(), declining(Unexamined), isolated(example), torch.no_grad():
        trace = capture_past_checks(module, example)
        nodes = expert_projections(module, Dataflow(trace))
        are_inside = [any(holds(site, frame) for site in sites for frame in facts(n).place.site) for n in nodes]
        return not all(are_inside) and not (only and any(are_inside))
    return False
