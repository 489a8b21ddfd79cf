"""Implements `MOE_COMPILER_STRICT=1`, under which a fallback to unfused code raises instead of warning."""

from __future__ import annotations

import os

from .report import DeclinedBlock, NotFusedError, Report


def refuse_if_strict(what: str, reason: str) -> None:
    """Raise `NotFusedError` for a fallback if `MOE_COMPILER_STRICT` is on. `what` names the code that falls back."""
    if os.environ.get("MOE_COMPILER_STRICT", "0") not in ("", "0"):
        raise NotFusedError(
            Report([], [DeclinedBlock(what, f"{reason}; MOE_COMPILER_STRICT forbids a fallback", None)])
        )
