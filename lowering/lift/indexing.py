"""This module reduces every gather and scatter op to one form: the storage positions of the elements it addresses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
import torch

from moe_compiler.lowering.decline import CannotRun, Decline
from moe_compiler.lowering.lift.field import Field, Table, along

Coordinate = Table | int  # indices that broadcast to the result, or the result's axis that it follows


def advanced(view: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Field:
    """Return the storage positions of the elements of `view[indices]`."""
    given: list[Table | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            given += map(integers, index.nonzero(as_tuple=True))
        else:
            given.append(None if index is None else integers(index))
    indexed = {axis: each for axis, each in enumerate(given) if each is not None}
    block = numpy.broadcast(*indexed.values()).shape
    adjacent = max(indexed) - min(indexed) == len(indexed) - 1
    others = [axis for axis in range(view.dim()) if axis not in indexed]
    before = [axis for axis in others if adjacent and axis < min(indexed)]
    after = others[len(before) :]
    shape = [*(view.shape[axis] for axis in before), *block, *(view.shape[axis] for axis in after)]
    coordinates: dict[int, Coordinate] = {axis: place for place, axis in enumerate(before)}
    coordinates |= {axis: len(before) + len(block) + place for place, axis in enumerate(after)}
    for axis, each in indexed.items():
        wrapped = numpy.where(each < 0, each + view.shape[axis], each)
        coordinates[axis] = wrapped.reshape(
            [*[1] * (len(before) + len(block) - each.ndim), *each.shape, *[1] * len(after)]
        )
    return _positions(view, coordinates, shape)


def masked(view: torch.Tensor, mask: torch.Tensor) -> Field:
    """Return the storage positions of `view[mask]` as `[rows, features]`. Decline unless the mask takes whole rows."""
    flags = compressed(mask) if mask.dim() == view.dim() > 1 else None
    if flags is None or flags.shape[-1] != 1 or torch.broadcast_shapes(view.shape, mask.shape) != view.shape:
        raise Decline("it masks single features")
    return advanced(view, [flags[..., 0].expand(view.shape[:-1])])


def selected(view: torch.Tensor, axis: int, index: torch.Tensor) -> Field:
    """Return the storage positions of the elements of `view.index_select(axis, index)`."""
    axis %= view.dim()
    shape = [index.numel() if other == axis else size for other, size in enumerate(view.shape)]
    spread = integers(index).reshape([index.numel() if other == axis else 1 for other in range(view.dim())])
    return _positions(view, {other: spread if other == axis else other for other in range(view.dim())}, shape)


def gathered(view: torch.Tensor, axis: int, index: torch.Tensor) -> Field:
    """Return the storage positions of the elements of `view.gather(axis, index)`."""
    axis %= view.dim()
    spread = integers(compressed(index))
    return _positions(view, {other: spread if other == axis else other for other in range(view.dim())}, index.shape)


def integers(values: torch.Tensor) -> Table:
    """Return a CPU tensor of integers as an int64 array, which may share its memory."""
    return values.numpy().astype(numpy.int64, copy=False)


def compressed(values: torch.Tensor) -> torch.Tensor:
    """Narrow a tensor to size 1 on each axis along which it is constant, as an index expanded over features is."""
    for axis in sorted(range(values.dim()), key=lambda axis: (values.stride()[axis] != 0, -axis)):
        first = values.narrow(axis, 0, min(values.shape[axis], 1))
        if values.stride()[axis] == 0 or bool((values == first).all()):
            values = first
    return values


def _positions(view: torch.Tensor, coordinates: dict[int, Coordinate], shape: Sequence[int]) -> Field:
    table, steps = Field.affine(shape, int(view.storage_offset())).table, [0] * len(shape)
    for axis, coordinate in coordinates.items():
        if isinstance(coordinate, int):
            steps[coordinate] = view.stride(axis) * (shape[coordinate] > 1)
        elif numpy.count_nonzero((coordinate < 0) | (coordinate >= view.shape[axis])):
            raise CannotRun("it indexes out of range")
        else:
            table = table + coordinate * view.stride(axis)
    for axis, step in enumerate(steps):
        if step and table.shape[axis] > 1:  # an axis that the table covers cannot also have a step
            table, steps[axis] = table + along(axis, shape) * step, 0
    return Field(tuple(shape), table, tuple(steps))
