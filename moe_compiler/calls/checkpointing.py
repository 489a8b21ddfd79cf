"""Makes an activation checkpoint's recomputation use the same plan, or the same unfused loop, as its forward.

A fused block and the loop save different tensors. If the choice between them changed before the backward, as when
a plan is added or a mode is left, the checkpoint would hand one path's tensors to the other's backward.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode

from ..lowering.privates import has_dispatch_mode, without_modes
from .plans import Choice

_PATHS = "_moe_compiler_paths"


class CallRecord(NamedTuple):
    """How one call in a checkpoint's forward ran its experts."""

    choice: Choice = (None, "")
    had_dispatch_mode: bool = False  # under a dispatch mode, the fused op records different autograd nodes

    def modes(self) -> AbstractContextManager[Any]:
        """Return a context in which a dispatch mode is active if, and only if, one was in the forward."""
        if has_dispatch_mode() == self.had_dispatch_mode:
            return nullcontext()
        return _Transparent() if self.had_dispatch_mode else without_modes()


def record(checkpoint: Any, key: Hashable, choice: Choice) -> None:
    """Record on an activation checkpoint whether and how an expert loop ran fused, so that recomputation can match.

    The record lasts as long as the checkpoint's graph.
    """
    paths = vars(checkpoint).setdefault(_PATHS, defaultdict(list))
    paths[key].append(CallRecord(choice, has_dispatch_mode()))


def recall(checkpoint: Any, recomputation: Any, key: Hashable) -> CallRecord:
    """Return how the expert loop `key` ran in an activation checkpoint's forward, for the call now being recomputed.

    Each call returns the next record. If none is left, the record is empty, which means that the original loop ran.
    """
    remaining: dict[Hashable, Iterator[CallRecord]] = vars(recomputation).setdefault(_PATHS, {})
    if key not in remaining:
        remaining[key] = iter(vars(checkpoint).get(_PATHS, {}).get(key, ()))
    return next(remaining[key], CallRecord())


class _Transparent(TorchDispatchMode):
    """A dispatch mode that changes nothing. It stands in for a mode that was active in the forward."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))
