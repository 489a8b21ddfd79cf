"""Let a checkpoint's recomputation take the path that its forward took.

A fused block saves other tensors than the loop does. If the choice between them changed before the backward, as when
a plan is added or a mode is left, the checkpoint would hand one path's tensors to the other's backward.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from ..lowering.plan.block import Plan
from ..lowering.privates import has_dispatch_mode, without_modes

_PATHS = "_moe_compiler_paths"


class CallRecord(NamedTuple):
    """How one call ran its experts."""

    plan: Plan | None = None  # None for the user's own statements
    weights: Any = None
    reason: str = ""  # why it fell back, if that was announced
    had_dispatch_mode: bool = False  # under one, the fused op has other autograd nodes

    def modes(self) -> AbstractContextManager[Any]:
        """Return a context in which a dispatch mode is active if, and only if, one was in the forward."""
        if has_dispatch_mode() == self.had_dispatch_mode:
            return nullcontext()
        return _Transparent() if self.had_dispatch_mode else without_modes()


def record(checkpoint: Any, key: Hashable, plan: Plan | None, weights: Any, reason: str) -> None:
    """Note the path of a call in a checkpoint's forward. The note lives as long as the checkpoint's graph."""
    paths = vars(checkpoint).setdefault(_PATHS, defaultdict(list))
    paths[key].append(CallRecord(plan, weights, reason, has_dispatch_mode()))


def recall(checkpoint: Any, recomputation: Any, key: Hashable) -> CallRecord:
    """Return the path of the forward's next call. Where none was noted, the user's own statements ran."""
    remaining: dict[Hashable, Iterator[CallRecord]] = vars(recomputation).setdefault(_PATHS, {})
    if key not in remaining:
        remaining[key] = iter(vars(checkpoint).get(_PATHS, {}).get(key, ()))
    return next(remaining[key], CallRecord())


class _Transparent(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))
