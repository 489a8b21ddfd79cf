"""This module reduces every gather and scatter op to one form: the storage positions of the elements it addresses."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from moe_compiler.lowering.decline import CannotRun, Decline
from moe_compiler.lowering.lift.field import Field, along

Coordinate = torch.Tensor | int  # indices that broadcast to the result, or the result's axis that it follows


def advanced(view: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Field:
    """Return the storage positions of the elements of `view[indices]`."""
    given: list[torch.Tensor | None] = []
    for index in indices:
        given += index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else [index]
    indexed = {axis: index for axis, index in enumerate(given) if index is not None}
    block = torch.broadcast_shapes(*(index.shape for index in indexed.values()))
    adjacent = max(indexed) - min(indexed) == len(indexed) - 1
    others = [axis for axis in range(view.dim()) if axis not in indexed]
    before = [axis for axis in others if adjacent and axis < min(indexed)]
    after = others[len(before) :]
    shape = [*(view.shape[axis] for axis in before), *block, *(view.shape[axis] for axis in after)]
    coordinates: dict[int, Coordinate] = {axis: place for place, axis in enumerate(before)}
    coordinates |= {axis: len(before) + len(block) + place for place, axis in enumerate(after)}
    for axis, index in indexed.items():
        wrapped = torch.where(index < 0, index.long() + view.shape[axis], index.long())
        coordinates[axis] = wrapped.reshape(
            [*[1] * (len(before) + len(block) - index.dim()), *index.shape, *[1] * len(after)]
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
    spread = index.long().reshape([index.numel() if other == axis else 1 for other in range(view.dim())])
    return _positions(view, {other: spread if other == axis else other for other in range(view.dim())}, shape)


def gathered(view: torch.Tensor, axis: int, index: torch.Tensor) -> Field:
    """Return the storage positions of the elements of `view.gather(axis, index)`."""
    axis %= view.dim()
    return _positions(
        view, {other: compressed(index) if other == axis else other for other in range(view.dim())}, index.shape
    )


def compressed(values: torch.Tensor) -> torch.Tensor:
    """Narrow a tensor to size 1 on each axis along which it is constant, as an index expanded over features is."""
    for axis in sorted(range(values.dim()), key=lambda axis: (values.stride()[axis] != 0, -axis)):
        first = values.narrow(axis, 0, min(values.shape[axis], 1))
        if values.stride()[axis] == 0 or bool((values == first).all()):
            values = first
    return values


def _positions(view: torch.Tensor, coordinates: dict[int, Coordinate], shape: Sequence[int]) -> Field:
    table, steps = torch.full([1] * len(shape), int(view.storage_offset())), [0] * len(shape)
    for axis, coordinate in coordinates.items():
        if isinstance(coordinate, int):
            steps[coordinate] = view.stride(axis) * (shape[coordinate] > 1)
        elif ((coordinate < 0) | (coordinate >= view.shape[axis])).any():
            raise CannotRun("it indexes out of range")
        else:
            table = table + coordinate * view.stride(axis)
    for axis, step in enumerate(steps):
        if step and table.shape[axis] > 1:  # an axis that the table covers cannot also have a step
            table, steps[axis] = table + along(axis, shape) * step, 0
    return Field(tuple(shape), table, tuple(steps))
