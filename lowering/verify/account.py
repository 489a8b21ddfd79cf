"""Accounts for every bound in the probes' traces, so that a limit that no probe triggered is not taken to be absent.

A bound on a quantity that grows with the tokens must be claimed by one of these, or it declines the block:

- the capacity of the drop rule, if it is the same arithmetic at every size;
- probes that take every expert past it and still give the right pairs, if it only slices, shifts or divides;
- a test in the guard, which keeps calls too small to reach it.

A branch or a mask that a probe does reach, and that is not the capacity, is never claimed.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.fake import FACTORIES, aten
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.decline import Decline, SourceLine
from moe_compiler.lowering.detect.dataflow import Dataflow
from moe_compiler.lowering.detect.kept_calls import numbers_in_kept_code
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.replace.experts import capacity_node
from moe_compiler.lowering.replace.fusion import Fusion
from moe_compiler.lowering.size_expressions import Apply, Counts, Expression, apply, evaluate, is_constant, parts
from moe_compiler.lowering.verify.bounds import Bound, Kind, bounds_in
from moe_compiler.lowering.verify.drops import ProbeRun
from moe_compiler.lowering.verify.experts_in_use import find_counting
from moe_compiler.lowering.verify.probes import Probe, Routings
from moe_compiler.lowering.verify.size_branches import SizeBranches, SizeTest, steps_in
from moe_compiler.lowering.verify.sizes import SizeFits, grows, is_number

SMALL_LIMIT = 256  # up to this, a count's limit is probed as an id too
MIN_GUARDED_TOKENS = 1024  # a plan for fewer would fall back on most real calls, so the block is declined
FEW_GROUPS = 8  # up to so many probes take all experts in turn, even for code that is the same for each
MANY_SEQUENCES = 32
_TESTS_OF_PLACES = (aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
_TESTS = (Kind.COMPARISON, Kind.EQUALITY)


@dataclass
class BoundUses:
    """All uses of one bound at one place in the code, over all probe runs."""

    bound: Expression | None  # None if the bound depends on the routing
    uses: list[tuple[ProbeRun, Bound]] = field(default_factory=list)

    @property
    def first(self) -> Bound:
        return self.uses[0][1]

    @property
    def source(self) -> SourceLine | None:
        return facts(self.first.node).source

    @property
    def is_reached(self) -> bool:
        return any(use.is_reached for _, use in self.uses)


class Account:
    """Decides which further probes a block needs, and which sizes its guard may admit."""

    def __init__(
        self, example: Example, routings: Routings, first: ProbeRun, doubled: ProbeRun | None, fixed: set[int]
    ) -> None:
        """Prepare to check that an expert loop's limits on counts and positions hold at sizes that were not traced.

        `first` is a trace with every expert in use. Each expert has at least twice as many tokens in `doubled`, which
        is None for another tracer's graph. `fixed` has the model's own sizes, such as its numbers of features and
        experts.
        """
        self._example, self._routings, self._fixed = example, routings, fixed
        self._first, self._doubled, self._flow = first, doubled, Dataflow(first.region.trace)
        self._bounds: dict[ProbeRun, list[Bound]] = {}
        self._asked: set[Hashable] = set()
        self._tests_on_ids: set[Hashable] = set()  # the places in the code that compare ids with constants
        self._usual_shapes: set[Counts] = set()  # of the probes before the first review
        self.largest: Counts = first.counts  # the shape of the largest probe that overloads its experts
        self.loops_over_tokens = False  # so each token of a probe adds to the time that it takes
        self.most_repeats = 1  # how often a token may choose one expert
        self.size_tests: list[SizeTest] = []
        self.capacity: Expression | None = None
        self.shapes_of_ways: list[Counts] = []  # the smallest for each path through the code's branches on sizes

    def ids_in_code(self, runs: Sequence[ProbeRun]) -> set[int]:
        """Collect the constants that ids, or other integers of a fixed range, are compared or combined with.

        In a small trace, a count looks like an id. Its large limits are left out, since such an id is costly to probe.
        """
        usual = (bound for run in runs if run.has_usual_ids for bound in self._bounds_of(run))
        counts = {bound.site for bound in usual if bound.largest > self._routings.experts}
        bounds = (bound for run in runs for bound in self._bounds_of(run) if not bound.is_axis and not bound.is_routed)
        bounds = (bound for bound in bounds if bound.largest <= self._routings.experts and math.isfinite(bound.value))
        bounds = (bound for bound in bounds if not (bound.number and facts(bound.number).from_values))  # another count
        bounds = (bound for bound in bounds if bound.site not in counts or abs(bound.value) <= SMALL_LIMIT)
        return {int(each) for bound in bounds if bound.kind is not Kind.SLICE for each in (bound.value, *bound.table)}

    def has_bounds(self, runs: Sequence[ProbeRun]) -> bool:
        """Tell whether the traced expert loop slices or compares by a Python number that is computed, not constant."""
        bounds = (bound for run in runs for bound in self._bounds_of(run) if not bound.is_outside)
        return any(bound.number and bound.kind in (Kind.SLICE, *_TESTS) for bound in bounds)

    def find_counting(self, runs: Sequence[ProbeRun]) -> Decline | None:
        """Return a `Decline` with the line at which the loop counts the experts in use, or None if it does not."""
        return find_counting(runs, self._routings.experts, self._bounds_of) if self._doubled else None

    def review(self, runs: Sequence[ProbeRun], fusion: Fusion) -> list[Probe]:
        """Check each operation on counts, positions or ids in the loop, and return the routings still to test.

        Raises `Decline` if such an operation may act differently at a size that was not traced. Once no routings are
        returned, `size_tests` holds the conditions on a call's sizes under which the result is valid.
        """
        self._sizes = SizeFits(self._example, {run: run.region.nodes for run in runs}, self._fixed)
        self.capacity, self._has_rule = self._capacity_of(runs, fusion), fusion.drops.limit is not None
        self._known = set() if self.capacity is None else set(parts(self.capacity))
        self._wanted: list[Probe] = []
        self.size_tests = []
        self._leaks: dict[Expression | None, Decline] = {}  # by the size that Python sees, or None for a count
        tests = self._tests_on_sizes(runs)
        self._branches = SizeBranches(tests, self._example.counts, self._fixed)

        sites: dict[Hashable, list[tuple[ProbeRun, Bound]]] = defaultdict(list)
        for run in runs:
            for bound in self._bounds_of(run):
                if bound.quantity is None or self._sizes.of(bound.quantity) is None:
                    sites[bound.site].append((run, bound))
        for uses in sites.values():
            self._claim_site(uses)
        if self._leaks:
            self._claim_leaks_together()

        for expression, source in self._sizes_in_use(runs):
            for step in steps_in(expression, self._known, len(self._example.counts)):
                tests.setdefault(step, source)
        tests = self._tests_in_kept_code(runs) | tests
        self._claim_ways(SizeBranches(tests, self._example.counts, self._fixed))
        return self._wanted

    def probe_for_largest(self, counts: Counts) -> Probe:
        """Take token axes of the sizes `counts` as the largest that are probed. Return the probe, which must be run."""
        self.largest, group = counts, self._routings.groups[0]
        self._asked.add((counts, group))
        return self._routings.alike_at(counts, group)

    def _bounds_of(self, run: ProbeRun) -> list[Bound]:
        if run not in self._bounds:
            self._bounds[run] = bounds_in(run.region, self._routings.top_k)
        return self._bounds[run]

    def _capacity_of(self, runs: Sequence[ProbeRun], fusion: Fusion) -> Expression | None:
        """Return the experts' capacity as an expression in the sizes of the token axes, or None if they have none."""
        if (limit := fusion.drops.limit) is None:
            return self._capacity_in_weights() if self._first.trusts_zeros else None
        node = capacity_node(runs[0].region, fusion)
        source = self._sizes.of(node) if node else limit.source
        if source is None:
            line = facts(node).source if node else None
            raise Decline("its capacity does not follow from the sizes of its inputs", line)
        return apply(max, apply(operator.add, source, limit.offset), limit.least)

    def _capacity_in_weights(self) -> Expression | None:
        """Return the expert capacity that code before the loop enforces by zeroing routing weights, or None.

        It is a constant or an expression in the sizes of the token axes.
        """
        region = self._first.region
        for node in reversed(self._flow.nodes):
            if any(self._flow.feeds(node, weights) for weights in region.edges.weights):
                for op in (op for op in facts(node).ops if op.target in _TESTS_OF_PLACES):
                    numbers = list(filter(is_number, node.all_input_nodes))
                    capacity = self._sizes.of(numbers[0]) if numbers else op.args[1]
                    if capacity is not None and (grows(capacity) or op.args[1] > 1):
                        return capacity
        return None

    def _tests_on_sizes(self, runs: Sequence[ProbeRun]) -> dict[Expression, SourceLine | None]:
        """Collect the expressions in token counts that the code branches on, each with its source line."""
        tests: dict[Expression, SourceLine | None] = {}
        for node in (node for run in runs for node in run.region.nodes if facts(node).escapes):
            if node.target is not targets.escape and (test := self._sizes.of(node)) is not None and grows(test):
                tests.setdefault(test, facts(node).source)
        return tests

    def _tests_in_kept_code(self, runs: Sequence[ProbeRun]) -> dict[Expression, SourceLine | None]:
        """Collect the branches on sizes in the code that the plan keeps, such as a router, whose shapes must hold.

        A rounded size counts as a branch if it first steps beyond the usual probes. A size that escapes into untraced
        Python is guarded to be no larger than in some probe.
        """
        if self._doubled is None:  # another tracer's graph has its sizes built in
            return {}
        numbers = {run: numbers_in_kept_code(run.region) for run in runs}
        sizes, rank = SizeFits(self._example, numbers, self._fixed), len(self.largest)
        self._usual_shapes = shapes = self._usual_shapes or {run.counts for run in runs}
        used = {(sizes.of(n), n.target, facts(n).escapes): facts(n).source for each in numbers.values() for n in each}
        tests: dict[Expression, SourceLine | None] = {}
        for (size, target, escapes), source in used.items():
            if size is None or not grows(size):
                continue
            if target is targets.escape:
                test = apply(operator.le, size, max(evaluate(size, run.counts) for run in runs))
                refusal = Decline("it hands a size to Python, so each size needs a probe", source)
                self.size_tests.append(SizeTest(test, refusal))
            elif escapes:
                tests[size] = source
            else:
                steps = steps_in(size, self._known, rank)
                tests |= {step: source for step in steps if len({evaluate(step, shape) for shape in shapes}) == 1}
        return tests

    def _sizes_in_use(self, runs: Sequence[ProbeRun]) -> Iterator[tuple[Expression, SourceLine | None]]:
        """Yield each token-dependent size that the loop computes with, as an expression with its source line.

        A size that only gives a new tensor its shape is left out.
        """
        for node in (node for run in runs for node in run.region.nodes):
            about, made = facts(node), tensor_of(node)
            is_factory = any(getattr(op.target, "overloadpacket", None) in FACTORIES for op in about.ops)
            if about.ops or about.views or (is_number(node) and about.from_values):
                for number in filter(is_number, node.all_input_nodes):
                    is_shape = is_factory and made is not None and facts(number).value in made.shape
                    if (size := self._sizes.of(number)) is not None and grows(size) and not is_shape:
                        yield size, about.source

    # The claims.

    def _claim_site(self, uses: list[tuple[ProbeRun, Bound]]) -> None:
        """Check that one operation on counts, positions or ids, such as a slice or a comparison, is safe to fuse.

        Depending on the limit that it applies, this queues more test routings, restricts the sizes of fused calls, or
        raises `Decline`.
        """
        is_growing = self._grows(uses)
        if uses[0][1].kind is Kind.LEAK:
            if is_growing and self._doubled:  # another tracer's graph has no Python left
                self._claim_leak(uses)
            return
        limits = self._limits(uses)
        constants = [abs(each.first.value) for each in limits if each.bound is not None and not grows(each.bound)]
        for limit in limits:
            if limit.first.is_outside:  # a slice that has cut nothing yet may leave fewer ids than tokens
                is_unseen = limit.bound is not None and not (grows(limit.bound) or limit.first.is_reached)
                if is_growing and is_unseen and self._doubled:  # another tracer's graph has its sizes built in
                    self._claim_constant(limit, max(constants))
            elif not is_growing:
                self._claim_on_ids(limit)
            elif limit.bound is None:
                self._claim_routed(limit)
            elif self._is_capacity(limit):
                if not self._has_rule:  # or else `limits` has overfilled each expert
                    self._overfill(limit)
            elif grows(limit.bound):
                self._claim_size(limit)
            else:  # where each expert has a constant of its own, the probes past the largest pass the others too
                self._claim_constant(limit, max(constants))

    def _limits(self, uses: list[tuple[ProbeRun, Bound]]) -> list[BoundUses]:
        """Group one operation's traced executions by the limit that each applies, such as the `n` in `rows[:n]`.

        Plain numbers that differ between the first two traces are taken to be counts that Python computed from the
        routing.
        """
        plain_uses = [(run, use) for run, use in uses if use.number is None and not use.is_routed]
        plain = [{use.value for run, use in plain_uses if run is each} for each in (self._first, self._doubled)]
        has_leaked = all(plain) and plain[0] != plain[1]
        limits: dict[Expression | None, BoundUses] = {}
        for run, use in uses:
            bound: Expression | None = None if use.is_routed or has_leaked else use.value
            if use.number is not None and (bound := self._sizes.of(use.number)) is not None and use.offset:
                bound = apply(operator.add, bound, use.offset)
            limits.setdefault(bound, BoundUses(bound)).uses.append((run, use))
        return list(limits.values())

    def _grows(self, uses: list[tuple[ProbeRun, Bound]]) -> bool:
        """Tell whether the value that an operation slices, compares or shifts grows with the number of tokens.

        Expert ids, top-k slots and the model's own sizes do not.
        """
        largest: dict[ProbeRun, float] = defaultdict(float)
        for run, use in uses:
            if run.has_usual_ids:
                largest[run] = max(largest[run], use.largest)
        if len({use.largest for _, use in uses}) == 1 and len({run.counts for run in largest}) > 2:
            return False
        if any(use.is_count for _, use in uses):
            return True
        use, size = uses[0][1], max(largest.values(), default=0)
        is_large = size > self._routings.experts + 2 and not (use.is_axis and size in self._fixed)
        if is_large and not use.of_activations:
            return True
        if self._first in largest and self._doubled in largest:
            return largest[self._first] != largest[self._doubled]
        if not use.is_axis:
            return False
        is_all_tokens = self._doubled is None and size and not size % self._first.region.tokens
        return len(set(largest.values())) > 1 or bool(is_all_tokens) or (is_large and facts(use.node).ragged)

    def _claim_on_ids(self, limit: BoundUses) -> None:
        """Check an operation that limits or tests a value of fixed range, such as an id. Raise `Decline` if unsafe.

        The first trace has shown all such values, but this may queue test routings that combine them in other ways.
        """
        use, routings = limit.first, self._routings
        if grows(limit.bound) and use.kind is not Kind.ARITHMETIC and not self._is_capacity(limit):
            raise Decline("it limits its ids, slots or features by the number of tokens", limit.source)
        if limit.bound is None or grows(limit.bound):
            return
        if use.kind in _TESTS and not self._picks_no_expert(limit):
            self._tests_on_ids.add(use.site)
        if self._may_combine_ids():
            self._want("combinations", routings.every_combination(math.prod(self.largest)))
        values = {each.largest for _, each in limit.uses}
        if use.kind is Kind.EQUALITY and use.elements == 1 and min(values) < use.value < max(values):
            if use.value not in values and use.value < routings.experts:
                raise Decline("it branches on a value of the routing that no probe has", limit.source)
        elif use.kind is Kind.ARITHMETIC and abs(use.value) > routings.experts and abs(use.value) not in self._fixed:
            # As in `id * constant + position`, which has room for only so many positions.
            self._claim_constant(limit, abs(use.value))

    def _picks_no_expert(self, limit: BoundUses) -> bool:
        """Tell whether an operation tests one expert's id for a value that none has, as `if id == num_experts` does.

        No combination of experts changes its result.
        """
        uses, experts = [use for run, use in limit.uses if run.has_usual_ids], self._routings.experts
        largest = max((use.largest for use in uses), default=0)
        is_on_one_id = largest == experts - 1 and all(use.elements == 1 for use in uses)
        return limit.first.kind is Kind.EQUALITY and is_on_one_id and limit.first.value >= experts

    def _may_combine_ids(self) -> bool:
        """Tell whether a test routing that pairs every two experts in a token is needed, and not yet queued.

        It is needed if the code compares ids with constants in several places, since choosing an expert takes only one.
        """
        is_possible = self._routings.has_combinations and self._doubled is not None
        return is_possible and len(self._tests_on_ids) > 1 and "combinations" not in self._asked

    def _claim_routed(self, limit: BoundUses) -> None:
        """Raise `Decline` if an operation limits a count or a position by a routing-dependent value in an unsafe way.

        One count may limit another, as the start of an expert's rows does their end. An unknown function, or a branch
        that went both ways in the traces, is unsafe. Code that compares counts may have a special case for equal ones,
        so this queues a test routing with those.
        """
        signs = {math.copysign(1, use.largest - use.value) for _, use in limit.uses if use.largest != use.value}
        is_branch = limit.first.kind in _TESTS and all(use.elements == 1 for _, use in limit.uses)
        if (is_branch and len(signs) > 1) or limit.first.kind is Kind.OTHER:
            raise self._unclaimed(limit)
        if limit.first.kind in _TESTS and self._is_on_counts(limit) and len(self._routings.groups) > 1:
            self._want("balanced", self._routings.balanced())

    def _is_capacity(self, limit: BoundUses) -> bool:
        """Tell whether the limit that an operation puts on a count is the experts' capacity, at untraced sizes too.

        If so, its expression is noted as known, and needs no further checks.
        """
        use = limit.first
        if self.capacity is None or limit.bound is None or use.kind is Kind.OTHER:
            return False
        if use.is_axis:
            distances = {1}
        elif use.kind in _TESTS and self._is_on_counts(limit):
            distances = {0, 1} if use.kind is Kind.COMPARISON else set()
        else:  # positions may count from one or have a spare, and the probes that overfill an expert cover them all
            distances = {-1, 0, 1, 2, 3}
        shapes = self._branches.shapes_like(list({run.counts for run, _ in limit.uses}))
        bound, capacity = limit.bound, self.capacity
        if all(use.first_beyond(evaluate(bound, shape)) - evaluate(capacity, shape) in distances for shape in shapes):
            self._known.update(parts(bound))
            return True
        return False

    def _overfill(self, limit: BoundUses) -> None:
        """Queue test routings that exceed an expert capacity which is enforced by zeroing routing weights.

        That code stays outside the fused op. If no test can exceed the capacity but a real call could, only calls that
        stay below it run fused.
        """
        assert self.capacity is not None
        lengths = (2**power for power in range(3, math.prod(self.largest).bit_length()))
        if length := next((n for n in lengths if n > evaluate(self.capacity, self._long(n, -1)) + 2), None):
            self._probe_each_expert(limit, [length])
        elif limit.first.kind in (Kind.SLICE, *_TESTS) and not self._is_tight(limit):
            self._keep_out_of_reach(limit)

    def _is_on_counts(self, limit: BoundUses) -> bool:
        """Tell whether an operation limits a tensor of about one value for each expert, or fewer, such as counts.

        A mask with a value for each token is larger.
        """
        return max(use.elements for _, use in limit.uses) <= self._routings.experts + 1

    def _claim_constant(self, limit: BoundUses, largest: float) -> None:
        """Check an operation that applies a constant to a count or a position, as in `rows[:256]`.

        This queues test routings that go past the constant, or lets only calls too small to reach it run fused, or
        raises `Decline`. `largest` is the largest constant that the same operation uses, for any expert.
        """
        use = limit.first
        size, kind = abs(use.value), use.kind
        if kind is Kind.OTHER or (kind not in _TESTS and not float(size).is_integer()):
            raise self._unclaimed(limit)
        if kind in _TESTS:
            asks_if_empty = use.first_beyond(size) <= 1 and (kind is Kind.COMPARISON or use.value <= 0)
            if not asks_if_empty:
                self._keep_out_of_reach(limit)
            elif not self._is_on_counts(limit):
                self._probe_each_expert(limit, [3])
        elif kind is Kind.DIVISION:
            if size not in (1, self._routings.top_k) or (use.quantity and use.is_count):
                self._probe_past(limit, [size - 1, size, size + 1, 2 * size + 1])
        elif kind is Kind.ARITHMETIC:
            if size and not (size > 1 and size in self._fixed and use.is_product):
                self._probe_past(limit, [largest, largest + 2])
        elif self._probe_past(limit, [largest + 2]):
            for axis in range(len(self.largest) - 1):
                if not self._wanted and not limit.is_reached and self._example.sees_sequences:
                    self._probe_each_expert(limit, [largest + 2], axis)
            if not self._wanted and not limit.is_reached:
                self._keep_out_of_reach(limit)

    def _claim_size(self, limit: BoundUses) -> None:
        """Check an operation that limits a count by a value that grows with the tokens, and is not the capacity.

        If need be, this queues more test routings, lets only calls that stay below the limit run fused, or raises
        `Decline`.
        """
        use, bound = limit.first, limit.bound
        assert bound is not None
        has_offset = any(abs(each) > 2 for each in _offsets(bound, self._known))
        # A row's place in its group, as in `arange(n) - starts[ids]`, is no distance from a limit.
        is_distance = use.is_difference and not all(each.is_positions for _, each in limit.uses)
        if use.kind in (Kind.ARITHMETIC, Kind.DIVISION) and not has_offset and not is_distance:
            return  # the operation only turns one numbering of the (token, expert) pairs into another
        if not limit.is_reached:
            if has_offset or not self._is_tight(limit):
                self._keep_out_of_reach(limit)
        elif has_offset or use.kind is Kind.OTHER or (use.kind in _TESTS and self._is_on_counts(limit)):
            raise self._unclaimed(limit)
        else:
            self._probe_each_expert(limit, [5])

    def _is_tight(self, limit: BoundUses) -> bool:
        """Tell whether a limit on a count is just the count's natural maximum, and so never cuts anything off.

        The evidence is that the count comes up to the limit in traces of several input shapes.
        """
        assert limit.bound is not None
        shapes = {run.counts for run, use in limit.uses if 0 <= use.first_beyond(use.value) - use.largest <= 2}
        varies = all(
            len({math.prod(each[n] for n in axes) for each in shapes}) > 1 for axes in self._example.visible_axes
        )
        is_smooth = not any(steps_in(limit.bound, self._known, len(self.largest)))
        return is_smooth and bool(shapes) and (self._doubled is None or (varies and self.largest in shapes))

    def _keep_out_of_reach(self, limit: BoundUses) -> None:
        """Add a size condition, so that calls with enough tokens to reach a limit in the code do not run fused.

        Raises `Decline` if that would exclude even small calls, or if the limit is a comparison that a trace has
        crossed.
        """
        use, tokens = limit.first, self._example.token_count
        assert limit.bound is not None
        rows = self._first.region.tokens * self.most_repeats / evaluate(tokens, self._first.counts)
        most = max(rows, *(each.largest / evaluate(tokens, run.counts) for run, each in limit.uses))
        bound = limit.bound if use.value >= 0 else apply(operator.neg, limit.bound)
        test = apply(
            operator.le if use.is_inclusive else operator.lt, apply(operator.mul, math.ceil(most), tokens), bound
        )
        fewest = min(MIN_GUARDED_TOKENS, math.prod(self.largest))
        shapes = self._branches.shapes_like([run.counts for run, _ in limit.uses])
        is_distant = all(evaluate(test, shape) for shape in shapes if math.prod(shape) <= fewest)
        if not is_distant or (limit.is_reached and use.kind in _TESTS):
            raise self._unclaimed(limit)
        self._known.update(parts(limit.bound))
        reason = "it has a limit" + ("" if grows(bound) else f" of {abs(use.value):,}") + ", which no probe reaches"
        self.size_tests.append(SizeTest(test, Decline(reason, limit.source)))

    def _claim_leak(self, uses: list[tuple[ProbeRun, Bound]]) -> None:
        """Note that a count escapes into untraced Python. If it is a size, let no call with a larger one run fused.

        Raises `Decline` if the count is a key of a set or a dict.
        """
        largest: dict[Counts, float] = defaultdict(float)
        for run, use in uses:
            largest[run.counts] = max(largest[run.counts], use.largest)
        limit = BoundUses(None, uses)
        if limit.first.node.kwargs.get("is_key"):
            raise Decline("it looks a size or a count up in a set or a dict", limit.source)
        refusal = Decline("it hands a count to Python, so each size needs a probe", limit.source)
        size = self._sizes.fit(set(largest.items()))
        self._leaks.setdefault(size if grows(size) else None, refusal)
        if size is not None and grows(size):
            self.size_tests.append(SizeTest(apply(operator.le, size, max(largest.values())), refusal))
            for axis in range(len(self.largest) - 1):
                if evaluate(size, self._long(MANY_SEQUENCES, axis)) > evaluate(size, self._long(MANY_SEQUENCES, -1)):
                    self._want_alike(self._long(MANY_SEQUENCES, axis), each_expert=False)

    def _claim_leaks_together(self) -> None:
        """Queue test routings with long token axes, for code that hands counts or sizes to untraced Python.

        Unless it hands over just one size, only calls with no more tokens than the largest probe may run fused. Python
        may multiply two sizes, as nested loops do.
        """
        tokens, token_count = math.prod(self.largest), self._example.token_count
        if None in self._leaks or len(self._leaks) > 1:
            test = apply(operator.le, token_count, evaluate(token_count, self.largest))
            self.size_tests.append(SizeTest(test, next(iter(self._leaks.values()))))
        if len(self.largest) > 1 and self._example.sees_sequences:
            for longest in self._long_shapes(tokens):
                # If the guard refuses that shape, its probe only lets more calls in, which is not worth a slow trace.
                if not self.loops_over_tokens or all(evaluate(test.condition, longest) for test in self.size_tests):
                    self._want_alike(longest, each_expert=False)
        if any(self._leaks) and not self.loops_over_tokens:  # a size may change what any one expert does
            probe, *others = self._routings.every_expert_at(self.largest)
            if not others:
                self._want(("every expert", self.largest, 0), probe)
        if len(self._routings.groups) <= FEW_GROUPS:
            # A loop over tokens is slow to trace. Its largest probe is small, and so are these.
            for shape in self._long_shapes(MIN_GUARDED_TOKENS if tokens >= MIN_GUARDED_TOKENS else 8):
                self._want_alike(shape, each_expert=True)

    def _claim_ways(self, branches: SizeBranches) -> None:
        """Queue test routings for each path through the code's branches on sizes, and let only those paths run fused.

        Each path is tested with every expert in use, and with all tokens sent to the same experts.
        """
        most = math.prod(self.largest)
        ways = branches.within(lambda shape: math.prod(shape) <= most and self._can_have(shape))
        for way, shapes in ways.items():
            if not way == branches.way(self._first.counts) == branches.way(self.largest):
                shapes.sort(key=lambda each: (math.prod(each), each[-1]))
                for shape in self._shapes_for_every_expert(shapes):
                    for index, probe in enumerate(self._routings.every_expert_at(shape)):
                        self._want(("every expert", shape, index), probe)
                is_few = len(self._routings.groups) <= FEW_GROUPS
                self._want_alike(shapes[0], each_expert=is_few)
                self._want_alike(shapes[-1], each_expert=is_few and self.capacity is not None)
        self.shapes_of_ways = [min(shapes, key=math.prod) for shapes in ways.values()]
        self.size_tests += branches.guard(list(ways))

    # The probes that the claims rest on.

    def _shapes_for_every_expert(self, shapes: list[Counts]) -> list[Counts]:
        """Choose among one path's `shapes`, which are sorted by size, those to probe with every expert in use.

        With the first and last of `shapes`, they give each axis two sizes if it can have two. Or else a size that the
        experts compute with could pass for a constant.
        """

        def with_enough_tokens(options: list[Counts]) -> Counts:
            return next((each for each in options if math.prod(each) >= math.prod(self._first.counts)), options[-1])

        chosen = [with_enough_tokens(shapes)]
        for axis in range(len(self.largest)):
            sizes = {each[axis] for each in (shapes[0], shapes[-1], *chosen)}
            if len(sizes) == 1 and (others := [each for each in shapes if each[axis] not in sizes]):
                chosen.append(with_enough_tokens(others))
        return chosen

    def _probe_past(self, limit: BoundUses, lengths: list[float]) -> bool:
        """Queue test routings that give experts each of `lengths` tokens, to go past a limit, and return True.

        If they are too long to trace, let only calls that stay below the limit run fused instead, and return False.
        """
        if max(lengths) > math.prod(self.largest):
            self._keep_out_of_reach(limit)
            return False
        self._probe_each_expert(limit, lengths)
        return True

    def _probe_each_expert(self, limit: BoundUses, lengths: Sequence[float], *axes: int) -> None:
        """Queue test routings that give every expert each of `lengths` tokens, or only a few if all run alike.

        The tokens lie along each of `axes` in turn, or by default along each axis that may be counted.
        """
        each_expert = len(self._routings.groups) <= FEW_GROUPS or not self._is_alike_for_all(limit)
        for length in lengths:
            for axis in axes or self._routings.counted_axes:
                self._want_alike(self._long(max(int(length), 1), axis), each_expert)

    def _is_alike_for_all(self, limit: BoundUses) -> bool:
        """Tell whether all experts share a limit in the code: each runs the operation, or it runs once before them."""
        nodes = [use.node for run, use in limit.uses if run is self._first]
        if len(nodes) != 1:
            return bool(nodes) and not len(nodes) % self._routings.experts
        matmuls = [
            node
            for node in self._first.region.nodes
            if any(isinstance(op.target, Contraction) for op in facts(node).ops)
        ]
        return all(self._flow.feeds(nodes[0], matmul) for matmul in matmuls)

    def _long(self, length: int, axis: int) -> Counts:
        """Return sizes for the input's token axes: `length` on `axis`, and 1 on the others.

        For another tracer's graph, return the only shape that the graph takes.
        """
        rank = len(self.largest)
        return tuple(length if each == axis % rank else 1 for each in range(rank)) if self._doubled else self.largest

    def _long_shapes(self, length: int) -> list[Counts]:
        """Return sizes for the input's token axes that have `length` on one axis, for each that may be counted."""
        return [self._long(length, axis) for axis in self._routings.counted_axes]

    def _can_have(self, shape: Counts) -> bool:
        return self._doubled is not None or shape == self._example.counts

    def _want_alike(self, shape: Counts, each_expert: bool) -> None:
        """Queue a test routing of this shape whose tokens all choose the same `top_k` experts.

        With `each_expert`, queue one for each group of `top_k` experts, so that all are covered.
        """
        for group in self._routings.groups[: None if each_expert else 1]:
            self._want((shape, group), self._routings.alike_at(shape, group))

    def _want(self, key: Hashable, probe: Probe) -> None:
        if key not in self._asked:
            self._asked.add(key)
            self._wanted.append(probe)

    @staticmethod
    def _unclaimed(limit: BoundUses) -> Decline:
        reason = f"it {limit.first.kind.value} a count or a position, other than for one capacity that all experts have"
        return Decline(reason, limit.source)


def _offsets(expression: Expression, known: set[Expression]) -> Iterator[float]:
    """Yield the constants that are added or subtracted within a size expression, outside its `known` parts."""
    if isinstance(expression, Apply) and expression not in known:
        for operand in expression.operands:
            if is_constant(operand) and expression.function in (operator.add, operator.sub):
                yield operand
            yield from _offsets(operand, known)
