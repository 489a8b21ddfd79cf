"""The one way in which analysis says no."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


class Decline(Exception):
    """The block stays as it is. `reason` completes the sentence "Not fused, because ..."."""

    may_pass_in_eval = True

    def __init__(self, reason: str, source: SourceLine | None = None) -> None:
        super().__init__(reason)
        self.reason, self.source = reason, source

    @property
    def described(self) -> str:
        return self.reason + (f" ({self.source})" if self.source else "")


class Impure(Decline):
    """The statements do or read something that a plan can neither repeat nor guard. Fewer of them may yet fuse."""


class Refuted(Decline):
    """The loop is not a mixture of experts at every size and routing, and no other choice of statements can help."""


class NotTwoLayers(Decline):
    """The experts would run as a chain of steps, which is tried last, and not for every purpose."""


class Undefined(Decline):
    """For this routing, PyTorch does not define the loop's own result."""


class OverBudget(Decline):
    """The analysis would take too much time or memory."""

    may_pass_in_eval = False


class Unexamined(Decline):
    """No expert loop was found, so the module may be no MoE block at all."""


class CannotRun(Unexamined):
    """The module's own code raised an error on the inputs that it was given."""

    may_be_inputs = True  # other inputs might have run
    is_certain = False  # a torch call refused its arguments, and no made-up value had reached Python


class Raises(CannotRun):
    """The module's own code raised an error on purpose, as an assertion does."""


class NoExperts(Unexamined):
    """The module ran, and is no mixture of experts."""


@contextmanager
def declining(kind: type[Decline]) -> Iterator[None]:
    """Whatever goes wrong inside, even a fault of ours, leaves as a `kind`."""
    try:
        yield
    except Decline as decline:
        if isinstance(decline, OverBudget) or isinstance(decline, Unexamined) == (kind is Unexamined):
            raise
        raise kind(decline.reason, decline.source) from decline.__cause__
    except Exception as error:
        raise kind(f"the analysis failed with {type(error).__name__}: {str(error)[:200]}") from error
