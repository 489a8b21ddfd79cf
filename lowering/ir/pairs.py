"""The (token, expert) pairs of a call, sorted by expert. Pair `p` is slot `p % slots` of token `p // slots`."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

MIN_TILE_ROWS = 16


class SortedPairs(NamedTuple):
    """The index tensors that sort a call's (token, expert) pairs by expert. Each pair has one sorted row."""

    order: Tensor  # the pair in each sorted row
    position: Tensor  # the inverse, with -1 for a pair that has no expert
    starts: Tensor  # each expert's first row, and then the end of the last
    # The number of row tiles; then for each tile its expert, and that expert's first row, end row and first tile.
    tiles: Tensor


def tiles_size(pairs: int, experts: int) -> int:
    """Return the length of the table that lists a grouped matmul's row tiles, for `pairs` (token, expert) pairs.

    There is room for tiles of any height, so that what autograd saves does not depend on the GPU.
    """
    return 4 * (pairs // MIN_TILE_ROWS + 1 + experts)
