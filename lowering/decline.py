"""The exceptions by which the analysis declines a block, that is, leaves it unfused and gives a reason."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class SourceLine(NamedTuple):
    """A line of the user's code. It prints as the file name, the line number and the line's text."""

    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


class Decline(Exception):
    """The analysis will not fuse the block, which keeps its original code.

    `reason` completes the sentence "Not fused, because ...", and `source` is the user's line that is responsible.
    """

    may_depend_on_mode = True  # the analysis is worth repeating with the module in its other mode, training or eval

    def __init__(self, reason: str, source: SourceLine | None = None) -> None:
        super().__init__(reason)
        self.reason, self.source = reason, source

    @property
    def described(self) -> str:
        """Return the reason why a block was not fused, followed by the user's source line if that is known."""
        return self.reason + (f" ({self.source})" if self.source else "")


class Impure(Decline):
    """The statements to be replaced do or read something that a plan can neither repeat nor guard.

    A shorter span of statements may still fuse.
    """


class ChecksValues(Impure):
    """The statements to be replaced check values before they route, as a test for NaN does.

    A shorter span that leaves the check out gives the better reason.
    """


class WrongGuess(Decline):
    """The guess at a loop's ids, weights or result was likely wrong, so another guess gives the better reason."""


class Refuted(Decline):
    """The loop is not a mixture of experts at every size and routing, and no other choice of statements can help."""


class NotTwoLayers(Decline):
    """The experts are not two-layer MLPs that are alike, so they could only run in groups or as a generic expert graph.

    Those are tried last, and are not available for every purpose, such as quantisation or sharding.
    """

    assumptions: Any = None  # those that the verifier had come to make


class Undefined(Decline):
    """PyTorch leaves the result of the user's loop undefined for the routing that was probed."""


class OverBudget(Decline):
    """The analysis would take too much time or memory."""

    may_depend_on_mode = False


class Unexamined(Decline):
    """No expert loop was found, so the module may be no MoE block at all."""


class CannotRun(Unexamined):
    """The module's own code raised an error on the inputs that it was given."""

    may_be_inputs = True  # other inputs might have run
    is_certain = False  # a torch call refused its arguments, and no made-up value had become a number, shape or index
    is_about_dtypes = False  # inputs of the same dtypes would fail alike, whatever their shapes
    failed_check: Any = None  # the place of the test of tensors' values that led to the error, if one did
    places: frozenset[Any] = frozenset()  # of the nodes that were traced before the error


class Raises(CannotRun):
    """The module's own code raised an error on purpose, as an assertion does."""


class CannotRoute(CannotRun):
    """In a probe, the module's own code raised an error before it had chosen its experts."""


class NoExperts(Unexamined):
    """The module ran, and is no mixture of experts."""


@contextmanager
def declining(kind: type[Decline]) -> Iterator[None]:
    """Re-raise any error within this context, even the compiler's own, as `kind`, a refusal to fuse (`Decline`).

    `OverBudget` passes through unchanged. So does any other `Decline` if both or neither of it and `kind` are
    `Unexamined`, which means that no expert loop was found.
    """
    try:
        yield
    except Decline as decline:
        if isinstance(decline, OverBudget) or isinstance(decline, Unexamined) == (kind is Unexamined):
            raise
        raise kind(decline.reason, decline.source) from decline.__cause__
    except Exception as error:
        raise kind(f"the analysis failed with {type(error).__name__}: {str(error)[:200]}") from error
