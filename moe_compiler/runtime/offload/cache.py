"""Defines `ExpertCache`, which owns the device memory that serves one model's offloaded experts."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..autograd_state import is_in_backward
from ..loader import interpreting
from ..torch_state import is_capturing
from . import budget
from .layer import HostLayer
from .pool import SlotPool, synchronize
from .streaming import BUFFERS, LayerBuffers


def is_cached(device: torch.device) -> bool:
    """Tell whether calls on a device go through the cache. A CPU's read host memory, except in Triton's interpreter."""
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


class ExpertCache:
    """Holds a pool of slots for each kind of layer in a model, and the buffers for whole layers.

    That memory is freed whenever a layer comes, goes or moves, and is allocated again by `allocate` or the next call.
    A copy or a pickle of the cache has only its size, and the copied layers join it.
    """

    def __init__(self, size: int | None) -> None:
        """Create a cache with no layers. `size` is that of all pools together, or None for the default."""
        self.size, self.lock = size, threading.RLock()
        self._layers: list[weakref.ref[HostLayer]] = []  # in the order in which the model calls them
        self._pools: dict[HostLayer, SlotPool] = weakref.WeakKeyDictionary()  # type: ignore[assignment]
        self._buffers: dict[torch.device, LayerBuffers] = {}
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertCache, (self.size,)

    @property
    def layers(self) -> list[HostLayer]:
        return [layer for reference in self._layers if (layer := reference()) is not None]

    def replace(self, old: HostLayer | None, new: HostLayer | None) -> None:
        """Put a layer in another's place. With no `old` one it is added last, and with no `new` one that is removed."""
        with self.lock:
            self.free()
            layers = [new if layer is old else layer for layer in self.layers] if old else [*self.layers, new]
            self._layers = [weakref.ref(layer) for layer in layers if layer]
            if new:
                new.cache = self
            if old and new:
                new.hits, new.misses = old.hits, old.misses

    def free(self) -> None:
        """Give all device memory back."""
        with self.lock:
            for layer in list(self._pools):
                layer.hits, layer.misses = self.counts(layer)
                layer.serve(layer.device)
            self._pools.clear()
            self._buffers.clear()

    def allocate(self) -> None:
        """Allocate the pools and the buffers, if that has not been done."""
        with self.lock:
            if not self._pools:
                # Inductor's CUDA graphs send this thread's allocations to a pool in which nothing may outlive the call.
                with ThreadPoolExecutor(1) as other_thread:
                    other_thread.submit(self._allocate).result()
            if not self._has_warned and (pageable := sum(layer.is_pageable for layer in self.layers)):
                self._has_warned = True
                warnings.warn(
                    f"moe-compiler could not pin the host memory of {pageable} of {len(self.layers)} blocks' experts, "
                    "as under WSL or a container's limit. They are copied several times more slowly, and outside CUDA "
                    "graphs.",
                    stacklevel=2,
                )

    def _allocate(self) -> None:
        pools, buffers = {}, {}
        for device in filter(is_cached, {layer.device for layer in self.layers}):
            layers = [layer for layer in self.layers if layer.device == device]
            layouts = [layer.layout for layer in layers]
            size = budget.default_cache_bytes(layouts, device) if self.size is None else self.size
            buffers[device] = LayerBuffers(max(each.size for each in layouts), min(BUFFERS, len(layers)), device)
            for layout, slots in budget.slots_for(layouts, size).items():
                alike = [layer for layer in layers if layer.layout == layout]
                pool = SlotPool(layout, len(alike), slots, device)
                buffers[device].keep_until_copied(*pool.tensors)
                for index, layer in enumerate(alike):
                    pools[layer], layer.index = pool, index
        self._pools.update(pools)
        self._buffers.update(buffers)

    def pool_of(self, layer: HostLayer) -> SlotPool:
        """Return a layer's pool, emptied if the layer's weights have been written to. Hold `lock` while using it."""
        if (pool := self._pools.get(layer)) is None:
            if is_capturing(layer.key):
                raise RuntimeError("the cache of offloaded experts cannot be allocated during a capture: call it first")
            self.allocate()
            pool = self._pools[layer]
        if layer.was_written():
            self.forget(layer)
        return pool

    def forget(self, layer: HostLayer) -> None:
        """Drop what the device holds of a layer whose weights have changed, and with it the rest of its pool."""
        with self.lock:
            layer.was_written()
            if pool := self._pools.get(layer):
                pool.clear()
                self._buffers[layer.device].clear()

    def wait(self) -> None:
        """Wait until no device reads the layers' host memory any more."""
        for device in list(self._buffers):
            synchronize(device)

    @contextmanager
    def streaming(self, layer: HostLayer) -> Iterator[list[Tensor]]:
        """Keep a whole layer on its device for a `with` block, and yield the fused op's tensors.

        Afterwards, start to copy the layer that comes next: in a backward pass, the one before this.
        """
        with self.lock:
            pool, buffers = self.pool_of(layer), self._buffers[layer.device]
            with buffers.holding(pool, layer) as tensors:
                yield tensors
            layers = [each for each in self.layers if each.device == layer.device]
            place = layers.index(layer) + (-1 if is_in_backward() else 1)
            if 0 <= place < len(layers) and not is_capturing(layer.key):
                buffers.prefetch(self.pool_of(layers[place]), layers[place])

    def counts(self, layer: HostLayer) -> tuple[int, int]:
        """Return how many of a layer's experts were found in the cache so far, and how many were fetched."""
        self.wait()
        pool = self._pools.get(layer)
        hits, misses = pool.counts[layer.index].tolist() if pool else (0, 0)
        return layer.hits + hits, layer.misses + misses
