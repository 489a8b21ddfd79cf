"""Spans of statements in a function: finding them, their inputs and outputs, and making a function of them."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from moe_compiler.lowering.outline.liveness import assigned_by_closures, assigned_in, live_before, read_in, read_later
from moe_compiler.lowering.outline.source import Syntax, with_code

Position = tuple[int, int]  # a line and a column
_CONTAINERS = (ast.If, ast.With, ast.Try)  # a loop site may lie inside these, since they execute it at most once


def start_of(node: Any) -> Position:
    return node.lineno, node.col_offset


def end_of(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


@dataclass(frozen=True)
class Statements:
    """A span of consecutive statements in one body of a function, named by where the first and the last one start."""

    first: Position
    last: Position

    def find(self, tree: Any) -> tuple[list[ast.stmt], slice]:
        """Return the list of statements in `tree` that holds the span, and the span's slice of that list.

        Raises `LookupError` if the first and last statements are no longer in one body.
        """
        for body, _ in _bodies(tree):
            starts = [start_of(each) for each in body]
            if self.first in starts and self.last in starts:
                return body, slice(starts.index(self.first), starts.index(self.last) + 1)
        raise LookupError(self)

    def variables(self, source: Syntax) -> tuple[set[str], list[str]]:
        """Return the local variables that the span may read on entry, and those that it assigns for later code."""
        tree: Any = source.tree
        body, part = self.find(tree)
        run, outer = body[part], next(outer for each, outer in _bodies(tree) if each is body)
        later = live_before(body[part.stop :], outer) | read_later(_outside(tree, run))
        own = {*source.code.co_varnames, *source.code.co_cellvars}
        assigned = assigned_in(run) | assigned_by_closures(ast.Module(run, []))
        private = tuple(name for name in assigned if name.startswith("__"))  # a class mangles these `def` names
        outputs = {name for name in later & own if name in assigned or name.endswith(private)}
        inputs = live_before(run, outputs) & own
        if "super" in read_in(run) and source.code.co_argcount:
            inputs.add(source.code.co_varnames[0])
        return inputs, sorted(outputs)


def _bodies(owner: Any, live_after: frozenset[str] = frozenset()) -> Iterator[tuple[list[ast.stmt], set[str]]]:
    """Yield a function's body and each nested `if`, `with` or `try` body, with the variables that are live after it."""
    live = set(live_after)
    if isinstance(owner, ast.Try):
        live |= read_in([*owner.handlers, *owner.orelse, *owner.finalbody])
    for body in [owner.body, *([owner.orelse] if isinstance(owner, ast.If) else [])]:
        yield body, live
        for index, statement in enumerate(body):
            if isinstance(statement, _CONTAINERS):
                yield from _bodies(statement, frozenset(live_before(body[index + 1 :], live)))


def _outside(tree: Any, run: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, _CONTAINERS) and child not in run:
            yield from _outside(child, run)
        elif child not in run:
            yield child


def covering(tree: Any, first: Position, last: Position) -> Statements:
    """Return the shortest span of statements that holds both positions. A column of -1 means anywhere on the line."""

    def holds(statement: ast.stmt, position: Position) -> bool:
        if position[1] < 0:
            return statement.lineno <= position[0] <= end_of(statement)[0]
        return start_of(statement) <= position <= end_of(statement)

    runs = []
    for body, _ in _bodies(tree):
        ends = [[each for each in body if holds(each, position)] for position in (first, last)]
        if all(ends):
            runs.append(Statements(start_of(ends[0][0]), start_of(ends[1][-1])))
    return runs[-1] if runs else everything(tree)


def everything(tree: Any) -> Statements:
    """Return the span that covers the whole body of a function."""
    return Statements(start_of(tree.body[0]), start_of(tree.body[-1]))


def as_function(
    function: types.FunctionType, source: Syntax, run: Statements, inputs: Sequence[str], outputs: Sequence[str]
) -> types.FunctionType:
    """Compile a span of a function's statements into a function of its own, whose parameters are `inputs`.

    The new function returns `(True, value)` where the span has a `return`, and otherwise `(False, *outputs)`.
    """
    source = source.editable()
    tree: Any = source.tree
    body, part = run.find(tree)
    declarations = [each for each in _own_nodes(tree) if isinstance(each, (ast.Global, ast.Nonlocal))]
    names = [name for name in source.code.co_varnames + source.code.co_cellvars if name not in inputs]
    for node in _own_nodes(tree):
        if isinstance(node, ast.Return):
            node.value = ast.Tuple([ast.Constant(True), node.value or ast.Constant(None)], ast.Load())
    ending = parse(f"return False, {', '.join(outputs)}", body[part][-1])
    # The function's other variables stay its own, so that reading one fails and does not find a global.
    unbound = parse("\n".join(f"{name}: None" for name in dict.fromkeys(names) if name.isidentifier()), tree)
    template: Any = parse(f"def run({', '.join(inputs)}): pass", tree)[0]
    is_declaration = (ast.Global, ast.Nonlocal)
    tree.body = [*declarations, *unbound, *(s for s in body[part] if not isinstance(s, is_declaration)), *ending]
    tree.args, tree.returns = template.args, None
    core = with_code(function, source.compiled())
    core.__defaults__ = core.__kwdefaults__ = None
    return core


def _own_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)):
            yield child
            yield from _own_nodes(child)


def parse(text: str, at: Any) -> list[ast.stmt]:
    """Parse generated source into statements, and position them on the first line of the node `at`.

    Their column is past the end of that line, where no statement of the user's starts.
    """
    statements = ast.parse(text).body
    for node in (node for statement in statements for node in ast.walk(statement)):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=at.lineno, end_lineno=at.lineno, col_offset=_NO_COLUMN, end_col_offset=_NO_COLUMN)
    return statements


_NO_COLUMN = 10_000
