"""What one recorded run of a module consists of."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from moe_compiler.lowering.capture.ghost import Op
from moe_compiler.lowering.decline import SourceLine
from moe_compiler.lowering.paths import Path

Autocast = torch.dtype | None


@dataclass(eq=False)
class Call:
    """A call of a module, or of an autograd function. `marker` is the node at its start, with its arguments."""

    path: Path
    parent: Call | None
    marker: Node | None = None
    result: Any = None  # with nodes in place of tensors
    function: type | None = None

    @property
    def chain(self) -> Iterator[Call]:
        """This call and those around it."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent


class Place(NamedTuple):
    """Identifies a node in other runs: the stack of instructions that made it, and how often they had run."""

    site: Hashable
    visit: int


@dataclass(eq=False)
class Facts:
    """What is known about a node, beyond its target and arguments."""

    index: int
    call: Call
    place: Place
    source: SourceLine | None
    autocast: Autocast
    value: Any = None  # the tensor behind the ghost, or a number
    ops: list[Op] = field(default_factory=list)
    reads: list[Node] = field(default_factory=list)  # the nodes whose values it uses, in-place writers included
    writes: list[int] = field(default_factory=list)  # storages
    path: Path | None = None  # of the parameter or buffer that it is, or the attribute that it sets
    no_grad: bool = False  # the code has switched gradients off
    is_item: bool = False  # of the sequence that another node returned
    escapes: bool = False  # Python saw its value
    ragged: bool = False  # its shape may depend on values
    from_values: bool = False  # a number that came out of a tensor, and not from a size


def facts(node: Node) -> Facts:
    return node.meta["facts"]


def tensor_of(node: Node) -> torch.Tensor | None:
    value = facts(node).value
    return value if isinstance(value, torch.Tensor) else None


class Read(NamedTuple):
    path: Path
    by: Call
    written_by: Call | None  # if the run had set the attribute before


@dataclass
class Trace:
    graph: Graph
    root: Call
    calls: list[Call]
    inputs: list[Node]
    reads: set[Read]  # attributes
    changes: list[Path]  # containers and attributes that the run changed, other than by an `assignment` node
    aliases: dict[Path, Path]  # a second way to an object, and the first
    creators: dict[int, Node]  # the node that first held each storage
    gradient_questions: list[tuple[Call, SourceLine | None]]  # reads of `requires_grad` and the like


# Targets of nodes that stand for no computation.
def stored_tensor() -> None: ...
def outside_tensor() -> None: ...
def assignment() -> None: ...
def module_call() -> None: ...
def escape() -> None: ...
