"""An eager call that is like a recent one goes straight to that one's generated function, past the checks."""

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
    """A generated function that is compiled for tensors which start on 16-byte boundaries."""

    run: Callable[..., Any]
    gpu: int | None
    operands: Callable[[Sequence[Tensor]], tuple[bool, Sequence[Tensor]]] | None = None  # as `Launcher.operands`


_recent = KnownLayouts[CachedLaunch]()


def repeat(program: str, rows: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> Any:
    """The result, or None if the call has to go the long way. The caller vouches for the layouts of `weights`."""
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
    """After a call that nothing watched."""
    if bound and all(map(Tensor.is_contiguous, rows)) and not _recent.get(rows, program):
        _recent.add(rows, program, bound)
