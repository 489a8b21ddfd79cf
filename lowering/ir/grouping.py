"""Describes tokens that a caller has already sorted by expert, with a vector that says where each expert's rows lie."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import Tensor

Vector = Tensor | list[int]


class Grouping(enum.IntEnum):
    """The way in which a vector of integers divides sorted rows among the experts."""

    COUNTS = 0  # of each expert's rows
    ENDS = 1  # where each expert's rows end
    OFFSETS = 2  # where the first expert's rows start, and then the ends

    def experts(self, vector: Vector) -> int:
        return len(vector) - (self is Grouping.OFFSETS)

    def of_counts(self, counts: Tensor) -> Tensor:
        """Return the vector for experts that have these numbers of rows."""
        ends = counts.cumsum(0)
        return (counts, ends, torch.cat([ends.new_zeros(1), ends]))[self]

    def counts_in(self, vector: Tensor) -> Tensor:
        """Return each expert's number of rows, according to a vector of this kind. This undoes `of_counts`."""
        if self is Grouping.COUNTS:
            return vector
        return vector.diff() if self is Grouping.OFFSETS else vector.diff(prepend=vector.new_zeros(1))


def groupings_of(value: Any, rows: int) -> list[Grouping]:
    """List the ways in which a value may divide exactly `rows` rows among two or more experts."""
    if not _is_vector(value) or len(value) < 2:
        return []
    ways = (Grouping.COUNTS, Grouping.OFFSETS, Grouping.ENDS)
    return [each for each in ways if each.experts(value) > 1 and covers(value, each, rows)]


def _is_vector(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 1 and value.dtype in (torch.int32, torch.int64) and not value.is_meta
    return is_list_of_integers(value)


def evenly(like: Vector, grouping: Grouping, rows: int) -> Vector:
    """Return a vector of the kind and dtype of `like` that divides `rows` rows about evenly among the experts."""
    experts = grouping.experts(like)
    counts = (torch.arange(rows, device="cpu") % experts).bincount(minlength=experts)
    vector = grouping.of_counts(counts)
    return vector.tolist() if isinstance(like, list) else vector.to(like.dtype)


# These are called by a plan's guard and graph, which hold a grouping as a plain integer.


def is_list_of_integers(value: Any) -> bool:
    return type(value) is list and all(type(each) is int for each in value)


def covers(vector: Vector, grouping: int, rows: int) -> bool:
    """Tell whether a vector gives each of `rows` rows to exactly one expert. This waits for the vector's device."""
    values = vector if isinstance(vector, list) else vector.tolist()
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
