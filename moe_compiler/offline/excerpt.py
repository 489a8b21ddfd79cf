"""Lay out the traced lines of an expert loop as they stand in the user's source, for a dump's page."""

from __future__ import annotations

import ast
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..lowering.plan.listing import Listing

_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Raise)


def loop_excerpt(listing: Listing) -> list[tuple[str, int]]:
    """Return the lines of a fused block's expert loop, indented as in the source, each with its number of ops.

    The lines are grouped by function, each under the `def`, `for` and `if` lines that enclose it. Lines whose source
    cannot be found, as in an exported program, come last and are not indented.
    """
    functions: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)  # by file and `def` line: ops by line
    headers, unplaced, trees = dict[tuple[str, int], str](), list[tuple[str, int]](), dict[str, ast.Module]()
    for step in (step for step in listing.steps if step.stage == "experts"):
        file, number = step.source or ("", 0)
        if file not in trees:
            trees[file] = _parse(file)
        around = list(_statements_around(trees[file].body, number))
        definitions = [each for each in around if isinstance(each, ast.FunctionDef)]
        if not definitions:
            unplaced.append((step.code, step.ops))
            continue
        function = definitions[-1]
        headers[file, function.lineno] = _signature(file, function)
        lines = functions[file, function.lineno]
        for statement in around[around.index(function) + 1 :]:
            lines.update(dict.fromkeys(_own_lines(statement, number), 0))
        lines[number] += step.ops
    excerpt = []
    for (file, first), lines in functions.items():
        margin = _indentation(_text(file, first))
        excerpt.append((headers[file, first], 0))
        for number, ops in sorted(lines.items()):
            text = _text(file, number)
            excerpt.append((text[min(margin, _indentation(text)) :], ops))
    return [*excerpt, *unplaced]


def _parse(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has been edited since it was imported
        return ast.Module([], [])


def _statements_around(statements: list[ast.stmt], number: int) -> Iterator[ast.stmt]:
    """Yield the statements that hold a line, from the outermost inwards."""
    for statement in statements:
        if statement.lineno <= number <= (statement.end_lineno or 0):
            yield statement
            inner = [each for part in ("body", "orelse", "finalbody") for each in getattr(statement, part, ())]
            yield from _statements_around(inner, number)


def _own_lines(statement: ast.stmt, number: int) -> list[int]:
    """Return the lines to show of a statement that holds line `number`: all of a simple one, or a block's header.

    The `continue` or other jump of an `if` is shown too, and the `else` that leads to the line.
    """
    body, others = getattr(statement, "body", []), getattr(statement, "orelse", [])
    if not body:
        return list(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))
    header = [each for each in ast.iter_child_nodes(statement) if not isinstance(each, (ast.stmt, ast.ExceptHandler))]
    ends = [getattr(node, "end_lineno", 0) for each in header for node in ast.walk(each)]
    lines = list(range(statement.lineno, max(statement.lineno, *ends, 0) + 1))
    if isinstance(statement, ast.If) and isinstance(body[-1], _JUMPS):
        lines.append(body[-1].lineno)
    if others and number >= others[0].lineno and others[0].col_offset > statement.col_offset:
        lines.append(others[0].lineno - 1)
    return lines


def _signature(file: str, function: ast.FunctionDef) -> str:
    """Return a function's `def` line. A signature of several lines is put on one, without its annotations."""
    if (text := _text(file, function.lineno).strip()).endswith(":"):
        return text
    arguments = [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
    return f"def {function.name}({', '.join(each.arg for each in arguments)}):"


def _text(file: str, number: int) -> str:
    return linecache.getline(file, number).expandtabs(4).rstrip()


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())
