"""Differentiable collectives, each with the gradient that sharded experts need from it."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ProcessGroup

Sizes = list[int] | None  # rows for each rank; None is equal parts
Value = TypeVar("Value")


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: Sizes, received: Sizes, group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        return functional.wait_tensor(functional.all_to_all_single(rows.detach().contiguous(), received, sent, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group, wide = group, part.detach().to(torch.promote_types(part.dtype, torch.float32)).contiguous()
        total = functional.all_reduce(wide if part.is_floating_point() else part, "sum", group)
        return functional.wait_tensor(total).to(part.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Shared.apply(gradient, ctx.group), None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Sum.apply(gradient, ctx.group), None


def exchange(rows: Tensor, sent: Sizes, received: Sizes, group: ProcessGroup) -> Tensor:
    """Send `sent[r]` rows to each rank `r`, and return the `received[r]` rows from each, in one all-to-all."""
    return _Exchange.apply(rows, sent, received, group)


def summed(part: Tensor, group: ProcessGroup) -> Tensor:
    """Return the sum of all ranks' tensors: an all-reduce, which adds floating values in fp32 or wider.

    Every rank then computes the same loss from the result, so the backward does not sum the gradient again.
    """
    return _Sum.apply(part, group)


def shared(whole: Tensor, group: ProcessGroup) -> Tensor:
    """Return a tensor that all ranks have, marked so that the backward sums its gradient over the ranks.

    Use it where each rank does a part of the work on the same input.
    """
    return _Shared.apply(whole, group) if torch.is_grad_enabled() and whole.requires_grad else whole


def gathered(own: Tensor, group: ProcessGroup) -> list[Tensor]:
    """Return every rank's tensor, with no gradient. The tensors must all have one shape."""
    parts = [own.new_empty(own.numel()) for _ in range(group.size())]
    dist.all_gather(parts, own.detach().reshape(-1), group)
    return [each.view(own.shape) for each in parts]


def gathered_objects(own: Value, group: ProcessGroup) -> list[Value]:
    """Return every rank's Python value. The call waits for the device."""
    parts = [own] * group.size()
    dist.all_gather_object(parts, own, group)
    return parts
