"""Marks the methods that `rewrite` installs, so that a class's own forward can be told from them."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

FUSED_MARK = "_moe_compiler_fused"  # on each method that `rewrite` installs, with the method itself as its value


def mark_as_ours(method: Any) -> Any:
    """Mark a method as installed by `rewrite`, so that `is_ours` recognises it, and return the method."""
    setattr(method, FUSED_MARK, method)
    return method


def is_ours(member: Any) -> bool:
    """Tell whether a class member is a method that `rewrite` installed.

    `functools.wraps` copies the mark to a wrapper, but the copy points to the wrapped function, so it does not count.
    """
    return isinstance(member, types.FunctionType) and getattr(member, FUSED_MARK, None) is member


def original_forward(cls: type) -> Callable[..., Any]:
    """Return the `forward` that a class defines or inherits, skipping any that `rewrite` installed."""
    forwards = (vars(base).get("forward") for base in cls.__mro__)
    return next(forward for forward in forwards if forward and not is_ours(forward))
