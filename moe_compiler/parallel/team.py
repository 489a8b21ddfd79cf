"""Describes the ranks of the device mesh that `parallelize` was given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Team:
    """Describes the ranks that hold one copy of a block's experts between them, as one of those ranks sees it."""

    experts: ProcessGroup | None  # the ranks that split the experts
    inner: ProcessGroup | None  # the ranks that split each expert's inner width
    mode: str
    max_tokens: int
    name: str  # of this rank's place in the mesh
    ranks: tuple[int, ...]  # the global ranks of the whole mesh
    # The groups of ranks that have this place in several meshes, by their ranks. All blocks share them.
    copy_groups: dict[tuple[int, ...], ProcessGroup] = field(default_factory=dict, compare=False)

    @property
    def groups(self) -> list[ProcessGroup]:
        """The mesh's process groups that have more than one rank. A reduction over each in turn covers the mesh."""
        return [group for group in (self.experts, self.inner) if group is not None and group.size() > 1]

    @property
    def with_own_tokens(self) -> ProcessGroup | None:
        """The process group in which each rank brings different tokens, or None if there is none."""
        return self.experts if self.mode != "replicated" and self.experts in self.groups else None

    def __deepcopy__(self, memo: Any) -> Team:
        return self
