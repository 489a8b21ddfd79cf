"""Which (token, expert) pairs a block runs. Every way to choose them, or to drop some, ends as ids in slots.

An id outside `[0, experts)` adds nothing, so a pair is dropped by changing its id. The functions here are called by a
plan's graph, and none of them waits for the device.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Scope = Literal["batch", "sequence", "slot"]
Ranges = tuple[tuple[int, int], ...]


class Form(enum.Enum):
    """What the tensor holds that says which experts run."""

    SLOTS = enum.auto()  # [tokens, top_k] ids
    SEQUENCES = enum.auto()  # [batch, top_k] ids, for all tokens of a sequence
    TABLE = enum.auto()  # [tokens, experts] flags
    LAST = enum.auto()  # the same, of which only a token's last counts, since results overwrite one another
    GATES = enum.auto()  # [tokens, experts] weights, which a test or a limit thins out
    LISTS = enum.auto()  # [experts, n] tokens, or so many for each sequence
    CAPACITY_BUFFERS = enum.auto()  # the tokens themselves, which lie along one axis in an equal slab for each expert

    @property
    def has_ids(self) -> bool:
        return self in (Form.SLOTS, Form.SEQUENCES)

    @property
    def has_slot_for_each_expert(self) -> bool:
        return self in (Form.TABLE, Form.GATES, Form.LISTS)


@dataclass(frozen=True)
class Comparison:
    """With a constant. `is_negated` keeps `not (w <= c)` apart from `w > c`, which differ for NaN."""

    name: str
    constant: float
    dtype: torch.dtype | None = None  # in which the values are compared, if not in their own
    is_negated: bool = False

    @property
    def arguments(self) -> tuple[str, float, torch.dtype | None, bool]:
        return self.name, self.constant, self.dtype, self.is_negated


@dataclass(frozen=True)
class Queue:
    """The order in which an expert takes pairs until it is full."""

    scope: Scope = "batch"  # it has so many places for all pairs, for each sequence's, or for each slot's
    by_slot: bool = False  # all first choices come before any second one
    by_weight: bool = False  # the heaviest come first, and the order above breaks ties


def passes(values: Tensor, name: str, constant: float, dtype: torch.dtype | None, is_negated: bool) -> Tensor:
    outcome = getattr(values if dtype is None else values.to(dtype), name)(constant)
    return ~outcome if is_negated else outcome


def every_expert(table: Tensor) -> Tensor:
    return torch.arange(table.shape[1], dtype=torch.int32, device=table.device).expand(table.shape)


def last_flagged(table: Tensor) -> Tensor:
    """[tokens, 1]. A token with no flag gets the id after the last."""
    last = torch.where(table != 0, every_expert(table), -1).amax(1, keepdim=True)
    return torch.where(last < 0, table.shape[1], last)


def for_each_token(values: Tensor, x: Tensor) -> Tensor:
    """Repeat each sequence's row for its tokens."""
    return values[:, None].expand(-1, x.flatten(1, -2).shape[1], -1).flatten(0, 1)


def tabulated(lists: Tensor, values: Tensor | None, x: Tensor, axes: tuple[int, int]) -> Tensor:
    """A `[tokens, experts]` table of the values that go with the listed tokens. Without values, of ids.

    `axes` are the one along which tokens are listed, and that of the experts. Any other counts sequences.
    """
    index = lists.movedim(axes, (-2, -1))
    index = index[None].flatten(0, -3)
    groups, _, experts = index.shape
    shape = (groups, x.shape[0] // max(groups, 1), experts)
    if values is None:
        ids = torch.arange(experts, dtype=torch.int32, device=lists.device).expand(index.shape)
        return ids.new_full(shape, experts).scatter_(1, index, ids).flatten(0, 1)
    return values.new_zeros(shape).scatter(1, index, values.movedim(axes, (-2, -1))[None].flatten(0, -3)).flatten(0, 1)


def capacity_buffer_ids(x: Tensor, axis: int, experts: int) -> Tensor:
    """[tokens, 1]: the slab that each row of `x` lies in."""
    ids = torch.arange(experts, dtype=torch.int32, device=x.device)[:, None].expand(-1, x.shape[axis] // experts)
    return ids.flatten()[(..., *[None] * (x.dim() - 1 - axis))].expand(*x.shape[:-1], 1).reshape(-1, 1)


def at_ids(table: Tensor, ids: Tensor, in_range: bool) -> Tensor:
    """Each slot's entry of a `[tokens, experts]` table."""
    return table.gather(1, ids.long() if in_range else ids.long().clamp(0, table.shape[1] - 1))


def without_repeats(ids: Tensor, no_expert: int) -> Tensor:
    """Of a token's slots with the same id, only the last keeps it."""
    return ids.masked_fill((ids[:, :, None] == ids[:, None, :]).triu(1).any(-1), no_expert)


def running_count(values: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """`cumsum`, with the axis moved last. Along any other, a GPU takes one step after the other, for all tokens."""
    return values.movedim(axis, -1).contiguous().cumsum(-1, dtype=dtype).movedim(-1, axis).contiguous()


def renumbered(ids: Tensor, ranges: Ranges) -> Tensor:
    """Count the ids in the ranges from zero. All others become -1."""
    result, count = torch.full_like(ids, -1, dtype=torch.int32), 0
    for start, stop in ranges:
        result = torch.where((ids >= start) & (ids < stop), ids.int() + (count - start), result)
        count += stop - start
    return result


def passed_through(total: Tensor, x: Tensor, weights: Tensor, is_passed: Tensor) -> Tensor:
    """Add the token itself, times its weight, for each slot that hands it on unchanged."""
    share = torch.where(is_passed, weights, 0).sum(1, keepdim=True)
    return (total + torch.where(is_passed.any(1, keepdim=True), x, 0) * share).to(total.dtype)
