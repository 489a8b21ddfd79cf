"""This module finds the tensors that hold the experts' weights, from the addresses that each expert read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.operands import Operand, View
from moe_compiler.lowering.lift.terms import Stored
from moe_compiler.lowering.paths import Path


class Operands:
    """This class collects the fused op's weight operands: each is one tensor for all experts, or one for each."""

    def __init__(self, tensor_at: Callable[[Path], torch.Tensor]) -> None:
        self._tensor_at = tensor_at
        self._found: dict[tuple[Path, ...], Operand] = {}

    @property
    def layouts(self) -> tuple[Operand, ...]:
        return tuple(self._found.values())

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for paths in self._found for path in paths)

    def view(self, parts: Sequence[Stored | None]) -> View | None:
        """Return the offset and strides that address one weight or bias of every expert, and register its tensors.

        `parts` has an entry for each expert. Returns None if all are None, as for an absent bias. Raises `Decline` if
        the parts are not laid out alike.
        """
        if not any(parts):
            return None
        stored = [part for part in parts if part]
        if len(stored) != len(parts) or len({replace(part, path=(), start=0) for part in stored}) != 1:
            raise Decline("the experts differ in size, layout or bias")
        paths = tuple(part.path for part in stored)
        per_expert = len(set(paths)) > 1
        stride = 0 if per_expert or len(stored) == 1 else stored[1].start - stored[0].start
        layouts = {Operand.of(self._tensor_at(path), per_expert) for path in set(paths)}
        is_regular = all(part.start == stored[0].start + e * stride for e, part in enumerate(stored))
        if len(layouts) > 1 or stride < 0 or not is_regular:
            raise Decline("the experts' weights are not laid out alike, and in the order of their ids")
        key = paths if per_expert else paths[:1]
        self._found.setdefault(key, layouts.pop())
        return View(list(self._found).index(key), stored[0].start, stride, stored[0].step, stored[0].depth_step)
