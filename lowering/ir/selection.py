"""Describes which (token, expert) pairs a block runs. Every way to choose or drop pairs ends as expert ids in slots.

An id outside `[0, experts)` adds nothing, so a pair is dropped by changing its id. The functions here are called by a
plan's graph, and none of them waits for the device.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from moe_compiler.lowering.privates import is_observed

Scope = Literal["batch", "sequence", "slot"]
Repeat = Literal["first", "last"]  # which slot counts, of those in which a token has the same id
Ranges = tuple[tuple[int, int], ...]


class Form(enum.Enum):
    """The kind of tensor by which a block says which experts run on which tokens."""

    SLOTS = enum.auto()  # [tokens, top_k] ids
    SEQUENCES = enum.auto()  # [batch, top_k] ids, for all tokens of a sequence
    BATCH = enum.auto()  # [top_k] ids, for all tokens
    TABLE = enum.auto()  # [tokens, experts] flags
    LAST = enum.auto()  # such flags, of which only a token's last counts, since results overwrite one another
    GATES = enum.auto()  # [tokens, experts] weights, which a test or a limit thins out
    LISTS = enum.auto()  # [experts, n] token indices, for the whole batch or for each sequence
    # The tokens themselves, along one axis, in a capacity buffer of equal size for each expert.
    CAPACITY_BUFFERS = enum.auto()
    GROUPED = enum.auto()  # [experts] counts or offsets, for tokens that are sorted by expert

    @property
    def has_ids(self) -> bool:
        return self in (Form.SLOTS, Form.SEQUENCES, Form.BATCH)

    @property
    def is_shared(self) -> bool:
        """Whether one choice serves many tokens."""
        return self in (Form.SEQUENCES, Form.BATCH)

    @property
    def is_dispatched(self) -> bool:
        """Whether the block's own code has already brought each expert's tokens together."""
        return self in (Form.CAPACITY_BUFFERS, Form.GROUPED)

    @property
    def has_slot_for_each_expert(self) -> bool:
        return self in (Form.TABLE, Form.GATES, Form.LISTS)


@dataclass(frozen=True)
class Comparison:
    """A test of values against a constant, such as `weights > 0`. `name` is the tensor method, such as `gt`.

    `is_negated` keeps `not (w <= c)` apart from `w > c`, which differ for NaN.
    """

    name: str
    constant: float
    dtype: torch.dtype | None = None  # in which the values are compared, if not in their own
    is_negated: bool = False

    @property
    def arguments(self) -> tuple[str, float, torch.dtype | None, bool]:
        return self.name, self.constant, self.dtype, self.is_negated


@dataclass(frozen=True)
class Queue:
    """The order in which an expert takes (token, expert) pairs until it reaches its capacity."""

    scope: Scope = "batch"  # the capacity applies to the whole batch, to each sequence, or to each slot
    by_slot: bool = False  # all first choices come before any second one
    by_weight: bool = False  # the heaviest come first, and the order above breaks ties


def passes(values: Tensor, name: str, constant: float, dtype: torch.dtype | None, is_negated: bool) -> Tensor:
    """Return the boolean mask from comparing `values` with `constant` by the tensor method `name`, such as `gt`.

    The values are first cast to `dtype` if it is given, and the mask is inverted if `is_negated`.
    """
    outcome = getattr(values if dtype is None else values.to(dtype), name)(constant)
    return ~outcome if is_negated else outcome


def every_expert(table: Tensor) -> Tensor:
    """Return ids in the shape of a `[tokens, experts]` table, with expert `e` in slot `e` of every token."""
    return torch.arange(table.shape[1], dtype=torch.int32, device=table.device).expand(table.shape)


def last_flagged(table: Tensor) -> Tensor:
    """Return the id of each token's last flagged expert, as `[tokens, 1]`, from a `[tokens, experts]` table.

    A token with no flag gets the id `experts`, one past the last.
    """
    last = torch.where(table != 0, every_expert(table), -1).amax(1, keepdim=True)
    return torch.where(last < 0, table.shape[1], last)


def for_each_token(values: Tensor, x: Tensor) -> Tensor:
    """Expand values with a row for each sequence, or one for the batch, to a row for each token of `x`."""
    return values[:, None].expand(-1, x.shape[0] // values.shape[0], -1).flatten(0, 1)


def tabulated(lists: Tensor, values: Tensor | None, x: Tensor, axes: tuple[int, int]) -> Tensor:
    """Turn each expert's list of tokens into a `[tokens, experts]` table of the values that go with those tokens.

    Without `values`, the table holds expert ids, and the id `experts` where a token is not listed. `axes` are the axis
    of `lists` along which tokens are listed, and that of the experts. Any other axis counts sequences.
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
    """Return the expert of each row of `x`, as `[tokens, 1]`, where `axis` has an equal run of rows for each expert."""
    ids = torch.arange(experts, dtype=torch.int32, device=x.device)[:, None].expand(-1, x.shape[axis] // experts)
    return ids.flatten()[(..., *[None] * (x.dim() - 1 - axis))].expand(*x.shape[:-1], 1).reshape(-1, 1)


def at_ids(table: Tensor, ids: Tensor, in_range: bool) -> Tensor:
    """Gather each slot's entry from a `[tokens, experts]` table. Unless `in_range`, the ids are clamped first."""
    return table.gather(1, ids.long() if in_range else ids.long().clamp(0, table.shape[1] - 1))


def at_wrapping_ids(table: Tensor, ids: Tensor) -> Tensor:
    """Do as `at_ids` does, for ids of which the negative ones count from the end."""
    return table.gather(1, ids.long().remainder(table.shape[1]))


def at_batch_ids(scores: Tensor, ids: Tensor) -> Tensor:
    """Return `scores[..., ids]`, for the few ids that a whole batch shares.

    In eager mode, the backward of that indexing sorts the ids, in a dozen launches. That of `index_select` takes two.
    """
    if is_observed() or type(scores) is not Tensor or not (scores.requires_grad and scores.is_contiguous()):
        return scores[..., ids]
    return scores.index_select(-1, torch.arange(scores.shape[-1], device=scores.device)[ids])  # ids may be negative


def without_repeats(ids: Tensor, no_expert: int, kept: Repeat) -> Tensor:
    """Replace each id that a token has in several slots by `no_expert`, in all but the first or the last of them."""
    are_equal = ids[:, :, None] == ids[:, None, :]
    return ids.masked_fill((are_equal.triu(1) if kept == "last" else are_equal.tril(-1)).any(-1), no_expert)


def running_count(values: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """Return the cumulative sum along an axis, computed with that axis moved last.

    Along any other axis, a GPU would scan all the tokens serially.
    """
    return values.movedim(axis, -1).contiguous().cumsum(-1, dtype=dtype).movedim(-1, axis).contiguous()


def wrapped(ids: Tensor, experts: int) -> Tensor:
    """Return `[tokens, slots]` ids with each negative one counted from the end, as Python's indexing does.

    On a CPU, looking through a few ids takes a fraction of the time of the two ops.
    """
    is_few = not is_observed() and type(ids) is Tensor and ids.is_cpu and 0 < ids.numel() <= 256
    if is_few and min(map(min, ids.tolist())) >= 0:
        return ids
    return ids.long().add(ids < 0, alpha=experts)  # the number of experts may not fit a narrower dtype


def wrapped_for_batch(ids: Tensor, experts: int) -> Tensor:
    """Return `wrapped(ids, experts)` for ids whose rows are all equal, as one row that is expanded to all tokens."""
    return wrapped(ids[:1], experts).expand_as(ids)


def renumbered(ids: Tensor, ranges: Ranges) -> Tensor:
    """Map the expert ids in the `(start, stop)` ranges to consecutive int32 ids from zero, and all other ids to -1."""
    result, count = torch.full_like(ids, -1, dtype=torch.int32), 0
    for start, stop in ranges:
        result = torch.where((ids >= start) & (ids < stop), ids.int() + (count - start), result)
        count += stop - start
    return result


def never_all_idle(ids: Tensor, experts: int, fallback: tuple[int, ...]) -> Tensor:
    """Return the flattened ids, followed by the ids in `fallback` if none of them names one of `experts` experts."""
    is_any_busy = ((ids >= 0) & (ids.long() < experts)).any()
    return torch.cat([ids.flatten().long(), *(torch.where(is_any_busy, -1, each)[None] for each in fallback)])


def added_up(results: list[Tensor]) -> Tensor:
    """Return the sum of the results of several groups of experts."""
    return sum(results[1:], results[0])


def passed_through(total: Tensor, x: Tensor, weights: Tensor, is_passed: Tensor) -> Tensor:
    """Return `total` plus each token of `x` times its routing weight, for each slot that `is_passed` marks.

    Those slots hand the token on unchanged, as an identity expert does.
    """
    share = torch.where(is_passed, weights, 0).sum(1, keepdim=True)
    return (total + torch.where(is_passed.any(1, keepdim=True), x, 0) * share).to(total.dtype)
