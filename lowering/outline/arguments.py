"""Find out which values a loop site receives, and how their sizes scale with the number of tokens."""

from __future__ import annotations

import itertools
import math
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Node, map_arg

from moe_compiler.lowering.capture import capture_past_checks
from moe_compiler.lowering.capture.fake import Fake
from moe_compiler.lowering.capture.library import is_routine_or_class, is_value
from moe_compiler.lowering.capture.sandbox import Sandbox, is_sandboxed_function
from moe_compiler.lowering.capture.scalars import Integer, Scalar
from moe_compiler.lowering.capture.skipped import Skipped
from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.decline import CannotRun, NoExperts
from moe_compiler.lowering.detect.dataflow import arithmetic_behind
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.example import Example, Growth, Held, guess_growth, sizes_of, without_activations
from moe_compiler.lowering.ir.grouping import groupings_of
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.paths import is_in_block
from moe_compiler.lowering.privates import outside
from moe_compiler.lowering.size_expressions import Axes

Key = str | int  # a variable's name, or an argument's position
Report = Callable[[Mapping[Any, Any]], None]
Watch = Callable[[types.FunctionType, Report], Callable[..., Any]]  # makes a function's stand-in call the report

_UNFIT = object()
_PRIMES = (3, 7, 2, 5, 11, 13, 17, 19)


class _Reached(BaseException):
    """Ends a trace early, once it reaches the watched point. The user's `except Exception` does not catch it."""


class Arguments:
    """The values at one point of a function, taken from two executions of its block at different sizes.

    Comparing the two shows how each value scales with the token axes.
    """

    shapeless: Collection[Key] = ()  # the tensors whose shapes the statements never use

    def __init__(self, module: nn.Module, example: Example, function: types.FunctionType, watch: Watch) -> None:
        rank = len(example.counts)
        if 2 * rank > len(_PRIMES):
            raise NoExperts(f"its tokens have more than {len(_PRIMES) // 2} axes")
        sizes = [_PRIMES[:rank], _PRIMES[rank : 2 * rank]] if rank > 1 else [(21,), (10,)]
        self._examples = [example.with_counts(counts) for counts in sizes]
        self._values, self._sources = zip(
            *(_values_at(module, each, function, watch) for each in self._examples), strict=True
        )

    @property
    def keys(self) -> list[Key]:
        """List the variable names or argument positions bound at the loop's start in both traces of the block."""
        return [key for key in self._values[0] if key in self._values[1]]

    def unfit(self, keys: Iterable[Key]) -> list[Key]:
        """Return those of the given variables that cannot be passed as arguments when the expert loop is traced alone.

        These are objects that the code has made, and values that depend on the routing.
        """
        return [key for key in keys if self._growth(key) is None and not self._is_shapeless(key)]

    def _is_shapeless(self, key: Key) -> bool:
        return key in self.shapeless and isinstance(self._values[0][key], torch.Tensor)

    def example(self, keys: list[Key], keywords: tuple[str, ...], function: Callable[..., Any], hidden: int) -> Example:
        """Return a resizable example call of `function`, whose arguments are the traced values of the variables `keys`.

        The tokens are taken to be a floating-point tensor that scales with the token count, by preference one of width
        `hidden`.
        """
        values = tuple(self._values[0][key] for key in keys)
        growth = tuple(self._growth(key) or () for key in keys)
        rows = [
            (_likeness(value, hidden), value.dim(), value.shape[-1], -index)
            for index, value in enumerate(values)
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 1 and growth[index]
        ]
        if not rows:
            raise NoExperts("its loop is given no tokens")
        example = replace(self._examples[0], values=values, keywords=keywords, growth=growth, main_index=-max(rows)[-1])
        return replace(example, function=function, has_lists_by_sequence=False)

    def _growth(self, key: Key) -> Growth | None:
        """Return, for each size of the variable `key`, the token axes (such as batch and length) that it scales with.

        Return an empty tuple if none scales, and None if the value cannot be recreated at other token counts.
        """
        first, second = (values[key] for values in self._values)
        if first is _UNFIT or type(first) is not type(second) or len(sizes_of(first)) != len(sizes_of(second)):
            return None
        if type(first) in (int, float) and first == second and self._sources[0].get(key) != self._sources[1].get(key):
            return None  # it depends on the sizes, and is equal at these two by chance, like a minimum capacity
        if not sizes_of(first):
            return () if first is second or isinstance(first, torch.Tensor) or first == second else None
        growth = [self._axes(*pair) for pair in zip(sizes_of(first), sizes_of(second), strict=True)]
        return None if None in growth else tuple(growth) if any(growth) else ()  # type: ignore[arg-type]

    def _axes(self, first: int, second: int) -> Axes | None:
        """Return the token axes (such as batch and length) whose product a size is proportional to, or else None.

        The size was `first` and `second` in two traces at different input shapes. A constant size gives an empty tuple.
        """
        rank = len(self._examples[0].counts)
        for axes in itertools.chain(*(itertools.combinations(range(rank), size) for size in range(rank + 1))):
            products = [math.prod(example.counts[axis] for axis in axes) for example in self._examples]
            if not first % products[0] and first * products[1] == second * products[0]:
                return axes
        return None


class OwnTokenArguments(Arguments):
    """The values at the start of a loop whose rows are not the block's tokens.

    The rows may be some of the tokens, more than them, or capacity buffers. Their number need not follow the block's
    sizes, so the block is executed once, and the sizes that equal that number are taken to scale with it.
    """

    def __init__(
        self, module: nn.Module, example: Example, function: types.FunctionType, watch: Watch, region: Region
    ) -> None:
        self._is_grouped = region.layout.form is Form.GROUPED
        values, sizes = _values_at(module, example, function, watch, True, region.tokens * self._is_grouped)
        self._values, self._sources, self._shape = (values, values), (sizes, sizes), tensor(region.x).shape
        self._counts = dict(enumerate(self._shape[:-1]))  # by the axis of the rows
        if region.layout.form is Form.CAPACITY_BUFFERS:
            self._counts = _counts_of_capacity_buffers(self._counts, *region.layout.axes)
        elif region.is_rearranged:  # only the sequences can be told apart, so all else is taken to be fixed
            axis = next(iter(region.layout.tokens.order), 0)
            self._counts = {axis: self._shape[axis]}
        self._examples = [replace(example, counts=tuple(self._counts.values()))]

    def _growth(self, key: Key) -> Growth | None:
        value, counts = self._values[0][key], self._examples[0].counts
        if sizes_of(value) == self._shape:
            return tuple(([*self._counts].index(n),) if n in self._counts else () for n in range(len(self._shape)))
        if self._is_grouped and groupings_of(value, self._shape[0]):
            return ()
        tokens = {count: (axis,) for axis, count in enumerate(counts)} | {math.prod(counts): tuple(range(len(counts)))}
        by_size = tuple(tokens.get(size, ()) for size in sizes_of(value))
        if isinstance(value, torch.Tensor):
            return guess_growth(value, counts) or (by_size if any(by_size) else None)
        if key not in self._sources[0]:
            return None if value is _UNFIT else ()
        is_fixed = value in (size for axis, size in enumerate(self._shape) if axis not in self._counts)
        return () if is_fixed else by_size if any(by_size) else None


def _likeness(value: torch.Tensor, hidden: int) -> int:
    """Rate how likely a tensor is to hold tokens of `hidden` features, along any of its axes but the first."""
    return 2 if value.shape[-1] == hidden else int(not value.shape[1:].numel() % hidden)


def _counts_of_capacity_buffers(sizes: dict[int, int], axis: int, experts: int) -> dict[int, int]:
    """Pick the axes of the experts' padded input that grow with the token count, and return their sizes by axis.

    `sizes` has every axis but the features. Axis `axis` runs over the experts, so its size is divided by `experts`, and
    it is skipped if that leaves 1, unless it is the only axis. Of the rest, the last axis (the capacity) is kept, and
    the first earlier one that is longer than 1 (the batch).
    """
    counts = sizes | {axis: sizes[axis] // experts}
    *others, last = [each for each in counts if each != axis or counts[axis] > 1] or [axis]
    return {each: counts[each] for each in [*[each for each in others if counts[each] > 1][:1], last]}


def _values_at(
    module: nn.Module,
    example: Example,
    function: types.FunctionType,
    watch: Watch,
    follows_values: bool = False,
    grouped_rows: int = 0,
) -> tuple[dict[Key, Any], dict[Key, list[Any]]]:
    """Trace a block until it reaches the point in `function` that `watch` marks, and return the variables there.

    Also return, for each number, the sizes that it was computed from. With `follows_values`, numbers that depend on
    tensors' values are accepted too. So is a list that divides `grouped_rows` rows among the experts.
    """
    found: dict[Key, Any] = {}
    sources: dict[Key, list[Any]] = {}

    def spy(stand_in: types.FunctionType, sandbox: Sandbox) -> Callable[..., Any]:
        def report(values: Mapping[Any, Any]) -> None:
            with outside():
                found.update({key: _unwrapped(value, sandbox, example.device) for key, value in values.items()})
                numbers = {key: value for key, value in values.items() if isinstance(value, Scalar)}
                found.update({key: number.value for key, number in numbers.items() if follows_values})
                for key, value in values.items():
                    if type(value) is list and all(isinstance(each, Integer) for each in value) and grouped_rows:
                        counts = [each.value for each in value]
                        found[key] = counts if groupings_of(counts, grouped_rows) else found[key]
                sources.update({key: _sizes_behind(number.origin) for key, number in numbers.items()})
            raise _Reached

        return watch(stand_in, report)

    try:
        capture_past_checks(module, example, spies={function: spy})
    except _Reached:
        return found, sources
    except CannotRun as decline:
        raise NoExperts(f"at another size, {decline.reason}", decline.source) from None
    raise NoExperts("it takes another path at other sizes")


def _sizes_behind(number: Node) -> list[Any]:
    """List the values in the traced arithmetic that produced a number, if it rounds or clamps, and else return `[]`.

    Only rounding and clamping can keep a number the same while the sizes behind it change.
    """
    sources = arithmetic_behind(number)

    def hides(node: Node) -> bool:
        if node.target is operator.floordiv:
            operands: Any = map_arg(node.args, lambda arg: facts(arg).value)
            return bool(operands[0] % operands[1])
        return node.target in (int, round, min, max, math.ceil, math.floor)

    return [facts(node).value for node in sources] if any(map(hides, sources)) else []


def _unwrapped(value: Any, sandbox: Sandbox, device: torch.device) -> Any:
    """Convert a traced variable to an argument with which its expert loop can be traced alone, or else to `_UNFIT`.

    A fake tensor becomes a meta or CPU tensor, a traced size a plain number, and a part of the block a reference by
    path. Objects that the code made, and numbers read out of tensors, give `_UNFIT`.
    """
    if origin := sandbox.origin_of(value):
        is_stored_elsewhere = isinstance(value, (Fake, Skipped))
        return Held(origin[1]) if is_in_block(origin[1]) else _UNFIT if is_stored_elsewhere else origin[0]
    if isinstance(value, Fake):
        return without_activations(value.backing) if value.device == device else _UNFIT
    if isinstance(value, Scalar):
        return _UNFIT if facts(value.origin).from_values else value.value
    if type(value) in (tuple, torch.Size):
        items = [_unwrapped(item, sandbox, device) for item in value]
        return type(value)(items) if all(map(is_value, items)) and _UNFIT not in items else _UNFIT
    is_library = is_routine_or_class(value) and not is_sandboxed_function(value)
    return value if (is_value(value) or is_library) and not isinstance(value, Skipped) else _UNFIT
