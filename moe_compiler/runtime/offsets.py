"""Build the offset tables that lead a kernel from expert 0's tensor to every other expert's, so no weight is copied."""

from __future__ import annotations

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

MAX_TABLES = 4096  # a model needs about three for each layer


@dataclass
class _Table:
    offsets: torch.Tensor
    stream: torch.cuda.Stream
    uploaded: torch.cuda.Event


_tables: OrderedDict[tuple[tuple[int, ...], int, torch.device], _Table] = OrderedDict()
_read_by_graphs: dict[int, torch.Tensor] = {}  # never freed: nothing tells us when a CUDA graph dies


def offset_table(addresses: tuple[int, ...], unit_bytes: int, device: torch.device) -> torch.Tensor:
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


def _upload(host: torch.Tensor, device: torch.device) -> _Table:
    with torch.cuda.device(device):
        offsets, stream = host.to(device, non_blocking=True), torch.cuda.current_stream()
        return _Table(offsets, stream, stream.record_event())


def _on_host(addresses: tuple[int, ...], unit_bytes: int) -> torch.Tensor:
    return torch.tensor([(address - addresses[0]) // unit_bytes for address in addresses], device="cpu")
