"""Decides whether `from_pretrained` offloads a model's experts: because it was asked to, or as they do not fit."""

from __future__ import annotations

import importlib.util
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ..offloading.arguments import parse_cache_bytes, parse_device
from ..offloading.memory import Needs
from ..report import in_units
from ..runtime.loader import why_no_kernels
from ..runtime.offload import budget

_USABLE = 0.85  # of the GPUs' memory. accelerate keeps a tenth back, and room for the largest layer


@dataclass(frozen=True)
class Offloading:
    """Says for which device, and with what cache, experts are offloaded."""

    device: torch.device
    cache_bytes: int | None
    # With `device_map="auto"`, the bytes of weights that the GPUs can hold. A model of up to that size stays resident.
    room: int | None = None

    def is_needed(self, resident: int) -> bool:
        """Tell whether a model whose weights take this many bytes is to be offloaded."""
        return self.room is None or resident > self.room

    def start(self, needs: Needs, options: dict[str, Any]) -> None:
        """Check the memory, and change transformers' `options` so that it loads all other weights onto the device."""
        needs.check(self.device, self.cache_bytes)
        if self.room is not None:
            warnings.warn(
                f"moe-compiler keeps this model's experts, {in_units(needs.host)}, in host memory: its weights take "
                f"{in_units(needs.resident)}, and the GPUs have room for {in_units(self.room)}",
                stacklevel=6,
            )
        options.pop("max_memory", None)
        options["device_map"] = {"": self.device} if importlib.util.find_spec("accelerate") else None


def offloading_for(offload: Any, cache_bytes: Any, options: dict[str, Any]) -> Offloading | None:
    """Check the arguments of `from_pretrained`, and return how they may offload the model, or None if they may not."""
    if offload is not None and not isinstance(offload, bool):
        raise TypeError(f"offload: expected True, False or None, got {type(offload).__name__}")
    size, device_map = parse_cache_bytes(cache_bytes), options.get("device_map")
    is_auto = isinstance(device_map, str) and device_map == "auto"
    if offload:
        if device_map is None or is_auto:
            device_map = "cuda" if torch.cuda.is_available() else "cpu"
        elif isinstance(device_map, dict) and list(device_map) == [""]:
            device_map = device_map[""]
        return Offloading(parse_device(device_map, "device_map"), size)
    if offload is None and is_auto:
        rooms = _rooms(options.get("max_memory"))
        device = max(rooms, key=rooms.__getitem__, default=None)
        if device is not None and not why_no_kernels(torch.float16, device):
            return Offloading(device, size, int(_USABLE * sum(rooms.values())))
    elif size is not None:
        raise ValueError('cache_bytes: expected only with `offload=True`, or with `device_map="auto"`')
    return None


def _rooms(max_memory: dict[Any, Any] | None) -> dict[torch.device, int]:
    """Return the free memory of each GPU that `device_map="auto"` may use, within transformers' `max_memory`."""
    rooms = {}
    for index in range(torch.cuda.device_count()):
        if max_memory is None or index in max_memory:
            free = budget.gpu_memory(device := torch.device("cuda", index))[0]
            rooms[device] = free if max_memory is None else min(free, parse_cache_bytes(max_memory[index]) or 0)
    return rooms
