"""This module prints a traced block in a form for people to read."""

from __future__ import annotations

import linecache
import os
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node
from torch.fx.node import map_arg

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.decline import SourceLine
from moe_compiler.lowering.detect.region import Region
from moe_compiler.lowering.ir.operands import dtype_name
from moe_compiler.lowering.paths import dotted


@dataclass(frozen=True)
class Line:
    """A line is one step of a listing: a line of the user's code or a call of a module, with its number of ops.

    A line that runs once for each expert is still one step.
    """

    stage: Literal["before", "experts", "after"]
    code: str
    ops: int
    source: SourceLine | None = None  # where the line first ran


@dataclass(frozen=True)
class Listing:
    """A listing shows a block's original code: as the text of its trace, and as a short sequence of steps."""

    graph: str
    steps: tuple[Line, ...]


def listing(region: Region) -> Listing:
    """Return a readable listing of a block's trace: its nodes as text, with the expert loop's starred, and a summary.

    The summary counts the ops of each source line or module call, before, within and after the loop.
    """
    inside, end = set(region.nodes), facts(region.out).index
    lines, steps, sources = [], Counter[tuple[str, str]](), dict[tuple[str, str], SourceLine | None]()
    for node in region.trace.graph.nodes:
        about = facts(node)
        if node.target not in (targets.stored_tensor, targets.query):
            lines.append(("* " if node in inside else "  ") + _line(node))
        if about.ops:
            folded = [call for call in about.call.chain if call not in region.inlined]
            code = linecache.getline(*about.source).strip() if about.source else ""
            code = f"{dotted(folded[-1].path)}(...)" if folded and not folded[-1].function else code or _name(node)
            step = "experts" if node in inside else "before" if about.index < end else "after", code
            steps[step] += len(about.ops)
            sources.setdefault(step, about.source)
    header = "# One recorded run, with every expert in use. * marks the region that is replaced.\n"
    summary = tuple(Line(*step, ops, sources[step]) for step, ops in steps.items())  # type: ignore[arg-type]
    return Listing(header + "\n".join(lines) + "\n", summary)


class _Name(str):
    __repr__ = str.__str__


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def _line(node: Node) -> str:
    def show(source: Node) -> str:
        is_stored = source.target is targets.stored_tensor
        return dotted(facts(source).path or ()) if is_stored else _Name(source.name)

    about, value = facts(node), tensor_of(node)
    args, kwargs = map_arg((node.args, node.kwargs), show)
    arguments = [*map(repr, args), *(f"{name}={argument!r}" for name, argument in kwargs.items())]
    if node.target is targets.module_call:
        arguments.insert(0, repr(dotted(about.call.path)))
    kind = f": {dtype_name(value.dtype)}{list(value.shape)}" if value is not None else ""
    where = f"  # {os.path.basename(about.source.file)}:{about.source.line}" if about.source else ""
    return f"{node.name}{kind} = {_name(node)}({', '.join(arguments)}){'' if '<' in where else where}"
