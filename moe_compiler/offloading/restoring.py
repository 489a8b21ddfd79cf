"""Brings a model's offloaded experts back, for `restore`."""

from __future__ import annotations

import warnings

from torch import nn

from ..report import in_units
from ..runtime.offload import budget
from .blocks import bring_back, offloaded_stores
from .memory import bytes_of


def end_offloading(model: nn.Module) -> None:
    """Move all offloaded experts to their device. If their plain weights would not fit there, move all to the CPU."""
    stores = offloaded_stores(model)
    for store in stores.values():
        store.cache.free()
    for device in {store.device for store in stores.values() if store.device.type == "cuda"}:
        sizes = [bytes_of(store.originals().values()) for store in stores.values() if store.device == device]
        if sizes and sum(sizes) + max(sizes) > (free := budget.gpu_memory(device)[0]):
            warnings.warn(
                f"moe-compiler restores the whole model to the CPU: its plain experts take {in_units(sum(sizes))}, and "
                f"the GPU has {in_units(free)} free",
                stacklevel=3,
            )
            model.to("cpu")
    while stores:  # a container's host memory is freed as soon as its block has its own
        bring_back(*stores.popitem())
