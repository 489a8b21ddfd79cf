"""Verifies a candidate expert loop on probe routings, since one trace proves nothing.

A candidate stands if every probe gives the same spec, the expected (token, expert) pairs and the same code around the
experts.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from moe_compiler.lowering.capture.fake import MAX_KNOWN_FLOATS, Argument, leaves, storage_of
from moe_compiler.lowering.capture.idle import MIN_EXPERTS, IdleCalls
from moe_compiler.lowering.capture.recorder import MAX_NODES
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.decline import (
    CannotRoute,
    CannotRun,
    Decline,
    Impure,
    NotTwoLayers,
    OverBudget,
    Raises,
    Refuted,
    SourceLine,
    Undefined,
)
from moe_compiler.lowering.detect.choices import holds_floating_flags, sparse_softmax_behind
from moe_compiler.lowering.detect.id_history import history_of
from moe_compiler.lowering.detect.propose import Candidate, Extent, Provenance
from moe_compiler.lowering.detect.provenance import range_of
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.guards import check_guardable
from moe_compiler.lowering.ir.block import MAX_EXPERTS, BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.groups import members_of
from moe_compiler.lowering.ir.operands import FLOAT_DTYPES, dtype_name
from moe_compiler.lowering.ir.selection import Comparison, Form
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.lift import Reading, lift
from moe_compiler.lowering.lift.experts import Expert, Identity, with_shared_expert
from moe_compiler.lowering.lift.terms import MAX_TOKENS
from moe_compiler.lowering.paths import Path, dotted, resolve
from moe_compiler.lowering.replace.fusion import Drops, Fusion, Ops
from moe_compiler.lowering.replace.graph import replace
from moe_compiler.lowering.replace.strides import strides_of_result
from moe_compiler.lowering.size_expressions import Counts, Expression, TokenCount, apply, evaluate
from moe_compiler.lowering.verify import experts_in_use, limits, probes, skip_tests
from moe_compiler.lowering.verify.account import Account
from moe_compiler.lowering.verify.backwards import true_derivatives
from moe_compiler.lowering.verify.drops import DropFinder, ProbeRun
from moe_compiler.lowering.verify.gradients import check_grad_mode, why_untrainable
from moe_compiler.lowering.verify.identify import identify, ranges_of, spec_of
from moe_compiler.lowering.verify.idle_experts import find_skipping, probes_with_idle_experts
from moe_compiler.lowering.verify.probes import Probe, Routings
from moe_compiler.lowering.verify.saved_memory import may_have_sparse_ids, must_recompute

LARGE_PROBE_TOKENS = 16384
LARGE_PROBE_NODES = 2000  # a loop over tokens gets a smaller probe
LARGE_PROBE_ROWS = 2**19
QUADRATIC_PROBE_TOKENS = 256  # for code whose buffers have a place for each token in each expert
MAX_ID_GUESSES = 8
SHARED_EXPERT_TOKENS = 16  # with more tokens, a separate dense matmul runs the shared expert as quickly


@dataclass
class Verified:
    """The result of verifying an expert loop: its fused graph, the traced loops of all probes, and its conditions."""

    fusion: Fusion
    graph: Graph
    regions: list[Region]
    size_tests: list[Expression]  # what must be true of a call's sizes
    untrainable: str  # why a call that needs gradients cannot run fused, if so
    checks_counts: bool = False  # the loop gives a result of its own for counts that do not add up to its rows

    @property
    def shares_weights(self) -> bool:
        """Whether traced code outside the expert loop also reads the experts' weights."""
        region, inside = self.regions[0], set(self.regions[0].nodes)
        paths = set(self.fusion.tensors)
        storages = {storage_of(tensor(node)) for node in inside if facts(node).path in paths}
        others = (op for node in region.trace.graph.nodes if node not in inside for op in facts(node).ops)
        return any(storage_of(operand.tensor) in storages for op in others for operand in op.inputs)

    @property
    def largest_value(self) -> int:
        """The elements per token of the largest tensor that the loop makes, in its trace with the fewest tokens."""
        region = min(self.regions, key=lambda each: each.tokens)
        return max((each.numel() for each in _results(region)), default=0) // region.tokens

    @property
    def routing_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the ids and of the routing weights, or int32 and fp32 where the block has no such tensor."""
        region = self.regions[0]
        ids = tensor(region.ids).dtype if region.layout.form.has_ids else torch.int32
        return ids, tensor(region.weights).dtype if region.weights else torch.float32


def verify(
    module: nn.Module,
    example: Example,
    candidate: Candidate,
    ops: Ops,
    usual: Provenance,
    earlier: NotTwoLayers | None = None,
) -> Verified:
    """Trace a candidate expert loop under many forced routings, and return its fused graph, or raise `Decline`.

    After a failure, it tries again under other assumptions that the probes suggest: that casts are steps of the
    experts, that there are more ids, or that a routing weight of zero marks a dropped (token, expert) pair.

    `usual` is what was seen of the ids in the code that runs before the traced code. No guard checks it, so it only
    excuses the tokens whose results PyTorch leaves undefined. Their probes' other tokens and nodes must still match.
    `earlier` is how an attempt with fewer `ops` has ended, whose assumptions this one starts from.
    """
    check_guardable(module, dataclasses.replace(example, grad=False), candidate.region)
    check_grad_mode(candidate.region)
    has_default = candidate.region.layout.form is Form.LAST  # a token with no flag has an id of its own
    reading, count = earlier.assumptions if earlier else (Reading(), candidate.experts + has_default)
    while True:
        verifier = _Verifier(module, example, candidate, reading, count)
        try:
            return verifier.run(ops, usual)
        except (Impure, OverBudget):
            raise
        except NotTwoLayers as decline:
            decline.assumptions = reading, count
            raise
        except Decline:
            if verifier.lossy - reading.rounded:
                reading = dataclasses.replace(reading, rounded=reading.rounded | verifier.lossy)
            elif count == candidate.experts < verifier.offered:
                count = verifier.offered
            elif verifier.saw_zero_weights and not reading.trusts_zeros and not example.is_graph:
                reading = dataclasses.replace(reading, trusts_zeros=True)
            else:
                raise


def _results(region: Region) -> list[torch.Tensor]:
    """Return the tensors that the ops of a traced loop have made."""
    return [each.tensor for node in region.nodes for op in facts(node).ops for each in leaves(op.result, Argument)]


def _working_nodes(region: Region) -> int:
    """Count the ops in a trace, leaving out those with empty results.

    Such ops come from calls of idle experts, which only some probe runs record.
    """
    made = (tensor_of(node) for node in region.trace.graph.nodes if facts(node).ops)
    return sum(value is None or value.numel() > 0 for value in made)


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


@contextmanager
def _conclusively() -> Iterator[None]:
    """Re-raise any `Decline` in the `with` body as `Refuted`, which ends the search for a fusable loop in this code.

    `Impure` and `OverBudget` pass through unchanged. An error before the experts are chosen, as from a router's batch
    norm on one token, becomes `Impure`, since a shorter span of statements may leave that code out.
    """
    try:
        yield
    except (Impure, OverBudget):
        raise
    except CannotRoute as decline:
        raise Impure(decline.reason, decline.source) from None
    except Decline as decline:
        raise Refuted(decline.reason, decline.source) from None


class _Verifier:
    """Makes one attempt to verify a candidate, under one set of assumptions (`reading`) and with `count` ids."""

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
        self.reached = _statements(region)
        # These tell `verify` which other assumptions are worth a try, if this attempt fails:
        self.lossy, self.offered, self.saw_zero_weights = frozenset[torch.dtype](), 0, False

    @property
    def regions(self) -> list[Region]:
        return [run.region for run in self.finder.runs]

    @property
    def _usual_flag(self) -> int | None:
        """The value with which the loop's mask keeps a token, or None if it has no mask."""
        return self.usual_probe["flags"].value if self.boundary.edges.mask else None

    def run(self, ops: Ops, usual: Provenance) -> Verified:
        """Trace the loop under every test routing, and return its fused graph and the sizes for which that is valid.

        Raises `Decline` if the fused block would differ from the loop under one of them.
        """
        if not self.top_k <= self.count <= MAX_EXPERTS:
            raise Decline(f"it chooses {self.top_k} of {self.count} experts; at most {MAX_EXPERTS} are supported")
        if self.form.has_ids and usual.distinct:  # the loop site may overwrite its ids, or compute others from them
            history = history_of(self.candidate.region, usual)
            usual = dataclasses.replace(usual, distinct=bool(history and history.distinct))
        first = self._begin(ops)
        if has_table := self.form in (Form.TABLE, Form.LAST, Form.GATES):
            self._probe(self.routings.any_number())
        with _conclusively():
            self._open_account(first)
            needs_tokens = self._probe_small(first)
            counting = self.account.find_counting(self.finder.runs)
            self._probe_large(first)
        if not self.example.is_graph:
            self.least_tokens = limits.tokens_for_room(self.routings, self.finder, self.fusion, self._lift)
        if has_table:
            self._probe(self.routings.assorted_sets())
        if self.form.has_ids:
            self._probe_unusual_ids(usual)
        checks_counts = self.form is Form.GROUPED and self._needs_exact_counts()
        constants = self.account.ids_in_code(self.finder.runs)
        for probe, is_needed in limits.around_tests(self.routings, self.finder, constants):
            with nullcontext() if is_needed else suppress(CannotRun):
                self._probe(probe)
        self._probe_idle_experts(usual)
        for probe in skip_tests.around_skip_test(
            self.routings, self.finder, self.fusion, constants, self._usual_flag, self.least_tokens
        ):
            with suppress(CannotRun):
                self._probe(probe)
        with _conclusively(), self._blaming(first.region):
            self._probe_numbers_in_use(first, counting, usual)
            self.least_tokens = 0  # the remaining probes choose their sizes
            size_tests = self._settle_account(first, constants, usual)
        if needs_tokens and self.form is not Form.LISTS and (capacity := self.account.capacity) is not None:
            is_by_sequence = self.fusion.drops.limit and self.fusion.drops.limit.queue.scope == "sequence"
            ranked = TokenCount(tuple(range(1, len(first.counts)))) if is_by_sequence else self.example.token_count
            size_tests.append(apply(operator.le, capacity, ranked))  # or else its top-k of the tokens raises
        if self.fusion.spec.shared:
            rows = apply(operator.mul, first.region.tokens // math.prod(first.counts), self.example.token_count)
            size_tests.append(apply(operator.le, rows, SHARED_EXPERT_TOKENS))
        if self.form.has_slot_for_each_expert:
            self._note_sparsity()
        untrainable = self._prepare_training(usual)
        untrainable = self._why_untrainable() or untrainable
        return Verified(self.fusion, self.graph, self.regions, size_tests, untrainable, checks_counts)

    def _needs_exact_counts(self) -> bool:
        """Tell whether a loop over grouped rows differs from the fused block if its counts do not add up to the rows.

        The guard must then read the counts. Raises `Decline` if it cannot, because the loop's statements compute them.
        """
        if all(self._passes(probe, CannotRun) for probe in self.routings.miscounted()):
            return False
        if self.candidate.region.ids.op != "placeholder":
            raise Decline("it has a result of its own for counts that do not add up to its rows")
        return True

    def _open_account(self, first: ProbeRun) -> None:
        """Set `self.account`, which checks that the loop's limits on counts and positions are safe at untraced sizes.

        The first routing is traced again with more tokens, which shows the values that grow with them.
        """
        spec, example, doubled = self.fusion.spec, self.example, None
        if example.is_graph:  # a graph's arguments may be anything, so count the tokens that enter the loop
            example = Example.of((tensor(first.region.x).flatten(0, -2),), (), example.device)
        else:
            self._probe(self.routings.doubled(self.first_ids, first.counts, example.sees_sequences))
            doubled = self.finder.runs[-1]
            if self.form.has_ids and self.candidate.ids.choices and range_of(first.region) != range_of(doubled.region):
                raise Decline("the range of its ids depends on the number of tokens", facts(first.region.ids).source)
        fixed = {size for path in self.fusion.tensors for size in self._stored(path).shape}
        fixed |= {factor * member.inner for member in members_of(spec) for factor in (1, 2)}
        fixed |= {spec.hidden, spec.out_features, self.count, self.top_k}
        self.account = Account(example, self.routings, first, doubled, fixed)

    def _probe_small(self, first: ProbeRun) -> bool:
        """Check the loop on routings of a few tokens. Return whether any were too few for its top-k over tokens."""
        before, small = len(self.finder.runs), self.routings.small(self.example.sees_sequences)
        for probe in small:
            self._probe_if_enough_tokens(first, probe)
        return len(self.finder.runs) < before + len(small)

    def _probe_if_enough_tokens(self, first: ProbeRun, probe: Probe) -> None:
        """Check the loop under one test routing, ignoring its failure to run if it takes a top-k over the tokens.

        Such code may need more tokens than the routing has.
        """
        takes_the_best = self.form is Form.LISTS or bool(first.lifted.rankings)
        with suppress(CannotRun) if takes_the_best else nullcontext():
            self._probe(probe)

    def _settle_account(self, first: ProbeRun, constants: set[int], usual: Provenance) -> list[Expression]:
        """Test more routings until all the loop's limits on counts are shown safe, and return conditions on sizes.

        Only calls that meet the conditions may run fused. Raises `Decline` if the example call cannot meet them.
        `constants` are those that the code compares integers with.
        """
        account, overfilled, tested = self.account, None, set[Counts]()
        while True:
            if overfilled != self.fusion.drops:
                for probe in limits.around_capacity(self.routings, self.finder, lambda: self.fusion, self._usual_flag):
                    self._probe(probe)
                for probe in skip_tests.behind_dropped_pairs(self.finder, self.fusion, self._usual_flag):
                    self._probe(probe)
                overfilled = self.fusion.drops
            if wanted := account.review(self.finder.runs, self.fusion):
                for probe in wanted:
                    self._probe_if_enough_tokens(first, probe)
                continue
            if len(account.shapes_of_ways) > 1 and (untested := sorted(set(account.shapes_of_ways) - tested)):
                tested.update(untested)
                for shape in untested:
                    self._probe_again_at(shape, constants, usual)
                continue
            counts = self.example.counts
            failed = [test for test in account.size_tests if self.example.is_graph or not evaluate(test[0], counts)]
            if not failed:
                return [test.condition for test in account.size_tests]
            rounded = tuple(map(power_of_two, counts))
            if self.example.is_graph or account.largest == rounded:
                raise failed[0].refusal
            self._probe_own_size(rounded, failed[0].refusal)

    def _probe_again_at(self, counts: Counts, constants: set[int], usual: Provenance) -> None:
        """Check the loop's thresholds, its mask and its unusual ids on token axes of the sizes `counts`."""
        for probe in limits.around_tests_at(counts, self.routings, self.finder, constants):
            with suppress(CannotRun):
                self._probe(probe)
        if not self.form.has_ids:
            return
        unusual = [(value, bool(usual.choices)) for value in self._stray_ids(usual)[:MAX_ID_GUESSES]]
        repeats = [(None, usual.distinct)] if not self.candidate.ids.distinct and self.top_k > 1 else []
        for value, is_excused in [*unusual, *repeats]:
            probe = dataclasses.replace(self.routings.unusual_at(counts, value), excuses_undefined=is_excused)
            with suppress(CannotRun):
                self._probe(probe, explains=False)

    def _probe_own_size(self, counts: Counts, refusal: Decline) -> None:
        """Check the loop on token axes of the sizes `counts`, with all tokens sent to the same experts.

        This covers an example call that is larger than all tests so far. Raises `Decline` if it is too large to trace.
        """
        if not self._can_trace(counts):
            reason = f"{refusal.reason}, and {math.prod(counts):,} tokens are too many for a probe"
            raise Decline(reason, refusal.source)
        self._probe(self.account.probe_for_largest(counts))

    def _can_trace(self, counts: Counts) -> bool:
        choices = counts[0] if self.form is Form.SEQUENCES else math.prod(counts)
        return math.prod(counts) <= MAX_TOKENS and choices * self.nodes_per_token <= MAX_NODES

    def _probe_idle_experts(self, usual: Provenance) -> None:
        are_distinct = self.candidate.ids.distinct
        for probe, is_needed in probes_with_idle_experts(self.finder, self.fusion, self.top_k, are_distinct):
            is_excused = not is_needed and bool(usual.distinct if probe.is_usual else usual.choices)
            with nullcontext() if is_needed else suppress(CannotRun):
                self._probe(dataclasses.replace(probe, excuses_undefined=is_excused), explains=False)

    def _probe_numbers_in_use(self, first: ProbeRun, counting: Decline | None, usual: Provenance) -> None:
        """Check the loop with each number of experts in use, if it counts them, or if they are few and Python could.

        `counting` says where it counts them, and is raised if there are too many experts for so many probes.
        """
        if self.example.is_graph or self.form in (Form.LISTS, Form.CAPACITY_BUFFERS, Form.BATCH):
            return  # no Python is left, or the number is fixed
        is_few = self.count <= experts_in_use.FEW_EXPERTS
        if not (counting or (is_few and experts_in_use.is_seen_by_python(first.region))):
            return
        if counting and self.count > experts_in_use.MAX_COUNTED_EXPERTS:
            raise counting
        seen = {len(experts_in_use.in_use(run, self.count)) for run in self.finder.runs if run.has_usual_ids}
        fewest = self.top_k if self.candidate.ids.distinct or not counting else 1
        for number in sorted(set(range(fewest, self.count)) - seen):
            if number >= self.top_k:
                self._probe_if_enough_tokens(first, self.routings.using(number))
            else:
                with suppress(CannotRun):
                    probe = dataclasses.replace(self.routings.using(number), excuses_undefined=usual.distinct)
                    self._probe(probe, explains=False)

    def _prepare_training(self, usual: Provenance) -> str:
        """Record whether the fused backward recomputes pre-activations, and which gradients idle experts leave as None.

        Returns the reason why the block cannot train fused, or an empty string if it can.
        """
        sources = usual, self.candidate.ids
        counts_ids = may_have_sparse_ids(self.fusion, sources)
        try:
            skipping = find_skipping(self.finder, self.fusion)
        except Decline as decline:
            return decline.described
        if skipping and not self.fusion.ops.skip_idle:
            return "it skips idle experts, whose gradients a lowered graph cannot leave out"
        recomputes = must_recompute(self.module, self.finder.runs, self.fusion, sources)
        self._adjust(skipping=skipping, recomputes=recomputes, counts_ids=counts_ids)
        return ""

    def _why_untrainable(self) -> str:
        """Return the reason why the fused gradients would differ from the loop's in some probe, or an empty string."""
        functions = true_derivatives(self.module, self.example, self.regions[0])
        trusts_zeros = self.reading.trusts_zeros
        drops_zeros = trusts_zeros and self.fusion.drops.weight_test is not None
        declines = (
            why_untrainable(region, self.fusion.tensors, trusts_zeros, drops_zeros, functions)
            for region in self.regions
        )
        return next((decline.described for decline in declines if decline), "")

    def _begin(self, ops: Ops) -> ProbeRun:
        """Trace the loop with every expert in use, infer what each computes, and build the first fused graph.

        Later test routings are checked against that graph. Returns the first trace.
        """
        runs = self._with_every_expert()
        region, lifted = (first := runs[0]).region, runs[0].lifted
        self.reading = dataclasses.replace(self.reading, adds_base=lifted.adds_base)
        later = list(region.trace.graph.nodes)[facts(region.out).index :]
        earlier = {facts(node).place.site for node in list(region.trace.graph.nodes)[: facts(region.out).index]}
        after = frozenset(facts(node).place.site for node in later) - earlier
        self.boundary = dataclasses.replace(self.boundary, after=after)
        with self._blaming(region):
            tests = lifted.weight_tests
            if self.form is Form.GATES and not (tests or lifted.rankings):
                given = self.candidate.region
                self.saw_zero_weights = bool(sparse_softmax_behind(given.trace, given.ids))
                if not (self.saw_zero_weights and self.reading.trusts_zeros):
                    raise Decline("every expert runs on every token")
                tests = [Comparison("ne", 0)]
            experts = identify([(run.region, run.lifted) for run in runs], self.count)
            spec, paths = spec_of(experts, region, lifted, self._stored, must_be_plain=not ops.rows)
            is_mixing = any(isinstance(each, Chain) and each.mixes_sequences for each in members_of(spec))
            if is_mixing and self.form is Form.SEQUENCES and self.top_k > 1 and not self.candidate.ids.distinct:
                raise Decline("its experts take a group norm, and a sequence may choose one of them twice")
            shared = self._shared_expert(first) if Extent.SHARED_EXPERT in self.candidate.extent else []
            for each in shared:
                if not isinstance(spec, BlockSpec) or not isinstance(experts[0], Expert):
                    raise Decline("its shared expert differs from the routed ones")
                spec, paths = with_shared_expert(spec, paths, experts[0], each, self._stored)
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
            runs = self._lift(probe)
            if any(not isinstance(expert, Identity) for each in runs[0].lifted.mixtures for expert, _ in each):
                break
        if tests := runs[0].lifted.weight_tests:
            self.usual_probe["weights"] = self.routings.drawing(limits.passing(tests), by_row=True)
            runs = self._lift(probe)
        found = identify([(run.region, run.lifted) for run in runs], self.count)
        if (any(found) and not all(found)) or self._is_starved(runs[0]):
            runs = self._lift(probe := self.routings.every_expert(rounds=4))
        self.first_ids = probe.ids
        return runs

    def _is_starved(self, run: ProbeRun) -> bool:
        """Tell whether a forced routing dropped too many (token, expert) pairs to show which weights each expert uses.

        That is so if it kept none, or if it dropped any and the block has no routing weights.
        """
        count = sum(len(run.lifted.mixtures[index]) for index in run.lifted.mixture_of.tolist())
        return not count or (not run.region.weights and count < int((run.lifted.ids < self.count).sum()))

    def _stored(self, path: Path) -> torch.Tensor:
        return resolve(self.module, path)

    def _shared_expert(self, first: ProbeRun) -> list[Expert]:
        unweighted = [expert for expert, column in first.lifted.mixtures[0] if column is None]
        if not self.boundary.edges.weights or len(unweighted) != 1 or not isinstance(unweighted[0], Expert):
            raise Decline("it has no single shared expert")
        return [unweighted[0]]

    def _note_sparsity(self) -> None:
        """Set `spec.sparsity` to the number of experts over the mean number that a token uses, rounded.

        This is for blocks that route by a `[tokens, experts]` table, so that kernels are tuned for the rows they will
        get.
        """
        if self.form is Form.TABLE:
            share = float((tensor(self.candidate.region.ids) != 0).double().mean())
        else:
            last = max(self.finder.runs, key=lambda run: run.region.tokens).lifted
            share = sum(len(last.mixtures[index]) for index in last.mixture_of.tolist()) / last.ids.numel()
        if isinstance(spec := self.fusion.spec, BlockSpec):
            self._adjust(spec=dataclasses.replace(spec, sparsity=round(1 / max(share, 1 / self.count))))

    def _probe_unusual_ids(self, usual: Provenance) -> None:
        """Check the fused block against the loop on repeated and out-of-range ids, unless the router rules them out.

        They are tried together first, and one by one if that fails.
        """
        repeats = [self.routings.repeated()] if not self.candidate.ids.distinct and self.top_k > 1 else []
        strays = self._stray_ids(usual)
        if (strays or repeats) and not self._passes(probes.joined([*repeats, *map(self.routings.stray, strays)])):
            self._probe_each_unusual_id(repeats, strays, usual)
        if repeats:
            self.account.most_repeats = self.top_k
        if repeats and self.account.has_bounds(self.finder.runs):  # repeats give an expert more pairs than tokens
            with suppress(CannotRun):
                self._probe(dataclasses.replace(self.routings.one_expert(6), excuses_undefined=usual.distinct))

    def _stray_ids(self, usual: Provenance) -> list[int]:
        """List the ids outside the experts' range that may occur, or that the code or the module's names mention."""
        count, choices = self.count, self.candidate.ids.choices
        strays = set(range(count, min(choices or usual.choices or 0, 2 * MAX_EXPERTS)))
        names = {
            name for module in self.module.modules() for name in [*module._modules.keys(), *module._parameters.keys()]
        }
        mentioned = self.account.ids_in_code(self.finder.runs) | {count}
        mentioned |= {int(digits) for name in names for digits in re.findall("[0-9]{1,9}", name)}
        strays |= {-2, -1, *(each + step for each in mentioned for step in (-1, 0, 1))}
        limits = torch.iinfo(tensor(self.candidate.region.ids).dtype)
        low, high = (limits.min, limits.max) if choices is None else (0, choices - 1)
        return sorted((each for each in strays if low <= each <= high and not 0 <= each < count), key=abs)

    def _probe_each_unusual_id(self, repeats: list[Probe], strays: list[int], usual: Provenance) -> None:
        """Check the fused block against the loop on each repeated or out-of-range id, or raise `Decline`.

        If the loop wraps negative ids, or counts a repeated expert once, the fused graph is changed to do the same.
        """
        if -1 in strays and self._wraps():
            self._adjust(ids_wrap=True)
        for probe in repeats:
            lenient = dataclasses.replace(probe, excuses_undefined=usual.distinct)
            if (usual.distinct or len(self.boundary.edges.ids) > 1) and not self._passes(probe, CannotRun):
                # A loop that relies on a top-k may count a repeated id once. In `out[tokens] += ...` it is the last.
                self._adjust(kept_repeat="last")
                if not self._passes(lenient, CannotRun):  # an argmax of flags finds the first
                    self._adjust(kept_repeat="first")
            # If the original fails on a repeated id, it has no result to preserve.
            with suppress(CannotRun):
                self._probe(lenient, explains=False)
        choices = self.candidate.ids.choices or usual.choices or 0
        for value in strays:
            is_offered = 0 <= value < choices
            probe = dataclasses.replace(
                self.routings.stray(value), excuses_undefined=bool(usual.choices) and not is_offered
            )
            try:
                with nullcontext() if is_offered else suppress(CannotRun):
                    self._probe(probe, explains=False)
            except Decline as decline:
                # More ids may name experts without matrices, or the same experts again.
                if self.count <= value and (type(decline) is Decline or (is_offered and type(decline) is Undefined)):
                    self.offered = choices or self._first_unused_id()
                raise

    def _first_unused_id(self) -> int:
        """Guess how many ids the router has, as the first likely id that adds nothing or raises when forced, or else 0.

        The number is likely to be a constant in the code, or one more than a loop's last index.
        """
        constants = [each for each in self.finder.runs[0].constants() if self.count <= each < MAX_EXPERTS]
        constants = [each for each in constants if each + 1 not in constants]
        for value in sorted({*constants, *(each + 1 for each in [self.count, *constants])})[:MAX_ID_GUESSES]:
            if self._passes(self.routings.stray(value), CannotRun):
                return value
        return 0

    def _passes(self, probe: Probe, *excused: type[Decline]) -> bool:
        """Tell whether the fused block matches the loop under a test routing, or fails with an `excused` exception.

        No new rule for dropping tokens is inferred.
        """
        try:
            self._probe(probe, explains=False)
        except OverBudget:
            raise
        except Decline as decline:
            return isinstance(decline, excused)
        return True

    def _wraps(self) -> bool:
        """Tell whether the id -1 runs an expert, as it does when it is used as an index and so means the last one."""
        try:
            results = [run.lifted for run in self._lift(self.routings.stray(-1))]
        except Decline:
            return False
        mixtures = (each.mixtures[n] for each in results for n in each.mixture_of[(each.ids == -1).all(1)].tolist())
        return any(mixtures)

    def _adjust(self, **changes: Any) -> None:
        """Update `self.fusion`, the description of the fused block, with `changes`, and rebuild its FX graph."""
        self.fusion = dataclasses.replace(self.fusion, **changes)
        self.graph = replace(self.regions[0], self.fusion, self.example)

    def _probe_large(self, first: ProbeRun) -> None:
        """Check the loop for a capacity, by sending the same experts as many tokens as can be traced quickly."""
        region, lifted = first.region, first.lifted
        if self.example.is_graph:
            return self._probe(self.routings.alike(region.tokens))
        integers = max([value.numel() for value in _results(region) if not value.is_floating_point()], default=1)
        largest = max(self.regions, key=lambda each: each.tokens)  # the first trace may have a capacity of 1
        has_places = self._has_places(region) or self._has_places(largest)
        most = [
            QUADRATIC_PROBE_TOKENS if has_places else LARGE_PROBE_TOKENS,
            region.tokens * LARGE_PROBE_ROWS // lifted.table_size,
            region.tokens * 4 * MAX_KNOWN_FLOATS // integers,
            MAX_KNOWN_FLOATS // self.count,
        ]
        self.nodes_per_token = self._nodes_per_token()
        tokens = power_of_two(max(min(*most, int(LARGE_PROBE_NODES / (self.nodes_per_token or 1e-3))), 16))
        if self.form is Form.SEQUENCES and len(first.counts) == 1:  # each row of ids stands for a fixed length
            tokens = power_of_two(max(tokens * region.choice_count // region.tokens, 8))
        self.account.loops_over_tokens = self.nodes_per_token > 0 and not self.form.is_shared
        own = tuple(map(power_of_two, self.example.counts))
        if self.account.loops_over_tokens and self.example.tokens > tokens and self._can_trace(own):
            # After a smaller probe the guard would refuse this call, and both would be traced.
            return self._probe(self.account.probe_for_largest(own))
        self._probe(self.routings.alike(tokens))
        self.account.largest = self.finder.runs[-1].counts

    def _has_places(self, region: Region) -> bool:
        """Tell whether a traced loop makes a table with several entries for each token and expert, as GShard's do."""
        known = (each for each in _results(region) if each.dim() > 2 and not each.is_meta)
        tables = (each for each in known if each.shape[-1] != region.hidden)
        return any(each.numel() > region.tokens * self.count * self.top_k for each in tables)

    def _nodes_per_token(self) -> float:
        """Estimate how many nodes each token adds to a trace. The result is zero unless the code loops over tokens."""
        sizes = {each.tokens: _working_nodes(each) for each in self.regions}
        if sizes.get(1) == sizes.get(2):
            return 0
        few, more = (self._run(self.routings.alike(n))[0] for n in (4, 8))
        return max(_working_nodes(more) - _working_nodes(few), 0) / 4

    def _run(self, probe: Probe) -> tuple[Region, Counts]:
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

    def _lift(self, probe: Probe) -> list[ProbeRun]:
        """Return traces of the block under a forced routing, with the experts that each token's result sums."""
        probe = probe.repeated_to(self.least_tokens)
        parts = probe.fitted(self.candidate.region.tokens) if self.example.is_graph else [probe]
        parts = probe.one_by_one() if self.form is Form.BATCH else parts
        regions, reading = [self._run(part) for part in parts], self.reading
        return [
            ProbeRun(each, lift(each, reading, probe.excuses_undefined), counts, reading.trusts_zeros, probe.is_usual)
            for each, counts in regions
        ]

    def _probe(self, probe: Probe, explains: bool = True) -> None:
        """Trace the loop under a forced routing, and raise `Decline`, naming that routing, if the fused block differs.

        With `explains`, missing (token, expert) pairs may lead to a new rule for dropping them, and not to a decline.
        """
        try:
            for run in self._lift(probe):
                self._check(run, explains)
        except Raises as error:  # no caller may excuse it, since the fused block would give a result
            raise Impure(f"with {probe.description}, {error.reason}", error.source) from None
        except Decline as decline:
            raise type(decline)(f"with {probe.description}, {decline.reason}", decline.source) from None

    def _check(self, run: ProbeRun, explains: bool = True) -> None:
        """Raise `Decline` unless a trace matches the fused block in dtypes, strides, tokens' experts and outer code.

        A trace that matches is recorded. With `explains`, missing (token, expert) pairs may update the rule for
        dropping them.
        """
        spec, region, unchecked = self.fusion.spec, run.region, [run.region]
        with self._blaming(region):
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
                source = (
                    _first_other_branch(self.regions[:1], region)
                    or other.meta.get("source")
                    or first.meta.get("source")
                )
                raise Impure(
                    "the code around the experts depends on sizes or routing in a way that a graph cannot hold", source
                )

    @contextmanager
    def _blaming(self, region: Region) -> Iterator[None]:
        """Add a source line to any `Decline` that leaves the `with` body without one: where the experts' sum ends."""
        try:
            yield
        except Decline as decline:
            decline.source = decline.source or facts(region.out).source
            raise
