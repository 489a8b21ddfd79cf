"""Runs a block's code on the CPU in fp32, while that code still sees the model's own dtypes and device."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..lowering.capture.fake import leaves, map_leaves
from ..lowering.capture.recorder import name_of
from ..lowering.capture.sandbox import is_sandboxed

_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return fp32 for a floating dtype of fewer than 32 bits, and any other dtype unchanged."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class InFloat32(TorchFunctionMode):
    """A torch function mode that replaces each floating dtype under 32 bits by fp32, and each device by the CPU.

    The user's code is told the dtype that a tensor would have had, so that it takes the same branches.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._dtypes: dict[int, tuple[Tensor, torch.dtype]] = {}  # holds each tensor, so that its id is not reused

    def standing_for(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Record that a tensor is to report `dtype` to the model's code, whatever it is computed in, and return it."""
        self._dtypes[id(tensor)] = tensor, dtype
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in ("dtype", "device", "is_cuda", "is_cpu") and is_sandboxed(sys._getframe(1)):
            answers = {"dtype": self._dtype_of(args[0]), "device": self._device}
            return answers.get(name, name == f"is_{self._device.type}")
        dtype = self._result_dtype(name, args, kwargs)
        if name in ("half", "bfloat16", "cuda"):
            function, args, kwargs = Tensor.cpu if name == "cuda" else Tensor.float, args[:1], {}
        if name == "to" or "device" in kwargs:
            args, kwargs = map_leaves((args, kwargs), (str, torch.device), lambda _: "cpu")
        args, kwargs = map_leaves((args, kwargs), torch.dtype, widened)
        with torch.autocast("cpu", enabled=False):
            result = function(*args, **kwargs)
        if name in (*_CASTS, "to", "type", "type_as") and result is args[0]:
            result = result.view_as(result)  # a new object, so that it can report a different dtype from its source
        for tensor in leaves(result, Tensor) if dtype else ():
            if tensor.is_floating_point():
                self._dtypes.setdefault(id(tensor), (tensor, dtype))
        return result

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._dtypes[id(tensor)][1] if id(tensor) in self._dtypes else tensor.dtype

    def _result_dtype(self, name: str, args: Any, kwargs: Any) -> Any:
        """Work out the dtype that a call's floating results would have, or None if that is torch's default."""
        if named := _CASTS.get(name) or next(iter(leaves((args, kwargs), torch.dtype)), None):
            return named
        tensors = [tensor for tensor in leaves((args, kwargs), Tensor) if tensor.is_floating_point()]
        tensors = tensors[-1:] if name in ("to", "type_as") else [each for each in tensors if each.dim()] or tensors
        return functools.reduce(torch.promote_types, map(self._dtype_of, tensors)) if tensors else None
