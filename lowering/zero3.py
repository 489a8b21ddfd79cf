"""Recognises what DeepSpeed's ZeRO-3 does to a model, without importing DeepSpeed."""

from __future__ import annotations

from typing import Any


def is_managed(tensor: Any) -> bool:
    """Tell whether ZeRO-3 partitions a parameter among the ranks."""
    return hasattr(tensor, "ds_id")


def is_released(tensor: Any) -> bool:
    """Tell whether ZeRO-3 has left a parameter without its values, as it does outside its module's forward."""
    return is_managed(tensor) and tensor.ds_status.name != "AVAILABLE"
