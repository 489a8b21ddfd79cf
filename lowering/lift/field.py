"""This module defines symbolic tensors, which have an integer code for every element, and their storages.

The codes are stored compactly; `terms.py` says what they mean. Memory is modelled by storage, so a view costs nothing
and a write through one alias shows in all others. The tables are NumPy arrays: most are tiny, and on those an
operation takes a fraction of torch's time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from moe_compiler.lowering.capture.fake import storage_of
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.arrangement import is_dense

MAX_TABLE = 2**24
_MAX_KEPT_GATHERS, _MAX_KEPT_ENTRIES = 2048, 512

Table = numpy.ndarray[Any, numpy.dtype[numpy.int64]]


@dataclass(eq=False, slots=True)
class Field:
    """A field is a symbolic tensor: an integer code for each element, stored as a small table and a step for each axis.

    Element `i` has the code `table[i] + sum(i[a] * steps[a])`. An axis is *long* if `table` has size 1 on it, and
    *moving* if its step is not zero. Axes of tokens or experts are tabulated; axes of features stay long, however wide
    the model is.
    """

    shape: tuple[int, ...]
    table: Table
    steps: tuple[int, ...]

    @staticmethod
    def affine(shape: Sequence[int], start: int, steps: Sequence[int] | None = None) -> Field:
        """Return a symbolic tensor whose element `i` is the integer `start + sum(i * steps)`. `steps` default to 0."""
        steps = [step * (size > 1) for step, size in zip(steps or [0] * len(shape), shape, strict=True)]
        return Field(tuple(shape), numpy.array(start, numpy.int64, ndmin=len(shape)), tuple(steps))

    @staticmethod
    def positions(view: torch.Tensor) -> Field:
        """Return the storage offset of each of a tensor's elements, held compactly as a start and strides."""
        return Field.affine(view.shape, int(view.storage_offset()), view.stride())

    @property
    def moving_axes(self) -> list[int]:
        return [axis for axis, step in enumerate(self.steps) if step]

    @property
    def first(self) -> int:
        """The code of the first element."""
        return self.table.item(0)

    def is_long(self, axis: int) -> bool:
        """Tell whether this symbolic tensor stores an axis as a stride alone, with no table entry for each index."""
        return self.table.shape[axis] == 1

    def tabulate(self, axes: Iterable[int]) -> Field:
        """Return an equal symbolic tensor that lists its values along `axes` in its table, in place of a stride.

        Raises `Decline` if the table would be too large.
        """
        axes = [axis for axis in axes if self.is_long(axis) and self.shape[axis] > 1]
        if self.table.size * math.prod(self.shape[axis] for axis in axes) > MAX_TABLE:
            raise Decline("it treats single features separately")
        if not axes:
            return self
        table = self.table
        for axis in axes:
            table = table + along(axis, self.shape) * self.steps[axis]
        return Field(self.shape, table, tuple(0 if axis in axes else step for axis, step in enumerate(self.steps)))

    def keep_moving(self, *axes: int | None) -> Field:
        """Return an equal symbolic tensor that keeps strides only for `axes`, and lists its values on other axes."""
        others = [axis for axis, step in enumerate(self.steps) if step and axis not in axes]
        return self.tabulate(others) if others or self.table.size > MAX_TABLE else self

    def broadcast(self, shape: Sequence[int]) -> Field:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0:  # an assigned value may have more axes, of size 1
            return Field(tuple(shape), self.table.reshape(self.table.shape[-added:]), self.steps[-added:])
        return Field(tuple(shape), self.table[(None,) * added], (0,) * added + self.steps)

    def arrange(self, axes: Sequence[int | None]) -> Field:
        """Return this symbolic tensor with its axes permuted. None in `axes` adds an axis of size 1.

        Axes that are left out must have size 1 in its table of values.
        """
        kept = [axis for axis in axes if axis is not None]
        table = self.table.transpose([*kept, *(axis for axis in range(len(self.shape)) if axis not in kept)])
        table = table.reshape([1 if axis is None else self.table.shape[axis] for axis in axes])
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return Field(shape, table, tuple(0 if axis is None else self.steps[axis] for axis in axes))

    def narrow(self, axis: int, index: int) -> Field:
        field = self.tabulate([axis])
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        return Field(shape, field.table.take([index], axis), field.steps)


def along(axis: int, shape: Sequence[int]) -> Table:
    """Return the indices 0, 1, 2, ... of one axis of `shape`, with size 1 on all other axes."""
    indices = numpy.arange(shape[axis], dtype=numpy.int64)
    return indices.reshape([shape[axis] if other == axis else 1 for other in range(len(shape))])


class _Gather(NamedTuple):
    """Says how to read a symbolic tensor out of a buffer's table, whatever codes that holds."""

    entries: Table  # flat indices into the buffer's table
    offsets: Table | int  # what the buffer's steps add to those entries
    steps: tuple[int, ...]


# The gathers of views, by the layouts of the buffer and the view. The same ones recur for each expert and each probe.
_gathers: dict[Hashable, _Gather] = {}


class Buffer:
    """A buffer holds the symbolic contents of one storage, on the axes of the tensor that defined it (`layout`)."""

    def __init__(self, layout: torch.Tensor, content: Field) -> None:
        self.content = content
        self._shape, self._strides, self._offset = layout.shape, layout.stride(), int(layout.storage_offset())
        self._owns_table = False

    @property
    def _axes(self) -> list[int]:
        """The axes along which the storage position changes, the outermost first."""
        axes = [axis for axis, size in enumerate(self._shape) if size > 1 and self._strides[axis]]
        return sorted(axes, key=self._strides.__getitem__, reverse=True)

    @property
    def features(self) -> tuple[int, int] | None:
        """The size and the stride of the one axis along which the contents are a row of features, if there is one."""
        axes = self.content.moving_axes
        return (self._shape[axes[0]], self._strides[axes[0]]) if len(axes) == 1 else None

    def regroup(self, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        """Give the last axes the sizes `new`, if they have the sizes `old` and the contents are constant along them."""
        start, content = len(self._shape) - len(old), self.content
        if start < 0 or self._shape[start:] != old or not is_dense(old, self._strides[start:]):
            return
        if not any(content.steps[start:]) and math.prod(content.table.shape[start:]) == 1:
            strides = (self._strides[-1] * math.prod(new[axis + 1 :]) for axis in range(len(new)))
            self._shape, self._strides = torch.Size((*self._shape[:start], *new)), (*self._strides[:start], *strides)
            table = content.table.reshape(*content.table.shape[:start], *[1] * len(new))
            self.content = Field(tuple(self._shape), table, (*content.steps[:start], *[0] * len(new)))

    def load(self, positions: Field) -> Field:
        """Return the symbolic tensor of the elements at the given positions in the storage."""
        gather = self._view(positions) if positions.table.size == 1 else self._gather(positions)
        return Field(positions.shape, self.content.table.take(gather.entries) + gather.offsets, gather.steps)

    def _view(self, positions: Field) -> _Gather:
        """Return the gather for positions that are just a start and strides. Small ones are cached."""
        own = (self._shape, self._strides, self._offset, self.content.table.shape, self.content.steps)
        key = (own, positions.shape, positions.steps, positions.first)
        if (gather := _gathers.get(key)) is None:
            gather = self._gather(positions)
            if len(_gathers) >= _MAX_KEPT_GATHERS:
                _gathers.clear()
            if gather.entries.size <= _MAX_KEPT_ENTRIES:
                _gathers[key] = gather
        return gather

    def _gather(self, positions: Field) -> _Gather:
        positions, index, moves = self._locate(positions)
        content = self.content
        offsets = sum(index.get(axis, 0) * content.steps[axis] for axis in content.moving_axes)
        steps = [
            content.steps[moves[axis][0]] * moves[axis][1] if axis in moves else 0
            for axis in range(len(positions.shape))
        ]
        return _Gather(self._table_index(index, positions), offsets, tuple(steps))

    def open_rows(self, positions: Field, axis: int | None) -> tuple[Table, Table]:
        """Prepare a write to a symbolic storage: return its flat, writable table, and the entries that `positions` hit.

        An entry is a whole row along `axis` of `positions`, or one element if `axis` is None. What is written must be
        the code of a whole, unsliced expression. Raises `Decline` if the write covers only parts of rows.
        """
        positions = positions.tabulate(other for other in range(len(positions.shape)) if other != axis)
        kept, index = None, None
        if axis is not None:
            _, index, moves = self._locate(positions)
            kept, multiple = moves.get(axis, (None, 0))
            if (
                kept is None
                or multiple != 1
                or self.content.shape[kept] != positions.shape[axis]
                or self.content.steps[kept] > 1
            ):
                raise Decline("it writes parts of rows")
        content = self.content.tabulate(other for other in range(len(self.content.shape)) if other != kept)
        table = numpy.asarray(content.table, order="C") if self._owns_table else numpy.array(content.table, order="C")
        steps = tuple(int(other == kept) for other in range(len(content.shape)))
        self.content, self._owns_table = Field(content.shape, table, steps), True
        return table.reshape(-1), self._table_index(index or self._unravel(positions.table), positions)

    def _locate(self, positions: Field) -> tuple[Field, dict[int, Table], dict[int, tuple[int, int]]]:
        """Convert storage offsets to indices along the axes of the tensor that defined this storage.

        Returns the offsets, the indices by axis, and a map from each axis of `positions` that can stay a plain stride
        to the stored axis that it moves along and its step there. The offsets are listed in full along all other axes.
        """
        moves, strides = {}, self._strides
        for axis in positions.moving_axes:
            step = positions.steps[axis]
            inner = next((inner for inner in self._axes if strides[inner] <= step), None)
            if inner is not None and step % strides[inner] == 0 and self.content.is_long(inner):
                moves[axis] = inner, step // strides[inner]
        positions = positions.keep_moving(*moves)
        index = self._unravel(positions.table)
        for inner in {inner for inner, _ in moves.values()}:
            axes = [axis for axis in moves if moves[axis][0] == inner]
            reach = sum((positions.shape[axis] - 1) * moves[axis][1] for axis in axes)
            if int(index[inner].max()) + reach >= self._shape[inner]:
                return self._locate(positions.tabulate([max(axes, key=positions.steps.__getitem__)]))
        return positions, index, moves

    def _unravel(self, positions: Table) -> dict[int, Table]:
        rest, index = positions - self._offset, {}
        for axis in self._axes:
            index[axis] = numpy.maximum(numpy.minimum(rest // self._strides[axis], self._shape[axis] - 1), 0)
            rest = rest - index[axis] * self._strides[axis]
        if numpy.count_nonzero(rest):
            raise Decline("it reads more of a tensor than the experts' inputs")
        return index

    def _table_index(self, index: dict[int, Table], positions: Field) -> Table:
        flat = numpy.zeros(positions.table.shape, numpy.int64)
        for axis, size in enumerate(self.content.table.shape):
            if size > 1:
                flat = flat * size + index.get(axis, 0)
        return flat


class Memory(dict[int, Buffer]):
    """A memory maps each storage to the buffer with its symbolic contents."""

    def define(self, tensor: torch.Tensor, content: Field) -> None:
        self[storage_of(tensor)] = Buffer(tensor, content.broadcast(tensor.shape))
