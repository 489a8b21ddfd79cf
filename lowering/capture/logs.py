"""Stand-ins for lists that a block's code only appends to, as a router does that reports a loss to a global list.

A plan can repeat such an append, but only if the code never looks at the list, whose items no guard could test.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from moe_compiler.lowering.decline import Impure
from moe_compiler.lowering.paths import Item, Path, dotted

END = Item("<end>")  # the last step of the path to which an appended value counts as assigned


class Log:
    """A stand-in for a list, which reports each `append` as an assignment, and declines any other use."""

    __slots__ = ("_assign", "_path")

    def __init__(self, path: Path, assign: Callable[[Path, Any], None]) -> None:
        self._path, self._assign = path, assign

    def append(self, value: Any) -> None:
        self._assign((*self._path, END), value)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Impure(f"each call changes `{dotted(self._path)}`")

    __getattr__ = __bool__ = __len__ = __iter__ = __reversed__ = __contains__ = __repr__ = __eq__ = _refuse
    __getitem__ = __setitem__ = __delitem__ = __add__ = __radd__ = __iadd__ = __mul__ = __rmul__ = _refuse
    __hash__ = None  # type: ignore[assignment]
