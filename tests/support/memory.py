"""Measure what autograd keeps for a backward."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

MOST = 1.25  # what a fused step may keep, over what its original does


def saved_bytes(block: nn.Module, forward: Callable[[], Tensor]) -> tuple[int, Tensor]:
    """Run `forward`. Return the bytes that autograd keeps beyond the block's parameters, and the result."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = forward()
    for parameter in block.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()), result
