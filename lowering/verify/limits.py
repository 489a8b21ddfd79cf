"""Makes probes on both sides of each threshold, mask and capacity that a block has shown."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from moe_compiler.lowering.capture.recorder import Override
from moe_compiler.lowering.decline import CannotRun, Decline
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir.selection import Comparison, Form
from moe_compiler.lowering.replace.fusion import Fusion
from moe_compiler.lowering.size_expressions import Counts
from moe_compiler.lowering.verify.drops import DropFinder, ProbeRun
from moe_compiler.lowering.verify.probes import Probe, Routings, in_turn

MAX_CROWDS = 16
MAX_CROWD_TOKENS = 16384
ROOM = 4  # the pairs that an expert's capacity should keep in a probe of unusual ids, weights or flags


@dataclass(frozen=True)
class Filling:
    """An override that fills a mask with one value."""

    value: int

    def __call__(self, flags: torch.Tensor) -> None:
        flags.fill_(self.value)


def usual_mask_test(region: Region, usual_probe: Mapping[str, Any]) -> Comparison | None:
    """Return the comparison (`== 0` or `!= 0`) by which a mask keeps a token, or None if the loop has no mask.

    `usual_probe` holds the mask value with which no token was dropped.
    """
    return Comparison("eq" if usual_probe.get("flags") == Filling(0) else "ne", 0) if region.flags else None


def passing(tests: Sequence[Comparison]) -> list[float]:
    """Return 64 distinct positive routing weights that lie above all the thresholds in `tests`."""
    highest = max([0, *(test.constant for test in tests)])
    return [(1 + highest) * (1 + step / 64) for step in range(64)]


def tokens_for_room(
    routings: Routings, finder: DropFinder, fusion: Fusion, trace: Callable[[Probe], list[ProbeRun]]
) -> int:
    """Return how many tokens a probe needs for a capacity that grows with them to keep a few pairs, or else 0.

    Such a capacity may be zero for the few tokens of most probes, which would then show nothing. `trace` runs a probe.
    """
    limit = fusion.drops.limit
    has_capacity = not isinstance(limit.source, int) if limit else any(run.has_zeros for run in finder.runs)
    if not has_capacity:
        return 0
    group = max(routings.groups, key=lambda group: any(finder.experts[expert] for expert in group))
    tokens, most = ROOM, max(run.region.tokens for run in finder.runs)
    while tokens < most:
        with suppress(CannotRun):  # as a top-k over too few tokens does
            run = trace(Probe("few tokens", 2, torch.tensor(group).repeat(tokens, 1)))[0]
            with_results = sum(bool(run.lifted.mixtures[index]) for index in run.lifted.mixture_of.tolist())
            if ((run.capacity(limit) or 0) if limit else with_results) >= ROOM:
                break
        tokens *= 2
    return tokens


def around_tests(routings: Routings, finder: DropFinder, constants: set[int]) -> Iterator[tuple[Probe, bool]]:
    """Yield test routings on both sides of each weight threshold and mask, with whether the block must run each.

    `constants` are those that the code compares integers with, which a mask's labels may be.
    """
    region, tests = finder.runs[0].region, finder.weight_tests
    if region.weights and tests:
        high, values = passing(tests)[0], neighbours(tests, tensor(region.weights).dtype)
        has_several = len({test.constant for test in tests}) > 1  # one may let NaN pass, and another not
        for value in [*values, math.nan] if has_several else values:
            yield replace(routings.shared(f"routing weights of {value:g}"), weights=in_turn([value, high])), False
        probe = routings.every_expert_repeated("weights around its threshold for every expert", len(values) + 1)
        yield replace(probe, weights=in_turn([*values, high])), False
        for some in ([0.0], [-1.0], [*values, high], [*(value for value in values if value >= 0), high]):
            yield replace(routings.varied("weights around its threshold", 24), weights=routings.drawing(some)), False
    if flags := flags_of(region):
        is_table, is_boolean = flags is region.ids, tensor(flags).dtype == torch.bool
        if not is_table:
            for some in ([0.0], [1.0], [0.0, 1.0]):
                yield replace(routings.varied("a mask", 12), flags=routings.drawing(some)), len(some) > 1
            probe = routings.every_expert_repeated("a mask for every expert", 2)
            yield replace(probe, flags=in_turn([0, 1])), True
        if not is_boolean:
            labels = flag_values(tensor(flags).dtype, is_table, constants)
            probe = routings.varied("other flags than 0 and 1", 2 * max(8, 3 * len(labels)))
            yield replace(probe, flags=routings.drawing(labels), is_usual=False), False
            if not is_table and len(labels) * routings.experts <= MAX_CROWD_TOKENS:
                probe = routings.every_expert_repeated("other flags than 0 and 1 for every expert", len(labels))
                yield replace(probe, flags=in_turn(labels), is_usual=False), False


def around_tests_at(counts: Counts, routings: Routings, finder: DropFinder, constants: set[int]) -> Iterator[Probe]:
    """Yield test routings on both sides of each weight threshold and mask, for token axes of the sizes `counts`."""
    region, tests, tokens = finder.runs[0].region, finder.weight_tests, math.prod(counts)
    probe = routings.every_expert_at(counts)[0]

    def fills(values: Sequence[float]) -> list[Override]:  # as few as give each value a token
        return [in_turn(values[start : start + tokens]) for start in range(0, len(values), tokens)]

    if region.weights and tests:
        for fill in fills(neighbours(tests, tensor(region.weights).dtype)):
            description = f"weights around its threshold, and tokens of the shape {list(counts)}"
            yield replace(probe, description=description, weights=fill)
    if region.edges.mask and region.flags:
        labels, is_usual = mask_values(region.flags, constants)
        for fill in fills(labels):
            description = f"a mask, and tokens of the shape {list(counts)}"
            yield replace(probe, description=description, flags=fill, is_usual=is_usual)


def mask_values(mask: Node, constants: set[int]) -> tuple[list[int], bool]:
    """Return the values to probe a mask with, and whether those are only the usual 0 and 1."""
    dtype = tensor(mask).dtype
    return ([0, 1], True) if dtype == torch.bool else (flag_values(dtype, False, constants), False)


def flags_of(region: Region) -> Node | None:
    """Return the node of the mask or the table of flags whose values a probe can set, if the loop has one."""
    return region.flags or (region.ids if region.layout.form is Form.LAST else None)


def flag_values(dtype: torch.dtype, is_table: bool, constants: set[int]) -> list[int]:
    """Return the values to probe a mask with, or the chosen entries of a table of flags, if `dtype` is not bool."""
    if is_table:
        return [1, 2, *([-1] if dtype.is_floating_point else [])]
    near = {constant + step for constant in (0, 2, *constants) for step in (-1, 0, 1)}
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return sorted(each for each in near if limits.min <= each <= limits.max)


def neighbours(tests: Sequence[Comparison], dtype: torch.dtype) -> list[float]:
    """Return routing weights to probe: zero, -1, and each threshold with its two nearest values in `dtype`."""
    values = [0.0, -1.0]
    for constant in (torch.tensor(test.constant, dtype=dtype) for test in tests if test.constant):
        values += [
            float(each) for each in (constant, constant.nextafter(constant - 1), constant.nextafter(constant + 1))
        ]
    return list(dict.fromkeys(values))


def around_capacity(
    routings: Routings, finder: DropFinder, fusion: Callable[[], Fusion], usual_flag: int | None
) -> Iterator[Probe]:
    """Yield test routings that overfill the experts' capacity at several sizes, until every expert has overflowed.

    The caller must run each before it takes the next, since the inferred capacity in `fusion()` may change.
    `usual_flag` is the mask's value for a kept token, or None if there is no mask.
    """
    region, is_ranked = finder.runs[0].region, any(run.lifted.rankings for run in finder.runs)
    overflowing = [run.region.tokens for run in finder.runs if overfilled(run, fusion()) or run.has_zeros]
    if not overflowing and not is_ranked:
        return
    least, top_k, everyone = max(min(overflowing, default=0), 12), routings.top_k, range(routings.experts)
    limit = fusion().drops.limit
    if limit and isinstance(limit.source, int):
        least = min(least, max(2 * (limit.source + 2), 12))

    def crowd(pool: Sequence[int], batch: int, length: int, levels: int = 64) -> Probe:
        probe = routings.crowded(pool, batch, length)
        if is_ranked:  # few levels make ties
            values = passing(finder.weight_tests)[:: 64 // levels]
            probe = replace(probe, weights=routings.drawing([*values, *(-each for each in values[: levels // 4])]))
        if usual_flag is not None:
            probe = replace(probe, flags=routings.drawing([usual_flag] * 7 + [1 - usual_flag]))
        return probe

    for batch, extra, levels in ((1, 1, 64), (3, 0, 4), (2, 5, 64), (1, 2 * least + 7, 64)):
        yield crowd(everyone[: top_k + (batch == 3)], batch, min(least + extra, MAX_CROWD_TOKENS // batch), levels)
    tests = finder.weight_tests if region.weights else []
    if tests or region.edges.mask:  # these show whether a pair that fails a test takes up a place
        probe = crowd(everyone[:top_k], 1, min(2 * least + 7, MAX_CROWD_TOKENS))
        if region.weights and tests:
            values = [*neighbours(tests, tensor(region.weights).dtype), *passing(tests)[:24]]
            yield (probe := replace(probe, weights=routings.drawing(values)))
        yield replace(probe, ids=probe.ids[:1].repeat(len(probe.ids), 1))  # which overfills each slot too
    if not (limit := fusion().drops.limit) or region.layout.form is Form.LISTS:
        return
    if isinstance(limit.source, int):
        capacity = limit.source + limit.offset
        yield from (crowd(everyone[:top_k], 1, count) for count in (capacity, capacity + 1) if count > 0)

    # An expert that no probe has filled might have no limit, or another one.
    length, size = min(max(2 * least, 16 * routings.experts // top_k), MAX_CROWD_TOKENS), routings.experts // 2
    for attempt in itertools.count():
        seen = set().union(*(overfilled(run, fusion()) for run in finder.runs))
        if not (unseen := [e for e in everyone if e not in seen and finder.experts[e] is not None]):
            return
        if attempt == MAX_CROWDS:
            raise Decline("its capacity is too large for the probes to fill every expert")
        probe = crowd(unseen[: max(size, 1)], 1, length)
        if size < top_k and limit.queue.scope == "slot":  # each slot must have one expert for all tokens
            probe = replace(probe, ids=probe.ids[:1].repeat(length, 1))
        elif size < top_k and not fusion().ids_in_range:  # only repeated ids can fill this expert
            probe = replace(probe, ids=torch.full_like(probe.ids, unseen[0]))
        yield probe
        if not overfilled(finder.runs[-1], fusion()) >= set(unseen[: max(size, 1)]):
            size //= 2
            length = min(2 * length, MAX_CROWD_TOKENS) if isinstance(limit.source, int) else length


def overfilled(run: ProbeRun, fusion: Fusion) -> set[int]:
    """Return the experts that were offered more tokens than their capacity in a probe run."""
    limit, ids = fusion.drops.limit, run.tested(fusion)
    if limit is None or ids is None or (places := run.places(fusion, limit.queue)) is None:
        return set()
    return set(ids[places >= (run.capacity(limit) or 0)].tolist()) - {fusion.choices}
