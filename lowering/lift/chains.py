"""This module reads experts that are not two-layer MLPs as a generic expert graph (chain) of steps.

Each expert is read by itself, and then all experts' chains are folded into one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.chain import MAX_STEPS, Chain, Link, Part, value
from moe_compiler.lowering.ir.operands import Operand, View
from moe_compiler.lowering.lift.operands import Operands
from moe_compiler.lowering.lift.terms import Applied, Input, Projected, RoutingWeight, Stored, Terms, Total
from moe_compiler.lowering.paths import Path, dotted


@dataclass(frozen=True)
class ChainExpert:
    """This class describes one expert as a generic expert graph (chain). The steps' `parts` index into `stored`."""

    steps: tuple[Link, ...]
    result: sympy.Expr
    is_weighted: bool
    stored: tuple[Stored, ...]
    dtypes: frozenset[torch.dtype]  # of its matmuls


def read_chain(terms: Terms, expression: sympy.Expr) -> ChainExpert:
    """Convert the sympy expression for one expert's output into a list of steps, such as linears and norms.

    This is for experts that are not two-layer MLPs. A routing weight that scales the whole output is split off.
    """
    reader, is_weighted = _Reader(terms), False
    for symbol in (each for each in expression.free_symbols if isinstance(terms.atoms[each], RoutingWeight)):
        rest = sympy.Add(*(term / symbol for term in sympy.Add.make_args(expression)))
        if not terms.columns_in(rest):
            expression, is_weighted = rest, True
    result = reader.pointwise(expression)
    if not reader.dtypes:
        raise Decline("its result is not a weighted sum of experts' outputs")
    return ChainExpert(tuple(reader.steps), result, is_weighted, tuple(reader.stored), frozenset(reader.dtypes))


class _Reader:
    """This class turns the atoms of one expert's term into numbered steps, each after the steps that it reads."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.steps: list[Link] = []
        self.stored: list[Stored] = []
        self.dtypes: set[torch.dtype] = set()
        self._values: dict[Any, sympy.Symbol] = {}

    def pointwise(self, expression: sympy.Expr) -> sympy.Expr:
        symbols = sorted(expression.free_symbols, key=self._order)
        return expression.xreplace({symbol: self._value(self.terms.atoms[symbol]) for symbol in symbols})

    def _order(self, symbol: sympy.Symbol) -> tuple[Any, ...]:
        """Return a sort key for a symbol, such as a matmul's, that puts every expert's steps in the same order."""
        atom = self.terms.atoms[symbol]
        stored = atom.matrix if isinstance(atom, Projected) else atom
        place = (re.sub(r"\d+", "", dotted(stored.path)), dotted(stored.path)) if isinstance(stored, Stored) else ()
        below = sorted(map(self._order, atom.input.free_symbols)) if isinstance(atom, (Projected, Applied)) else []
        labels = (getattr(atom, "name", ""), getattr(atom, "kind", ""))
        return type(atom).__name__, labels, place, below, getattr(stored, "start", 0), str(symbol)

    def _value(self, atom: Any) -> sympy.Symbol:
        if atom not in self._values:
            step = self._step(atom)
            if len(self.steps) == MAX_STEPS:
                raise Decline(f"an expert takes more than {MAX_STEPS} steps")
            self._values[atom] = value(len(self.steps))
            self.steps.append(step)
        return self._values[atom]

    def _step(self, atom: Any) -> Link:
        if isinstance(atom, (Input, Applied)) and (atom.start, atom.step, atom.size) != (0, 1, atom.whole):
            whole = self._value(replace(atom, start=0, step=1, size=atom.whole))
            return Link("slice", whole, (atom.start, atom.start + (atom.size - 1) * atom.step + 1, atom.step))
        if isinstance(atom, Input):
            return Link("tokens") if atom.name == "x" else Link("other", options=(int(atom.name),))
        if isinstance(atom, RoutingWeight):
            return Link("weight")
        if isinstance(atom, Stored):
            return Link("vector", parts=self._parts(atom))
        if isinstance(atom, Total):
            raise Decline(f"it adds up `{dotted(atom.path)}`")
        if (source := self.pointwise(atom.input)).is_number:
            raise Decline("a step of an expert takes a constant, and not its token")
        if isinstance(atom, Projected):
            self.dtypes.add(atom.dtype)
            return Link("linear", source, parts=self._parts(atom.matrix, atom.bias))
        return Link(atom.kind, source, (atom.depth, *atom.options))

    def _parts(self, *parts: Stored | None) -> tuple[int, ...]:
        first = len(self.stored)
        self.stored += filter(None, parts)
        return tuple(range(first, len(self.stored)))


def assemble_chain(
    experts: Sequence[ChainExpert], tensor_at: Callable[[Path], torch.Tensor], **fields: Any
) -> tuple[Chain, tuple[Path, ...]]:
    """Merge all experts' lists of steps into one `Chain` that runs them all. Return it with its weights' paths.

    `fields` are the fields of `Chain` that cannot be read from an expert. Raises `Decline` if the experts differ in
    anything but their weights.
    """
    first, operands = experts[0], Operands(tensor_at)
    for index, expert in enumerate(experts):
        if replace(expert, stored=first.stored) != first:
            raise Decline(f"expert {index} takes other steps than expert 0")
    if len(first.dtypes) > 1:
        raise Decline("an expert's matmuls use different dtypes")
    views = [operands.view([expert.stored[index] for expert in experts]) for index in range(len(first.stored))]
    parts = [
        _part(view, operands.layouts[view.operand], stored, len(experts))
        for view, stored in zip(views, first.stored, strict=True)
        if view
    ]
    (dtype,) = first.dtypes
    chain = Chain(
        experts=len(experts),
        dtype=dtype,
        operands=operands.layouts,
        parts=tuple(parts),
        steps=first.steps,
        result=first.result,
        is_weighted=first.is_weighted,
        **fields,
    )
    return chain, operands.paths


def _part(view: View, operand: Operand, stored: Stored, experts: int) -> Part:
    """Return the reshape, slices and permutation that cut all experts' matrices or vectors out of a weight tensor.

    Raises `Decline` if the strided `view` cannot be written that way.
    """
    shape, strides = list(operand.shape) or [1], list(operand.strides) or [1]
    count = experts if view.expert_stride else 1
    if count > 1 and view.expert_stride * count == strides[0] * shape[0] and not shape[0] % count:
        shape[:1], strides[:1] = [count, shape[0] // count], [view.expert_stride, strides[0]]  # split off the experts
    axes = sorted((axis for axis, size in enumerate(shape) if size > 1 and strides[axis]), key=lambda a: -strides[a])
    slices, rest, used = [(0, 1, 1)] * len(shape), view.offset, []
    for axis in axes:
        start, rest = divmod(rest, strides[axis])
        slices[axis] = (start, start + 1, 1)
    wanted = [(count, view.expert_stride), (stored.size, view.out_stride), (stored.depth, view.in_stride)]
    for size, stride in (each for each in wanted if each[0] > 1):
        axis = next((axis for axis in axes if strides[axis] <= stride), -1)
        (step, uneven), start = divmod(stride, strides[axis]), slices[axis][0]
        if axis < 0 or axis in used or uneven or rest or start + (size - 1) * step >= shape[axis]:
            raise Decline(f"the experts' parts of `{dotted(stored.path)}` are not slices of it")
        slices[axis] = (start, start + (size - 1) * step + 1, step)
        used.append(axis)
    order = [*used, *(axis for axis in range(len(shape)) if axis not in used)]
    if operand.per_expert:
        count, shape, slices = experts, [experts, *shape], [(0, experts, 1), *slices]
        order = [0, *(axis + 1 for axis in order)]
    sizes = (count, stored.size, stored.depth) if stored.depth else (count, stored.size)
    return Part(view.operand, tuple(shape), tuple(slices), tuple(order), sizes)
