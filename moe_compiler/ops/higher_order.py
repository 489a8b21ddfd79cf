"""Computes second-order and batched gradients, by letting autograd differentiate a stage in PyTorch's own ops."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..runtime.torch_state import is_batched


def is_higher_order(gradient: Tensor) -> bool:
    """Tell whether the running backward will be differentiated again, or has a batched gradient.

    Inside a backward, grad mode is on only under `create_graph=True`.
    """
    return torch.is_grad_enabled() or is_batched(gradient)


def replayed_gradients(
    function: Callable[..., Tensor], gradient: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    """Run `function(*inputs)` again under autograd, and return the gradients of the inputs that `needs` flags.

    `function` is the experts, or one stage of them, in PyTorch's own ops. `gradient` is that of its result. The other
    inputs get None.
    """
    if not gradient.is_cpu:
        warnings.warn("moe-compiler takes second and batched derivatives with PyTorch's own ops.", stacklevel=2)
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        # The routing weights depend on the tokens, but their alias does not depend on the tokens' alias. So each alias
        # gets only its own partial derivative.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        wanted = [alias for alias, is_needed in zip(aliases, needs, strict=True) if is_needed]
        result = function(*aliases)
        if not result.requires_grad:  # no token has an expert
            result = result + sum(alias.flatten()[:0].sum() for alias in wanted).to(result.dtype)  # type: ignore[union-attr]
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=records, materialize_grads=True))
    return [next(found) if is_needed else None for is_needed in needs]
