"""Describes a router to a back end, as ops on one token's values, which are small blocks of fp32."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import sympy
import torch

MAX_WIDTH = 1024
MAX_CHOICES = 32

Shape = tuple[int, int]  # groups, and entries in each. All ops work along the entries.


@dataclass(frozen=True)
class RowOp:
    """One op of a router, on one token's values. Its result is rounded to `dtype`, as torch's own op would round it.

    The `detail` of an input is (its number, whether it has a row for each token); of a formula, a sympy expression in
    `symbol(operand)`; of a take, the offset and strides of the result in its operand; and of a range, its start and
    step. The last three kinds occur only in a backward.
    """

    kind: Literal[
        "input", "take", "formula", "softmax", "sum", "top", "gather", "scatter", "scatter_add", "range", "unused"
    ]
    shape: Shape
    dtype: torch.dtype
    operands: tuple[int, ...]
    detail: Any
    has_gradient: bool = True  # false for an op under `no_grad`


@dataclass(frozen=True)
class RouterGraph:
    """A router's computation for one token, as ops that refer to their operands by index."""

    ops: tuple[RowOp, ...]
    # For each output: its op, its shape for one token, and whether it keeps the input's token axes.
    outputs: tuple[tuple[int, tuple[int, ...], bool], ...]
    token_axes: int  # of the first input
    saved: int = 0  # the number of outputs, at the end, that only the backward needs

    @functools.cached_property
    def key(self) -> str:
        """Register the router, and return the key that stands for it in an FX graph.

        FX graphs with a fused router are never exported, so no other process has to resolve the key.
        """
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        ROUTERS[key] = self
        return key


ROUTERS: dict[str, RouterGraph] = {}


def symbol(op: int) -> sympy.Symbol:
    """Return the symbol that stands for an op's result in a router's formulas."""
    return sympy.Symbol(f"v{op}")
