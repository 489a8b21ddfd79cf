"""Experts that are not two-layer MLPs, as a chain of steps on rows that are sorted by expert."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import sympy
import torch

from moe_compiler.lowering.ir.operands import Operand

MAX_STEPS = 64

InputKind = Literal["tokens", "other", "weight"]
RowKind = Literal["softmax", "log_softmax", "normalize", "sum", "norm", "dropout", "round", "slice"]
Kind = InputKind | RowKind | Literal["vector", "linear"]  # the last two read parts of the stored tensors


def value(step: int) -> sympy.Symbol:
    """The name of a step's result."""
    return sympy.Symbol(f"v{step}")


@dataclass(frozen=True)
class Link:
    kind: Kind
    source: sympy.Expr | None = None  # pointwise, in the results of earlier steps
    options: tuple[float | torch.dtype, ...] = ()
    parts: tuple[int, ...] = ()  # a vector; or a matrix and any bias


@dataclass(frozen=True)
class Part:
    """Matrices or vectors as `[experts or 1, *sizes]`, cut from an operand by views alone."""

    operand: int
    shape: tuple[int, ...]  # in which the operand is taken; one with a tensor for each expert is stacked first
    slices: tuple[tuple[int, int, int], ...]
    order: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Chain:
    """The fields that a `BlockSpec` has too mean the same."""

    experts: int
    top_k: int
    hidden: int
    out_features: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    operands: tuple[Operand, ...]
    parts: tuple[Part, ...]
    steps: tuple[Link, ...]
    result: sympy.Expr
    is_weighted: bool  # the routing weight multiplies the result
    pointwise_dtype: torch.dtype  # the widest that the original computes in
    shared: tuple[()] = ()

    @property
    def text(self) -> str:
        """Tells chains apart. It is never stored: an exported graph holds a chain as its steps' own nodes."""
        return repr(self)

    @property
    def inner(self) -> int:
        return max(self.parts[step.parts[0]].sizes[1] for step in self.steps if step.kind == "linear")

    @property
    def activation(self) -> sympy.Expr:
        """For the report, the whole chain in words."""
        words: list[str] = []
        for source, kind in [*((step.source, step.kind) for step in self.steps), (self.result, "")]:
            words += sorted({call.func.__name__ for call in source.atoms(sympy.Function)}) if source else []
            words += [kind] * (kind not in ("tokens", "other", "weight", "vector", "slice", ""))
        return sympy.Symbol(" > ".join(words))
