"""Orders the work that several CUDA streams do on shared memory. On a CPU, all work is in order already."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class InTurn:
    """Makes each user of something wait on the device for the one before it, whatever their streams."""

    def __init__(self, device: torch.device) -> None:
        self._last_use = torch.cuda.Event() if device.type == "cuda" else None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Put a `with` block's work on the current stream next in the order. A captured graph has no place in it."""
        if self._last_use is None or torch.cuda.is_current_stream_capturing():
            yield
            return
        self._last_use.wait(stream := torch.cuda.current_stream())
        try:
            yield
        finally:
            self._last_use.record(stream)


def synchronize(device: torch.device) -> None:
    """Wait until a GPU has finished the work of all its streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
