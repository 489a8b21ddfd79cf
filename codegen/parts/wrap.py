"""Break a long line of Python inside its brackets, as a formatter would."""

from __future__ import annotations

import re
from collections.abc import Iterator

_TOKENS = re.compile(r'"[^"]*"|#.*|[()\[\]]|, | [+&*] ')


def wrapped(line: str, width: int) -> list[str]:
    """Split a line of Python into lines of at most `width` characters, as far as its brackets allow.

    Comments and lines that start with a string are left whole.
    """
    if len(line) <= width or line.startswith(("#", '"')):
        return [line]
    marks = list(outermost(line))
    spans = [(start + 1, marks[index + 1][0]) for index, (start, mark) in enumerate(marks) if mark == "("]
    start, end = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
    head, inside, tail = line[:start], line[start:end], line[end:]
    if len(head) + len(tail) > width // 2 and (statement := re.fullmatch(r"([\w, ]+ \+?= |return )([^#]*)", line)):
        head, inside, tail = f"{statement[1]}(", statement[2], ")"
    if not inside:
        return [line]
    return [head, *(f"    {each}" for each in _filled(inside, width - 4)), tail]


def _filled(text: str, width: int) -> list[str]:
    """Split the text between two brackets into lines: after its commas, or else before its weakest operator."""
    marks = list(outermost(text))
    for separator in (", ", " & ", " + ", " * "):
        cuts = [at + (2 if mark == ", " else 1) for at, mark in marks if mark == separator]
        if cuts and len(text) > width:
            lines = [""]
            for part in (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)):
                if lines[-1] and len((lines[-1] + part).rstrip()) > width:
                    lines.append("")
                lines[-1] += part
            further = _filled if separator == ", " else wrapped
            return [each for line in lines for each in further(line.rstrip(), width)]
    return wrapped(text, width)


def outermost(text: str) -> Iterator[tuple[int, str]]:
    """Yield the index and the text of each outermost bracket, and of each comma or operator outside all brackets."""
    depth = 0
    for token in _TOKENS.finditer(text):
        depth -= token[0] in (")", "]")
        if depth == 0:
            yield token.start(), token[0]
        depth += token[0] in ("(", "[")
