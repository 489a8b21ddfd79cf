"""Keeps a block in autograd's graph on a data-parallel rank that has no tokens for it.

Such a call runs the original loop, which may use no parameter at all. DDP and FSDP would then wait for gradients that
the other ranks have and this one never gets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..runtime import autograd_state, reducer_state
from .reducers import FSDP_FILLS_GRADIENTS


def keep_in_graph(block: nn.Module, arguments: Sequence[Any], result: Any) -> Any:
    """Return the result of a block's call on no tokens, with a backward that reaches its inputs and parameters.

    Outside DDP and FSDP, the result is returned as it is.
    """
    is_under_fsdp = autograd_state.is_sharded_by_fsdp(block)
    if not (is_under_fsdp or (autograd_state.has_several_ranks() and reducer_state.may_be_under_ddp())):
        return result
    leaves, structure = tree_flatten(result)
    places = [place for place, each in enumerate(leaves) if isinstance(each, Tensor) and each.is_floating_point()]
    if not places:
        return result
    inputs = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad and not each.numel()]
    parameters = [each for each in block.parameters() if each.requires_grad]
    needs_zeros = is_under_fsdp and not getattr(block, FSDP_FILLS_GRADIENTS, False)
    count = len(inputs) + len(parameters) * (needs_zeros or autograd_state.has_unknown_reducer(parameters))
    leaves[places[0]] = tied = _Reach.apply(leaves[places[0]], count, *inputs, *parameters)
    for node, _ in tied.grad_fn.next_functions[1 + count :] if tied.grad_fn else ():
        autograd_state.silence_hooks_without_gradient(node)
    return tree_unflatten(leaves, structure)


class _Reach(torch.autograd.Function):
    """Copies a result. Its backward gives zeros to the first `count` of the other tensors, and None to the rest."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, count: int, *tensors: Tensor) -> Tensor:
        ctx.layouts = [(each.shape, each.dtype, each.device) for each in tensors[:count]]
        ctx.without_gradient = len(tensors) - count
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.layouts]
        return gradient, None, *zeros, *[None] * ctx.without_gradient
