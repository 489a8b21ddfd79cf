"""Converts weights to the tokens' dtype once for a whole training step, as autocast does for any matmul."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import with_copies
from ..lowering.schedule.choose import repays_kept_copies
from ..runtime.loader import has_kernels

Tensors = Sequence[Tensor]


def with_kept_copies(spec: BlockSpec, tensors: Tensors, tokens: int) -> tuple[BlockSpec, Tensors]:
    """Return the spec and tensors, extended by copies of the weights in the tokens' dtype if the copies pay off.

    Only weights that train are copied, since their gradients will take more memory than the copies do.
    """
    if not (repays_kept_copies(spec, tokens) and has_kernels(spec.dtype, tensors[0].device)):
        return spec, tensors
    (extended, copied), groups = _with_copies(spec.text), spec.group(tensors)
    originals = [groups[index][0] for index in copied]
    if not all(each.requires_grad for each in originals):
        return spec, tensors
    return extended, [*tensors, *(each.detach().to(spec.dtype) for each in originals)]


@functools.lru_cache(maxsize=1024)
def _with_copies(spec: str) -> tuple[BlockSpec, list[int]]:
    return with_copies(BlockSpec.parse(spec))
