"""Decides which ranks hold which experts, and which part of the experts' inner width."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..arguments import check_count
from ..lowering.ir.block import MAX_EXPERTS

Placement = tuple[tuple[int, ...], ...]  # the experts of each rank


def even_parts(count: int, ranks: int, unit: int = 1) -> list[range]:
    """Split `range(count)` into a range for each rank, as evenly as cuts at multiples of `unit` allow.

    The first ranks get the larger parts.
    """
    units = -(-count // unit)
    ends = [min(unit * (rank * (units // ranks) + min(rank, units % ranks)), count) for rank in range(ranks + 1)]
    return [range(start, end) for start, end in itertools.pairwise(ends)]


def checked(placement: Any, experts: int, ranks: int) -> Placement:
    """Validate a user's placement and return it as tuples. For None, give each rank a range of consecutive experts."""
    if placement is None:
        return tuple(map(tuple, even_parts(experts, ranks)))
    rows = placement.tolist() if isinstance(placement, Tensor) else placement
    if not isinstance(rows, Sequence) or not all(
        isinstance(row, Sequence) and not isinstance(row, str) for row in rows
    ):
        raise TypeError("placement: expected a list of experts for each rank")
    if len(rows) != ranks:
        raise ValueError(f"placement: expected a list for each of {ranks} ranks, got {len(rows)}")
    for rank, row in enumerate(rows):
        if strays := [expert for expert in row if type(expert) is not int or not 0 <= expert < experts]:
            raise ValueError(f"placement: expected experts from 0 to {experts - 1}, and rank {rank} has {strays[0]!r}")
        if len(set(row)) < len(row):
            raise ValueError(f"placement: rank {rank} has expert {Counter(row).most_common(1)[0][0]} twice")
    if missing := sorted(set(range(experts)).difference(*rows)):
        raise ValueError(f"placement: no rank has expert {missing[0]} of {experts}")
    return tuple(map(tuple, rows))


def balance(load: Tensor | Sequence[float], ranks: int, *, replicas: int = 0) -> list[list[int]]:
    """Return a placement for `parallelize` that evens out the ranks' work: a list of experts for each rank.

    The ranks' numbers of experts differ by at most one.

    Args:
        load: the tokens that each expert got, as `expert_load` gives them.
        ranks: the number of ranks that split the experts.
        replicas: the number of extra copies to give to the busiest experts, for inference.
    """
    counts = load.tolist() if isinstance(load, Tensor) else load
    if not isinstance(counts, Sequence) or not all(isinstance(n, (int, float)) and 0 <= n < math.inf for n in counts):
        raise ValueError("load: expected a count that is not negative for each expert")
    check_count("load", len(counts), MAX_EXPERTS, "experts")
    check_count("ranks", ranks, MAX_EXPERTS, "ranks")
    if type(replicas) is not int or not 0 <= replicas <= min(len(counts) * (ranks - 1), MAX_EXPERTS):
        raise ValueError(f"replicas: expected 0 to {min(len(counts) * (ranks - 1), MAX_EXPERTS)}, got {replicas!r}")

    copies, busiest = [1] * len(counts), [(-float(count), expert) for expert, count in enumerate(counts)]
    heapq.heapify(busiest)
    for _ in range(replicas):
        copies[expert := heapq.heappop(busiest)[1]] += 1
        if copies[expert] < ranks:
            heapq.heappush(busiest, (-counts[expert] / copies[expert], expert))

    # Deal the experts out in rounds, so that no rank fills up early: the heaviest remaining copy goes to the least
    # loaded of the ranks that have the fewest experts.
    placement, work = [list[int]() for _ in range(ranks)], [0.0] * ranks
    for expert in sorted(range(len(counts)), key=lambda e: -counts[e] / copies[e]):
        for rank in heapq.nsmallest(copies[expert], range(ranks), key=lambda r: (len(placement[r]), work[r])):
            placement[rank].append(expert)
            work[rank] += counts[expert] / copies[expert]
    return [sorted(experts) for experts in placement]
