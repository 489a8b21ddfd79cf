"""Liveness analysis: which variables some statements may read before assigning them. In doubt, one counts as read."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def live_before(statements: Sequence[ast.stmt], live_after: set[str]) -> set[str]:
    """Return the variables that are live before the statements, given those that are live after them."""
    live = live_after
    for statement in reversed(statements):
        live = _live_before(statement, live)
    return live


def _live_before(statement: ast.stmt, live: set[str]) -> set[str]:
    if isinstance(statement, ast.If):
        return read_in([statement.test]) | live_before(statement.body, live) | live_before(statement.orelse, live)
    if isinstance(statement, ast.For):
        inside = live_before(statement.body, live) - _plainly_assigned([statement.target])
        return read_in([statement.iter, statement.target]) | inside | live | live_before(statement.orelse, live)
    if isinstance(statement, ast.While):
        return read_in([statement.test, *statement.orelse]) | live_before(statement.body, live) | live
    if isinstance(statement, ast.With):
        names = _plainly_assigned(item.optional_vars for item in statement.items if item.optional_vars)
        # The context may swallow an error, which skips the rest of the body.
        return read_in(statement.items) | ((live_before(statement.body, live) | live) - names)
    if isinstance(statement, ast.Return):
        return read_in([statement])
    if isinstance(statement, ast.Assign):
        return read_in([statement]) | (live - _plainly_assigned(statement.targets))
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return read_in([statement]) | (live - _plainly_assigned([statement.target]))
    return read_in([statement]) | live


def read_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Collect the names that the nodes may read, except for comprehensions' targets and inner functions' parameters."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names |= {node.target.id} | read_in([node.value])
        elif isinstance(node, _COMPREHENSIONS):
            own = _plainly_assigned(each.target for each in node.generators)
            names |= (read_in(ast.iter_child_nodes(node)) - own) | read_in([node.generators[0].iter])
        elif isinstance(node, _FUNCTIONS):
            own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            names |= (read_in(ast.iter_child_nodes(node)) - own) | read_in([node.args])
        else:
            names |= read_in(ast.iter_child_nodes(node))
    return names


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Collect the names that the nodes may bind in the enclosing function's own scope."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)  # a function, a class, a caught error or a part of a pattern
        if isinstance(node, ast.comprehension):
            names |= assigned_in([node.iter, *node.ifs])
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            names |= assigned_in(ast.iter_child_nodes(node))
    return names


def assigned_by_closures(tree: ast.AST) -> set[str]:
    """Collect the variables that inner functions declare `nonlocal`. Any call of one may assign them."""
    return {name for node in ast.walk(tree) if isinstance(node, ast.Nonlocal) for name in node.names}


def read_later(nodes: Iterable[ast.AST]) -> set[str]:
    """Collect the names that inner functions and generators within the nodes read. Those may run at any later time."""
    deferred = (
        inner for node in nodes for inner in ast.walk(node) if isinstance(inner, (*_FUNCTIONS, ast.GeneratorExp))
    )
    return read_in(deferred)


def _plainly_assigned(targets: Iterable[ast.AST]) -> set[str]:
    return set(_names_in_targets(targets))


def _names_in_targets(targets: Iterable[ast.AST]) -> Iterator[str]:
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, (ast.Tuple, ast.List)):
            yield from _names_in_targets(target.elts)
        elif isinstance(target, ast.Starred):
            yield from _names_in_targets([target.value])
