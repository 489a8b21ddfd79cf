"""Traces a candidate expert loop under one probe routing at a time, and compares each trace with the fused block."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from moe_compiler.lowering.capture.idle import MIN_EXPERTS, IdleCalls
from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.decline import CannotRun, Decline, Impure, OverBudget, Raises, SourceLine, WrongGuess
from moe_compiler.lowering.detect.choices import holds_floating_flags, sparse_softmax_behind
from moe_compiler.lowering.detect.propose import Candidate, Extent
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.operands import FLOAT_DTYPES, dtype_name
from moe_compiler.lowering.ir.selection import Comparison, Form
from moe_compiler.lowering.lift import Reading, lift
from moe_compiler.lowering.lift.experts import Expert, Identity, with_shared_expert
from moe_compiler.lowering.paths import Path, dotted, resolve
from moe_compiler.lowering.replace.fusion import Drops, Fusion, Ops
from moe_compiler.lowering.replace.graph import replace
from moe_compiler.lowering.replace.strides import strides_of_result
from moe_compiler.lowering.size_expressions import Counts
from moe_compiler.lowering.verify import limits, probes
from moe_compiler.lowering.verify.drops import DropFinder, ProbeRun
from moe_compiler.lowering.verify.gradients import check_grad_mode
from moe_compiler.lowering.verify.identify import identify, ranges_of, spec_of
from moe_compiler.lowering.verify.probes import Probe, Routings


def _statements(region: Region) -> set[tuple[Hashable, bool]]:
    """Return the places in the code where a traced loop computes, each with whether gradients are switched off."""
    return {(about.place.site, about.no_grad) for about in map(facts, region.nodes) if about.ops}


def _first_other_branch(earlier: list[Region], region: Region) -> SourceLine | None:
    """Find the line of the first test whose outcome in a traced loop differs from that in the earlier traces.

    Only tests that run once in a trace count.
    """
    tests = [
        [n for n in each.nodes if facts(n).escapes and isinstance(facts(n).value, bool)] for each in (region, *earlier)
    ]
    repeated = {facts(node).place.site for each in tests for node in each if facts(node).place.visit}
    before = {facts(node).place: facts(node).value for each in tests[1:] for node in each}
    changed = (facts(n) for n in tests[0] if before.get(facts(n).place, facts(n).value) != facts(n).value)
    return next((about.source for about in changed if about.place.site not in repeated), None)


def _line_with_other_nodes(first: Graph, other: Graph) -> SourceLine | None:
    """Find the line whose number of nodes differs most between two fused graphs, or None if none's does."""
    ours, theirs = (Counter(node.meta.get("source") for node in graph.nodes) for graph in (first, other))
    return next((line for line, _ in ((ours - theirs) + (theirs - ours)).most_common() if line), None)


class Checker:
    """Holds what is inferred of a candidate, under one set of assumptions (`reading`) and with `count` ids.

    `begin` infers the fused block from a first probe. `probe` checks it against another, and may add a drop rule.
    """

    def __init__(self, module: nn.Module, example: Example, candidate: Candidate, reading: Reading, count: int) -> None:
        self.module, self.example, self.candidate, self.reading, self.count = module, example, candidate, reading, count
        region = candidate.region
        self.boundary, self.form = region.boundary, region.layout.form
        rows = region.choice_count
        self.top_k = len(region.edges.ids) * tensor(region.ids).numel() // rows if self.form.has_ids else 1
        self.routings = Routings(count, self.top_k, self.form)
        self.idle = IdleCalls()
        self.usual_probe: dict[str, Any] = {}  # the weights and the mask with which no pair is dropped
        self.least_tokens = 0  # a shorter probe is repeated up to this length
        self.probes: dict[ProbeRun, Probe] = {}  # of the traces that matched
        self.reached = _statements(region)
        # These tell `verify` which other assumptions are worth a try, if this attempt fails:
        self.lossy, self.offered, self.saw_zero_weights = frozenset[torch.dtype](), 0, False

    @property
    def regions(self) -> list[Region]:
        return [run.region for run in self.finder.runs]

    @property
    def usual_flag(self) -> int | None:
        """The value with which the loop's mask keeps a token, or None if it has no mask."""
        return self.usual_probe["flags"].value if self.boundary.edges.mask else None

    def begin(self, ops: Ops) -> ProbeRun:
        """Trace the loop with every expert in use, infer what each computes, and build the first fused graph.

        Later test routings are checked against that graph. Returns the first trace.
        """
        try:
            runs = self._with_every_expert()
        except CannotRun as failure:
            if type(failure) is not CannotRun:
                raise
            reason = f"with values that the analysis put in place of its routing, {failure.reason}"
            raise WrongGuess(reason, failure.source) from failure.__cause__
        region, lifted = (first := runs[0]).region, runs[0].lifted
        self.reading = dataclasses.replace(self.reading, adds_base=lifted.adds_base)
        later = list(region.trace.graph.nodes)[facts(region.out).index :]
        earlier = {facts(node).place.site for node in list(region.trace.graph.nodes)[: facts(region.out).index]}
        after = frozenset(facts(node).place.site for node in later) - earlier
        self.boundary = dataclasses.replace(self.boundary, after=after)
        with self.blaming(region):
            tests = lifted.weight_tests
            if self.form is Form.GATES and not (tests or lifted.rankings):
                given = self.candidate.region
                self.saw_zero_weights = bool(sparse_softmax_behind(given.trace, given.ids))
                if not (self.saw_zero_weights and self.reading.trusts_zeros):
                    raise Decline("every expert runs on every token")
                tests = [Comparison("ne", 0)]
            experts = identify([(run.region, run.lifted) for run in runs], self.count)
            spec, paths = spec_of(experts, region, lifted, self.stored, must_be_plain=not ops.rows)
            shared = self._shared_expert(first) if Extent.SHARED_EXPERT in self.candidate.extent else []
            for each in shared:
                if not isinstance(spec, BlockSpec) or not isinstance(experts[0], Expert):
                    raise Decline("its shared expert differs from the routed ones")
                spec, paths = with_shared_expert(spec, paths, experts[0], each, self.stored)
        axes = (first.sequences, region.tokens // first.sequences)
        edges = [
            name for name in ("ids", "x") if first.sequences > 1 and tensor(getattr(region, name)).shape[:2] == axes
        ]
        edges = [] if region.layout.tokens else edges
        self.finder = DropFinder(experts, shared)
        self.fusion = Fusion(
            ops,
            spec,
            paths,
            self.count,
            ranges_of([expert is not None and not isinstance(expert, Identity) for expert in experts]),
            ranges_of([isinstance(expert, Identity) for expert in experts]),
            self.candidate.ids.choices == self.count,
            lifted.adds_base,
            Drops(next(iter(tests), None), limits.usual_mask_test(region, self.usual_probe)),
            strides=strides_of_result(region),
            sequences_from=next(iter(edges), ""),
        )
        self.graph = replace(region, self.fusion, self.example)
        for run in runs:
            self._check(run)
        return first

    def _with_every_expert(self) -> list[ProbeRun]:
        """Return traces of the block under a forced routing that uses every expert.

        If (token, expert) pairs are dropped, try again with weights and a mask that drop none, and then with more
        tokens.
        """
        probe = self.routings.every_expert()
        for flag in (1, 0) if self.boundary.edges.mask else [None]:
            self.usual_probe |= {} if flag is None else {"flags": limits.Filling(flag)}
            runs = self.trace(probe)
            if any(not isinstance(expert, Identity) for each in runs[0].lifted.mixtures for expert, _ in each):
                break
        if tests := runs[0].lifted.weight_tests:
            self.usual_probe["weights"] = self.routings.drawing(limits.passing(tests), by_row=True)
            runs = self.trace(probe)
        found = identify([(run.region, run.lifted) for run in runs], self.count)
        if (any(found) and not all(found)) or self._is_starved(runs[0]):
            runs = self.trace(probe := self.routings.every_expert(rounds=4))
        self.first_ids = probe.ids
        return runs

    def _is_starved(self, run: ProbeRun) -> bool:
        """Tell whether a forced routing dropped too many (token, expert) pairs to show which weights each expert uses.

        That is so if it kept none, or if it dropped any and the block has no routing weights.
        """
        count = sum(len(run.lifted.mixtures[index]) for index in run.lifted.mixture_of.tolist())
        return not count or (not run.region.weights and count < int((run.lifted.ids < self.count).sum()))

    def stored(self, path: Path) -> torch.Tensor:
        return resolve(self.module, path)

    def _shared_expert(self, first: ProbeRun) -> list[Expert]:
        unweighted = [expert for expert, column in first.lifted.mixtures[0] if column is None]
        if not self.boundary.edges.weights or len(unweighted) != 1 or not isinstance(unweighted[0], Expert):
            raise Decline("it has no single shared expert")
        return [unweighted[0]]

    def trace(self, probe: Probe) -> list[ProbeRun]:
        """Return traces of the block under a forced routing, with the experts that each token's result sums."""
        probe = probe.repeated_to(self.least_tokens)
        parts = probe.fitted(self.candidate.region.tokens) if self.example.is_graph else [probe]
        parts = probe.one_by_one() if self.form is Form.BATCH else parts
        regions, reading = [self.run(part) for part in parts], self.reading
        return [
            ProbeRun(each, lift(each, reading, probe.excuses_undefined), counts, reading.trusts_zeros, probe.is_usual)
            for each, counts in regions
        ]

    def probe(self, probe: Probe, explains: bool = True) -> None:
        """Trace the loop under a forced routing, and raise `Decline`, naming that routing, if the fused block differs.

        With `explains`, missing (token, expert) pairs may lead to a new rule for dropping them, and not to a decline.
        """
        try:
            for run in self.trace(probe):
                self._check(run, explains)
                self.probes[run] = probe
        except Raises as error:  # no caller may excuse it, since the fused block would give a result
            raise Impure(f"with {probe.description}, {error.reason}", error.source) from None
        except Decline as decline:
            raise type(decline)(f"with {probe.description}, {decline.reason}", decline.source) from None

    def passes(self, probe: Probe, *excused: type[Decline]) -> bool:
        """Tell whether the fused block matches the loop under a test routing, or fails with an `excused` exception.

        No new rule for dropping tokens is inferred.
        """
        try:
            self.probe(probe, explains=False)
        except OverBudget:
            raise
        except Decline as decline:
            return isinstance(decline, excused)
        return True

    def adjust(self, **changes: Any) -> None:
        """Update `self.fusion`, the description of the fused block, with `changes`, and rebuild its FX graph."""
        self.fusion = dataclasses.replace(self.fusion, **changes)
        self.graph = replace(self.regions[0], self.fusion, self.example)

    def run(self, probe: Probe) -> tuple[Region, Counts]:
        """Return the loop as traced under a forced routing, and the sizes of the token axes."""
        probe = dataclasses.replace(probe, **{k: v for k, v in self.usual_probe.items() if not getattr(probe, k)})
        region, counts = probes.run(self.module, self.example, self.boundary, probe, self.idle)
        self._check_grad_mode(probe, region)
        known = [values for values in map(tensor, region.edges.weights) if not values.is_meta and not probe.weights]
        self.saw_zero_weights |= any((values == 0).any() for values in known)
        return region, counts

    def _check_grad_mode(self, probe: Probe, region: Region) -> None:
        """Raise `Impure` if statements that no earlier trace has reached switch gradients on.

        That shows only with gradients off, so the probe may be traced again. Code that asks for the mode is guarded.
        """
        if (statements := _statements(region)) <= self.reached or self.example.is_graph:
            return
        self.reached |= statements
        if self.example.grad and not region.trace.seen.asks(torch.is_grad_enabled):
            example = dataclasses.replace(self.example, grad=False)
            region, _ = probes.run(self.module, example, self.boundary, probe, self.idle)
        check_grad_mode(region)

    def _check(self, run: ProbeRun, explains: bool = True) -> None:
        """Raise `Decline` unless a trace matches the fused block in dtypes, strides, tokens' experts and outer code.

        A trace that matches is recorded. With `explains`, missing (token, expert) pairs may update the rule for
        dropping them.
        """
        spec, region, unchecked = self.fusion.spec, run.region, [run.region]
        with self.blaming(region):
            exact = {spec.dtype, spec.out_dtype, torch.float64}
            if spec.dtype != torch.float64:
                exact.add(torch.float32)
            if spec.dtype not in FLOAT_DTYPES or (lossy := run.lifted.casts - exact - self.reading.rounded):
                lossy = run.lifted.casts - exact or {spec.dtype}
                self.lossy = frozenset(lossy.intersection(FLOAT_DTYPES))
                raise Decline(f"it rounds values to {dtype_name(lossy.pop())}")
            if tensor(region.result).dtype != spec.out_dtype:
                raise Decline("it takes another path")
            is_given = (flags := region.flags) and flags.op == "placeholder"
            if flags and is_given and tensor(flags).is_floating_point() and not holds_floating_flags(flags):
                raise Decline("it computes with its flags")
            has_own_strides = min(tensor(region.result).shape) > 1 and run.has_usual_ids and any(run.lifted.mixtures)
            if has_own_strides and strides_of_result(region) != self.fusion.strides:
                raise Decline("the strides of its result depend on sizes or routing")
            known = self.finder.runs[0].lifted.weight_tests if self.finder.runs else run.lifted.weight_tests
            if any(test.constant and test not in known for test in run.lifted.weight_tests):
                raise Decline("its threshold on the routing weights varies")
            for path in run.lifted.summed - set(self.fusion.tensors):
                raise Decline(f"it adds up `{dotted(path)}`, which is no expert's weight")
            if reason := self.finder.mismatch(run, self.fusion):
                if not explains or not (drops := self.finder.explain(run, self.fusion)):
                    raise Decline(reason)
                self.fusion, unchecked = dataclasses.replace(self.fusion, drops=drops), [*self.regions, region]
                self.graph = replace(unchecked[0], self.fusion, self.example)
            for each in unchecked:
                self._check_graph(each)
        self.finder.runs.append(run)
        for call in region.inlined if self.count >= MIN_EXPERTS else ():
            self.idle.learn(call)

    def _check_graph(self, region: Region) -> None:
        """Raise `Impure` unless fusing this trace of the loop gives the same FX graph as fusing the first trace did."""
        fusion, graph, limit = self.fusion, self.graph, self.fusion.drops.limit
        if limit and not isinstance(limit.source, int) and all(facts(n).place != limit.source for n in region.nodes):
            # No expert has run, or else the pairs would not have matched. So no capacity was computed.
            fusion = dataclasses.replace(fusion, drops=dataclasses.replace(fusion.drops, limit=None))
            graph = replace(self.regions[0], fusion, self.example)
        for first, other in zip(graph.nodes, replace(region, fusion, self.example).nodes, strict=False):
            if first.format_node() != other.format_node() or first.target != other.target:
                source = _first_other_branch(self.regions[:1], region) or _line_with_other_nodes(graph, other.graph)
                source = source or other.meta.get("source") or first.meta.get("source")
                raise Impure(
                    "the code around the experts depends on sizes or routing in a way that a graph cannot hold", source
                )

    @contextmanager
    def blaming(self, region: Region) -> Iterator[None]:
        """Add a source line to any `Decline` that leaves the `with` body without one: where the experts' sum ends."""
        try:
            yield
        except Decline as decline:
            decline.source = decline.source or facts(region.out).source
            raise
