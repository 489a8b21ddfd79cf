"""Recover a function's syntax tree, and make new functions from edited copies of it."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
import linecache
import operator
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Tree = ast.FunctionDef | ast.Lambda

_FUTURE_FLAGS = functools.reduce(
    operator.or_, (getattr(__future__, n).compiler_flag for n in __future__.all_feature_names)
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_ITS_LOCALS = {"locals", "vars", "eval", "exec", "dir"}


@dataclass(frozen=True)
class Syntax:
    """The syntax tree of a function's source, which compiles to exactly the code that the function has."""

    code: types.CodeType
    module: ast.Module  # cut down to the statement that holds the function

    @property
    def tree(self) -> Tree:
        """Return the AST node that defines the function. It is cached and shared, so change only an `editable` copy."""
        return _definitions(self.module, self.code)[0]

    def editable(self) -> Syntax:
        """Return a deep copy of this function's parsed source, whose AST may be edited without changing the cache."""
        return Syntax(self.code, copy.deepcopy(self.module))

    def compiled(self) -> types.CodeType:
        """Compile the function's AST, with any edits made to it, and return the function's code object.

        The code keeps the file's name and line numbers, for tracebacks.
        """
        flags, wanted = self.code.co_flags & _FUTURE_FLAGS & ~inspect.CO_NESTED, self.code
        whole = compile(ast.fix_missing_locations(self.module), wanted.co_filename, "exec", flags, dont_inherit=True)
        name = getattr(self.tree, "name", "<lambda>")
        code = next(c for c in _codes(whole) if (c.co_name, c.co_firstlineno) == (name, wanted.co_firstlineno))
        return code.replace(co_name=wanted.co_name)  # torch's decorators rename theirs


def source_of(function: types.FunctionType) -> Syntax | None:
    """Return the syntax tree of a function, or None if it has no usable source.

    There is none in a REPL, or if the file or the code has changed since the import. Generators, coroutines and
    functions that can see their own locals, as through `locals` or `eval`, give None too.
    """
    code = function.__code__
    if code.co_flags & _SUSPENDS or _SEES_ITS_LOCALS.intersection(code.co_names):
        return None
    return _source_of(code, "".join(linecache.getlines(code.co_filename, function.__globals__)), code.co_filename)


@functools.lru_cache(maxsize=256)
def _source_of(code: types.CodeType, text: str, file: str) -> Syntax | None:
    """Find a function in a file's text, and return its syntax if that compiles to exactly `code`.

    `file` is only part of the cache's key, because code objects from different files can be equal.
    """
    try:
        module = _parsed(text)
    except (SyntaxError, ValueError):
        return None
    holders = [each for each in module.body if each.end_lineno and each.end_lineno >= code.co_firstlineno][:1]
    # A method of an imported name compiles differently, but a notebook compiles each statement alone.
    for imports in (list(_imports(module.body)), []):
        source = Syntax(code, ast.Module([*imports, *map(_with_private_names, holders)], []))
        if len(_definitions(source.module, code)) == 1 and source.compiled() == code:
            return source
    return None


def _with_private_names(statement: ast.stmt) -> ast.stmt:
    """Copy a statement, and spell each variable `__name` inside a class as Python does, `_Class__name`."""

    def visit(node: ast.AST, owner: str) -> None:
        def spelled(name: str) -> str:
            return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name

        if isinstance(node, ast.Name):
            node.id = spelled(node.id)
        elif isinstance(node, (ast.Nonlocal, ast.Global)):
            node.names = list(map(spelled, node.names))
        for child in ast.iter_child_nodes(node):
            is_in_class = isinstance(node, ast.ClassDef) and child in node.body
            visit(child, node.name.lstrip("_") if is_in_class else owner)  # type: ignore[attr-defined]

    visit(copied := copy.deepcopy(statement), "")
    return copied


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def _imports(nodes: Any) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "__future__"):
            yield node
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.expr)):
            yield from _imports(ast.iter_child_nodes(node))


def _definitions(module: ast.Module, code: types.CodeType) -> list[Tree]:
    def is_it(node: Tree) -> bool:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        return (isinstance(node, ast.Lambda), first) == (code.co_name == "<lambda>", code.co_firstlineno)

    return [node for node in ast.walk(module) if isinstance(node, (ast.FunctionDef, ast.Lambda)) and is_it(node)]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _codes(constant)


def with_code(function: types.FunctionType, code: types.CodeType, **keyword_defaults: Any) -> types.FunctionType:
    """Return a copy of a function that runs `code`, with the original's globals, closure and defaults."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure or None)
    new.__kwdefaults__ = (function.__kwdefaults__ or {}) | keyword_defaults
    return new
