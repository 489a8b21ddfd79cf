"""The state outside a module that its code can reach by name: globals, closures and class attributes."""

from __future__ import annotations

import builtins
import copy
import dis
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from moe_compiler.lowering.capture.recorder import is_user_file
from moe_compiler.lowering.capture.shadow import CONTAINERS, contents, has_state, same_items
from moe_compiler.lowering.decline import Decline, SourceLine

_MISSING = object()


class Surroundings:
    def __init__(self, module: nn.Module) -> None:
        self.classes = list(
            {base: None for child in module.modules() for base in type(child).__mro__ if _is_users(base)}
        )
        self.functions: dict[types.FunctionType, None] = {}
        self.globals: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        holders = [*self.classes, *module.modules()]
        for value in (value for holder in holders for name, value in vars(holder).items() if not _builds(name)):
            self._follow(value, depth=3)

    def _follow(self, value: Any, depth: int) -> None:
        if isinstance(value, (staticmethod, classmethod, property)):
            value = value.fget if isinstance(value, property) else value.__func__
        if not isinstance(value, types.FunctionType):
            return
        function = inspect.unwrap(value)  # what a decorator keeps is its own business
        if (
            function in self.functions
            or not hasattr(function, "__code__")
            or not is_user_file(function.__code__.co_filename)
        ):
            return
        self.functions[function] = None
        for name in _names(function.__code__):
            if name in function.__globals__:
                self.globals[id(function.__globals__), name] = function.__globals__, name
                if depth and getattr(function.__globals__[name], "__module__", None) == function.__module__:
                    self._follow(function.__globals__[name], depth - 1)

    def mentions(self, name: str) -> bool:
        return any(name in _names(function.__code__) for function in self.functions)

    def line_of(self, name: str) -> SourceLine | None:
        """The first line that mentions a variable or an attribute."""
        for code in (function.__code__ for function in self.functions):
            starts = dict(dis.findlinestarts(code))
            for instruction in dis.get_instructions(code):
                if instruction.argval == name:
                    return SourceLine(
                        code.co_filename, starts[max(start for start in starts if start <= instruction.offset)]
                    )
        return None

    @contextmanager
    def with_len(self, length: Callable[[Any], Any]) -> Iterator[None]:
        namespaces = {id(f.__globals__): f.__globals__ for f in self.functions if "len" in _names(f.__code__)}
        patched = [namespace for namespace in namespaces.values() if namespace.get("len", builtins.len) is builtins.len]
        for namespace in patched:
            namespace["len"] = length
        try:
            yield
        finally:
            for namespace in patched:
                del namespace["len"]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what the body changes, and decline if there was anything."""
        checks: list[tuple[str, Callable[[], bool]]] = []
        for namespace, name in self.globals.values():
            checks += _watch(name, partial(namespace.get, name), partial(namespace.__setitem__, name))
        for cls in self.classes:
            checks.append((cls.__name__, partial(_drop_new_attributes, cls, set(vars(cls)))))
            for name in [name for name in vars(cls) if not name.startswith(("__", "_abc"))]:
                checks += _watch(f"{cls.__name__}.{name}", partial(vars(cls).get, name), partial(setattr, cls, name))
        for function in self.functions:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                checks += _watch(name, partial(_cell, cell), partial(setattr, cell, "cell_contents"))
        try:
            yield
        finally:
            changed = [name for name, undo in checks if undo()]
        if changed:
            raise Decline(
                f"each call changes `{changed[0]}`, outside the module", self.line_of(changed[0].split(".")[-1])
            )


def _drop_new_attributes(cls: type, before: set[str]) -> bool:
    added = [name for name in vars(cls) if name not in before and not name.startswith("__")]
    for name in added:
        delattr(cls, name)
    return bool(added)


def _watch(name: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> list[tuple[str, Callable[[], bool]]]:
    """Functions that each undo a change to the variable, or inside its value, and say whether there was one."""
    before = get()

    def undo() -> bool:
        changed = get() is not before
        if changed:
            put(before)
        return changed

    return [(name, check) for check in (undo, *_watch_inside(before, depth=2))]


def _watch_inside(value: Any, depth: int) -> Iterator[Callable[[], bool]]:
    container = vars(value) if has_state(value) and not isinstance(value, nn.Module) else value
    if not isinstance(container, CONTAINERS):
        return
    before, items = copy.copy(container), contents(container)

    def undo() -> bool:
        if isinstance(container, tuple) or same_items(contents(container), items):
            return False
        container.clear()
        container.update(before) if isinstance(container, (dict, set)) else container.extend(before)
        return True

    yield undo
    for item in items if depth else ():
        yield from _watch_inside(item, depth - 1)


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _builds(name: str) -> bool:
    return name in ("__init__", "__init_subclass__")


def _is_users(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ != "builtins" and (file is None or is_user_file(file))


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {*code.co_names, *code.co_freevars}.union(*nested)
