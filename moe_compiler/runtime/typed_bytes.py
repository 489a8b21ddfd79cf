"""Gives quantised tensors that arrive as plain bytes the dtype, shape and strides that their spec describes.

A weight container passes its parameters as they are, so that a compiled graph holds no view or copy of a weight, and
so that autograd saves the very parameters that FSDP and ZeRO-3 free and gather again.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.operands import Operand
from ..lowering.ir.sizes import span
from .torch_state import borrowed

MAX_BLOCKS = 1024  # a model needs one entry for each layer, and more if its weights move


def holds_bytes_of(tensor: Tensor, operand: Operand) -> bool:
    """Tell whether a tensor is contiguous bytes, exactly as many as an operand covers."""
    size = span(operand.shape, operand.strides) * operand.dtype.itemsize
    return tensor.dtype == torch.uint8 and tensor.is_contiguous() and tensor.numel() == size


def typed(spec: BlockSpec, tensors: Sequence[Tensor], operands: Sequence[int] | None = None) -> Sequence[Tensor]:
    """Return the tensors of a spec's `operands`, by default all, with any bytes viewed as what they stand for."""
    if not spec.format:
        return tensors
    groups = spec.group(tensors, operands)
    return [_typed(tensor, spec.operands[index]) for index, group in groups.items() for tensor in group]


def _typed(tensor: Tensor, operand: Operand) -> Tensor:
    if tensor.dtype != torch.uint8 or operand.dtype == torch.uint8:
        return tensor
    if tensor.storage_offset() % operand.dtype.itemsize:  # a part of some library's flat buffer
        tensor = tensor.clone()
    return tensor.view(-1).view(operand.dtype).as_strided(operand.shape, operand.strides)


class TypedByAddress(dict[tuple[int, ...], Sequence[Tensor]]):
    """Caches the results of `typed` by the weights' addresses, since making the views would slow a one-token call.

    The cached tensors do not own their memory, so offloading still frees the weights. Use them only for a launch, while
    holding the tensors whose addresses found them.
    """

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self.count = spec.factors_at if any(spec.terms) else len(spec.operands)  # LoRA's factors are new on each call
        self._operands, self._device = spec.operands[: self.count], device

    def __missing__(self, addresses: tuple[int, ...]) -> Sequence[Tensor]:
        if len(self) >= MAX_BLOCKS:
            self.clear()
        tensors = self[addresses] = [
            borrowed(address, each.shape, each.strides, each.dtype, self._device)
            for address, each in zip(addresses, self._operands, strict=True)
        ]
        return tensors
