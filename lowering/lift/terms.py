"""This module describes each row of an activation as a term: a sympy expression for one token.

A term's symbols stand for a few kinds of atom, such as input features, a routing weight or a matmul. Each element of a
symbolic tensor is an integer code, which packs (term, token, column) for an activation, or (tensor, address) for a
stored tensor, that is, a parameter or a buffer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy
import sympy
import torch

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.block import MAX_EXPERTS
from moe_compiler.lowering.ir.chain import RowKind
from moe_compiler.lowering.lift.field import Field, Table
from moe_compiler.lowering.paths import Path, dotted

COLUMN_BITS, TOKEN_BITS = 20, 21  # token 0 is "any token", for constants
TERM_SHIFT = COLUMN_BITS + TOKEN_BITS
STORED = 1 << 62
TOKEN_MASK = ((1 << TOKEN_BITS) - 1) << COLUMN_BITS
MAX_SINGLE_FEATURES = 4  # the features of a row up to this long may be used one by one
MAX_FEATURES, MAX_TOKENS = 1 << COLUMN_BITS, (1 << TOKEN_BITS) - 2


@dataclass(frozen=True)
class Input:
    """This atom stands for `size` of the `whole` features of an input: the tokens (`x`), or another, by its number."""

    name: str
    whole: int
    size: int
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class RoutingWeight:
    """This atom stands for one of a token's routing weights, which `column` tells from its others."""

    column: int


@dataclass(frozen=True)
class Stored:
    """This atom stands for a strided vector or matrix inside a parameter or a buffer.

    A vector has `size` elements, `step` apart from `start`. A matrix has `size` output features, and a reduction
    dimension (K) of `depth` elements that lie `depth_step` apart.
    """

    path: Path
    size: int
    start: int
    step: int
    depth: int = 0
    depth_step: int = 0


@dataclass(frozen=True)
class Projected:
    """This atom stands for a linear layer's output: the term `input` times a stored matrix, plus any bias."""

    input: sympy.Expr
    matrix: Stored
    dtype: torch.dtype
    bias: Stored | None = None


@dataclass(frozen=True)
class Applied:
    """This atom stands for a slice of the result of a function of whole rows, such as a softmax or a sum.

    The function's input has `depth` features, and its result has `whole`. If `whole` is zero, the result is one number
    for each row.
    """

    kind: RowKind
    input: sympy.Expr
    options: tuple[float | torch.dtype, ...]
    depth: int
    whole: int
    size: int
    start: int = 0
    step: int = 1
    draw: int = 0  # tells one dropout's mask from another's


@dataclass(frozen=True)
class Total:
    """This atom stands for a sum of a stored tensor's elements. A block fuses only if it multiplies that by zero."""

    path: Path


@dataclass(frozen=True)
class Unset:
    """This atom stands for a row whose value PyTorch leaves undefined. That matters only if it reaches a result."""

    reason: str = "some of its result is left uninitialised"


Atom = Input | RoutingWeight | Stored | Projected | Applied | Total | Unset


class Terms:
    """This class numbers the atoms and terms (sympy expressions) of one symbolic replay, and builds new terms."""

    def __init__(self, width: int = 0) -> None:
        """Start with no terms. A stored vector of `width` elements, times a number for each token, is a row."""
        self._width = width
        self.atoms: dict[sympy.Symbol, Atom] = {}
        self.expressions: list[sympy.Expr] = []
        self._symbols: dict[Atom, sympy.Symbol] = {}
        self._numbers: dict[sympy.Expr, int] = {}
        self._paths: list[Path] = []
        self._below: dict[sympy.Symbol, frozenset[Atom]] = {}
        self._sliced: dict[tuple[int, int, int], sympy.Expr] = {}

    def symbol(self, atom: Atom) -> sympy.Symbol:
        if (symbol := self._symbols.get(atom)) is None:
            symbol = self._symbols[atom] = _numbered_symbol(len(self.atoms))
            self.atoms[symbol] = atom
        return symbol

    def code(self, expression: sympy.Expr) -> int:
        """Intern a sympy expression, and return the integer that stands for its first feature in symbolic tensors.

        The integer is the expression's index, shifted left to leave room for a token and a feature.
        """
        number = self._numbers.setdefault(expression, len(self.expressions))
        if number == len(self.expressions):
            self.expressions.append(expression)
        return number << TERM_SHIFT

    def constant(self, value: float, shape: Sequence[int] = ()) -> Field:
        return Field.affine(shape, self.code(pointwise.number(value)))

    def constants(self, values: torch.Tensor) -> Table:
        """Intern each number in `values` as a sympy constant, and return a table of the integers that encode them."""
        distinct, inverse = values.double().unique(return_inverse=True)
        codes = [self.code(pointwise.number(value)) for value in distinct.tolist()]
        return numpy.array(codes, numpy.int64)[inverse.numpy()]

    def stored(self, path: Path, span: int) -> Field:
        """Register a parameter or a buffer, and return the symbolic tensor of the `span` elements of its storage."""
        self._paths.append(path)
        return Field.affine([span], STORED | (len(self._paths) - 1) << TERM_SHIFT, [1])

    def stored_at(self, code: int) -> tuple[Path, int]:
        """Decode an element of a symbolic weight tensor into its parameter's or buffer's path, and its offset there."""
        return self._paths[(code - STORED) >> TERM_SHIFT], code % (1 << TERM_SHIFT)

    def expression(self, code: int, step: int = 0, size: int = 1) -> sympy.Expr:
        """Return the sympy expression for `size` elements of a symbolic tensor, from `code` on, `step` apart."""
        if code >= STORED:
            path, address = self.stored_at(code)
            return self.symbol(Stored(path, size if step else 1, address, step))
        if (code, step, size) not in self._sliced:
            expression, start = self.expressions[code >> TERM_SHIFT], code % MAX_FEATURES
            sliced = {symbol: self._slice(self.atoms[symbol], start, step, size) for symbol in symbols_in(expression)}
            changed = {symbol: self.symbol(atom) for symbol, atom in sliced.items() if atom is not self.atoms[symbol]}
            self._sliced[code, step, size] = expression.xreplace(changed) if changed else expression
        return self._sliced[code, step, size]

    def _slice(self, atom: Atom, start: int, step: int, size: int) -> Atom:
        if isinstance(atom, (RoutingWeight, Total, Unset)) or _is_one_number(atom):
            return atom
        if not step:
            return self._feature(atom, start)
        if (start, step, size) == (0, 1, (atom.matrix if isinstance(atom, Projected) else atom).size):
            return atom
        if isinstance(atom, Projected):
            matrix, bias = (part and self._slice(part, start, step, size) for part in (atom.matrix, atom.bias))
            return replace(atom, matrix=matrix, bias=bias)  # type: ignore[arg-type]
        return replace(atom, size=size, start=atom.start + start * atom.step, step=step * atom.step)

    def _feature(self, atom: Input | Stored | Projected | Applied, index: int) -> Atom:
        """Return the atom for one feature of a short row, such as one of two shares. Decline for a longer row."""
        size = (atom.matrix if isinstance(atom, Projected) else atom).size
        if size > MAX_SINGLE_FEATURES:
            raise Decline("it treats single features separately")
        if isinstance(atom, Stored):
            return replace(atom, size=1, start=atom.start + index * atom.step, step=0)
        return Applied("feature", self.symbol(atom), (index,), size, 0, 0)

    def atoms_in(self, expression: sympy.Expr) -> frozenset[Atom]:
        """Return what each symbol in an expression stands for, such as an input or a matmul, including nested ones."""
        symbols = symbols_in(expression)
        for symbol in [each for each in symbols if each not in self._below]:
            atom = self.atoms[symbol]
            deeper = self.atoms_in(atom.input) if isinstance(atom, (Projected, Applied)) else frozenset()
            self._below[symbol] = deeper | {atom}
        return frozenset().union(*(self._below[symbol] for symbol in symbols))

    def why_undefined(self, expression: sympy.Expr) -> str:
        """Return why PyTorch leaves the value of an expression undefined, or an empty string if it does not."""
        return min((atom.reason for atom in self.atoms_in(expression) if isinstance(atom, Unset)), default="")

    def columns_in(self, expression: sympy.Expr) -> set[int]:
        """Return the indices, among a token's routing weights, of those that a sympy expression depends on."""
        return {atom.column for atom in self.atoms_in(expression) if isinstance(atom, RoutingWeight)}

    def add(self, left: sympy.Expr, right: sympy.Expr) -> sympy.Expr:
        """Return the sum of two sympy expressions, simplified where one of them stands for a matmul.

        A stored vector becomes the matmul's bias, and two consecutive K slices of a matmul become one matmul.
        """
        for first, second in ((left, right), (right, left)):
            atom, other = self.atoms.get(first), self.atoms.get(second)
            if not isinstance(atom, Projected):
                continue
            if atom.bias is None and isinstance(other, Stored) and other.step:
                return self.symbol(replace(atom, bias=other))
            if isinstance(other, Projected) and (whole := self._deepened(atom, other)):
                return self.symbol(whole)
        return left + right

    def total(self, *terms: sympy.Expr) -> sympy.Expr:
        """Return the sum of sympy expressions, merging consecutive K slices if all are matmuls by one weight."""
        paths = {atom.matrix.path if isinstance(atom, Projected) else None for atom in map(self.atoms.get, terms)}
        return functools.reduce(self.add, terms) if len(paths) == 1 and None not in paths else sympy.Add(*terms)

    def _deepened(self, first: Projected, second: Projected) -> Projected | None:
        """Merge two matmuls into one if the second covers the next K slice of the same product, or return None."""
        ours, theirs = first.matrix, second.matrix
        following = replace(ours, start=ours.start + ours.depth * ours.depth_step, depth=theirs.depth)
        if theirs != following or first.dtype != second.dtype or (first.bias and second.bias):
            return None
        rows = self.joined(first.input, ours.depth, second.input, theirs.depth)
        whole = replace(ours, depth=ours.depth + theirs.depth)
        return None if rows is None else Projected(rows, whole, first.dtype, first.bias or second.bias)

    def joined(self, first: sympy.Expr, size: int, second: sympy.Expr, more: int) -> sympy.Expr | None:
        """Return one sympy expression for two slices of features side by side, or None if they are not consecutive.

        `first` has `size` features, and `second` has `more`.
        """

        def features(start: int, count: int) -> sympy.Expr:
            return first.xreplace(
                {s: self.symbol(self._slice(self.atoms[s], start, 1, count)) for s in first.free_symbols}
            )

        return features(0, size + more) if features(size, more) == second else None

    def combine(self, tables: Sequence[Table], build: Callable[..., sympy.Expr]) -> Table:
        """Apply `build` elementwise to tables of integers that encode sympy expressions, and return encoded results.

        `build` takes one integer from each table, and returns an expression. It is called once for each distinct
        combination, whichever token it belongs to. Raises `Decline` if an element would mix different tokens.
        """
        owners = [(table & TOKEN_MASK) * (table < STORED) for table in tables]
        token = functools.reduce(numpy.maximum, owners)
        if len(owners) > 1 and any(numpy.count_nonzero(own * (own != token)) for own in owners):
            raise Decline("it mixes values of different tokens")
        keys, inverse = distinct_rows([table - own for table, own in zip(tables, owners, strict=True)])
        built = [build(*key) for key in keys]
        if len(built) == 1:
            return self.code(built[0]) + token * (not built[0].is_number)
        codes = numpy.array([self.code(expression) for expression in built], numpy.int64)
        has_token = numpy.array([not expression.is_number for expression in built])
        return codes[inverse] + token * has_token[inverse]

    def map(self, function: Callable[..., sympy.Expr], fields: Sequence[Field], shape: Sequence[int]) -> Field:
        """Apply a pointwise function of sympy expressions to symbolic tensors, which are broadcast to `shape`.

        Each row of the result is one whole expression, and not a slice of one.
        """
        fields = [field.broadcast(shape) for field in fields]
        axis = feature_axis(*fields)
        if axis is None and self._is_outer_product(fields):
            axis = len(shape) - 1
        for field in filter(is_stored, fields):
            if math.prod(field.shape[other] for other in field.moving_axes if other != axis) > MAX_EXPERTS:
                path, _ = self.stored_at(field.first)
                raise Decline(f"it computes with `{dotted(path)}` other than as a matrix, a vector or a scale")
        fields = [field.keep_moving(axis) for field in fields]
        if axis is not None and not all(field.is_long(axis) for field in fields):
            raise Decline("it treats single features separately")
        slices = [(0, 1) if axis is None else (field.steps[axis], shape[axis]) for field in fields]

        def build(*codes: int) -> sympy.Expr:
            return function(*(self.expression(code, *where) for code, where in zip(codes, slices, strict=True)))

        table = self.combine([field.table for field in fields], build)
        return Field(tuple(shape), table, tuple(int(other == axis) for other in range(len(shape))))

    def _is_outer_product(self, fields: Sequence[Field]) -> bool:
        """Tell whether the last axis of broadcast tensors is as wide as a result, and only vectors vary along it."""
        shape = fields[0].shape
        is_row = len(shape) > 1 and shape[-1] == self._width and all(each.is_long(-1) for each in fields)
        return is_row and any(each.steps[-1] for each in fields) and not any(any(each.steps[:-1]) for each in fields)


@functools.cache
def _numbered_symbol(number: int) -> sympy.Symbol:
    return sympy.Symbol(f"a{number:07}")  # sorts in order of creation


@functools.lru_cache(maxsize=8192)
def symbols_in(expression: sympy.Expr) -> tuple[sympy.Symbol, ...]:
    """Return an expression's free symbols. They are cached, since sympy walks the whole expression for them."""
    return tuple(expression.free_symbols)


def _is_one_number(atom: Atom) -> bool:
    """Tell whether a symbolic value is one number for all of a row's features, as a stored scalar or a row's sum is."""
    return (isinstance(atom, Stored) and not atom.step) or (isinstance(atom, Applied) and not atom.whole)


def is_stored(field: Field) -> bool:
    """Tell whether a symbolic tensor holds elements of a parameter or a buffer, as opposed to activations."""
    return field.first >= STORED


def feature_axis(*fields: Field) -> int | None:
    """Return the axis along which the features of symbolic activations lie, or None if they have none."""
    axes = [(field.shape[axis], axis) for field in fields if not is_stored(field) for axis in field.moving_axes]
    return max(axes)[1] if axes else None


def for_tokens(code: int, leading_shape: Sequence[int]) -> Table:
    """Return a `[*leading_shape, 1]` table of `code`, with each token's 1-based number in its token bits."""
    tokens = 1 + numpy.arange(math.prod(leading_shape), dtype=numpy.int64).reshape(*leading_shape, 1)
    return code + (tokens << COLUMN_BITS)


def distinct_rows(columns: Sequence[Table]) -> tuple[list[tuple[int, ...]], Table]:
    """Return the distinct rows of the broadcast and stacked columns in ascending order, and each row's index in them.

    This does the work of `unique(axis=0, return_inverse=True)`, which is too slow.
    """
    shapes, first = {column.shape for column in columns}, [column.item(0) for column in columns]
    shape = shapes.pop() if len(shapes) == 1 else numpy.broadcast_shapes(*shapes)
    varying = [n for n, column in enumerate(columns) if column.size > 1 and numpy.count_nonzero(column != first[n])]
    if not varying:
        return [tuple(first)], numpy.zeros(shape, numpy.int64)
    stacked = numpy.empty((len(varying), *shape), numpy.int64)
    for row, n in zip(stacked, varying, strict=True):
        row[...] = columns[n]
    stacked = stacked.reshape(len(varying), -1)
    order = numpy.lexsort(stacked[::-1])
    ordered = stacked.take(order, 1)
    is_new = numpy.concatenate([[True], (ordered[:, 1:] != ordered[:, :-1]).any(0)])
    inverse = numpy.empty_like(order)
    inverse[order] = is_new.cumsum() - 1
    values = dict(zip(varying, ordered[:, is_new].tolist(), strict=True))
    count = len(values[varying[0]])
    rows = zip(*(values.get(n) or [constant] * count for n, constant in enumerate(first)), strict=True)
    return list(rows), inverse.reshape(shape)
