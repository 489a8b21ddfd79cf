"""Counts the memory that a model needs, resident and offloaded, and checks that against the machine's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..report import in_units
from ..runtime.offload import budget
from ..runtime.offload.layout import Layout


class DoesNotFit(ValueError):
    """Says that the GPU or the host has too little memory, even with the experts offloaded."""


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Return the bytes that some tensors take. One that is given twice counts once."""
    return sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())


def tensors_of(model: nn.Module) -> Iterable[Tensor]:
    return chain(model.parameters(), model.buffers())


class Needs(NamedTuple):
    """Describes the weights of a model whose experts are to be offloaded. Activations need more memory."""

    layouts: Sequence[Layout]  # of the blocks that are offloaded
    others: int  # the bytes of all other weights

    @property
    def resident(self) -> int:
        """The device memory that the model takes with nothing offloaded."""
        return self.others + self.host

    @property
    def host(self) -> int:
        return budget.host_bytes(self.layouts)

    @property
    def least_on_device(self) -> int:
        """The device memory that the offloaded model takes with the smallest cache."""
        return self.others + budget.buffer_bytes(self.layouts) + budget.least_cache_bytes(self.layouts)

    @property
    def card_by_default(self) -> int:
        """The size of the smallest GPU on which the offloaded model leaves the default margin to its activations."""
        return min(round(self.least_on_device / (1 - budget.MARGIN)), self.least_on_device + budget.MAX_MARGIN)

    def figures(self) -> dict[str, int]:
        """Return the sizes in bytes, under the keys that `moe-compiler explain --json` prints."""
        return {"resident_gpu": self.resident, "offloaded_gpu": self.least_on_device, "offloaded_host": self.host}

    def table(self) -> str:
        """Format the sizes as text."""
        return (
            "memory for the weights, before any activations\n"
            f"  resident:  {in_units(self.resident)} on the GPU\n"
            f"  offloaded: {in_units(self.least_on_device)} on the GPU, plus the cache, and {in_units(self.host)} on "
            f"the host; for a GPU of {in_units(self.card_by_default)} or more"
        )

    def check(self, device: torch.device, cache_bytes: int | None, on_device: int = 0, on_host: int = 0) -> None:
        """Raise `ValueError` if the cache is too small, or if the device or the host lacks the memory.

        `on_device` and `on_host` are the bytes that the model takes there already, and will give back or keep using.
        """
        least = budget.least_cache_bytes(self.layouts)
        if cache_bytes is not None and cache_bytes < least:
            raise ValueError(
                f"cache_bytes: {in_units(cache_bytes)} is too small for one token, whose experts take "
                f"{in_units(least)} in a layer: give at least {least}"
            )
        if device.type == "cuda":
            cache = least if cache_bytes is None else min(cache_bytes, self.host)
            self._check_gpu(cache, least, budget.gpu_memory(device)[0] + on_device)
        if (available := budget.available_host_bytes()) is not None:
            self._check_host(available + on_host)

    def _check_gpu(self, cache: int, least_cache: int, free: int) -> None:
        buffers = budget.buffer_bytes(self.layouts)
        if cache > (room := free - self.others - buffers):
            advice = f"A cache of up to {in_units(room)} would fit" if room >= least_cache else "No cache would fit"
            raise DoesNotFit(
                f"the GPU has {in_units(free)} free, and the offloaded model needs "
                f"{in_units(self.others + buffers + cache)}: {in_units(self.others)} outside its experts, "
                f"{in_units(buffers)} for whole layers and {in_units(cache)} for the cache. {advice}"
            )

    def _check_host(self, available: int) -> None:
        if (needed := self.host + max(layout.size for layout in self.layouts)) > available:
            raise DoesNotFit(
                f"offloading needs {in_units(needed)} of host memory, for the experts and one more layer, and "
                f"{in_units(max(available, 0))} is available: {available / needed:.0%} of these experts would fit"
            )
