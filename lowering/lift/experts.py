"""This module reads experts out of the terms that a region computed, and folds all experts into the block's spec."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import sympy
import torch

from moe_compiler.lowering.decline import Decline, Undefined
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.block import BlockSpec, WeightAt
from moe_compiler.lowering.ir.operands import Operand, Projection, View
from moe_compiler.lowering.lift.chains import ChainExpert, read_chain
from moe_compiler.lowering.lift.operands import Operands
from moe_compiler.lowering.lift.terms import Applied, Projected, RoutingWeight, Stored, Terms, symbols_in
from moe_compiler.lowering.paths import Path, dotted

_NOT_TWO_LAYERS = "an expert is not two matmuls with a pointwise activation between them"


@dataclass(frozen=True)
class Expert:
    """This class describes what one two-layer MLP expert does to a token.

    `layers` are the (matrix, bias) of the gate projection if there is one, then of the up and down projections.
    """

    layers: tuple[tuple[Stored, Stored | None], ...]
    activation: sympy.Expr
    weight_at: WeightAt | None
    scale: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Identity:
    """This class describes an expert that returns its token unchanged."""


AnyExpert = Expert | ChainExpert | Identity
Summand = tuple[AnyExpert, int | None]  # an expert, and the column of its routing weight if it has one
Monomial = tuple[sympy.Expr, tuple[sympy.Expr, ...]]


class ExpertReader:
    """This class splits the term for a token's result into the experts that it is a weighted sum of."""

    def __init__(self, terms: Terms, tokens: sympy.Symbol, shares_weight: bool, has_one_slot: bool) -> None:
        """Prepare to split sympy expressions for tokens' outputs into experts. `tokens` is the symbol of the input.

        With `shares_weight`, all of a token's experts have one routing weight, which cannot tell them apart. With
        `has_one_slot`, a token has only one expert, whose result may be a sum even without a routing weight.
        """
        self.terms, self.tokens, self.shares_weight, self.has_one_slot = terms, tokens, shares_weight, has_one_slot
        self._read: dict[tuple[Monomial, ...], list[Summand]] = {}
        self._columns: dict[Monomial, set[int]] = {}

    def summands(self, row: sympy.Expr) -> Iterator[Summand]:
        """Yield each expert in the sympy expression for a token's output, with the index of its routing weight or None.

        All terms with the same routing weight belong to one expert.
        """
        groups: dict[object, list[Monomial]] = {}
        for monomial in _monomials(row):
            if monomial not in self._columns:
                self._columns[monomial] = {column for factor in monomial[1] for column in self.terms.columns_in(factor)}
            columns = self._columns[monomial]
            unweighted = None if self.has_one_slot else monomial
            key = min(columns) if columns and not self.shares_weight else unweighted
            groups.setdefault(key, []).append(monomial)
        for group in map(tuple, groups.values()):
            if group not in self._read:
                self._read[group] = self._summands(group)
            yield from self._read[group]
        if any(isinstance(expert, ChainExpert) for group in groups.values() for expert, _ in self._read[tuple(group)]):
            self._check_masks(list(groups.values()))

    def _check_masks(self, groups: list[list[Monomial]]) -> None:
        """Decline if a token's experts may share a dropout mask.

        The fused block draws a separate mask for each (token, expert) pair.
        """
        atoms = [
            {atom for _, factors in group for each in factors for atom in self.terms.atoms_in(each)} for group in groups
        ]
        draws = [{(a.input, a.draw) for a in each if isinstance(a, Applied) and a.kind == "dropout"} for each in atoms]
        if sum(map(len, draws)) > len(set().union(*draws)):
            raise Decline("several experts of a token may share one dropout mask")

    def _summands(self, group: tuple[Monomial, ...]) -> list[Summand]:
        """Classify one expert's part of a token's output as an identity, a two-layer MLP or a generic list of steps.

        Returns (expert, index of its routing weight) pairs: several if an unweighted expert is added more than once.
        """
        expression = sympy.Add(*(coefficient * sympy.Mul(*factors) for coefficient, factors in group))
        if reason := self.terms.why_undefined(expression):
            raise Undefined(reason)
        columns = self.terms.columns_in(expression)
        if len(columns) > 1:
            raise Decline("an expert's result depends on several routing weights")
        column = min(columns, default=None)
        if expression == self.tokens * (1 if column is None else self.terms.symbol(RoutingWeight(column))):
            return [(Identity(), column)]
        if len(group) == 1:
            with suppress(Decline):
                return self._two_layers(*group[0])
        count = group[0][0]
        repeats = int(count) if column is None and count.is_Integer and count > 1 else 1
        return [(read_chain(self.terms, expression / repeats), column)] * repeats

    def _two_layers(self, coefficient: sympy.Expr, factors: tuple[sympy.Expr, ...]) -> list[Summand]:
        weights = [atom for atom in map(self.terms.atoms.get, factors) if isinstance(atom, RoutingWeight)]
        projections = [atom for atom in map(self.terms.atoms.get, factors) if isinstance(atom, Projected)]
        if len(projections) != 1 or len(weights) > 1 or len(factors) != 1 + len(weights):
            raise Decline("its result is not a weighted sum of experts' outputs")
        expert, column = self._expert(projections[0])
        if weights and column is not None:
            raise Decline("it applies a routing weight twice")
        if weights:
            expert, column = replace(expert, weight_at="output"), weights[0].column
        repeats = int(coefficient) if column is None and coefficient.is_Integer and coefficient > 1 else 1
        return [(replace(expert, scale=float(coefficient) / repeats), column)] * repeats

    def _expert(self, down: Projected) -> tuple[Expert, int | None]:
        """Return the weights and activation of the two-layer MLP that ends in the symbolic matmul `down`.

        Also returns the index of any routing weight applied inside it. Raises `Decline` if it is no such MLP.
        """
        activation, column = self._without_weight(down.input)
        weight_at: WeightAt | None = None if column is None else "inner"
        branches = sorted(symbols_in(activation), key=lambda symbol: symbol.name)
        for atom in map(self.terms.atoms.get, branches):
            if isinstance(atom, Stored):
                raise Decline(f"an activation uses the parameter `{dotted(atom.path)}`")
        ups = [atom for atom in map(self.terms.atoms.get, branches) if isinstance(atom, Projected)]
        if len(ups) != len(branches) or len(ups) not in (1, 2) or len({up.input for up in ups}) != 1:
            raise Decline(_NOT_TWO_LAYERS)
        source, input_column = self._without_weight(ups[0].input)
        if source != self.tokens:
            deep = any(isinstance(self.terms.atoms[symbol], Projected) for symbol in source.free_symbols)
            raise Decline(_NOT_TWO_LAYERS if deep else "an expert changes its tokens before its first matmul")
        if input_column is not None and column is not None:
            raise Decline("it applies a routing weight twice")
        if input_column is not None:
            weight_at, column = "input", input_column
        if any(up.dtype != down.dtype for up in ups):
            raise Decline("an expert's matmuls use different dtypes")

        inside_functions = _inside_functions(activation)
        if branches[0] not in inside_functions and branches[-1] in inside_functions:  # the gate is the non-linear one
            branches, ups = branches[::-1], ups[::-1]
        names = (pointwise.GATE, pointwise.UP)[-len(branches) :]
        activation = activation.xreplace(dict(zip(branches, names, strict=True)))
        layers = tuple((layer.matrix, layer.bias) for layer in [*ups, down])
        return Expert(layers, activation, weight_at, 1.0, down.dtype), column

    def _without_weight(self, expression: sympy.Expr) -> tuple[sympy.Expr, int | None]:
        """Divide a sympy expression by its routing weight. Return the quotient, and the weight's index or None.

        Raises `Decline` if a routing weight is more than a plain factor.
        """
        for symbol in symbols_in(expression):
            if isinstance(atom := self.terms.atoms[symbol], RoutingWeight):
                rest = expression / symbol
                if any(isinstance(self.terms.atoms[other], RoutingWeight) for other in rest.free_symbols):
                    raise Decline("a routing weight is more than a plain factor inside an expert")
                return rest, atom.column
        return expression, None


@functools.lru_cache(maxsize=4096)
def _inside_functions(expression: sympy.Expr) -> frozenset[sympy.Symbol]:
    """Return the symbols that an expression passes to a function. The same expressions recur in each probe."""
    return frozenset(symbol for call in expression.atoms(sympy.Function) for symbol in call.free_symbols)


def _monomials(expression: sympy.Expr) -> list[tuple[sympy.Expr, tuple[sympy.Expr, ...]]]:
    """Multiply out an expression's sums, and return its monomials as (coefficient, other factors).

    This is much faster than `sympy.expand`.
    """
    if expression.is_number:
        return [(expression, ())] if expression else []
    if expression.is_Add:
        return [monomial for term in expression.args for monomial in _monomials(term)]
    if not expression.is_Mul:
        return [(sympy.S.One, (expression,))]
    products: list[tuple[sympy.Expr, tuple[sympy.Expr, ...]]] = [(sympy.S.One, ())]
    for factor in expression.args:
        products = [(a * b, left + right) for a, left in products for b, right in _monomials(factor)]
    return products


def assemble(
    experts: Sequence[Expert], top_k: int, out_dtype: torch.dtype, tensor_at: Callable[[Path], torch.Tensor]
) -> tuple[BlockSpec, tuple[Path, ...]]:
    """Return the sizes, weight layout and activation (spec) of two-layer experts, and the paths of their weights.

    Raises `Decline` if the experts differ in anything but their weights.
    """
    first = experts[0]
    for index, expert in enumerate(experts):
        if expert.activation != first.activation:
            ours, theirs = pointwise.describe(expert.activation), pointwise.describe(first.activation)
            raise Decline(f"expert {index} computes {ours}, and expert 0 {theirs}")
        if replace(expert, layers=first.layers) != first:
            raise Decline(f"expert {index} is weighted or scaled differently from expert 0")
    operands = Operands(tensor_at)
    projections = []
    for layer in range(len(first.layers)):
        weight, bias = (operands.view([expert.layers[layer][part] for expert in experts]) for part in (0, 1))
        assert weight
        projections.append(Projection(weight, bias))
    spec = BlockSpec(
        experts=len(experts),
        top_k=top_k,
        hidden=first.layers[0][0].depth,
        inner=first.layers[-1][0].depth,
        out_features=first.layers[-1][0].size,
        dtype=first.dtype,
        out_dtype=out_dtype,
        operands=operands.layouts,
        gate=projections[0] if len(projections) == 3 else None,
        up=projections[-2],
        down=projections[-1],
        activation=first.activation,
        weight_at=first.weight_at or "output",
        scale=first.scale,
    )
    return spec, operands.paths


def with_shared_expert(
    spec: BlockSpec, paths: tuple[Path, ...], routed: Expert, shared: Expert, tensor_at: Callable[[Path], torch.Tensor]
) -> tuple[BlockSpec, tuple[Path, ...]]:
    """Return the block's spec and tensor paths, extended by a shared expert.

    Raises `Decline` unless `shared` matches the `routed` expert in size, layout and arithmetic, and has no bias of its
    own.
    """

    def form(expert: Expert) -> object:
        layers = [(replace(matrix, path=(), start=0), bias) for matrix, bias in expert.layers]
        return layers, expert.activation, expert.scale, expert.dtype

    own = list(dict.fromkeys(matrix.path for matrix, _ in shared.layers))
    operands = [Operand.of(tensor_at(path)) for path in own]
    if form(routed) != form(shared) or len({operand.dtype for operand in (*spec.operands, *operands)}) > 1:
        raise Decline("its shared expert differs from the routed ones in size, layout, bias or arithmetic")
    views = [
        View(len(spec.operands) + own.index(matrix.path), matrix.start, 0, matrix.step, matrix.depth_step)
        for matrix, _ in shared.layers
    ]
    return replace(spec, operands=(*spec.operands, *operands), shared=tuple(views)), (*paths, *own)
