"""Patch a function: copy it, with a switch around each loop site that a plan may replace. A switch looks like this:

    try:
        _moe_result = (rows, ids, weights)
    except NameError:
        _moe_result = None
    else:
        _moe_result = _moe_enter(_moe_block, _moe_run0, _moe_result)
    if _moe_result is None:
        ...the user's loop...
    elif _moe_result[0][0]:
        return _moe_result[0][1]
    else:
        _moe_result, out = _moe_result[0]

A call that leads to such a function becomes `_moe_follow(_moe_block, callee, ...)`, which picks the patched callee.
"""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from moe_compiler.lowering.outline.source import Syntax, with_code
from moe_compiler.lowering.outline.statements import Position, Statements, end_of, parse


class Switch(NamedTuple):
    """A loop site to put a switch around: its statements, and the variables that go in and come out."""

    statements: Statements
    inputs: Sequence[str]
    outputs: Sequence[str]
    handle: Any  # passed to `enter`


def patch_function(
    function: types.FunctionType,
    source: Syntax,
    switches: Sequence[Switch],
    calls: Collection[Position],
    enter: Callable[..., Any],
    follow: Callable[..., Any],
) -> types.FunctionType:
    """Return a copy of a function that calls `enter` before each expert loop, and skips the loop if it gets a result.

    The copy takes one more keyword, `_moe_block`. The call expressions that end at the positions in `calls` go through
    `follow`, which picks a patched callee. Raises `LookupError` if two loops' spans overlap, and neither holds the
    other.
    """
    source = source.editable()
    tree: Any = source.tree
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call) and end_of(node) in calls]:
        call.args[:0] = [ast.Name("_moe_block", ast.Load()), _without_super(call.func, tree)]
        call.func = ast.Name("_moe_follow", ast.Load())
    hidden = {"_moe_block": None, "_moe_enter": enter, "_moe_follow": follow, "_moe_inherited": inherited}
    for switch in sorted(switches, key=lambda each: (each.statements.first, [-n for n in each.statements.last])):
        hidden[handle := f"_moe_run{len(hidden)}"] = switch.handle
        body, part = switch.statements.find(tree)
        body[part] = _switch(switch, handle, body[part])
    return _with_keywords(function, source, hidden)


def _without_super(callee: ast.expr, function: ast.FunctionDef) -> ast.expr:
    """Return the AST of an equivalent call of `inherited` in place of `super().name`, and any other callee unchanged.

    torch 2.11's Dynamo cannot inspect a method that is reached through `super()`.
    """
    match callee:
        case ast.Attribute(ast.Call(ast.Name("super"), owners), name):
            first = [each.arg for each in function.args.posonlyargs + function.args.args][:1]
            owners = owners or [ast.Name(each, ast.Load()) for each in ("__class__", *first)]
            return ast.Call(ast.Name("_moe_inherited", ast.Load()), [*owners, ast.Constant(name)], [])
    return callee


def inherited(cls: type, instance: Any, name: str) -> Any:
    """Return the equivalent of `getattr(super(cls, instance), name)`, in a form that Dynamo can inspect."""
    is_past = False
    for base in type(instance).__mro__:
        if is_past and name in base.__dict__:
            if isinstance(base.__dict__[name], types.FunctionType):
                return functools.partial(base.__dict__[name], instance)
            break
        is_past = is_past or base is cls
    return getattr(super(cls, instance), name)


def _switch(switch: Switch, handle: str, original: list[ast.stmt]) -> list[ast.stmt]:
    statements: Any = parse(
        f"try: _moe_result = ({', '.join(switch.inputs)},)\n"
        "except NameError: _moe_result = None\n"
        f"else: _moe_result = _moe_enter(_moe_block, {handle}, _moe_result)\n"
        "if _moe_result is None: pass\n"
        "elif _moe_result[0][0]: return _moe_result[0][1]\n"
        f"else: {', '.join(['_moe_result', *switch.outputs])}, = _moe_result[0]\n",
        original[0],
    )
    statements[1].body = original
    return statements


def stopping_at(
    function: types.FunctionType, source: Syntax, statements: Statements, report: Callable[[dict[str, Any]], Any]
) -> types.FunctionType:
    """Return a copy of a function that passes its local variables to `report` when it reaches the statements."""
    source = source.editable()
    body, part = statements.find(source.tree)
    body[part.start : part.start] = parse("_moe_report(_moe_locals())", body[part.start])
    return _with_keywords(function, source, {"_moe_report": report, "_moe_locals": locals})


def _with_keywords(function: types.FunctionType, source: Syntax, defaults: dict[str, Any]) -> types.FunctionType:
    arguments = source.tree.args
    arguments.kwonlyargs += [ast.arg(name) for name in defaults]
    arguments.kw_defaults += [ast.Constant(None) for _ in defaults]
    return with_code(function, source.compiled(), **defaults)
