"""This module makes the targets of FX nodes that a plain call cannot stand for, such as an op under autocast.

The targets are cached, so that equal graphs have equal targets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from moe_compiler.lowering.capture.trace import Autocast
from moe_compiler.lowering.paths import Path, resolve


def _within(context: Callable[[], Any], target: Any, suffix: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    call.__name__ = f"{getattr(target, '__name__', target).strip('_')}_{suffix}"
    return call


@functools.cache
def under_autocast(target: Any, device_type: str, dtype: Autocast) -> Callable[..., Any]:
    """Return a function that calls `target` under autocast to `dtype`, or with autocast off if that is None."""
    return _within(lambda: torch.autocast(device_type, dtype, enabled=dtype is not None), target, "under_autocast")


@functools.cache
def without_gradients(target: Any) -> Callable[..., Any]:
    """Return a function that calls `target`, a function or a method's name, under `torch.no_grad()`."""
    return _within(torch.no_grad, target, "without_gradients")


@functools.cache
def applying(function: Any) -> Callable[..., Any]:
    """Return a plain function that calls an autograd function's `apply`."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        return function.apply(*args, **kwargs)

    return apply


@functools.cache
def looking_up(path: Path) -> Callable[[], Any]:
    """Return a function that gives the present value at a path which starts outside the block, as at a global."""

    def look_up() -> Any:
        return resolve(None, path)

    return look_up


def report(owner: Any, kind: str, key: Any, value: Any) -> None:
    """Repeat a write to a list, a dict, or an object outside the block. `kind` is `append`, `item` or `attribute`."""
    if kind == "append":
        owner.append(value)
    elif kind == "item":
        owner[key] = value
    else:
        setattr(owner, key, value)


def expect(result: Any, dtype: torch.dtype | None, rank: int, name: str) -> None:
    """Raise `RuntimeError` unless a submodule that the fused forward calls has returned the traced dtype and rank.

    The module has run by now, so it is too late to fall back to the original code.
    """
    found = (result.dtype, result.dim()) if isinstance(result, torch.Tensor) else (result and type(result), 0)
    if found != (dtype, rank):
        raise RuntimeError(
            f"`{name}` is called among fused statements, and now returns {found[0]} with {found[1]} dimensions where "
            f"it was analysed to return {dtype} with {rank}. Call moe_compiler.restore on the model."
        )
