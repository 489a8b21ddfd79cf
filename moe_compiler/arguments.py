"""Checks the arguments of the public functions. Each error message starts with the argument's name."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str, value: Any, shape: Sequence[int | str], dtypes: Collection[torch.dtype], like: Tensor | None = None
) -> None:
    """Raise unless the argument is a tensor with the given shape and one of the given dtypes.

    A string in `shape` names a size that may have any value. If `like` is given, the tensor must be on its device, and
    may not be a tensor subclass if `like` is a plain tensor.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dim() != len(shape):
        raise ValueError(f"{name}: expected {len(shape)} dimensions, got shape {list(value.shape)}")
    if any(not isinstance(wanted, str) and size != wanted for size, wanted in zip(value.shape, shape, strict=True)):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if value.dtype not in dtypes:
        kind = "dtype" if len(dtypes) == 1 else "one of the dtypes"
        raise TypeError(f"{name}: expected {kind} {', '.join(map(str, dtypes))}, got {value.dtype}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name}: expected a tensor on {like.device}, like the others, got one on {value.device}")
    if type(like) is Tensor and type(value) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"{name}: expected a plain tensor, got a {type(value).__name__}")


def check_count(name: str, value: Any, most: int, what: str) -> None:
    """Raise unless the argument is an integer from 1 to `most`. `what` names the things counted, for the message."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
    if not 1 <= value <= most:
        raise ValueError(f"{name}: expected 1 to {most} {what}, got {value}")
