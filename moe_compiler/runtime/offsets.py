"""Build the offset tables that lead a kernel from expert 0's tensor to every other expert's, so no weight is copied."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.schedule.target import TMA_ALIGNMENT
from .torch_state import is_on_default_stream

MAX_TABLES = 4096  # a model needs about three for each layer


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


@dataclass
class _Table:
    offsets: Tensor
    stream: torch.cuda.Stream
    uploaded: torch.cuda.Event


_tables: OrderedDict[tuple[tuple[int, ...], int, torch.device], _Table] = OrderedDict()
_read_by_graphs: dict[int, Tensor] = {}  # never freed: nothing tells us when a CUDA graph dies


def offset_table(addresses: tuple[int, ...], unit_bytes: int, device: torch.device) -> Tensor:
    """Return a tensor on the device with each address's distance from the first, in units of `unit_bytes`.

    Tables on a GPU are cached, and are safe to use on the current stream and in CUDA graphs. The host never waits for
    the device.
    """
    if device.type != "cuda":
        return _on_host(addresses, unit_bytes)
    capturing, key = torch.cuda.is_current_stream_capturing(), (addresses, unit_bytes, device)
    if (table := _tables.pop(key, None)) is None:
        host = _on_host(addresses, unit_bytes).pin_memory()
        if capturing:  # the upload happens at each replay, and not before
            _read_by_graphs[id(host)] = host
            return host.to(device, non_blocking=True)
        # Inductor's CUDA graphs send this thread's allocations to a pool in which nothing may outlive the call.
        with ThreadPoolExecutor(1) as other_thread:
            table = other_thread.submit(_upload, host, device).result()
    _tables[key] = table
    if len(_tables) > MAX_TABLES:
        _tables.popitem(last=False)
    if capturing:
        _read_by_graphs[id(table.offsets)] = table.offsets
    elif (stream := torch.cuda.current_stream(device)) != table.stream:
        stream.wait_event(table.uploaded)
        table.offsets.record_stream(stream)
    return table.offsets


def _upload(host: Tensor, device: torch.device) -> _Table:
    with torch.cuda.device(device):
        offsets, stream = host.to(device, non_blocking=True), torch.cuda.current_stream()
        return _Table(offsets, stream, stream.record_event())


def _on_host(addresses: tuple[int, ...], unit_bytes: int) -> Tensor:
    return torch.tensor([(address - addresses[0]) // unit_bytes for address in addresses], device="cpu")
