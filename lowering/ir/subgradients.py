"""Measures the subgradient that the installed torch gives a clamp at its bound, on which releases disagree."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import torch

Side = Literal["min", "max"]


@functools.cache
def slope_at_bound(side: Side, is_tensor: bool) -> float:
    """Return the gradient of `torch.clamp` with respect to `x`, where `x` equals the bound on the given side.

    `is_tensor` says whether the bound is a tensor or a number.
    """
    with ThreadPoolExecutor(1) as other_thread:  # a new thread has none of the caller's modes, hooks or transforms
        return other_thread.submit(_measure, side, is_tensor).result()


def _measure(side: Side, is_tensor: bool) -> float:
    """Measure a clamp's gradient at its bound, by calling the backward node directly.

    Autograd's engine would start its threads, after which a fork is unsafe.
    """
    x = torch.ones(1, device="cpu", requires_grad=True)
    bound: Any = x.detach() if is_tensor else 1.0
    node: Any = torch.clamp(x, **{str(side): bound}).grad_fn
    slopes = node(torch.ones_like(x))
    return float(slopes[0] if isinstance(slopes, tuple) else slopes)
