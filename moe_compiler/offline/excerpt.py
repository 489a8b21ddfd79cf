"""Lay out the traced lines of an expert loop as they stand in the user's source, for a dump's page."""

from __future__ import annotations

import inspect
import linecache
import re
from collections import defaultdict
from pathlib import Path

from ..lowering.plan.block import Lowered
from ..search import Finding

# In a listing's graph, `*` marks a node of the expert loop, and the comment gives its file's name and its line.
_LOOP_NODE = re.compile(r"^\* .*  # (.+):(\d+)$", re.MULTILINE)
_HEADER = re.compile(r"(def|for|while|if|elif|else|with|try)\b|[^#]*[(\[{]$")


def loop_excerpt(finding: Finding) -> list[tuple[str, int]]:
    """Return the lines of a fused block's expert loop, indented as in the source, each with its number of ops.

    The lines are grouped by function, each under the `def`, `for` and `if` lines that enclose it. Lines whose source
    cannot be found, as in an exported program, come last and are not indented.
    """
    assert isinstance(finding.outcome, Lowered)
    listing, files = finding.outcome.original, _source_files(finding)
    unplaced = {step.code: step.ops for step in listing.steps if step.stage == "experts"}
    functions: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)  # by file and `def` line: ops by line
    for name, digits in dict.fromkeys(_LOOP_NODE.findall(listing.graph)):
        for file in files.get(name, ()):
            if ops := unplaced.pop(linecache.getline(file, number := int(digits)).strip(), 0):
                headers = _enclosing_lines(file, number)
                key = file, min(headers, default=number)
                functions[key] = dict.fromkeys(headers, 0) | functions[key] | {number: ops}
    excerpt = []
    for (file, first), lines in functions.items():
        margin = _indentation(_text(file, first))
        for number, ops in sorted(lines.items()):
            text = _text(file, number)
            excerpt.append((text[min(margin, _indentation(text)) :], ops))
    return [*excerpt, *unplaced.items()]


def _source_files(finding: Finding) -> dict[str, list[str]]:
    """Return the paths of the files that define a block's loop and its modules' methods, by the file's name."""
    if finding.located is None:
        return {}
    classes = dict.fromkeys(base for module in finding.module.modules() for base in type(module).__mro__)
    methods = [member for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]  # transformers wraps `forward`
    files = defaultdict(list)
    for path in dict.fromkeys(code.co_filename for code in (finding.located.site.code, *codes) if code):
        files[Path(path).name].append(path)
    return files


def _enclosing_lines(file: str, number: int) -> list[int]:
    """Return the numbers of the lines that open the blocks and brackets around a line, up to its function's `def`."""
    headers: list[int] = []
    last = _text(file, number)
    for above in range(number - 1, 0, -1):
        if last.lstrip().startswith("def "):
            break
        text, is_branch = _text(file, above), bool(re.match(r"\s*(elif|else)\b", last))  # its `if` is level with it
        if _indentation(text) < _indentation(last) + is_branch and _HEADER.match(text.lstrip()):
            headers.append(above)
            last = text
    return headers


def _text(file: str, number: int) -> str:
    return linecache.getline(file, number).expandtabs(4).rstrip()


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())
