"""This module computes sums, concatenations and einsums of symbolic tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy
import sympy
import torch

from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.chain import RowKind
from moe_compiler.lowering.lift.field import Field, Table
from moe_compiler.lowering.lift.terms import (
    COLUMN_BITS,
    STORED,
    TOKEN_MASK,
    Applied,
    Projected,
    Stored,
    Terms,
    feature_axis,
    is_stored,
)

MAX_COPIES = 16  # of one row that are told apart; further ones count as one


def summed(terms: Terms, field: Field, axes: Iterable[int]) -> Field:
    """Return the sum of a symbolic tensor over the given axes, which are kept with size 1."""
    for axis in (axis for axis in axes if field.shape[axis] > 1):
        if axis == feature_axis(field):
            field = applied(terms, "sum", field, axis)
            continue
        field = field.tabulate([axis])
        parts = [field.narrow(axis, index) for index in range(field.shape[axis])]
        while len(parts) > 1:  # a few at a time: a token's slots are nearly all distinct, and sympy is slow
            groups = [parts[start : start + 16] for start in range(0, len(parts), 16)]
            parts = [terms.map(terms.total, group, group[0].shape) for group in groups]
        field = parts[0]
    return field


def applied(terms: Terms, kind: RowKind, field: Field, axis: int | None, *options: Any, draw: int = 0) -> Field:
    """Apply a function of whole rows, such as a softmax or a norm, along an axis of a symbolic tensor.

    If `axis` is None, each element is a row. Raises `Decline` if the axis is not that of the features.
    """
    if is_stored(field) or feature_axis(field) not in (axis, None):
        raise Decline(f"it applies `{kind}` to other things than the features of each token")
    depth = 0 if axis is None else field.shape[axis]
    size = 0 if kind in ("sum", "norm") else depth

    def function(row: sympy.Expr) -> sympy.Expr:
        atom = terms.atoms.get(row)
        is_done = kind == "round" and isinstance(atom, Applied) and (atom.kind, atom.options) == (kind, options)
        if is_done or (row == 0 and kind not in ("softmax", "log_softmax")):
            return row
        return terms.symbol(Applied(kind, row, options, depth, size, size, draw=draw))

    if axis is not None and not field.is_long(axis):
        raise Decline(f"it applies `{kind}` to other things than the features of each token")
    result = terms.map(function, [field], field.shape)
    shape = [1 if other == axis and not size else count for other, count in enumerate(field.shape)]
    return Field(tuple(shape), result.table, tuple(int(other == axis and size > 0) for other in range(len(shape))))


def holds_whole_sequences(field: Field, length: int) -> bool:
    """Tell whether each item of a symbolic `[n, features, ...]` tensor is one term of all tokens of one sequence.

    Each `length` consecutive tokens are a sequence.
    """
    if feature_axis(field) != 1 or math.prod(field.shape[2:]) != length:
        return False
    codes = numpy.broadcast_to(field.table, (field.shape[0], 1, *field.shape[2:])).reshape(-1, length)
    codes = numpy.sort(codes, axis=1) >> COLUMN_BITS
    firsts = (codes[:, 0] & TOKEN_MASK >> COLUMN_BITS) - 1
    return bool(
        (codes == codes[:, :1] + numpy.arange(length)).all() and (firsts >= 0).all() and not (firsts % length).any()
    )


def copy_numbers(field: Field, axis: int) -> Table:
    """Return, for each row of a symbolic tensor, how many earlier rows hold the same term of the same token.

    The features lie along `axis`. Constant rows get 0, and no row gets more than `MAX_COPIES - 1`.
    """
    codes = numpy.broadcast_to(field.table, [1 if other == axis else size for other, size in enumerate(field.shape)])
    order = numpy.argsort(codes, axis=None, kind="stable")
    ordered, numbers = codes.flatten()[order], numpy.empty(codes.size, numpy.int64)
    numbers[order] = numpy.arange(codes.size) - numpy.searchsorted(ordered, ordered)
    return numpy.where(codes & TOKEN_MASK, numpy.minimum(numbers.reshape(codes.shape), MAX_COPIES - 1), 0)


def _side_by_side(terms: Terms, left: Field, right: Field, axis: int) -> Field:
    """Concatenate two symbolic tensors along the feature axis. Decline unless they are consecutive slices."""
    sizes = left.shape[axis], right.shape[axis]

    def join(first: int, second: int) -> sympy.Expr:
        whole = terms.joined(
            terms.expression(first, 1, sizes[0]), sizes[0], terms.expression(second, 1, sizes[1]), sizes[1]
        )
        if whole is None:
            raise Decline("it joins features that are not slices of one matmul")
        return whole

    shape = (*left.shape[:axis], sum(sizes), *left.shape[axis + 1 :])
    return Field(shape, terms.combine([left.table, right.table], join), left.steps)


def concatenated(terms: Terms, fields: Sequence[Field], axis: int) -> Field:
    """Return the concatenation of symbolic tensors along an axis."""
    if not is_stored(fields[0]):
        fields = [terms.map(lambda row: row, [field], field.shape) for field in fields]
        if all(feature_axis(field) == axis for field in fields):
            return functools.reduce(lambda left, right: _side_by_side(terms, left, right, axis), fields)
    fields = [field.tabulate([axis]) for field in fields]
    moving = {field.steps for field in fields if field.moving_axes}
    if len(moving) > 1 or len(set(map(is_stored, fields))) > 1:
        raise Decline("it joins tensors of different layouts")
    rank = len(fields[0].shape)
    common = [max(field.table.shape[other] for field in fields) for other in range(rank)]
    shapes = [(*common[:axis], field.table.shape[axis], *common[axis + 1 :]) for field in fields]
    tables = [numpy.broadcast_to(field.table, shape) for field, shape in zip(fields, shapes, strict=True)]
    table, steps = numpy.concatenate(tables, axis), moving.pop() if moving else (0,) * rank
    if any(step and table.shape[other] > 1 for other, step in enumerate(steps)):
        raise Decline("it treats single features separately")
    return Field((*fields[0].shape[:axis], table.shape[axis], *fields[0].shape[axis + 1 :]), table, steps)


def contracted(terms: Terms, contraction: Contraction, factors: Sequence[Field], dtype: torch.dtype) -> Field:
    """Return an einsum of symbolic tensors, evaluated from left to right with all factors on the same axes."""
    if any(len(set(term)) < len(term) for term in contraction.inputs):
        raise Decline("it takes a diagonal")
    letters = list(dict.fromkeys(contraction.output + "".join(contraction.inputs)))
    result, *rest = [
        factor.arrange([term.index(letter) if letter in term else None for letter in letters])
        for term, factor in zip(contraction.inputs, factors, strict=True)
    ]
    for done, factor in enumerate(rest, start=2):
        needed = contraction.output + "".join(contraction.inputs[done:])
        finished = [axis for axis, letter in enumerate(letters) if letter not in needed]
        is_reduced = any(min(result.shape[axis], factor.shape[axis]) > 1 for axis in finished)
        if is_stored(result) != is_stored(factor) and not is_reduced:  # it scales by a stored vector
            result = terms.map(operator.mul, [result, factor], numpy.broadcast_shapes(result.shape, factor.shape))
        elif is_stored(result) or is_stored(factor):
            rows, matrices = (factor, result) if is_stored(result) else (result, factor)
            result = _projected(terms, rows, matrices, finished, dtype)
        else:
            result = _product(terms, result, factor)
        result = summed(terms, result, finished)
    kept = len(contraction.output)
    return summed(terms, result, range(kept, len(letters))).arrange(range(kept))


def _product(terms: Terms, left: Field, right: Field) -> Field:
    """Return the elementwise product of two symbolic tensors, of which neither is a parameter or a buffer.

    Raises `Decline` unless it is a row of features times a row, or a row times a number.
    """
    axis = feature_axis(left, right)
    if axis is not None and not all(each.keep_moving(axis).is_long(axis) for each in (left, right)):
        raise Decline("it multiplies by a matrix that is computed on each call")
    return terms.map(operator.mul, [left, right], numpy.broadcast_shapes(left.shape, right.shape))


def _projected(terms: Terms, rows: Field, matrices: Field, finished: list[int], dtype: torch.dtype) -> Field:
    """Return the symbolic matmul of rows of activations with weight matrices, as a linear layer computes it.

    Raises `Decline` unless the weights are stored ones, and the features are among the reduced (`finished`) axes.
    """
    if is_stored(rows):
        raise Decline("it computes its weights on each call")
    # Rows of zeros have no feature axis of their own.
    depths = [axis for axis in matrices.moving_axes if axis in finished and rows.shape[axis] > 1]
    depth = feature_axis(rows) if rows.moving_axes else max(depths, key=rows.shape.__getitem__, default=None)
    widths = [axis for axis in matrices.moving_axes if rows.shape[axis] == 1 and axis not in finished]
    if depth is None or depth not in depths or not widths or not rows.is_long(depth):
        outputs = [size for axis, size in enumerate(matrices.shape) if rows.shape[axis] == 1 and axis not in finished]
        if math.prod(outputs) == 1:
            raise Decline("a layer of its experts has only one output feature, and fusing needs at least two")
        raise Decline("a matmul does not take whole rows of features through a stored matrix")
    width = min(widths, key=matrices.steps.__getitem__)
    rows, matrices = rows.keep_moving(depth), matrices.keep_moving(depth, width)
    layout = (matrices.steps[width], matrices.shape[depth], matrices.steps[depth])

    def project(row: int, matrix: int) -> sympy.Expr:
        source = terms.expression(row, rows.steps[depth], rows.shape[depth])
        if source == 0:
            return source
        if matrix < STORED:
            raise Decline("it computes its weights on each call")
        path, address = terms.stored_at(matrix)
        return terms.symbol(Projected(source, Stored(path, matrices.shape[width], address, *layout), dtype))

    shape = [
        1 if axis == depth else size for axis, size in enumerate(numpy.broadcast_shapes(rows.shape, matrices.shape))
    ]
    table = terms.combine([rows.table, matrices.table], project)
    return Field(tuple(shape), table, tuple(int(axis == width) for axis in range(len(shape))))
