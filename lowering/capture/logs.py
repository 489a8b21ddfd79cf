"""Stand-ins for lists and dicts that a block's code only writes to, as a router does that reports a loss to a global.

A plan can repeat such a write, but only if the code never looks at the container, whose items no guard could test.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from moe_compiler.lowering.decline import Impure
from moe_compiler.lowering.paths import Item, Path, dotted

END = Item(slice)  # the last step of the path to which an appended value counts as assigned


class Log:
    """A stand-in for a container, which reports each write as an assignment, and declines any other use."""

    __slots__ = ("_assign", "_path")

    def __init__(self, path: Path, assign: Callable[[Path, Any], None]) -> None:
        self._path, self._assign = path, assign

    def _refuse(self, *_: Any) -> NoReturn:
        raise Impure(f"each call changes `{dotted(self._path)}`")

    __getattr__ = __bool__ = __len__ = __iter__ = __reversed__ = __contains__ = __repr__ = __eq__ = _refuse
    __getitem__ = __delitem__ = __add__ = __radd__ = __iadd__ = __mul__ = __rmul__ = __or__ = __ror__ = _refuse
    __hash__ = None  # type: ignore[assignment]


class ListLog(Log):
    def append(self, value: Any) -> None:
        self._assign((*self._path, END), value)

    __setitem__ = Log._refuse


class DictLog(Log):
    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) not in (str, int):
            self._refuse()
        self._assign((*self._path, Item(key)), value)


LOGS: dict[type, type[Log]] = {list: ListLog, dict: DictLog}
