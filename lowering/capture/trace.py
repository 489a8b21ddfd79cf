"""The data structures of a trace, which is one recorded execution of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from moe_compiler.lowering.capture.fake import Op
from moe_compiler.lowering.decline import SourceLine
from moe_compiler.lowering.paths import Path

Autocast = torch.dtype | None
GRADIENT_QUERIES = {"requires_grad", "grad_fn", "is_leaf", "grad"}  # what code may ask of a tensor's history
TYPE_MEMBERS = {"dtype", "device", "new_zeros", "new_empty", "new_ones", "new_full"}  # these ignore its shape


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
        """Yield this traced call of a module or autograd function, then the calls that enclose it, innermost first."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent


class Frame(NamedTuple):
    """One frame of the sandboxed code's stack, with the instruction that it is executing."""

    code: int  # the id of its code object
    line: int
    span: Any  # its lines and columns, where Python knows them
    is_direct: bool  # its function was called by the frame before it, with no library code in between


class Place(NamedTuple):
    """Identifies a node across traces, by the stack of instructions that made it and the number of earlier visits."""

    site: tuple[Frame, ...]  # the outermost first
    visit: int


@dataclass(eq=False, slots=True)
class Facts:
    """What the recorder knows about a graph node, beyond its target and arguments."""

    index: int
    call: Call
    place: Place
    source: SourceLine | None
    autocast: Autocast
    invocations: tuple[int, ...]  # for each frame of the site, which call of its function this was
    value: Any = None  # the tensor behind the fake tensor, a number, or a tuple of sizes
    ops: list[Op] = field(default_factory=list)
    views: list[Op] = field(default_factory=list)  # its view ops that take only part of an axis
    reads: list[Node] = field(default_factory=list)  # the nodes whose values it uses, in-place writers included
    writes: list[int] = field(default_factory=list)  # the storages that it changes in place
    path: Path | None = None  # of the parameter or buffer that it is, or the attribute that it sets
    no_grad: bool = False  # the code has switched gradients off
    with_grad: bool = False  # the code has switched gradients on
    detaches: bool = False  # its result has no history, as after `detach`, `.data` or `torch.tensor`
    is_item: bool = False  # it is an item of the sequence that another node returned
    escapes: bool = False  # Python saw its value
    ragged: bool = False  # its shape may depend on values
    from_values: bool = False  # a number that came out of a tensor, and not from a size
    length: int = 0  # of the list that it returned, if the items need not have nodes
    repeats: Call | None = None  # the call in an earlier trace that it stands for, as an idle expert's empty result


def facts(node: Node) -> Facts:
    """Return the metadata that tracing stored on an FX node, such as its value, source line, reads and writes."""
    return node.meta["facts"]


def tensor_of(node: Node) -> torch.Tensor | None:
    """Return the CPU or meta tensor that a node produced, or None if its result is not a tensor."""
    value = node.meta["facts"].value
    return value if isinstance(value, torch.Tensor) else None


@dataclass(frozen=True)
class Opaque:
    """A placeholder, among a node's arguments, for an object that a graph cannot hold."""

    class_name: str


class Read(NamedTuple):
    """One read of the value at `path` by the traced code, during the call `by`."""

    path: Path
    by: Call
    written_by: Call | None  # the call that set the attribute earlier in this trace, if any


class Effect(NamedTuple):
    """A side effect of the traced code that a plan could not repeat."""

    by: Call
    reason: str
    source: SourceLine | None


class Question(NamedTuple):
    """A call that reported some state, such as `torch.is_inference_mode_enabled()`."""

    by: Call
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    answer: Any


class Tally(NamedTuple):
    """A plain number that Python or NumPy has counted, as with `len` or `sum`, and the call that gave it."""

    by: Call
    code: CodeType
    line: int
    span: Any  # as in `Frame`
    value: float


@dataclass
class Observations:
    """What the Python code did during a trace, other than calling torch."""

    reads: dict[Read, SourceLine | None] = field(default_factory=dict)
    effects: list[Effect] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    changes: list[Path] = field(default_factory=list)  # containers and objects that it changed in place
    written: frozenset[int] = frozenset()  # the ids of the real lists and dicts among those
    aliases: dict[Path, Path] = field(default_factory=dict)  # from a later path to an object, to its first path
    functions: dict[int, FunctionType] = field(default_factory=dict)  # those that it reached, by their code's id
    checkpoints: list[Call] = field(default_factory=list)  # the calls that use activation checkpointing
    tallies: set[Tally] = field(default_factory=set)
    codes: list[CodeType] = field(default_factory=list)  # of the frames that made nodes
    variables: set[tuple[CodeType, str, float]] = field(default_factory=set)  # the plain numbers left in those frames
    has_skipped: bool = False  # it reached something that the sandbox does not run

    def asks(self, function: Callable[..., Any]) -> bool:
        """Tell whether the traced code called `function`, a query of global state such as `torch.is_grad_enabled`."""
        return any(question.function is function for question in self.questions)


@dataclass
class Trace:
    """One recorded execution of a module: its FX graph, its module calls, and what its Python code read and did."""

    graph: Graph
    root: Call
    calls: list[Call]
    inputs: list[Node]
    seen: Observations
    creators: dict[int, Node]  # the node that first held each storage
    unfoldable: set[Call] | None = None  # the calls that no plan can keep as calls, once they have been worked out


# Targets of nodes that stand for no computation.
def stored_tensor() -> None: ...
def outside_tensor() -> None: ...
def assignment() -> None: ...
def module_call() -> None: ...
def escape() -> None: ...
def array_item() -> None: ...
def query() -> None: ...  # Python asked for a tensor's property, which is the node's second argument
