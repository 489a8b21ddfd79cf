"""Limits on the time and memory that the analysis of one block may take. Past either, the block is declined."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from moe_compiler.lowering.decline import OverBudget

MAX_SECONDS = 600
MAX_BYTES = 2**30  # of the tensors that are computed while one trace is recorded

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def one_block() -> Iterator[None]:
    """Apply the time limit for one block's analysis within this context. A nested use keeps the outer deadline."""
    token = _deadline.set(_deadline.get() or time.monotonic() + MAX_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    """Raise `OverBudget` if the current block's analysis has passed its deadline."""
    if (deadline := _deadline.get()) and time.monotonic() > deadline:
        raise OverBudget(f"its analysis takes more than {MAX_SECONDS} seconds")


def check_bytes(count: int) -> None:
    """Raise `OverBudget` if `count` bytes are more than the tensors of one trace may take."""
    if count > MAX_BYTES:
        raise OverBudget(f"one run of its analysis needs more than {MAX_BYTES / 2**30:g} GiB")
