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

Starts = tuple[tuple[int, ...], int]  # the address of each expert's tensor, and the bytes in a unit of their offsets

MAX_TABLES = 4096  # a model needs about three for each layer


class Binding:
    """Caches what follows from the addresses of one block's weights: their alignment, and the tables of offsets.

    A binding depends only on the spec and those addresses. It holds no weight, so offloading still frees the weights.
    """

    def __init__(
        self, spec: BlockSpec, operands: Sequence[int] | None, addresses: tuple[int, ...], device: torch.device
    ) -> None:
        self.aligned = math.gcd(*addresses) % TMA_ALIGNMENT == 0
        self._device, self._places, self._starts = device, list[int](), list[Starts]()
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
        is_usual = is_on_default_stream(self._device)  # other streams and CUDA graphs need `offset_tables` each time
        if (tables := self._tables if is_usual else None) is None:
            tables = offset_tables(self._starts, self._device)
            self._tables = tables if is_usual else self._tables
        count = len(tensors)
        return [tensors[place] if place < count else tables[place - count] for place in self._places]


@dataclass
class _Table:
    offsets: Tensor
    stream: torch.cuda.Stream
    uploaded: torch.cuda.Event


_tables: OrderedDict[tuple[Starts, torch.device], _Table] = OrderedDict()
_read_by_graphs: dict[int, Tensor] = {}  # never freed: nothing tells us when a CUDA graph dies
# Inductor's CUDA graphs warm up on a side stream, and send the calling thread's allocations to a pool in which nothing
# may outlive the call. So there another thread uploads. It stays, since a new thread's first CUDA call is slow.
_uploader = ThreadPoolExecutor(1, "moe-compiler")


def offset_tables(operands: Sequence[Starts], device: torch.device) -> list[Tensor]:
    """Return, for each operand, a tensor on the device with each expert's distance from the first.

    Tables on a GPU are cached, and are safe to use on the current stream and in CUDA graphs. The host never waits for
    the device.
    """
    if device.type != "cuda":
        return [_on_host([each])[0] for each in operands]
    found = {each: table for each in operands if (table := _tables.pop((each, device), None))}
    missing, capturing = [each for each in operands if each not in found], torch.cuda.is_current_stream_capturing()
    if missing and is_on_default_stream(device):
        found |= zip(missing, _upload(missing, device), strict=True)
    elif missing and not capturing:
        found |= zip(missing, _uploader.submit(_upload, missing, device).result(), strict=True)
    stream = torch.cuda.current_stream(device)
    for each, table in found.items():
        _tables[each, device] = table
        if capturing:
            _read_by_graphs[id(table.offsets)] = table.offsets
        elif stream != table.stream:
            stream.wait_event(table.uploaded)
            table.offsets.record_stream(stream)
    while len(_tables) > MAX_TABLES:
        _tables.popitem(last=False)
    return [found[each].offsets if each in found else _upload_at_each_replay(each, device) for each in operands]


def _upload(operands: Sequence[Starts], device: torch.device) -> list[_Table]:
    tables, stream = _on_host(operands).pin_memory().to(device, non_blocking=True), torch.cuda.current_stream(device)
    uploaded = stream.record_event()
    return [_Table(offsets, stream, uploaded) for offsets in tables]


def _upload_at_each_replay(operand: Starts, device: torch.device) -> Tensor:
    host = _on_host([operand])[0].pin_memory()
    _read_by_graphs[id(host)] = host
    return host.to(device, non_blocking=True)


def _on_host(operands: Sequence[Starts]) -> Tensor:
    """Return a row of offsets for each operand. An odd length is padded, so that all rows are 16-byte aligned."""
    rows = [[(address - addresses[0]) // unit_bytes for address in addresses] for addresses, unit_bytes in operands]
    return torch.tensor([row + [0] * (len(row) % 2) for row in rows], device="cpu")
