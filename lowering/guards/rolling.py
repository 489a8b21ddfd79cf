"""Roll the lines that a guard repeats for each expert into one loop. Unrolled, they crowd the CPU's cache."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from moe_compiler.lowering.guards.writer import GuardWriter
from moe_compiler.lowering.paths import Item, Path

MIN_EXPERTS = 4
_VARIABLE = re.compile(r"'[^']*'|\"[^\"]*\"|(?<![\w.])(v\d+)\b")  # quoted text is matched only to be passed over


def roll(writer: GuardWriter, weights: Sequence[Path]) -> None:
    """Replace the lines that a generated guard function repeats for each expert with one loop that tests the same.

    Later lines, and the writer's variables, then refer to each expert's values as items of lists that the loop builds.
    """
    depth = next((n for n, steps in enumerate(zip(*weights, strict=False)) if len(set(steps)) > 1), 0)
    container = weights[0][:depth]
    paths = {
        name: path
        for path, name in writer.variables.items()
        if depth and path[:depth] == container and len(path) > depth and isinstance(path[depth], Item)
    }
    roles = {tail: f"e{n}" for n, tail in enumerate(dict.fromkeys(path[depth + 1 :] for path in paths.values()))}

    def used(line: str) -> list[str]:
        return [name for name in _VARIABLE.findall(line) if name in paths]

    def renamed(line: str, names: dict[str, str]) -> str:
        return _VARIABLE.sub(lambda match: names.get(match[1], match[0]), line)

    own: dict[Any, list[str]] = defaultdict(list)
    for line in writer.lines:
        if len(experts := {paths[name][depth] for name in used(line)}) == 1:
            own[experts.pop()].append(line)
    in_loop = {name: roles[path[depth + 1 :]] for name, path in paths.items()}
    alike: dict[tuple[str, ...], list[Any]] = defaultdict(list)
    for expert, (_lookup, *lines) in own.items():
        alike[tuple(renamed(line, in_loop) for line in lines)].append(expert)
    body, chosen = max(alike.items(), key=lambda group: len(group[1]), default=((), []))
    if len(chosen) < MIN_EXPERTS:
        return

    places = {expert: place for place, expert in enumerate(chosen)}
    paths = {name: path for name, path in paths.items() if path[depth] in places}
    rolled = {line for expert in chosen for line in own[expert]}
    later = [line for line in writer.lines if line not in rolled and used(line)]
    needed = {*(name for line in later for name in used(line)), *(writer.variables[path] for path in weights)}
    items = {name: f"all_{in_loop[name]}[{places[path[depth]]}]" for name, path in paths.items() if name in needed}
    kept = sorted({in_loop[name] for name in items})
    loop = [
        *(f"all_{role} = []" for role in kept),
        f"for key in {writer.constant(tuple(expert.key for expert in chosen))}:",
        f"    {roles[()]} = {writer.variable(container)}[key]",
        *(f"    {line}" for line in body),
        *(f"    all_{role}.append({role})" for role in kept),
    ]
    earlier = [line for line in writer.lines if not used(line)]
    writer.lines = dict.fromkeys([*earlier, *loop, *(renamed(line, items) for line in later)])
    writer.variables |= {paths[name]: item for name, item in items.items()}
