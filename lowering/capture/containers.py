"""Watch the lists and dicts that traced code stores on the module or returns.

A plan builds a new plain list or dict for each of them, with the items that it had at that moment. That is right only
for a container that the code has made itself, does not change afterwards, and stores or returns only once.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx.immutable_collections import immutable_dict, immutable_list

from moe_compiler.lowering.capture.mirror import real_class
from moe_compiler.lowering.capture.trace import Effect

_REBUILT = (list, dict, immutable_list, immutable_dict)


class Containers:
    """Tracks the lists, dicts and dataclasses that traced code stores or returns, to find any a plan cannot rebuild."""

    def __init__(self, existed_before: Callable[[Any], Any]) -> None:
        """Create an empty tracker of the lists, dicts and dataclasses that traced code stores or returns.

        `existed_before` tells whether a value is the proxy of an object that the user had before tracing began.
        """
        self._existed_before = existed_before
        self._watched: list[tuple[Any, list[Any], Effect]] = []

    def watch(self, value: Any, effect: Effect) -> None:
        """Snapshot the items of each list, dict and dataclass nested in `value`, to detect later changes or sharing.

        `effect` is the side effect to report if the fused forward could not recreate one of them.
        """
        self._watched += [(container, _items(container), effect) for container in self._within(value)]

    def effects(self) -> Iterator[Effect]:
        """Yield a side effect for each stored or returned container that the fused forward could not recreate.

        That is one that changed afterwards, was handed on twice, existed before tracing, or is of a list or dict
        subclass. Call this when the trace ends.
        """
        uses = Counter(id(container) for container, *_ in self._watched)
        for container, items, effect in self._watched:
            now = _items(container)
            is_unchanged = len(now) == len(items) and all(map(operator.is_, now, items))
            is_plain = type(container) in _REBUILT or _is_dataclass(container)
            if not (is_unchanged and is_plain and uses[id(container)] == 1) or self._existed_before(container):
                yield effect

    def _within(self, value: Any) -> Iterator[Any]:
        if issubclass(type(value), (list, dict)) or _is_dataclass(value):
            yield value
        elif not issubclass(type(value), tuple):
            return
        if not self._existed_before(value):
            for item in _items(value):
                yield from self._within(item)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(real_class(type(value)))


def _items(container: Any) -> list[Any]:
    """List the items of a tuple or list, or the keys and values of a dict or dataclass, running no user code."""
    if issubclass(cls := type(container), (tuple, list)):
        return list(tuple.__iter__(container) if issubclass(cls, tuple) else list.__iter__(container))
    items = object.__getattribute__(container, "__dict__") if _is_dataclass(container) else container
    return [*dict.keys(items), *dict.values(items)]
