"""Defines `LayerBuffers`, through which whole layers pass to the device for prompts and for training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ..torch_state import is_capturing
from .layer import HostLayer
from .layout import Layout
from .pool import SlotPool

BUFFERS = 2  # one for the layer that runs, and one for the layer that is on its way


class _Buffer:
    """Holds one layer's experts on the device. All who fill or read it wait for `last_use`, and then record it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.content: tuple[SlotPool, int] | None = None  # the layer's pool, and its index there
        self._last_use = torch.cuda.Event() if device.type == "cuda" else None
        self._tensors: dict[Layout, list[Tensor]] = {}

    def tensors(self, layout: Layout) -> list[Tensor]:
        if (tensors := self._tensors.get(layout)) is None:
            tensors = self._tensors[layout] = layout.tensors(self.memory)
        return tensors

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Order a `with` block's work on the current stream after the buffer's last use, and before its next."""
        if self._last_use:
            self._last_use.wait()
        try:
            yield
        finally:
            if self._last_use:
                self._last_use.record()


class LayerBuffers:
    """Holds two buffers, and a stream on which one is filled while the model computes with the other."""

    def __init__(self, size: int, count: int, device: torch.device) -> None:
        self._buffers = [_Buffer(size, device) for _ in range(count)]  # the least recently used comes first
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        for buffer in self._buffers:
            self.keep_until_copied(buffer.memory)

    def keep_until_copied(self, *tensors: Tensor) -> None:
        """Keep torch from reusing these tensors' memory, once they are freed, before the running copies have ended."""
        if self._stream:
            for tensor in tensors:
                tensor.record_stream(self._stream)

    @contextmanager
    def holding(self, pool: SlotPool, layer: HostLayer) -> Iterator[list[Tensor]]:
        """Keep a whole layer on the device for a `with` block, and yield the fused op's tensors.

        A CUDA graph gets a buffer of its own, since the host cannot know when a replay would overwrite one of these.
        """
        if is_capturing(pool.memory):
            pool.copy_layer(layer, memory := pool.memory.new_empty(layer.layout.size))
            yield layer.layout.tensors(memory)
        else:
            with (buffer := self.prefetch(pool, layer)).in_use():
                yield buffer.tensors(layer.layout)

    def prefetch(self, pool: SlotPool, layer: HostLayer) -> _Buffer:
        """Return the buffer that holds a layer, after starting to copy the layer into one if none does."""
        content = pool, layer.index
        buffer = next((each for each in self._buffers if each.content == content), self._buffers[0])
        if buffer.content != content:
            buffer.content = None
            with torch.cuda.stream(self._stream) if self._stream else nullcontext(), buffer.in_use():
                pool.copy_layer(layer, buffer.memory)
            buffer.content = content
        self._buffers.sort(key=lambda each: each is buffer)
        return buffer

    def clear(self) -> None:
        """Forget which layers the buffers hold."""
        for buffer in self._buffers:
            buffer.content = None
