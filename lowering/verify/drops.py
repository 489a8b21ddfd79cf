"""Finds the simplest rule for dropping (token, expert) pairs that gives exactly the pairs of every probe."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from moe_compiler.lowering.capture.fake import leaves
from moe_compiler.lowering.capture.trace import Place, facts
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir import selection
from moe_compiler.lowering.ir.selection import Comparison, Queue
from moe_compiler.lowering.lift import Lifted, pairs
from moe_compiler.lowering.lift.experts import AnyExpert, Expert, Identity, Summand
from moe_compiler.lowering.lift.terms import distinct_rows
from moe_compiler.lowering.replace.fusion import Drops, Fusion, Limit
from moe_compiler.lowering.size_expressions import Counts

MAX_LEAST_CAPACITY = 64
MASK_TESTS = (Comparison("ne", 0), Comparison("eq", 0), Comparison("gt", 0), Comparison("eq", 1))

_ORDERS = (Queue(), Queue(by_slot=True), Queue("slot", True), Queue("sequence"), Queue("sequence", True))


class ProbeRun:
    """The outcome of tracing one probe: the (token, expert) pairs that were chosen, and those that were computed.

    The tables that its methods return are all `[tokens, slots]`.
    """

    def __init__(self, region: Region, lifted: Lifted, counts: Counts, trusts_zeros: bool, is_usual: bool) -> None:
        """Store one trace of an expert loop under a forced routing (`region`), and each token's experts (`lifted`).

        `counts` are the sizes of the token axes. With `is_usual`, every id and flag is one that a router gives.
        """
        self.region, self.lifted, self.trusts_zeros = region, lifted, trusts_zeros
        self.counts, self.sequences, self.has_usual_ids = counts, counts[0] if len(counts) > 1 else 1, is_usual
        self._places: dict[object, torch.Tensor] = {}

    @cached_property
    def sizes(self) -> dict[Place, int]:
        """The integers that the traced loop computes from sizes, keyed by their places in the code.

        The results of arithmetic come first: a loop's first visit before the others, and else the latest first.
        """
        nodes = [n for n in self.region.nodes if type(facts(n).value) is int and not facts(n).from_values]
        computed = [node for node in nodes if node.op == "call_function" and not facts(node).escapes]
        latest = sorted(computed[::-1], key=lambda node: facts(node).place.visit)
        return {facts(node).place: facts(node).value for node in [*latest, *nodes]}

    @property
    def has_zeros(self) -> bool:
        """Whether the code before the expert loop has dropped some (token, expert) pairs, by zeroing their weights."""
        weights = [each for each in map(tensor, self.region.edges.weights) if not each.is_meta]
        return self.trusts_zeros and not self.region.dense and any((each == 0).any() for each in weights)

    def constants(self) -> list[int]:
        """List the positive integer constants in the traced loop, in ascending order."""
        found = (each for node in self.region.nodes for each in leaves((node.args, node.kwargs), int))
        return sorted({each for each in found if type(each) is int and each > 0})

    def capacity(self, limit: Limit) -> int | None:
        """Return the most tokens that an expert may take in this trace, or None if the trace does not compute that."""
        source = limit.source if isinstance(limit.source, int) else self.sizes.get(limit.source)
        return None if source is None else max(source + limit.offset, limit.least)

    def chosen(self, fusion: Fusion) -> torch.Tensor:
        """Return the `[tokens, slots]` expert ids forced into this trace, with any out of range as `fusion.choices`."""
        ids = self.lifted.ids
        ids = torch.where(ids < 0, ids + fusion.choices, ids) if fusion.ids_wrap else ids
        return torch.where((ids >= 0) & (ids < fusion.choices), ids, fusion.choices)

    def weights(self, fusion: Fusion) -> torch.Tensor | None:
        """Return each slot's routing weight, or None if the block has none or their values are not known."""
        values = [self.region.values(edge) for edge in self.region.edges.weights]
        is_known = values and not any(each.is_meta for each in values)
        return pairs.for_slots(self.region, values, self.chosen(fusion)) if is_known else None

    def columns(self, fusion: Fusion) -> torch.Tensor:
        """Return, as `[tokens, slots]`, the index of each slot's weight among its token's, or -1 if unweighted."""
        return pairs.columns_for_slots(self.region, self.chosen(fusion))

    def tested(self, fusion: Fusion) -> torch.Tensor | None:
        """Return the `[tokens, slots]` expert ids that compete for capacity, with dropped ones set to `fusion.choices`.

        They are dropped by a mask, by a weight threshold that precedes the capacity limit, or as repeats. The result is
        None if the values that decide it are not known.
        """
        ids, drops = self.chosen(fusion), fusion.drops
        if drops.mask_test and self.region.flags:
            flags = tensor(self.region.flags).reshape(len(ids), -1)
            flags = pairs.in_slots(flags, ids, flags.shape[1] not in (1, ids.shape[1]))
            ids = torch.where(selection.passes(flags, *drops.mask_test.arguments), ids, fusion.choices)
        if drops.weight_test and self.weights(fusion) is None:
            return None
        ids = ids if drops.is_late else self.passing(ids, fusion)
        return selection.without_repeats(ids, fusion.choices, fusion.kept_repeat) if fusion.kept_repeat else ids

    def passing(self, ids: torch.Tensor, fusion: Fusion) -> torch.Tensor:
        """Return the expert ids, with "no expert" (`fusion.choices`) where the routing weight fails its threshold."""
        test = fusion.drops.weight_test
        if test is None or (weights := self.weights(fusion)) is None:
            return ids
        return torch.where(selection.passes(weights, *test.arguments), ids, fusion.choices)

    def places(self, fusion: Fusion, queue: Queue, favoured: torch.Tensor | None = None) -> torch.Tensor | None:
        """Return each (token, expert) pair's position in its expert's queue, or None if that cannot be known.

        The pairs that `favoured` marks win ties of weight.
        """
        key = (queue, replace(fusion.drops, limit=None), fusion.ids_wrap, fusion.kept_repeat, favoured is None)
        if key not in self._places:
            ids, weights = self.tested(fusion), self.weights(fusion)
            if ids is None or (queue.by_weight and weights is None):
                return None
            token, slot = torch.meshgrid(*map(torch.arange, ids.shape), indexing="ij")
            group = {"batch": 0 * slot, "slot": slot, "sequence": token // (len(ids) // self.sequences)}[queue.scope]
            keys = [slot] if queue.by_slot else []
            keys += [] if favoured is None else [~favoured]
            keys += [-weights.double()] if queue.by_weight and weights is not None else []
            lines, order = (group * (fusion.choices + 1) + ids).flatten(), torch.arange(ids.numel())
            for each in [*keys, lines]:  # the last key is the most significant
                order = order[each.flatten()[order].argsort(stable=True)]
            places = torch.arange(len(order)) - torch.searchsorted(lines[order], lines[order])
            self._places[key] = torch.empty_like(order).scatter_(0, order, places).view(ids.shape)
        return self._places[key]


def _as_lifted(summands: Iterable[Summand]) -> Counter[Summand]:
    """Count a token's experts as they are read from a trace.

    An MLP that is added twice with one routing weight, as from a table with a column for each expert, shows there as
    one MLP of twice the scale.
    """
    counts = Counter[Summand]()
    for (expert, column), times in Counter(summands).items():
        if isinstance(expert, Expert) and column is not None and times > 1:
            expert, times = replace(expert, scale=expert.scale * times), 1
        counts[expert, column] += times
    return counts


class DropFinder:
    """Finds the rule by which a block drops (token, expert) pairs.

    It keeps the probe runs that the rule has explained so far, since a later run may call for another rule.
    """

    def __init__(self, experts: Sequence[AnyExpert | None], shared: Sequence[AnyExpert]) -> None:
        """Prepare to infer which (token, expert) pairs a block drops, given its routed and shared experts.

        `experts` has an entry for each id, which is None if that id adds nothing. Every token runs through `shared`.
        """
        self.experts, self.shared = experts, shared
        self.runs: list[ProbeRun] = []
        self._forgives_ties = False  # the code ranks with an op that leaves the order of equal weights open

    @property
    def weight_tests(self) -> list[Comparison]:
        return list(dict.fromkeys(test for run in self.runs for test in run.lifted.weight_tests))

    def mismatch(self, run: ProbeRun, fusion: Fusion) -> str:
        """Return why the fused block would sum other experts for some token than a trace of the loop did, or ""."""
        if (ids := self.kept(run, fusion)) is None:
            if not any(run.lifted.mixtures) and run.tested(fusion) is not None:  # so it computed no capacity
                return "it skips every expert, although some pairs are not dropped"
            return "it drops pairs by values that the analysis cannot follow"
        weights, columns, slots = run.weights(fusion), run.columns(fusion), ids.shape[1]
        if fusion.drops.passes_token:
            ids = torch.where(ids != run.chosen(fusion), -1, ids)
        if run.trusts_zeros and weights is not None:
            ids = torch.where(weights == 0, fusion.choices, ids)
        experts = [*self.experts, None, Identity()]
        columns = torch.where(ids == fusion.choices, -1, columns)
        for mixture, *row in distinct_rows([run.lifted.mixture_of.numpy(), *ids.numpy().T, *columns.numpy().T])[0]:
            given = (
                (experts[e], None if column < 0 else column) for e, column in zip(row[:slots], row[slots:], strict=True)
            )
            wanted = _as_lifted((e, column) for e, column in [*given, *((e, None) for e in self.shared)] if e)
            if mixture not in run.lifted.undefined and (found := Counter(run.lifted.mixtures[mixture])) != wanted:
                return _difference(found, wanted)
        return ""

    def kept(self, run: ProbeRun, fusion: Fusion) -> torch.Tensor | None:
        """Return a trace's `[tokens, slots]` expert ids after masks, thresholds and capacity have dropped some pairs.

        Dropped ids become `fusion.choices`. The result is None if the values that decide it are not known.
        """
        ids, limit = run.tested(fusion), fusion.drops.limit
        if ids is None:
            return None
        passing = run.passing(ids, fusion)
        if limit is None or bool((passing == fusion.choices).all()):
            return passing
        favoured = self._present(run, fusion) if limit.queue.by_weight and self._forgives_ties else None
        places, capacity = run.places(fusion, limit.queue, favoured), run.capacity(limit)
        if places is None or capacity is None:
            return None
        return torch.where(places < capacity, passing, fusion.choices)

    def _present(self, run: ProbeRun, fusion: Fusion) -> torch.Tensor:
        """Return a `[tokens, slots]` mask of the slots whose expert's result is in the probe run's output."""
        ids, experts = run.chosen(fusion), [*self.experts, None]
        keys, inverse = distinct_rows(
            [run.lifted.mixture_of.numpy()[:, None], ids.numpy(), run.columns(fusion).numpy()]
        )
        summands: list[set[Summand]] = [set(each) for each in run.lifted.mixtures]
        return torch.tensor([(experts[e], None if c < 0 else c) in summands[m] for m, e, c in keys])[
            torch.from_numpy(inverse)
        ]

    def explain(self, run: ProbeRun, fusion: Fusion) -> Drops | None:
        """Return the simplest rule for dropping (token, expert) pairs that fits a new trace and all earlier ones.

        A rule combines a weight threshold, a mask and a capacity. The result is None if none fits.
        """
        known = {*self.experts, *self.shared, Identity()}
        if any(expert not in known for mixture in run.lifted.mixtures for expert, _ in mixture):
            return None  # dropping pairs cannot change what an expert computes
        runs, before = [run, *self.runs], self._forgives_ties
        rankings = {is_stable for each in runs for is_stable in each.lifted.rankings}
        for self._forgives_ties in [False, True] if rankings == {False} else [False]:
            for drops in self._rules(run, fusion, bool(rankings)):
                if not any(self.mismatch(each, replace(fusion, drops=drops)) for each in runs):
                    return drops
        self._forgives_ties = before
        return None

    def _rules(self, run: ProbeRun, fusion: Fusion, is_ranked: bool) -> Iterator[Drops]:
        """Yield candidate rules for dropping (token, expert) pairs: thresholds and masks first, then capacities."""
        weight_tests: Sequence[Comparison | None] = [
            *dict.fromkeys([*self.weight_tests, *run.lifted.weight_tests])
        ] or [None]
        mask_tests = MASK_TESTS if run.region.flags else (None,)
        has_identity = any(
            isinstance(e, Identity)
            for each in [run, *self.runs]
            for mixture in each.lifted.mixtures
            for e, _ in mixture
        )
        plain = [
            Drops(weight_test, mask_test, None, passes_token)
            for passes_token, weight_test, mask_test in itertools.product(
                [False, True] if has_identity else [False], weight_tests, mask_tests
            )
        ]
        yield from plain
        late = [replace(drops, is_late=True) for drops in plain if drops.weight_test]
        for drops in plain + late if fusion.ops.within_capacity else ():
            yield from (
                replace(drops, limit=each) for each in self._limits(run, replace(fusion, drops=drops), is_ranked)
            )

    def _limits(self, latest: ProbeRun, fusion: Fusion, is_ranked: bool) -> Iterator[Limit]:
        """Yield the capacity limits that keep as many (token, expert) pairs as were computed, in every probe run."""
        queues = [each for each in _ORDERS if each.scope != "sequence" or fusion.sequences_from]
        if is_ranked:
            queues = [replace(each, by_weight=True) for each in queues] + queues
        runs, constants = [latest, *self.runs], latest.constants()
        sizes = [run.sizes for run in runs]
        sources: dict[tuple[int, ...], Place | int] = {}  # by their values, since each expert may repeat the arithmetic
        for place in sizes[0]:
            if all(place in each for each in sizes):
                sources.setdefault(tuple(each[place] for each in sizes), place)
        options = [*sources.items(), *(((constant,) * len(runs), constant) for constant in constants)]
        leasts = [0, *(each for each in constants if each <= MAX_LEAST_CAPACITY)]
        bounds: dict[Queue, list[tuple[float, float]]] = {queue: [] for queue in queues}
        for run in runs:
            bounds = {queue: [*bounds[queue], each] for queue, each in self._bounds(run, fusion, list(bounds))}
        bounds = {queue: each for queue, each in bounds.items() if any(high < math.inf for _, high in each)}
        for least, offset, queue in itertools.product(leasts, (0, -1, 1), list(bounds)):
            for values, source in options if queue in bounds else ():
                capacities = (max(value + offset, least) for value in values)
                if all(low <= each <= high for each, (low, high) in zip(capacities, bounds[queue], strict=True)):
                    del bounds[queue]  # any other would keep the same pairs
                    yield Limit(queue, source, offset, least)
                    break

    def _bounds(
        self, run: ProbeRun, fusion: Fusion, queues: list[Queue]
    ) -> Iterator[tuple[Queue, tuple[float, float]]]:
        """Yield each queue with the least and the greatest capacity that explain which tokens a trace kept and dropped.

        A queue is the order in which experts fill. It is left out if no capacity fits.
        """
        if not queues or (ids := run.tested(fusion)) is None:
            return
        present = self._present(run, fusion)
        shows = torch.tensor([expert is not None for expert in [*self.experts, None]])[run.passing(ids, fusion)]
        if run.trusts_zeros and (weights := run.weights(fusion)) is not None:
            shows &= weights != 0
        is_told_apart = run.region.weights and not run.region.dense  # else a repeated id looks present in both slots
        is_first = is_told_apart or selection.without_repeats(ids, -1, "first") >= 0
        is_kept, is_dropped = shows & present & is_first, shows & ~present
        for queue in queues:
            places = run.places(fusion, queue, present if queue.by_weight and self._forgives_ties else None)
            if places is None:
                continue
            kept, dropped = places[is_kept], places[is_dropped]
            low, high = int(kept.max()) + 1 if len(kept) else 0, int(dropped.min()) if len(dropped) else math.inf
            if low <= high:
                yield queue, (low, high)


def _difference(found: Counter[Summand], wanted: Counter[Summand]) -> str:
    """Say how the (expert, weight) terms that a loop sums for a token differ from those that its routing gives."""
    if not wanted - found:
        return "a token gets more than its experts' results"
    if not found - wanted:
        return "a token loses an expert's result"
    if Counter(expert for expert, _ in found.elements()) == Counter(expert for expert, _ in wanted.elements()):
        return "a token's experts get other weights than the ones that were chosen with them"
    return "a token runs through other experts than the ones that were chosen for it"
