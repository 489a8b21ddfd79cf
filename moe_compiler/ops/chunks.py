"""Cuts a call into chunks of tokens if it has more (token, expert) pairs than one sort can take."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..lowering.schedule import choose
from ..runtime.torch_state import is_exporting


def fits_one_sort(pairs: int) -> bool:
    """Tell whether this many (token, expert) pairs are few enough to sort at once, without splitting the batch.

    The answer is always yes in an export, whose graph must hold for all sizes.
    """
    if not torch.compiler.is_compiling():
        return pairs <= choose.MAX_UNCHUNKED_PAIRS
    # A size that depends on values cannot be guarded.
    fits = torch.fx.experimental.symbolic_shapes.guard_or_true
    return is_exporting() or fits(pairs <= choose.MAX_UNCHUNKED_PAIRS)


def in_chunks(function: Callable[..., Tensor], x: Tensor, ids: Tensor, *others: Tensor) -> Tensor:
    """Return `function(x, ids, *others)`, computed in chunks of tokens if the call is too large for one sort.

    The function must treat each token independently, and every argument must have one row for each token.
    """
    if fits_one_sort(ids.numel()):
        return function(x, ids, *others)
    tokens = choose.MAX_UNCHUNKED_PAIRS // ids.shape[1]
    return torch.cat(
        [function(*chunk) for chunk in zip(*(each.split(tokens) for each in (x, ids, *others)), strict=True)]
    )
