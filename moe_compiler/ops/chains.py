"""Implements the steps of a generic expert graph (`Chain`) that depend on the routing, on the ops of `rows`.

The steps work on routed tokens, sorted by expert. There is a row for every top-k slot, so that the host never waits for
the device. Unused rows may come to hold anything, but affect neither a token's result nor a gradient.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.replace.fusion import RowOps
from . import rows as row_ops
from .chunks import fits_one_sort, in_chunks
from .experts import need_gradients
from .recompute import checkpointed
from .snapshots import snapshot

Pairs = tuple[Tensor, ...]  # the row map, each expert's first row, the pair in each row, and the expert of each row


def sort_pairs(ids: Tensor, experts: int, length: int = 1) -> Pairs:
    """Sort the (token, expert) pairs by expert, giving each a row, and return four index tables.

    They hold each pair's row, each expert's first row, each row's pair, and each row's expert. The pairs of one slot
    stay together for each `length` tokens, even if those choose an expert twice.
    """
    row_map, starts, order = _sort_sequences(ids, experts, length) if length > 1 else row_ops.sort(ids, experts, 1)
    numbers = torch.arange(order.shape[0], dtype=torch.int32, device=ids.device)
    # Not `starts[1:]`: on a GPU, Inductor in torch 2.11 ignores the offset of sliced boundaries.
    return row_map, starts, order, torch.bucketize(numbers, starts, right=True) - 1


def _sort_sequences(ids: Tensor, experts: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Do as `rows.sort` does, with each expert's pairs in the order of their sequence, their slot and their token."""
    slots = ids.shape[1]
    row_map, starts, places = row_ops.sort(ids.unflatten(0, (-1, length)).mT.reshape(-1, slots), experts, 1)
    pairs = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view(-1, length, slots).mT.flatten()
    order = torch.where(places < 0, -1, pairs[places.clamp(min=0)])
    return row_map.view(-1, slots, length).mT.reshape(-1, slots).contiguous(), starts, order


def rows_of_tokens(x: Tensor, pairs: Pairs) -> Tensor:
    """Return the tokens permuted by expert: one copy of a token for each of its (token, expert) pairs."""
    row_map, _, order, _ = pairs
    return row_ops.spread(x, row_map, None, order.shape[0], order)


def rows_of_weights(weights: Tensor, pairs: Pairs) -> Tensor:
    """Return the routing weights as `[rows, 1]`, with one row for each (token, expert) pair, sorted by expert."""
    row_map, _, order, _ = pairs
    return row_ops.spread(weights.reshape(-1, 1), row_map.reshape(-1, 1), None, order.shape[0], order)


def rows_of_vectors(vectors: Tensor, pairs: Pairs) -> Tensor:
    """Return, for each (token, expert) pair in order of expert, its expert's entry in `vectors`, such as a bias.

    Unused rows get an extra zero vector, whose gradient is discarded.
    """
    _, starts, _, experts = pairs
    return F.embedding(experts, F.pad(vectors.expand(starts.shape[0] - 1, -1), (0, 0, 0, 1)))


def linear(rows: Tensor, pairs: Pairs, dtype: torch.dtype, matrices: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply each expert's linear layer to its tokens, which are sorted by expert, as one grouped GEMM in `dtype`.

    A single matrix that all experts share takes all their rows as one group.
    """
    starts = pairs[1] if matrices.shape[0] > 1 else pairs[1][:: pairs[1].shape[0] - 1]
    result = row_ops.grouped_gemm(rows.to(dtype).expand(-1, matrices.shape[2]), matrices.to(dtype), starts)
    return result if bias is None else result + rows_of_vectors(bias.to(dtype), pairs)


def sum_rows(rows: Tensor, pairs: Pairs, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return each token's sum of its experts' outputs, in `dtype`, given those as rows sorted by expert.

    Each row is multiplied by its routing weight, if `weights` is given.
    """
    return row_ops.combine(rows.to(torch.promote_types(rows.dtype, dtype)), pairs[0], weights).to(dtype)


def run_steps(
    steps: Callable[..., Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    others: list[Tensor],
    tensors: list[Tensor],
    is_random: bool,
    length: int,
) -> Tensor:
    """Run the steps of a generic expert graph, in chunks of tokens if need be, and return each token's result.

    `others` are any further per-token inputs that the graph reads. Training saves only the inputs and recomputes the
    rest, since the steps stack the weights and have a row for every top-k slot. No chunk cuts a sequence of
    `length` tokens.
    """

    def take_steps(x: Tensor, ids: Tensor, weights: Tensor, *rest: Tensor) -> Tensor:
        return steps(x, ids, weights, list(rest[: len(others)]), list(rest[len(others) :]), length)

    def run(x: Tensor, ids: Tensor, weights: Tensor, *rows: Tensor) -> Tensor:
        if not need_gradients(x, weights, [*rows, *tensors]):
            return take_steps(x, ids, weights, *rows, *tensors)
        return checkpointed(take_steps, x, ids, weights, [*map(snapshot, rows), *tensors], is_random)

    def run_sequences(*tables: Tensor) -> Tensor:
        return run(*(each.unflatten(1, (length, -1)).flatten(0, 1) for each in tables))

    if length == 1 or fits_one_sort(ids.numel()):
        return in_chunks(run, x, ids, weights, *others)
    return in_chunks(
        run_sequences, *(each.unflatten(0, (-1, length)).flatten(1) for each in (x, ids, weights, *others))
    )


ROW_OPS = RowOps(sort_pairs, rows_of_tokens, rows_of_weights, rows_of_vectors, linear, sum_rows, run_steps)
