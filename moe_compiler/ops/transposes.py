"""Transposes lora_B for stacked weights, which PEFT stores with the experts as its last axis, to put them first.

torch's own copy takes seven times as long on the device as a transposing kernel, though less time on the host.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..lowering.schedule.choose import HOST_BOUND_ROWS
from ..lowering.schedule.row_programs import transpose_program
from ..runtime.loader import kernels_of, why_no_kernels
from ..runtime.torch_state import bare_apply, is_watched
from .higher_order import is_higher_order


def with_experts_first(factor: Tensor, ids: Tensor) -> Tensor:
    """Return a contiguous version of an `[experts, outputs, rank]` lora_B.

    The transposing kernel is used only in eager calls whose `ids` route enough tokens not to be bound by the host.
    """
    if is_watched(factor) or ids.numel() <= HOST_BOUND_ROWS * len(factor) or factor.is_contiguous():
        return factor.contiguous()
    if factor.stride() != _experts_last(factor) or why_no_kernels(factor.dtype, factor.device):
        return factor.contiguous()
    return _apply(factor)


class _ExpertsFirst(torch.autograd.Function):
    """The differentiable transposition of lora_B, from experts last in memory to experts first.

    The gradient gets the factor's own layout, so that the views between the factor and its parameter copy nothing.
    """

    @staticmethod
    def forward(ctx: Any, factor: Tensor) -> Tensor:
        out, (experts, outputs, rank) = factor.new_empty(factor.shape), factor.shape
        kernels_of("moe_transpose", factor.device)(transpose_program, (outputs * rank, experts), factor, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if is_higher_order(gradient) or is_watched(gradient):
            return gradient
        out = gradient.new_empty_strided(gradient.shape, _experts_last(gradient))
        experts, outputs, rank = gradient.shape
        kernels_of("moe_transpose", gradient.device)(
            transpose_program, (experts, outputs * rank), gradient.contiguous(), out
        )
        return out


_apply = bare_apply(_ExpertsFirst)


def _experts_last(factor: Tensor) -> tuple[int, int, int]:
    """Return the strides that an `[experts, outputs, rank]` factor has in PEFT's layout."""
    experts, _, rank = factor.shape
    return 1, rank * experts, experts
