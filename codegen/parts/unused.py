"""Find the assignments of a generated function that nothing reads.

Printers define what the code after them may need, such as `row`, without knowing whether a TMA load will do without it.
"""

from __future__ import annotations

import re

_ASSIGNMENT = re.compile(r" +(\w+(?:, \w+)*) = ")


def reads(name: str, lines: list[str]) -> bool:
    """Tell whether any of these lines of Python uses a name, other than in a comment, a string or as a target."""
    word, skipped = re.compile(rf"\b{name}\b"), rf'^{_ASSIGNMENT.pattern}|"[^"]*"|#.*'
    return any(word.search(re.sub(skipped, "", line)) for line in lines if name in line)


def without_unused(body: list[str]) -> list[str]:
    """Return the lines of a top-level function's body, less its unused assignments.

    Each assignment must be on one line. Its value must have no side effect that matters if the result goes unread.
    """
    body = list(body)
    for index in reversed(range(len(body))):
        if assignment := _ASSIGNMENT.match(body[index]):
            is_nested = body[index].startswith(" " * 8)  # in a loop, an earlier line may read it
            readers = body if is_nested else body[index + 1 :]
            if not any(reads(name, readers) for name in assignment[1].split(", ")):
                del body[index]
    return body
