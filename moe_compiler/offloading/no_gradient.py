"""Makes a backward raise if it asks for the gradient of offloaded weights, which would otherwise silently not train."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_MESSAGE = (
    "offloaded experts cannot be trained: add LoRA adapters, or freeze them with `requires_grad_(False)` on their block"
)


def without_gradient(tensor: Tensor, placeholder: Tensor) -> Tensor:
    """Return a tensor's values, with a backward that raises if it reaches `placeholder`. Other gradients pass."""
    return tensor + _Zero.apply(placeholder)


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor) -> Tensor:
        return placeholder.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _refuse_op(gradient)  # an op, so that a compiler can trace the backward without running it


def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError(_MESSAGE)


_refuse_op = torch.library.custom_op("moe_compiler::offloaded_weight_gradient", _refuse, mutates_args=())
_refuse_op.register_fake(lambda gradient: gradient.new_empty(1))
