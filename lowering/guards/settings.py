"""Reads the numbers and strings that a guard requires to stay the same, to tell a changing one from a settled one."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

from torch import nn

from moe_compiler.lowering.paths import ABSENT, Origin, Path, resolve

SETTING_TYPES = (numbers.Number, str)


class Settings:
    """The places of the numbers and strings that a plan was made for: in the module, the arguments or the globals."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = [_without_argument(path) for path in paths]

    def read(self, module: nn.Module, values: tuple[Any, ...]) -> dict[Path, Any]:
        """Return each setting's value in a call with the arguments `values`, or `ABSENT` if it is no setting now."""
        return {path: _read(path, module, values) for path in self._paths}


def _without_argument(path: Path) -> Path:
    """Return the path with only the index of the argument that it starts from, if any, so as not to keep that alive."""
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
