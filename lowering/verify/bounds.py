"""Finds each place in a probe's trace where a count, a position or an id meets a bound.

The symbolic replay follows floating values exactly, but takes the integers as they were recorded. A slice, a comparison
or a remainder among those may act differently at a size that no probe had. `account.py` decides whether each one is
safe.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.fake import Argument, Op, leaves, storage_of
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.detect.dataflow import arithmetic_behind
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.verify.sizes import is_number

MAX_TABLE = 64
OPEN_END = 2**62  # graphs spell a slice with no end by a larger number


class Kind(enum.Enum):
    """What the code does with a quantity and its bound. The value completes "it ... a count or a position"."""

    SLICE = "cuts off"  # by a slice, or by a dtype that is too narrow
    COMPARISON = "compares"  # or clamps
    EQUALITY = "tests"
    ARITHMETIC = "shifts or scales"
    DIVISION = "divides"
    LEAK = "hands Python"  # what Python does with it next is not in the trace
    OTHER = "applies a function to"


@dataclass(frozen=True)
class Bound:
    """One operation in a probe's trace that slices, compares or combines a quantity (a count, say) with a bound."""

    node: Node
    role: Hashable  # tells the node's bounds apart
    kind: Kind
    largest: float  # the quantity's largest magnitude
    value: float = 0  # of the bound; for a tensor, its largest magnitude
    number: Node | None = None  # the node that computed the bound, give or take `offset`
    offset: int = 0
    quantity: Node | None = None  # the node of the quantity, if that is a Python number
    is_routed: bool = False  # the bound depends on the routing
    is_inclusive: bool = True  # a quantity that equals the bound is treated like the smaller ones
    elements: int = 1  # of the quantity
    is_count: bool = False  # the quantity is known to follow the number of tokens, whatever its values show
    is_axis: bool = False  # the quantity is the size of an axis that is sliced
    of_activations: bool = False  # that axis may be one of features
    is_outside: bool = False  # the operation comes before the region, and the plan keeps it
    is_positions: bool = False  # the bound is each element's own position in the quantity, as from `arange`
    name: str = ""  # of the operation
    table: tuple[float, ...] = ()  # the values of a bound that is a small constant tensor

    @property
    def site(self) -> Hashable:
        """A key for this operation's place in the code, which is equal in all traces and all iterations of a loop."""
        return facts(self.node).place.site, self.role

    def first_beyond(self, value: float) -> float:
        """Return the smallest integer count that exceeds a limit of `value`, or meets it if the limit is exclusive."""
        if not math.isfinite(value):
            return math.inf
        return math.floor(abs(value)) + 1 if self.is_inclusive else math.ceil(abs(value))

    @property
    def is_reached(self) -> bool:
        """Whether the count or position went past the limit that this operation applies, in this trace."""
        return self.largest >= self.first_beyond(self.value)

    @property
    def is_product(self) -> bool:
        return self.name == "mul"

    @property
    def is_difference(self) -> bool:
        return self.name in ("sub", "rsub")


def _kinds(names: dict[Kind, str]) -> dict[str, Kind]:
    return {name: kind for kind, text in names.items() for name in text.split()}


_KINDS = _kinds(
    {
        Kind.COMPARISON: "lt le gt ge clamp clamp_min clamp_max minimum maximum",
        Kind.EQUALITY: "eq ne isin",
        Kind.ARITHMETIC: "add sub rsub mul",
        Kind.DIVISION: "div truediv floordiv floor_divide mod remainder fmod",
    }
)
# These move, order, count or add up integers in the same way at every size.
_UNIFORM = """
    index index_select gather scatter scatter_add scatter_reduce index_put index_put_impl index_add index_copy
    index_fill masked_select masked_fill masked_scatter embedding cat stack repeat repeat_interleave clone to_copy copy
    where flip roll constant_pad_nd fill zero sort argsort topk nonzero count_nonzero unique2 unique_dim
    unique_consecutive bincount cumsum cummax sum any all max min amax amin argmax argmin searchsorted bucketize
    local_scalar_dense equal neg pos int float getitem logical_not logical_and logical_or
""".split()  # noqa: SIM905
_LARGEST_WHOLE_NUMBER = {torch.int8: 127, torch.uint8: 255, torch.int16: 32767, torch.bfloat16: 256, torch.half: 2048}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def bounds_in(region: Region, top_k: int) -> list[Bound]:
    """List each place where a traced expert loop slices by, compares or does arithmetic on a count, position or id.

    They come in execution order, followed by the slices that make the loop's inputs.
    """
    finder = _Finder(region, top_k)
    inside = [bound for node in region.nodes for bound in finder.visit(node)]
    outside = [bound for node in _nodes_before(region) for bound in finder.slices(node) if bound.kind is Kind.SLICE]
    return inside + [replace(bound, is_outside=True) for bound in outside]


def _nodes_before(region: Region) -> list[Node]:
    found, pending = dict[Node, None](), list(region.edges)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += facts(node).reads
    inside = set(region.nodes)
    return [node for node in found if node not in inside]


class _Finder:
    """Visits the nodes of a traced expert loop in order, and yields the bounds in each."""

    def __init__(self, region: Region, top_k: int) -> None:
        self._trace, self._top_k = region.trace, top_k
        # The storages of tensors that depend on the routing, that are activations or weights, and that are remainders:
        self._routed = {storage_of(tensor(edge)) for edge in region.edges}
        self._activations = {storage_of(tensor(edge)) for edge in region.edges if tensor(edge).is_floating_point()}
        self._ids = {storage_of(tensor(edge)) for edge in region.edges.ids if region.layout.form.has_ids}
        self._remainders: set[int] = set()

    def visit(self, node: Node) -> Iterator[Bound]:
        about = facts(node)
        if about.path and about.value is not None:
            self._activations.add(storage_of(about.value))
        if items := about.length or sum(facts(user).is_item for user in node.users):
            yield Bound(node, "items", Kind.LEAK, items)
        if node.target is targets.escape:
            if not isinstance(about.value, bool):
                source = node.all_input_nodes[0]
                yield Bound(node, "value", Kind.LEAK, abs(about.value), is_count=_counts_rows(source))
        elif is_number(node) and not about.ops:
            if node.op == "call_function" and not about.is_item:
                yield from self._in_arithmetic(node)
        else:
            yield from self.slices(node)
            for index, op in enumerate(about.ops):
                yield from self._in_op(node, index, op)
                self._follow(node, op)

    def slices(self, node: Node) -> Iterator[Bound]:
        is_indexing = node.target in (operator.getitem, operator.setitem) and not facts(node).is_item
        return self._in_index(node) if is_indexing else self._in_views(node)

    def _in_arithmetic(self, node: Node) -> Iterator[Bound]:
        """Yield a `Bound` for each traced operand of an op on Python numbers, with each other operand as its limit.

        Which operand follows the routing is decided later.
        """
        name = getattr(node.target, "__name__", "").strip("_")
        name = {"min": "minimum", "max": "maximum"}.get(name, name)
        if name in _UNIFORM:
            return
        for place, quantity in enumerate(node.args):
            if not isinstance(quantity, Node):
                continue
            others = [arg for each, arg in enumerate(node.args) if each != place and arg is not None]
            for other in others or [0]:
                number = other if isinstance(other, Node) else None
                yield Bound(
                    node,
                    place,
                    _KINDS.get(name, Kind.OTHER),
                    abs(facts(quantity).value),
                    facts(number).value if number else other,  # type: ignore[arg-type]
                    number,
                    quantity=quantity,
                    is_inclusive=_is_inclusive(name, place),
                    is_count=_counts_rows(quantity),
                    name=name,
                )

    def _in_index(self, node: Node) -> Iterator[Bound]:
        """Yield a `Bound` (an axis size and its limit) for each slice end, step or integer in a `tensor[...]` index.

        The Python index itself is read, since torch records no call for a slice that cuts nothing.
        """
        source, index = node.args[:2]
        if not isinstance(source, Node) or (sliced := tensor_of(source)) is None:
            return
        items = index if isinstance(index, tuple) else (index,)
        axis = 0
        for place, item in enumerate(items):
            if item is Ellipsis:
                axis = sliced.dim() - sum(map(_axes_taken, items[place + 1 :]))
            elif isinstance(item, slice):
                for part in ("start", "stop", "step"):
                    yield from self._in_slice(node, (place, part), sliced, axis, getattr(item, part))
            elif type(item) is int or (isinstance(item, Node) and is_number(item)):
                yield from self._in_slice(node, (place, "index"), sliced, axis, item)
            axis += _axes_taken(item)

    def _in_views(self, node: Node) -> Iterator[Bound]:
        for index, view in enumerate(facts(node).views):
            name, sliced, arguments = _name(view), view.args[0].tensor, view.args[1:]
            if name == "split":
                axis, parts = arguments[1] if len(arguments) > 1 else 0, {"stop": arguments[0]}
            else:
                names = ("index",) if name == "select" else ("start", "stop", "step")
                axis, parts = arguments[0] if arguments else 0, dict(zip(names, arguments[1:], strict=False))
            for part, value in parts.items():
                yield from self._in_slice(node, (index, part), sliced, axis, _argument_with(node, value))

    def _in_slice(
        self, node: Node, role: tuple[Any, str], sliced: torch.Tensor, axis: int, end: Any
    ) -> Iterator[Bound]:
        part = role[1]
        if end is None or not sliced.dim() or (part, end) in (("start", 0), ("step", 1)):
            return
        bound = self._operand(end)
        if abs(bound["value"]) < OPEN_END:
            kind = Kind.DIVISION if part == "step" else Kind.SLICE
            of_activations = storage_of(sliced) in self._activations
            yield Bound(node, role, kind, sliced.shape[axis], is_axis=True, of_activations=of_activations, **bound)

    def _in_op(self, node: Node, index: int, op: Op) -> Iterator[Bound]:
        name = _name(op)
        if name == "topk":
            axis = op.args[2] if len(op.args) > 2 else -1
            yield from self._in_slice(node, (index, "stop"), op.args[0].tensor, axis, _argument_with(node, op.args[1]))
        if not name or any(each.tensor.is_meta or storage_of(each.tensor) in self._activations for each in op.inputs):
            return
        for result in (each.tensor for each in leaves(op.result, Argument)):
            if result.dtype in _LARGEST_WHOLE_NUMBER and not result.is_meta:
                yield Bound(node, (index, "dtype"), Kind.SLICE, _largest(result), _LARGEST_WHOLE_NUMBER[result.dtype])
        if name in _UNIFORM or not op.inputs:
            return
        operands = [arg for arg in op.args if isinstance(arg, (Argument, int, float))]
        for place, quantity in enumerate(operands):
            if not isinstance(quantity, Argument) or quantity.tensor.dtype == torch.bool:
                continue
            others = [(each, other) for each, other in enumerate(operands) if each != place]
            for other_place, other in others or [(0, 0)]:
                if isinstance(other, Argument) and self._is_bound_of(quantity.tensor, other.tensor):
                    continue
                yield Bound(
                    node,
                    (index, place, other_place),
                    _KINDS.get(name, Kind.OTHER),
                    _largest(quantity.tensor),
                    is_inclusive=_is_inclusive(name, place) or _is_table(other),
                    elements=quantity.tensor.numel(),
                    is_positions=_is_positions(other, quantity.tensor),
                    is_count=storage_of(quantity.tensor) in self._remainders,
                    name=name,
                    **self._operand(other.tensor if isinstance(other, Argument) else _argument_with(node, other)),
                )

    def _is_bound_of(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Tell whether the first of an op's two tensors acts as the limit, and the second as the limited value.

        The limit is the one that does not depend on the routing. If neither does, it is the one with fewer elements.
        """
        is_routed = [storage_of(each) in self._routed for each in (first, second)]
        if is_routed[0] != is_routed[1]:
            return is_routed[1]
        return not is_routed[0] and first.numel() < second.numel()

    def _operand(self, bound: Any) -> dict[str, Any]:
        """Return the arguments of `Bound` that give a limit's value and origin: a constant, a size or the routing."""
        if isinstance(bound, Node):
            if is_number(bound):
                return {"value": facts(bound).value, "number": bound}
            bound = tensor(bound)
        if not isinstance(bound, torch.Tensor):
            return {"value": bound}
        if storage_of(bound) in self._routed or bound.is_meta:
            return {"value": 0 if bound.is_meta else _largest(bound), "is_routed": True}
        value = _largest(bound)
        for number in _numbers_behind(self._trace.creators.get(storage_of(bound))):
            if abs(value - facts(number).value) <= 1:
                return {"value": value, "number": number, "offset": int(value - facts(number).value)}
        return {"value": value, "table": tuple(bound.flatten().tolist()) if bound.numel() <= MAX_TABLE else ()}

    def _follow(self, node: Node, op: Op) -> None:
        """Mark an op's results as dependent on the routing, as activations or as remainders, going by its operands."""
        sources = {storage_of(each.tensor) for each in op.inputs}
        takes_counts = facts(node).ragged or any(facts(each).from_values for each in node.all_input_nodes)
        is_remainder = _name(op) in ("remainder", "fmod") and op.args[1] != self._top_k
        is_remainder &= not sources & self._ids  # that of an id is another id
        for result in (each.tensor for each in [*leaves(op.result, Argument), *op.written]):
            if takes_counts or sources & self._routed:
                self._routed.add(storage_of(result))
            if result.is_floating_point() and sources & self._activations:
                self._activations.add(storage_of(result))
            if is_remainder and _largest(op.inputs[0].tensor) > self._top_k:
                self._remainders.add(storage_of(result))


def _name(op: Op) -> str:
    """Return the name of an ATen op without its underscores at either end, or "" for a recorded matmul or einsum."""
    return getattr(getattr(op.target, "overloadpacket", None), "__name__", "").strip("_")


def _is_inclusive(name: str, place: int) -> bool:
    """Tell whether the op `name` treats a tie as if its operand at `place` were the smaller, as `x <= n` does `x`."""
    name = _MIRRORED.get(name, name) if place else name
    return name not in ("lt", "ge") and _KINDS.get(name) not in (Kind.EQUALITY, Kind.DIVISION)


def _is_table(operand: Any) -> bool:
    """Tell whether the operand has several values, as the `arange` of a one-hot comparison does."""
    return isinstance(operand, Argument) and operand.tensor.numel() > 1


def _is_positions(operand: Any, like: torch.Tensor) -> bool:
    is_alike = isinstance(operand, Argument) and like.dim() == 1 and operand.tensor.shape == like.shape
    return is_alike and bool((operand.tensor == torch.arange(len(like))).all())


def _largest(values: torch.Tensor) -> float:
    if values.is_meta or not values.numel():
        return 0
    low, high = values.aminmax()
    return max(abs(low.item()), abs(high.item()))


def _axes_taken(item: Any) -> int:
    """Return how many of a tensor's axes one item of `tensor[...]` consumes: 0 for None, a mask's rank, or else 1."""
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    mask = tensor_of(item) if isinstance(item, Node) else None
    return mask.dim() if mask is not None and mask.dtype == torch.bool else 1


def _argument_with(node: Node, value: Any) -> Any:
    """Return the input of an FX node whose traced value is the Python number `value`, or else `value` itself."""
    return next((each for each in node.all_input_nodes if is_number(each) and facts(each).value == value), value)


def _numbers_behind(node: Node | None) -> Iterator[Node]:
    """Yield the Python numbers that a tensor was made from, the nearest first."""
    pending = [node] if node else []
    for each in pending:
        if is_number(each):
            yield each
        else:
            pending += [source for source in each.all_input_nodes if source not in pending and not facts(source).path]


def _counts_rows(number: Node) -> bool:
    """Tell whether the number comes from the size of a tensor whose shape depends on the routing."""
    return any(each.target in ("size", "numel") and facts(each).from_values for each in arithmetic_behind(number))
