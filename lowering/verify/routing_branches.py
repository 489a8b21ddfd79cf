"""Repeats the probes of drop rules on each path that a loop's code takes through its branches on the routing.

A capacity, a threshold or a mask is inferred on one path. The probes that found another may not have triggered it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import torch

from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.replace.fusion import Fusion
from moe_compiler.lowering.verify import limits
from moe_compiler.lowering.verify.drops import DropFinder, ProbeRun
from moe_compiler.lowering.verify.probes import Probe, Routings, put_unusual_id

LEAST_TOKENS = 24


def other_paths(first: ProbeRun, probes: Mapping[ProbeRun, Probe]) -> list[Probe]:
    """Return the smallest probe for each path through the loop's code, other than that of the run `first`.

    Only probes count that leave the sizes, the weights and the mask alone, and in which some expert runs.
    """
    usual, smallest = _outcomes(first.region), dict[Hashable, Probe]()

    def path(region: Region) -> Hashable:
        turned = (site for site, outcome in _outcomes(region).items() if usual.get(site, outcome) != outcome)
        return frozenset(facts(node).place.site for node in region.nodes), frozenset(turned)

    for run, probe in sorted(probes.items(), key=lambda item: len(item[1].ids)):
        if probe.is_usual and not (probe.counts or probe.weights or probe.flags) and any(run.lifted.mixtures):
            smallest.setdefault(path(run.region), probe)
    smallest.pop(path(first.region), None)
    return list(smallest.values())


def _outcomes(region: Region) -> dict[Hashable, bool]:
    """Return the outcome of each test that always goes one way in a traced loop, by its place in the code."""
    seen: dict[Hashable, set[bool]] = defaultdict(set)
    for about in map(facts, region.nodes):
        if about.escapes and isinstance(about.value, bool):
            seen[about.place.site].add(about.value)
    return {site: outcomes.pop() for site, outcomes in seen.items() if len(outcomes) == 1}


def around_drop_rules(
    path: Probe, routings: Routings, finder: DropFinder, fusion: Fusion, constants: set[int]
) -> Iterator[Probe]:
    """Yield test routings that trigger each drop rule, and have the same experts in use as the probe `path`."""
    region, tests = finder.runs[0].region, finder.weight_tests
    probe = replace(path.repeated_to(LEAST_TOKENS), batch=1)
    if region.weights and tests:
        values = [*limits.neighbours(tests, tensor(region.weights).dtype), limits.passing(tests)[0]]
        description = f"{path.description}, and weights around its threshold"
        yield replace(probe, description=description, weights=routings.drawing(values))
    if region.edges.mask and region.flags:
        labels, is_usual = limits.mask_values(region.flags, constants)
        description = f"{path.description}, and a mask"
        yield replace(probe, description=description, flags=routings.drawing(labels), is_usual=is_usual)
    if overflowing := [math.prod(run.counts) for run in finder.runs if limits.overfilled(run, fusion)]:
        crowd = path.ids[:1].repeat(min(2 * min(overflowing) + len(path.ids), limits.MAX_CROWD_TOKENS), 1)
        yield Probe(f"{path.description}, and a crowd of tokens", 1, torch.cat([path.ids, crowd]))


def with_unusual_id(path: Probe, value: int | None) -> Probe:
    """Return the probe `path` and one more token, with the out-of-range id `value`, or a repeated id if it is None."""
    token = path.ids[:1].clone()
    what = put_unusual_id(token, value)
    return Probe(f"{path.description}, and {what}", 1, torch.cat([path.ids, token]), is_usual=value is None)
