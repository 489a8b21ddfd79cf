"""Applies an expert capacity: finds the (token, expert) pairs whose expert is full, without waiting for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from ..lowering.ir.selection import Scope
from .chunks import fits_one_sort
from .rows import sort


def within_capacity(
    ids: Tensor, weights: Tensor | None, experts: int, capacity: int, scope: Scope, by_slot: bool, sequences: int
) -> Tensor:
    """Return a `[tokens, top_k]` mask of the (token, expert) pairs that fit within their expert's capacity.

    The other arguments give the order in which an expert takes pairs, as in `Queue`. `scope` says whether the capacity
    is for the batch, for each sequence or for each top-k slot. With `by_slot`, all first choices come before any second
    one. If `weights` is given, the heaviest pairs come first.
    """
    tokens, top_k = ids.shape
    if not tokens:
        return ids >= 0
    shape = (sequences, tokens // sequences, top_k)

    def queued(values: Tensor) -> Tensor:
        """Reshape `[tokens, top_k]` values into one row for each batch, sequence or slot with its own expert capacity.

        Each row is in the order in which experts accept (token, expert) pairs.
        """
        values = values.reshape(shape).mT if by_slot else values
        return values.reshape(top_k if scope == "slot" else sequences, -1)

    queues = queued(ids)
    if weights is None:
        fits = _places(queues, experts) < capacity
    else:
        order = queued(weights.detach()).argsort(dim=1, descending=True, stable=True)
        fits = _places(queues.gather(1, order), experts) < capacity
        fits = torch.empty_like(fits).scatter_(1, order, fits)
    return (fits.view(sequences, top_k, -1).mT if by_slot else fits).reshape(tokens, top_k)


def _places(queues: Tensor, experts: int) -> Tensor:
    """Return, for each expert id in `queues`, how many equal ids come before it in its row.

    The `sort` op is stable, so this follows from the position that it gives each id.
    """
    if not fits_one_sort(queues.numel()):
        ordered, order = queues.long().sort(dim=1, stable=True)
        ordered = ordered.contiguous()
        places = torch.arange(queues.shape[1], device=queues.device) - torch.searchsorted(ordered, ordered)
        return torch.empty_like(places).scatter_(1, order, places)
    rows, starts, _ = sort(queues.reshape(-1, 1), experts, 1)
    rows = rows.view(queues.shape)
    if len(queues) == 1:
        return rows - starts.index_select(0, queues[0].clamp(0, experts).int())
    bins = torch.where(rows < 0, experts, queues.long())
    firsts = rows.new_zeros((len(queues), experts + 1)).scatter_reduce_(1, bins, rows, "amin", include_self=False)
    return rows - firsts.gather(1, bins)
