"""Name a value by the way to it from a block's module: `self._modules['gate']._parameters['weight']`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Item:
    key: Hashable


Path = tuple[str | Item, ...]  # a string is an attribute


def resolve(root: object, path: Path) -> Any:
    value: Any = root
    for step in path:
        value = value[step.key] if isinstance(step, Item) else getattr(value, step)
    return value


def dotted(path: Path) -> str:
    """The name that a user knows: `gate.weight`."""
    return ".".join(str(step.key) if isinstance(step, Item) else step for step in path if step not in REGISTRIES)
