"""Defines `HostLayer`, one block's experts in host memory, and the key by which a fused op finds them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..torch_state import is_capturing, mark_static
from .host import HostMemory
from .layout import Layout

if TYPE_CHECKING:
    from .cache import ExpertCache

_by_address: WeakValueDictionary[tuple[int, int], HostLayer] = WeakValueDictionary()
_by_number: WeakValueDictionary[int, HostLayer] = WeakValueDictionary()
_keys: list[Tensor] = []  # never freed, so that no new key has the address for which a CUDA graph was recorded
_numbers = itertools.count()
_version_of = operator.attrgetter("_version")


class HostLayer:
    """Holds a copy of one block's expert tensors in host memory.

    The fused ops get the small tensor `key` in place of each of them. So autograd saves no weights, and a compiled
    graph has no inputs on the CPU.
    """

    cache: ExpertCache  # these two are set by the cache
    index: int  # among the layers that share its pool

    @torch.inference_mode(False)
    def __init__(self, layout: Layout, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.layout, self.memory = layout, HostMemory(layout.size)
        starts = (start for _, start in layout.starts())
        self.tensors = [self.memory.copy_of(*each) for each in zip(tensors, starts, strict=True)]
        self.hits = self.misses = 0  # up to the last time that the cache freed its memory
        self._versions = sum(map(_version_of, self.tensors))
        self.serve(device)

    @torch.inference_mode(False)
    def serve(self, device: torch.device) -> None:
        """Prepare the layer for calls on a device, and give it a key at a new address.

        torch.compile then records its CUDA graphs again, which hold the addresses of the cache.
        """
        self.device, self.is_pageable = device, device.type == "cuda" and not self.memory.pin(device)
        number = next(_numbers)
        self.key = mark_static(torch.tensor([number], device=device))
        _keys.append(self.key)
        _by_number[number] = _by_address[self.key.get_device(), self.key.data_ptr()] = self

    def was_written(self) -> bool:
        """Tell whether any of the tensors has been changed in place since this was last asked."""
        earlier, self._versions = self._versions, sum(map(_version_of, self.tensors))
        return earlier != self._versions


def layer_of(key: Tensor) -> HostLayer:
    """Return the layer that a key stands for. A copy of the key, as `save_on_cpu` makes, is read from the device."""
    layer = _by_address.get((key.get_device(), key.data_ptr()))
    if layer is None and not is_capturing(key) and key.shape == (1,):
        layer = _by_number.get(int(key))
    if layer is None:
        raise RuntimeError("this graph runs offloaded experts that have since been converted, restored or deleted")
    return layer
