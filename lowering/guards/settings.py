"""Reads a plan's settings: the numbers and strings, such as a temperature, that its guard requires to stay the same.

Comparing them from call to call shows whether one keeps changing, or has settled.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from moe_compiler.lowering.paths import ABSENT, Origin, Path, resolve

SETTING_TYPES = (numbers.Number, str)


class Settings:
    """Records where a plan's settings are found: in the module, the arguments or the globals."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = [_without_argument(path) for path in paths]

    def __iter__(self) -> Iterator[Path]:
        return iter(self._paths)

    def read(self, module: nn.Module, values: tuple[Any, ...]) -> dict[Path, Any]:
        """Return each setting's value in a call with the arguments `values`, or `ABSENT` if it is no setting now."""
        return {path: _read(path, module, values) for path in self._paths}


def _without_argument(path: Path) -> Path:
    """Return the path with any argument at its start replaced by that argument's index, so as not to keep it alive."""
    if isinstance(first := path[0], Origin) and first.argument is not None:
        return (Origin(None, argument=first.argument), *path[1:])
    return path


def _read(path: Path, module: nn.Module, values: tuple[Any, ...]) -> Any:
    try:
        if isinstance(first := path[0], Origin) and first.argument is not None:
            value = resolve(values[first.argument], path[1:])
        else:
            value = resolve(module, path)
    except (AttributeError, LookupError, TypeError, ValueError):
        return ABSENT
    return value if isinstance(value, SETTING_TYPES) else ABSENT
