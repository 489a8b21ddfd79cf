"""Paths, which name a value by the lookups that reach it from a block's module.

An example is `self._modules['gate']._parameters['weight']`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

REGISTRIES = ("_parameters", "_buffers", "_modules")
ABSENT: Any = object()


class Item(NamedTuple):
    """A step of a path that looks up `key` by subscript."""

    key: Hashable


@dataclass(frozen=True, eq=False)
class Origin:
    """The first step of a path that starts outside the block.

    It names a class, a Python module, a function, a function's globals or an argument of the call.
    """

    value: Any
    name: str = ""
    argument: int | None = None

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.value is other.value and self.argument == other.argument


Path = tuple[str | Item | Origin, ...]  # a string is an attribute


def is_in_block(path: Path) -> bool:
    """Tell whether a chain of lookups starts at the MoE block's module, and not at a class, global or argument."""
    return not path or not isinstance(path[0], Origin)


def is_in_argument(path: Path) -> bool:
    """Tell whether a chain of lookups starts at an argument of the call."""
    return bool(path) and isinstance(origin := path[0], Origin) and origin.argument is not None


def resolve(root: object, path: Path) -> Any:
    """Apply the attribute and item lookups in `path` to `root`, and return the value at the end.

    An `Origin` step starts again from the object that it holds.
    """
    value: Any = root
    for step in path:
        if isinstance(step, str):
            value = getattr(value, step)
        else:
            value = value[step.key] if isinstance(step, Item) else step.value
    return value


def child_of(module: Any, name: str) -> Any:
    """Return a module's child of the given name, or None. This avoids `_modules.get`, which scripted modules lack."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


def listed_modules(module: nn.Module) -> Iterator[tuple[str, Hashable, nn.Module]]:
    """Yield (attribute name, key, module) for the modules that `module` keeps in a plain list, tuple or dict.

    Modules that are kept this way are not registered as its children.
    """
    for name, value in vars(module).items():
        if type(value) in (list, tuple, dict) and value and name not in REGISTRIES:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in itertools.takewhile(lambda pair: isinstance(pair[1], nn.Module), items):
                yield name, key, item


def dotted(path: Path) -> str:
    """Format a chain of attribute and item lookups as the dotted name that a user knows, such as `gate.weight`."""
    names = (
        step if isinstance(step, str) else str(step.key) if isinstance(step, Item) else step.name
        for step in path
        if step not in REGISTRIES
    )
    return ".".join(filter(None, names))
