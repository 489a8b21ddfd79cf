"""Describes tokens that a caller has already sorted by expert, with a vector that says where each expert's rows lie."""

from __future__ import annotations

import enum

import torch
from torch import Tensor


class Grouping(enum.IntEnum):
    """The way in which a vector of integers divides sorted rows among the experts."""

    COUNTS = 0  # of each expert's rows
    ENDS = 1  # where each expert's rows end
    OFFSETS = 2  # where the first expert's rows start, and then the ends

    def experts(self, vector: Tensor) -> int:
        return len(vector) - (self is Grouping.OFFSETS)

    def of_counts(self, counts: Tensor) -> Tensor:
        """Return the vector for experts that have these numbers of rows."""
        ends = counts.cumsum(0)
        return (counts, ends, torch.cat([ends.new_zeros(1), ends]))[self]


def groupings_of(value: object, rows: int) -> list[Grouping]:
    """List the ways in which a value may divide exactly `rows` rows among two or more experts."""
    is_vector = isinstance(value, Tensor) and value.dim() == 1 and value.dtype in (torch.int32, torch.int64)
    if not isinstance(value, Tensor) or not is_vector or value.is_meta or len(value) < 2:
        return []
    ways = (Grouping.COUNTS, Grouping.OFFSETS, Grouping.ENDS)
    return [each for each in ways if each.experts(value) > 1 and covers(value, each, rows)]


def evenly(like: Tensor, grouping: Grouping, rows: int) -> Tensor:
    """Return a vector of the kind and dtype of `like` that divides `rows` rows about evenly among the experts."""
    experts = grouping.experts(like)
    counts = (torch.arange(rows, device="cpu") % experts).bincount(minlength=experts)
    return grouping.of_counts(counts).to(like.dtype)


# These are called by a plan's guard and graph, which hold a grouping as a plain integer.


def covers(vector: Tensor, grouping: int, rows: int) -> bool:
    """Tell whether a vector gives each of `rows` rows to exactly one expert. This waits for the vector's device."""
    values = vector.tolist()
    if grouping == Grouping.COUNTS:
        return min(values) >= 0 and sum(values) == rows
    is_started = values[0] == 0 if grouping == Grouping.OFFSETS else values[0] >= 0
    return is_started and values == sorted(values) and values[-1] == rows


def ids_of_rows(vector: Tensor, grouping: int, x: Tensor) -> Tensor:
    """Return the expert of each row of `x`, as `[tokens, 1]`. A row outside all groups gets an id of no expert."""
    bounds = vector.cumsum(0) if grouping == Grouping.COUNTS else vector.to(torch.int64, copy=True)
    rows = torch.arange(x.shape[0], device=x.device)
    ids = torch.bucketize(rows, bounds.to(x.device, non_blocking=True), right=True)[:, None]
    return ids - 1 if grouping == Grouping.OFFSETS else ids
