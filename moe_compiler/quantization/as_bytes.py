"""Converts quantised codes and scales to the bytes in which a weight container holds them, and back.

Casts skip uint8, and every collective takes it. Even a cast of all parameters keeps the values, since each 16-bit
dtype can hold 0 to 255. An element's bytes lie along further axes at the end. So a library that copies a state dict's
entry into a parameter by itself meets another shape, and raises where it would have converted the values.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.formats import Format

MATRICES, SCALES = ("w13", "w2"), ("w13_scale", "w2_scale")
_FLOATS = {1: torch.float16, 2: torch.bfloat16, 4: torch.float32, 8: torch.float64}  # by the size of the last axis


def is_coded(name: str) -> bool:
    """Tell whether a weight container's tensor holds codes, scales or zero points, and so is no bias."""
    return name.startswith("w")


def byte_axes(dtype: torch.dtype) -> tuple[int, ...]:
    """Return the sizes of the axes that hold one element's bytes. They tell the floating dtypes apart."""
    return () if dtype == torch.uint8 else (2, 1) if dtype == torch.float16 else (dtype.itemsize,)


def typed_layout(name: str, shape: Sequence[int], form: Format) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and dtype of the tensor `name`, given the shape of its bytes."""
    if name in MATRICES:
        dtype = form.storage.dtype
    elif name.endswith("_zero"):
        dtype = torch.int8
    elif name in SCALES and form.storage.scale_code:
        dtype = torch.uint8
    elif (dtype := _FLOATS.get(shape[-1])) is None:  # type: ignore[assignment]
        raise ValueError(f"{name} has shape {list(shape)}, which is neither that of scales nor that of their bytes")
    return tuple(shape[: len(shape) - len(byte_axes(dtype))]), dtype


def is_bytes(name: str, tensor: Tensor, form: Format) -> bool:
    """Tell by its axes whether a tensor in the documented layout is given as bytes, and not in its own dtype."""
    if name in MATRICES:
        return tensor.dim() > 3 + form.storage.is_packed
    return is_coded(name) and tensor.dim() > (2 if "global" in name else 1 + len(form.storage.scale_axes))


def to_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes. They share its memory if it is contiguous."""
    axes = byte_axes(tensor.dtype)
    return on_shards(lambda part: _viewed(part, torch.uint8, (*part.shape, *axes)), tensor)


def from_bytes(name: str, held: Tensor, form: Format) -> Tensor:
    """Return the tensor `name` in its own dtype, undoing `to_bytes`. It shares the memory of contiguous bytes."""

    def typed(part: Tensor) -> Tensor:
        shape, dtype = typed_layout(name, part.shape, form)
        return _viewed(part.to(torch.uint8), dtype, shape)

    return on_shards(typed, held)


def _viewed(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(shape, dtype=dtype)
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(dtype).view(shape)


def is_sharded(tensor: Tensor) -> bool:
    """Tell whether a tensor is a DTensor, as a parameter under FSDP is outside its module's forward."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def on_shards(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Apply a function that keeps the sharded axes to a tensor or, for a DTensor, to this rank's shard of it."""
    if not is_sharded(tensor):
        return function(tensor)
    from torch.distributed.tensor import DTensor

    whole = function(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    local = function(tensor.to_local().detach())
    result = DTensor.from_local(local, tensor.device_mesh, tensor.placements, shape=whole.shape, stride=whole.stride())
    return result if result.device == local.device else result.to(local.device)  # FSDP may offload its shards


def gathering_as_bytes(tensor: Tensor) -> Tensor:
    """Return a state dict's DTensor as one that ranks exchange as bytes. Any other tensor is returned as it is."""
    if is_sharded(tensor):
        tensor.__class__ = _shard_class()
    return tensor


@functools.cache
def _shard_class() -> type[Tensor]:
    from torch.distributed.tensor import DTensor  # this takes a while

    class QuantizedShard(DTensor):
        """Holds a shard of codes or scales in their documented dtype, as `torch.distributed.checkpoint` must save them.

        Gathering it gives bytes, which `set_model_state_dict` can scatter again. Collectives refuse int16 and e4m3.
        """

        def redistribute(self, *args: Any, **kwargs: Any) -> Any:
            return to_bytes(self).redistribute(*args, **kwargs)  # type: ignore[attr-defined]

        def to(self, *args: Any, **kwargs: Any) -> Any:
            return gathering_as_bytes(on_shards(Tensor.detach, self).to(*args, **kwargs))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return on_shards(Tensor.detach, self).__reduce_ex__(protocol)

    return QuantizedShard
