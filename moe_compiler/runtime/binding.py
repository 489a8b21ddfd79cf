"""Work out, once for each set of addresses, how a block's weights are passed to the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.schedule.target import TMA_ALIGNMENT
from .offsets import offset_table
from .torch_state import is_on_default_stream


class Binding:
    """Caches what follows from the addresses of one block's weights: their alignment, and the tables of offsets.

    A binding depends only on the spec and those addresses. It holds no weight, so offloading still frees the weights.
    """

    def __init__(
        self, spec: BlockSpec, operands: Sequence[int] | None, addresses: tuple[int, ...], device: torch.device
    ) -> None:
        self.aligned = math.gcd(*addresses) % TMA_ALIGNMENT == 0
        self._device, self._places, self._starts = device, list[int](), list[tuple[tuple[int, ...], int]]()
        self._tables: list[Tensor] | None = None
        for index, group in spec.group(range(len(addresses)), operands).items():
            self._places.append(group[0])
            if (operand := spec.operands[index]).per_expert:
                self._places.append(len(addresses) + len(self._starts))
                unit_bytes = operand.offset_unit(self.aligned) * operand.dtype.itemsize
                self._starts.append((addresses[group[0] : group[-1] + 1], unit_bytes))

    def arguments(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the kernel arguments for the experts' tensors.

        A stacked operand is passed as it is. An operand with a tensor for each expert is passed as expert 0's tensor,
        and a table of offsets that leads to the others.
        """
        if not self._starts:
            return tensors
        is_usual = is_on_default_stream(self._device)  # other streams and CUDA graphs need `offset_table` each time
        if (tables := self._tables if is_usual else None) is None:
            tables = [offset_table(*each, self._device) for each in self._starts]
            self._tables = tables if is_usual else self._tables
        count = len(tensors)
        return [tensors[place] if place < count else tables[place - count] for place in self._places]
