"""The three modes of `parallelize`: ways to bring tokens to experts that lie on other ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ..ops import rows as row_ops
from .collectives import exchange, shared, summed

Local = Callable[[Tensor, Tensor, Tensor], Tensor]  # this rank's experts, on (tokens, local ids, weights)


class Routes(NamedTuple):
    """The destination and the routing weight of each (token, expert) pair, as `[tokens, top_k]` tensors."""

    ranks: Tensor  # -1 for no expert
    ids: Tensor  # the expert's index among those of its rank
    weights: Tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def all_to_all(x: Tensor, routes: Routes, local: Local, group: ProcessGroup) -> Tensor:
    """Send each token to its experts' ranks, run the `local` experts there, and return each token's summed result.

    A token goes once to each rank that has any of its experts. The sizes of the messages depend on the routing.
    """
    ranks, slots = group.size(), routes.ranks.shape[1]
    slot = torch.arange(slots, device=x.device)
    is_repeat = ((routes.ranks[:, :, None] == routes.ranks[:, None, :]) & (slot < slot[:, None])).any(2)
    row_map, offsets, order = row_ops.sort(routes.ranks.masked_fill(is_repeat, -1), ranks, 1)
    counts = offsets.diff().long()
    sent, received = torch.stack([counts, exchange(counts, None, None, group)]).tolist()

    pair = order[: sum(sent)].long()
    token, is_there = pair // slots, routes.ranks[pair // slots] == routes.ranks.flatten()[pair, None]
    rows, weights = (row_ops.spread(each, row_map, None, len(pair), order[: len(pair)]) for each in (x, routes.weights))
    ids = torch.where(is_there, routes.ids[token], -1)
    results = local(*(exchange(each, sent, received, group) for each in (rows, ids, weights)))
    return row_ops.combine(exchange(results, received, sent, group), row_map, None)


def decode(x: Tensor, routes: Routes, local: Local, group: ProcessGroup, max_tokens: int) -> Tensor:
    """Send tokens to their experts' ranks in buffers of a fixed size, and return each token's summed result.

    Each rank has room for `max_tokens` tokens from every rank, so that no size depends on the routing.
    """
    ranks, tokens = group.size(), x.shape[0]
    if tokens > max_tokens:
        raise ValueError(f"this rank has {tokens} tokens, and parallelize was given max_tokens={max_tokens}")
    is_there = routes.ranks == torch.arange(ranks, device=x.device)[:, None, None]

    def send(rows: Tensor, spare: int = 0) -> Tensor:
        padded = F.pad(rows.expand(ranks, -1, -1), (0, 0, 0, max_tokens - tokens), value=spare)
        return exchange(padded.flatten(0, 1), None, None, group)

    results = local(send(x), send(torch.where(is_there, routes.ids, -1), spare=-1), send(routes.weights))
    parts = exchange(results, None, None, group).unflatten(0, (ranks, max_tokens))[:, :tokens]
    return parts.sum(0, dtype=torch.promote_types(parts.dtype, torch.float32)).to(parts.dtype)


def replicated(x: Tensor, routes: Routes, local: Local, group: ProcessGroup) -> Tensor:
    """Run this rank's experts on tokens that every rank has already, and return the sum of all ranks' results."""
    ids = torch.where(routes.ranks == group.rank(), routes.ids, -1)
    return summed(local(shared(x, group), ids, shared(routes.weights, group)), group)
