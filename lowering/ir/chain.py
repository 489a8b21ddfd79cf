"""The generic expert graph (chain), which describes experts that are not two-layer MLPs.

Its steps work on routed tokens that are sorted by expert.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import sympy
import torch

from moe_compiler.lowering.ir.operands import Operand

MAX_STEPS = 64

InputKind = Literal["tokens", "other", "weight"]
RowKind = Literal[
    "softmax", "log_softmax", "normalize", "sum", "norm", "dropout", "round", "slice", "feature", "group_norm"
]
Kind = InputKind | RowKind | Literal["vector", "linear"]  # the last two read parts of the stored tensors


def value(step: int) -> sympy.Symbol:
    """Return the sympy symbol `v{step}`, by which later steps of an expert's graph refer to that step's result."""
    return sympy.Symbol(f"v{step}")


@dataclass(frozen=True)
class Link:
    """One step of a generic expert graph: an input, a stored vector, a linear layer, or an op along each row."""

    kind: Kind
    source: sympy.Expr | None = None  # the step's input, as a pointwise expression in earlier steps' results
    options: tuple[float | torch.dtype, ...] = ()
    parts: tuple[int, ...] = ()  # indices into `Chain.parts`: of a vector, or of a matrix and any bias


@dataclass(frozen=True)
class Part:
    """Locates the experts' matrices or vectors in an operand, as a view of the shape `[experts or 1, *sizes]`."""

    operand: int
    shape: tuple[int, ...]  # the operand is viewed in this shape. One with a tensor for each expert is stacked first
    slices: tuple[tuple[int, int, int], ...]
    order: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Chain:
    """A generic expert graph: the counterpart of `BlockSpec` for experts that are not two-layer MLPs.

    A field that `BlockSpec` also has means the same here.
    """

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
    pointwise_dtype: torch.dtype  # the widest dtype that the original code computes in
    shared: tuple[()] = ()

    @property
    def text(self) -> str:
        """The `repr` of this description of an expert's computation, which serves as a key to tell such graphs apart.

        It is never stored, since an exported FX graph holds the steps as nodes of their own.
        """
        return repr(self)

    @property
    def mixes_sequences(self) -> bool:
        """Whether a step takes all tokens of a sequence together, as a group norm takes an image's pixels."""
        return any(step.kind == "group_norm" for step in self.steps)

    @property
    def inner(self) -> int:
        """The largest number of output features of any linear step."""
        return max(self.parts[step.parts[0]].sizes[1] for step in self.steps if step.kind == "linear")

    @property
    def activation(self) -> sympy.Expr:
        """A symbol whose name lists the graph's steps in words. Reports show it in place of an activation."""
        words: list[str] = []
        for source, kind in [*((step.source, step.kind) for step in self.steps), (self.result, "")]:
            words += sorted({call.func.__name__ for call in source.atoms(sympy.Function)}) if source else []
            if kind not in ("tokens", "other", "weight", "vector", "slice", "feature", ""):
                words.append(kind)
        return sympy.Symbol(" > ".join(words))
