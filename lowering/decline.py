"""The one way in which analysis says no."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


class Decline(Exception):
    """The block stays as it is. `reason` completes the sentence "Not fused, because ..."."""

    def __init__(self, reason: str, source: SourceLine | None = None) -> None:
        super().__init__(reason)
        self.reason, self.source = reason, source


class CannotRun(Decline):
    """The module's own code raised an error on the inputs that it was given."""


class NoExperts(Decline):
    """The module ran, and is no mixture of experts."""
