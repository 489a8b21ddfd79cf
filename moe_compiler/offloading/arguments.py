"""Checks the arguments that say where an offloaded model runs, and how large its cache is."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

import torch

from ..runtime.loader import why_no_kernels

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE | re.ASCII)


def parse_cache_bytes(size: Any) -> int | None:
    """Return a cache's size in bytes, given as an integer or as a string such as "12GiB". None stays None."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(f"cache_bytes: expected a size such as '12GiB' or '500MB', got {size[:40]!r}")
        number, prefix, is_binary = match.groups()
        return int(Decimal(number) * (1024 if is_binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    if size is not None and (isinstance(size, bool) or not isinstance(size, int)):
        raise TypeError(f"cache_bytes: expected an integer or a string such as '12GiB', got {type(size).__name__}")
    if size is not None and size < 0:
        raise ValueError(f"cache_bytes: expected a size that is not negative, got {size}")
    return size


def parse_device(device: Any, argument: str = "device") -> torch.device:
    """Return the CPU, or a GPU with its index. Raises `ValueError` for a device that cannot run offloaded experts."""
    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"{argument}: expected one device to offload for, such as 'cuda', got {device!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"{argument}: offloaded experts run on a GPU or on the CPU, and not on {device}")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"{argument}: there is no {device}, as torch finds {count} GPUs")
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    if obstacle := why_no_kernels(torch.float16, device):
        raise ValueError(f"{argument}: the cache of offloaded experts needs Triton's kernels, and {obstacle}")
    return device
