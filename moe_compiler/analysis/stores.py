"""Forwards names that have moved to `stores.py` and `analysis/replicas.py`."""

from ..stores import store_of
from .replicas import as_before

__all__ = ["as_before", "store_of"]
