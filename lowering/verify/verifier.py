"""Verifies a candidate expert loop on probe routings, since one trace proves nothing.

A candidate stands if every probe gives the same spec, the expected (token, expert) pairs and the same code around the
experts.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import nn
from torch.fx import Graph

from moe_compiler.lowering.capture.fake import MAX_KNOWN_FLOATS, Argument, leaves, storage_of
from moe_compiler.lowering.capture.recorder import MAX_NODES
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.decline import CannotRoute, CannotRun, Decline, Impure, NotTwoLayers, OverBudget, Refuted
from moe_compiler.lowering.detect.id_history import history_of
from moe_compiler.lowering.detect.propose import Candidate, Provenance
from moe_compiler.lowering.detect.provenance import range_of
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.guards import check_guardable
from moe_compiler.lowering.ir.block import MAX_EXPERTS, BlockSpec
from moe_compiler.lowering.ir.groups import members_of
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.lift import Reading
from moe_compiler.lowering.lift.terms import MAX_TOKENS
from moe_compiler.lowering.replace.fusion import Fusion, Ops
from moe_compiler.lowering.size_expressions import Counts, Expression, TokenCount, apply, evaluate
from moe_compiler.lowering.verify import experts_in_use, limits, routing_branches, skip_tests
from moe_compiler.lowering.verify.account import Account
from moe_compiler.lowering.verify.backwards import true_derivatives
from moe_compiler.lowering.verify.checker import Checker
from moe_compiler.lowering.verify.drops import DropFinder, ProbeRun
from moe_compiler.lowering.verify.gradients import check_grad_mode, why_untrainable
from moe_compiler.lowering.verify.idle_experts import find_skipping, probes_with_idle_experts
from moe_compiler.lowering.verify.probes import Probe
from moe_compiler.lowering.verify.saved_memory import may_have_sparse_ids, must_recompute
from moe_compiler.lowering.verify.unusual_ids import UnusualIds

LARGE_PROBE_TOKENS = 16384
LARGE_PROBE_NODES = 2000  # a loop over tokens gets a smaller probe
LARGE_PROBE_ROWS = 2**19
QUADRATIC_PROBE_TOKENS = 256  # for code whose buffers have a place for each token in each expert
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
        checker = Checker(module, example, candidate, reading, count)
        try:
            return _Verifier(checker).run(ops, usual)
        except (Impure, OverBudget):
            raise
        except NotTwoLayers as decline:
            decline.assumptions = reading, count
            raise
        except Decline:
            if checker.lossy - reading.rounded:
                reading = dataclasses.replace(reading, rounded=reading.rounded | checker.lossy)
            elif count == candidate.experts < checker.offered:
                count = checker.offered
            elif checker.saw_zero_weights and not reading.trusts_zeros and not example.is_graph:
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
    """Makes one attempt to verify a candidate: it chooses the probes, and has the checker run each."""

    def __init__(self, checker: Checker) -> None:
        self.checker, self.example, self.candidate = checker, checker.example, checker.candidate
        self.form, self.top_k, self.count, self.routings = checker.form, checker.top_k, checker.count, checker.routings

    @property
    def finder(self) -> DropFinder:
        return self.checker.finder

    @property
    def fusion(self) -> Fusion:
        return self.checker.fusion

    def run(self, ops: Ops, usual: Provenance) -> Verified:
        """Trace the loop under every test routing, and return its fused graph and the sizes for which that is valid.

        Raises `Decline` if the fused block would differ from the loop under one of them.
        """
        if not self.top_k <= self.count <= MAX_EXPERTS:
            raise Decline(f"it chooses {self.top_k} of {self.count} experts; at most {MAX_EXPERTS} are supported")
        if self.form.has_ids and usual.distinct:  # the loop site may overwrite its ids, or compute others from them
            history = history_of(self.candidate.region, usual)
            usual = dataclasses.replace(usual, distinct=bool(history and history.distinct))
        first = self.checker.begin(ops)
        if has_table := self.form in (Form.TABLE, Form.LAST, Form.GATES):
            self.checker.probe(self.routings.any_number())
        with _conclusively():
            self._open_account(first)
            self.unusual_ids = UnusualIds(self.checker, self.account, usual)
            needs_tokens = self._probe_small(first)
            counting = self.account.find_counting(self.finder.runs)
            self._probe_large(first)
        if not self.example.is_graph:
            self.checker.least_tokens = limits.tokens_for_room(
                self.routings, self.finder, self.fusion, self.checker.trace
            )
        if has_table:
            self.checker.probe(self.routings.assorted_sets())
        if self.form.has_ids:
            self.unusual_ids.probe()
        checks_counts = self.form is Form.GROUPED and self._needs_exact_counts()
        constants = self.account.ids_in_code(self.finder.runs)
        for probe, is_needed in limits.around_tests(self.routings, self.finder, constants):
            with nullcontext() if is_needed else suppress(CannotRun):
                self.checker.probe(probe)
        self._probe_idle_experts(usual)
        for probe in skip_tests.around_skip_test(
            self.routings, self.finder, self.fusion, constants, self.checker.usual_flag, self.checker.least_tokens
        ):
            with suppress(CannotRun):
                self.checker.probe(probe)
        with _conclusively(), self.checker.blaming(first.region):
            self._probe_numbers_in_use(first, counting, usual)
            self.checker.least_tokens = 0  # the remaining probes choose their sizes
            size_tests = self._settle_account(first, constants)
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
        return Verified(self.fusion, self.checker.graph, self.checker.regions, size_tests, untrainable, checks_counts)

    def _needs_exact_counts(self) -> bool:
        """Tell whether a loop over grouped rows differs from the fused block if its counts do not add up to the rows.

        The guard must then read the counts. Raises `Decline` if it cannot, because the loop's statements compute them.
        """
        if all(self.checker.passes(probe, CannotRun) for probe in self.routings.miscounted()):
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
            self.checker.probe(self.routings.doubled(self.checker.first_ids, first.counts, example.sees_sequences))
            doubled = self.finder.runs[-1]
            if self.form.has_ids and self.candidate.ids.choices and range_of(first.region) != range_of(doubled.region):
                raise Decline("the range of its ids depends on the number of tokens", facts(first.region.ids).source)
        fixed = {size for path in self.fusion.tensors for size in self.checker.stored(path).shape}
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
            self.checker.probe(probe)

    def _settle_account(self, first: ProbeRun, constants: set[int]) -> list[Expression]:
        """Test more routings until all the loop's limits on counts are shown safe, and return conditions on sizes.

        Only calls that meet the conditions may run fused. Raises `Decline` if the example call cannot meet them.
        `constants` are those that the code compares integers with.
        """
        account, overfilled, tested = self.account, None, set[Counts]()
        while True:
            if overfilled != self.fusion.drops:
                for probe in limits.around_capacity(
                    self.routings, self.finder, lambda: self.fusion, self.checker.usual_flag
                ):
                    self.checker.probe(probe)
                for probe in skip_tests.behind_dropped_pairs(self.finder, self.fusion, self.checker.usual_flag):
                    self.checker.probe(probe)
                self._probe_other_paths(first, constants)
                overfilled = self.fusion.drops
            if wanted := account.review(self.finder.runs, self.fusion):
                for probe in wanted:
                    self._probe_if_enough_tokens(first, probe)
                continue
            if len(account.shapes_of_ways) > 1 and (untested := sorted(set(account.shapes_of_ways) - tested)):
                tested.update(untested)
                for shape in untested:
                    rules = limits.around_tests_at(shape, self.routings, self.finder, constants)
                    self._probe_branch(rules, functools.partial(self.routings.unusual_at, shape))
                continue
            counts = self.example.counts
            failed = [test for test in account.size_tests if self.example.is_graph or not evaluate(test[0], counts)]
            if not failed:
                return [test.condition for test in account.size_tests]
            rounded = tuple(map(power_of_two, counts))
            if self.example.is_graph or account.largest == rounded:
                raise failed[0].refusal
            self._probe_own_size(rounded, failed[0].refusal)

    def _probe_other_paths(self, first: ProbeRun, constants: set[int]) -> None:
        """Check the loop's drop rules and its unusual ids on each path that a routing has led its code along."""
        for path in routing_branches.other_paths(first, self.checker.probes):
            rules = routing_branches.around_drop_rules(path, self.routings, self.finder, self.fusion, constants)
            self._probe_branch(rules, functools.partial(routing_branches.with_unusual_id, path))

    def _probe_branch(self, rules: Iterable[Probe], with_unusual_id: Callable[[int | None], Probe]) -> None:
        """Check one branch of the loop's code on the probes of its drop `rules`, and then on unusual ids."""
        for probe in rules:
            with suppress(CannotRun):
                self.checker.probe(probe)
        if self.form.has_ids:
            self.unusual_ids.probe_again(with_unusual_id)

    def _probe_own_size(self, counts: Counts, refusal: Decline) -> None:
        """Check the loop on token axes of the sizes `counts`, with all tokens sent to the same experts.

        This covers an example call that is larger than all tests so far. Raises `Decline` if it is too large to trace.
        """
        if not self._can_trace(counts):
            reason = f"{refusal.reason}, and {math.prod(counts):,} tokens are too many for a probe"
            raise Decline(reason, refusal.source)
        self.checker.probe(self.account.probe_for_largest(counts))

    def _can_trace(self, counts: Counts) -> bool:
        choices = counts[0] if self.form is Form.SEQUENCES else math.prod(counts)
        return math.prod(counts) <= MAX_TOKENS and choices * self.nodes_per_token <= MAX_NODES

    def _probe_idle_experts(self, usual: Provenance) -> None:
        are_distinct = self.candidate.ids.distinct
        for probe, is_needed in probes_with_idle_experts(self.finder, self.fusion, self.top_k, are_distinct):
            is_excused = not is_needed and bool(usual.distinct if probe.is_usual else usual.choices)
            with nullcontext() if is_needed else suppress(CannotRun):
                self.checker.probe(dataclasses.replace(probe, excuses_undefined=is_excused), explains=False)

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
                    self.checker.probe(probe, explains=False)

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
        recomputes = must_recompute(self.checker.module, self.finder.runs, self.fusion, sources)
        self.checker.adjust(skipping=skipping, recomputes=recomputes, counts_ids=counts_ids)
        return ""

    def _why_untrainable(self) -> str:
        """Return the reason why the fused gradients would differ from the loop's in some probe, or an empty string."""
        functions = true_derivatives(self.checker.module, self.example, self.checker.regions[0])
        trusts_zeros = self.checker.reading.trusts_zeros
        drops_zeros = trusts_zeros and self.fusion.drops.weight_test is not None
        declines = (
            why_untrainable(region, self.fusion.tensors, trusts_zeros, drops_zeros, functions)
            for region in self.checker.regions
        )
        return next((decline.described for decline in declines if decline), "")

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
            self.checker.adjust(spec=dataclasses.replace(spec, sparsity=round(1 / max(share, 1 / self.count))))

    def _probe_large(self, first: ProbeRun) -> None:
        """Check the loop for a capacity, by sending the same experts as many tokens as can be traced quickly."""
        region, lifted = first.region, first.lifted
        if self.example.is_graph:
            return self.checker.probe(self.routings.alike(region.tokens))
        integers = max([value.numel() for value in _results(region) if not value.is_floating_point()], default=1)
        largest = max(self.checker.regions, key=lambda each: each.tokens)  # the first trace may have a capacity of 1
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
            return self.checker.probe(self.account.probe_for_largest(own))
        self.checker.probe(self.routings.alike(tokens))
        self.account.largest = self.finder.runs[-1].counts

    def _has_places(self, region: Region) -> bool:
        """Tell whether a traced loop makes a table with several entries for each token and expert, as GShard's do."""
        known = (each for each in _results(region) if each.dim() > 2 and not each.is_meta)
        tables = (each for each in known if each.shape[-1] != region.hidden)
        return any(each.numel() > region.tokens * self.count * self.top_k for each in tables)

    def _nodes_per_token(self) -> float:
        """Estimate how many nodes each token adds to a trace. The result is zero unless the code loops over tokens."""
        sizes = {each.tokens: _working_nodes(each) for each in self.checker.regions}
        if sizes.get(1) == sizes.get(2):
            return 0
        few, more = (self.checker.run(self.routings.alike(n))[0] for n in (4, 8))
        return max(_working_nodes(more) - _working_nodes(few), 0) / 4
