"""Numbers that remember where they came from: sizes, and values read out of tensors.

Arithmetic on them goes into the graph, so the code around a block stays right at other sizes, and each
comparison is noted. They derive from `SymInt` and `SymFloat` only so that torch's argument parser takes them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy
import torch


class ScalarListener(Protocol):
    """The interface through which tracked numbers report their uses. `Recorder` implements it."""

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any: ...
    def compare(self, function: Callable[..., Any], left: Any, right: Any) -> bool: ...
    def escape(self, scalar: Scalar, is_key: bool = False) -> Any: ...
    def array_item(self, array: torch.fx.Node, value: int) -> Any: ...
    def tally(self, value: Any) -> Any: ...
    def track_items(self, node: torch.fx.Node, values: list[int]) -> list[Any]: ...


class Scalar:
    """A tracked number: a value and the graph node that produced it. Each use is reported to the listener."""

    def __init__(self, value: float, origin: torch.fx.Node, listener: ScalarListener) -> None:
        self.value, self.origin, self.listener = value, origin, listener

    def __bool__(self) -> bool:
        return self.listener.compare(operator.ne, self, 0)

    def __int__(self) -> int:
        return int(self.listener.escape(self))

    def __float__(self) -> float:
        return float(self.listener.escape(self))

    def __hash__(self) -> int:
        return hash(self.listener.escape(self, is_key=True))

    def __format__(self, specification: str) -> str:
        return format(self.listener.escape(self), specification)

    def __repr__(self) -> str:
        return format(self)

    def __round__(self, ndigits: Any = None) -> Any:
        return self.listener.compute(round, self, ndigits)

    def item(self) -> Scalar:
        """Return this traced number unchanged, for code that calls `.item()` on it as if it were a NumPy scalar."""
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)


class Integer(Scalar, torch.SymInt):  # type: ignore[misc, unused-ignore]
    """A tracked integer, such as a size or a count of tokens, whose arithmetic and comparisons are recorded."""

    def __index__(self) -> int:
        return int(self)


class Real(Scalar, torch.SymFloat):  # type: ignore[misc, unused-ignore]
    """A tracked float, whose arithmetic and comparisons are recorded."""


class CountArray(numpy.ndarray):
    """A NumPy array made from a tensor of integers. Its items are tracked, so that tests of them are recorded."""

    _source: tuple[torch.fx.Node, ScalarListener] | None

    @classmethod
    def of(cls, array: numpy.ndarray, origin: torch.fx.Node, listener: ScalarListener) -> CountArray:
        tracked = array.view(cls)
        tracked._source = origin, listener
        return tracked

    def __array_finalize__(self, template: Any) -> None:
        self._source = getattr(template, "_source", None)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if self._source is None or not isinstance(item, numpy.integer):
            return item
        return self._source[1].array_item(self._source[0], int(item))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def tolist(self) -> Any:
        return list(self) if self.ndim == 1 else super().tolist()

    @property
    def size(self) -> int:
        return self._tallied(super().size)

    def sum(self, *args: Any, **kwargs: Any) -> Any:
        return self._tallied(self.view(numpy.ndarray).sum(*args, **kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._tallied(super().__array_function__(function, types, args, kwargs))

    def _tallied(self, result: Any) -> Any:
        return self._source[1].tally(result) if self._source else result


class IndexList(list[Any]):
    """A list from `tolist`, whose items become tracked numbers only once Python code looks at it.

    Such a list of an expert's tokens is mostly just an index, and a node for each token would make traces slow.
    """

    def __init__(self, values: list[int], origin: torch.fx.Node, listener: ScalarListener) -> None:
        super().__init__(values)
        self.origin, self._listener = origin, listener
        self.is_untouched = True

    @property
    def value(self) -> list[Any]:
        """A plain list of the items, with plain numbers for tracked ones."""
        items = list.copy(self)
        return items if self.is_untouched else [each.value if isinstance(each, Scalar) else each for each in items]

    def touch(self) -> None:
        if self.is_untouched:
            self.is_untouched = False
            list.__setitem__(self, slice(None), self._listener.track_items(self.origin, list.copy(self)))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Leave the call to the recorder. Finding this method keeps torch from looking for one in each item."""
        return NotImplemented

    def __getitem__(self, index: Any) -> Any:
        self.touch()
        if isinstance(index, slice):  # what is left shows how long the list is
            self._listener.tally(len(self))
        return super().__getitem__(index)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.copy()


def _touching(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, IndexList):
                each.touch()
        return method(*args, **kwargs)

    return call


for _name, _method in vars(list).items():
    if callable(_method) and _name not in {
        *vars(IndexList),
        "__new__",
        "__getattribute__",
        "__class_getitem__",
        "__len__",
    }:
        setattr(IndexList, _name, _touching(_method))


def _binary(function: Callable[..., Any], reflected: bool = False, compares: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, other: Any) -> Any:
        if isinstance(other, torch.Tensor) or not (isinstance(other, Scalar) or hasattr(other, "__float__")):
            return NotImplemented
        record = self.listener.compare if compares else self.listener.compute
        return record(function, other, self) if reflected else record(function, self, other)

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: self.listener.compute(function, self)


def _of_the_value(name: str) -> property:
    return property(lambda self: getattr(self.listener.escape(self), name))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Scalar, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, _name), compares=True))
for _function in (operator.neg, operator.pos, operator.abs, math.ceil, math.floor, math.trunc):
    setattr(Scalar, f"__{_function.__name__}__", _unary(_function))
for _class, _plain in ((Integer, int), (Real, float)):  # such as `bit_length` and `is_integer`
    for _name in (name for name in dir(_plain) if not name.startswith("_")):
        setattr(_class, _name, _of_the_value(_name))
