"""Finds out whether all ranks of a process group will join a collective, without waiting for any that will not."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_numbers = weakref.WeakKeyDictionary[Any, Iterator[int]]()  # each process group's roll calls are numbered


class RollCall:
    """Counts the ranks that create this object, in the process group's key-value store."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self._key = f"moe_compiler/roll_call/{next(_numbers.setdefault(group, itertools.count()))}"
        self._store = None if dist.get_backend(group) == "fake" else group.get_group_store()
        if self._store is not None:
            self._store.add(self._key, 1)

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether every rank has answered. The first rank to ask decides for all, so they cannot disagree.

        Ask only after a collective that each rank joins later than it would answer. The first question waits for it.
        """
        if self._store is None:
            return False
        torch.zeros((), device=self.device).item()
        count = self._store.add(self._key, 0)
        count = int(self._store.compare_set(f"{self._key}/count", "", str(count)))
        if count < self.group.size():
            warnings.warn(
                f"moe-compiler: only {count} of {self.group.size()} data-parallel ranks have rewritten this model, so "
                "an expert that none of them chooses gets zeros in place of None. Call `rewrite` on every rank.",
                stacklevel=2,
            )
        return count >= self.group.size()
