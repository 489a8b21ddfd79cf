"""Provide the fast path for repeated eager inference calls.

A call whose tensors have the layouts of a recent call's goes straight to that call's generated function, and skips the
ops' checks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lowering.guards.layouts import KnownLayouts
from ..lowering.privates import is_observed
from .torch_state import current_gpu


class CachedLaunch(NamedTuple):
    """Holds a generated file's `run`, compiled for tensors that start on 16-byte boundaries, and its GPU's index."""

    run: Callable[..., Any]
    gpu: int | None
    operands: Callable[[Sequence[Tensor]], tuple[bool, Sequence[Tensor]]] | None = None  # as `Launcher.operands`


_recent = KnownLayouts[CachedLaunch]()


def repeat(program: str, rows: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> Any:
    """Run the kernels cached by an earlier call whose inputs had the layouts of `rows`, and return their result.

    Return None if nothing is cached, gradients are enabled, a tracer or a mode is active, another GPU is current, or a
    tensor is unaligned. `program` identifies the MoE block (its spec's JSON) or the router. The layouts of `weights`,
    the experts' tensors, are not checked: the caller vouches for them.
    """
    if torch.is_grad_enabled() or is_observed() or (bound := _recent.get(rows, program)) is None:
        return None
    run, gpu, operands = bound
    if (gpu is not None and current_gpu() != gpu) or math.gcd(*map(Tensor.data_ptr, rows)) % 16:
        return None
    if operands is None:
        return run(*rows)
    is_aligned, arguments = operands(weights)
    return run(*rows, *arguments) if is_aligned else None


def cache_launch(program: str, rows: Sequence[Tensor], bound: CachedLaunch | None) -> None:
    """Cache a compiled launch function, so that later calls whose inputs have the layouts of `rows` skip the dispatch.

    Nothing is cached unless `rows` are contiguous. Call it only after an eager call, with no tracer or mode active.
    """
    if bound and all(map(Tensor.is_contiguous, rows)) and not _recent.get(rows, program):
        _recent.add(rows, program, bound)
