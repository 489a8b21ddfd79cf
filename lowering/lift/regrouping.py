"""This module reshapes the last axes of a recorded op's tensors, so that one token's features lie along one axis.

Code may move whole sequences about as flat rows, or a token's features as several axes. An op that treats all of those
elements alike does the same in either shape, and the symbolic replay can follow only one.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from moe_compiler.lowering.capture.fake import Argument, Op, leaves, map_leaves, storage_of
from moe_compiler.lowering.ir.arrangement import is_dense
from moe_compiler.lowering.lift.field import Memory
from moe_compiler.lowering.lift.formulas import FORMULAS
from moe_compiler.lowering.lift.terms import is_stored

Sizes = tuple[int, ...]

_POINTWISE = {*FORMULAS, "clone", "_to_copy", "copy", "dropout"}
_WITH_AXIS = {"index_select", "index_add", "index_copy", "gather", "scatter", "scatter_add", "cat", "stack", "sum"}
_WITH_INDICES = {"index", "index_put"}


def regrouped(op: Op, name: str, memory: Memory, fills: Memory) -> Op:
    """Return an op in which a token's features are one whole axis, or `op` itself if they are, or it cannot be done.

    `memory` has the symbolic tensors, and `fills` the constant ones. Those that the op reads are reshaped with it.
    """
    changes = (_change_for(each.tensor, memory) for each in op.inputs)
    if name not in _POINTWISE | _WITH_AXIS | _WITH_INDICES or not (change := next(filter(None, changes), None)):
        return op
    old, new = change
    if (args := _with_axes_from_the_front(op, name, len(old))) is None:
        return op
    kept = _leading_indices(op, name)
    operands = [each for each in leaves((args, op.kwargs, op.result), Argument) if each not in kept]
    views = {each: _viewed(each.tensor, old, new) for each in operands}
    if any(view is None for view in views.values()):
        return op
    for storage in {storage_of(each.tensor) for each in operands}:
        if buffer := memory.get(storage) or fills.get(storage):
            buffer.regroup(old, new)

    def viewed(operand: Argument) -> Argument:
        return operand if (view := views.get(operand)) is None else Argument(view, operand.version)

    return Op(op.target, *map_leaves((args, op.kwargs, op.result), Argument, viewed))


def _change_for(value: torch.Tensor, memory: Memory) -> tuple[Sizes, Sizes] | None:
    """Return the sizes of a tensor's last axes, and those that would give its features one axis. None if they have."""
    buffer = memory.get(storage_of(value))
    features = buffer.features if buffer and not is_stored(buffer.content) else None
    if not features or not value.dim() or value.stride(-1) != features[1]:
        return None
    size, last = features[0], value.shape[-1]
    if last > size and not last % size:
        return (last,), (last // size, size)
    tails = (tuple(value.shape[start:]) for start in reversed(range(value.dim() - 1)))
    return next(((tail, (size,)) for tail in tails if math.prod(tail) == size > max(tail)), None)


def _with_axes_from_the_front(op: Op, name: str, count: int) -> tuple[Any, ...] | None:
    """Return an op's arguments with no negative axis, or None if it works along one of its last `count` axes."""
    if name in _POINTWISE:
        return op.args
    rank = (op.result if name in ("cat", "stack") else op.args[0]).tensor.dim()
    if name in _WITH_INDICES:
        taken = sum(each.tensor.dim() if each and each.tensor.dtype == torch.bool else 1 for each in op.args[1])
        return op.args if taken <= rank - count else None
    given = op.args[1] if len(op.args) > 1 else [] if name == "sum" else 0
    axes = [axis % rank for axis in leaves(given, int)]
    if not axes or max(axes) >= rank - count:
        return None
    return op.args[0], axes if name == "sum" else axes[0], *op.args[2:]


def _leading_indices(op: Op, name: str) -> list[Argument]:
    """Return an op's operands that hold positions along its first axes alone, and so keep their shapes."""
    return leaves(op.args[1], Argument) if name in _WITH_INDICES else [op.args[2]] if name.startswith("index_") else []


def _viewed(value: torch.Tensor, old: Sizes, new: Sizes) -> torch.Tensor | None:
    """Return a tensor with the sizes `old` of its last axes as `new`, or ones as ones, or None if that is no view."""
    start = max(value.dim() - len(old), 0)
    leading, tail = value.shape[:start], tuple(value.shape[start:])
    if math.prod(tail) == 1:
        return value.view(*leading, *[1] * len(new)) if value.dim() else value
    return value.view(*leading, *new) if tail == old and is_dense(tail, value.stride()[start:]) else None
