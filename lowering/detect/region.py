"""This module defines the region: the part of a trace that the fused op replaces.

A region is the traced expert loop: all that lies between the tokens, ids and routing weights (its edges) and the
experts' combined result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import torch
from torch.fx import Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.fake import aten, leaves, storage_of
from moe_compiler.lowering.capture.trace import Call, Place, Trace, facts, tensor_of
from moe_compiler.lowering.decline import Decline, Impure
from moe_compiler.lowering.example import CONSTANTS
from moe_compiler.lowering.ir.arrangement import Arrangement
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.paths import dotted, is_in_block

Edge = TypeVar("Edge")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Layout:
    """A layout says how a region's input tensors encode the (token, expert) pairs and their routing weights."""

    form: Form = Form.SLOTS
    # What each routing weight belongs to. With `Form.LISTS`, a slot is a position in an expert's list of tokens.
    weights: Literal["slot", "expert", "token"] = "slot"
    # For lists, the axes that `selection.tabulated` takes. For capacity buffers, their axis and their number.
    # For grouped rows, their `Grouping` and the number of experts.
    axes: tuple[int, int] = (0, 0)
    tokens: Arrangement = field(default_factory=Arrangement)
    result: Arrangement = field(default_factory=Arrangement)
    routing: Arrangement = field(default_factory=Arrangement)  # of ids and weights that have the tokens' rank
    has_own_weights: bool = False  # tokens that share a choice of experts do not share their routing weights
    has_weights_by_sequence: bool = False  # the batch shares a choice, and only each sequence its routing weights

    @property
    def shares_weights(self) -> bool:
        """Whether the routing weights have a row for each sequence or for the batch, and not for each token."""
        return self.form.is_shared and not self.has_own_weights


@dataclass(frozen=True)
class Edges(Generic[Edge]):
    """The edges are the tensors that enter a traced expert loop (region).

    Each is given as a node of one trace, or as a `Place`, which identifies that node in every trace of the same code.
    """

    x: Edge
    ids: tuple[Edge, ...]  # ids, or their stand-in in the layout's form; several if each slot has its own tensor
    weights: tuple[Edge, ...]
    base: Edge | None  # what the sum starts from, if not zeros; or a second per-token input of the experts
    mask: Edge | None  # flags that keep some tokens or pairs from the experts
    others: tuple[Edge, ...] = ()  # further per-token inputs of the experts

    def __iter__(self) -> Iterator[Edge]:
        return filter(None, (self.x, *self.ids, *self.weights, self.base, self.mask, *self.others))

    def map(self, function: Callable[[Edge], Other]) -> Edges[Other]:
        ids, weights, others = (tuple(map(function, each)) for each in (self.ids, self.weights, self.others))
        base, mask = (function(each) if each else None for each in (self.base, self.mask))
        return Edges(function(self.x), ids, weights, base, mask, others)


@dataclass(frozen=True)
class Boundary:
    """A boundary gives a region's inputs and result by their places in the code, to find it again in other traces."""

    edges: Edges[Place]
    out: Hashable  # the site that completes the sum; a loop visits it any number of times, and the last visit counts
    layout: Layout
    with_router: bool
    accumulator: Place | None  # what holds the sum if no expert adds to it
    after: frozenset[Hashable] | None = None  # the sites that follow `out` when no expert is idle, once that is known


@dataclass
class Region:
    """A region is the traced expert loop: the nodes between the tokens, ids and weights and the experts' sum."""

    trace: Trace
    edges: Edges[Node]
    layout: Layout
    out: Node  # the node that completes the sum
    nodes: list[Node]
    inlined: set[Call]  # the calls that are dissolved into the plan's graph; all others stay calls
    with_router: bool = False  # the calls that choose the experts are inlined too

    @property
    def x(self) -> Node:
        return self.edges.x

    @property
    def ids(self) -> Node:
        """This is the node of the expert ids, or the first slot's if each slot has a tensor of its own."""
        return self.edges.ids[0]

    @property
    def weights(self) -> Node | None:
        """This is the node of the routing weights, or the first slot's if there are several. None if unweighted."""
        return next(iter(self.edges.weights), None)

    @property
    def tokens(self) -> int:
        return self.values(self.x).shape[:-1].numel()

    @property
    def hidden(self) -> int:
        return self.values(self.x).shape[-1]

    @property
    def is_rearranged(self) -> bool:
        """Tell whether the tokens or the result have another shape than `[..., features]`."""
        return bool(self.layout.tokens or self.layout.result)

    @property
    def choice_count(self) -> int:
        """The number of rows of ids: one for each token, one for each sequence, or one for the batch."""
        form = self.layout.form
        return 1 if form is Form.BATCH else len(tensor(self.ids)) if form is Form.SEQUENCES else self.tokens

    def arrangement_of(self, edge: Node) -> Arrangement:
        """Return how one of the region's inputs holds its values for each token."""
        layout, edges = self.layout, self.edges
        if edge in edges.others and tensor(edge).numel() == self.tokens:  # one number for each token
            return Arrangement(width=1)
        if edge is edges.x or edge in self.extra_inputs:
            return layout.result if edge is edges.base is not edges.x else layout.tokens
        is_shared = layout.shares_weights if edge in edges.weights else edge in edges.ids and layout.form.is_shared
        return Arrangement() if is_shared else like_tokens(layout.routing, tensor(edge))

    def values(self, edge: Node) -> torch.Tensor:
        """Return the tensor of one of the region's inputs, viewed with each token's values along the last axis."""
        return _arranged(self.arrangement_of(edge), tensor(edge))

    @property
    def result_rows(self) -> torch.Tensor:
        """This is the tensor of the experts' sum, viewed as `[..., features]`."""
        return _arranged(self.layout.result, tensor(self.result))

    @property
    def result(self) -> Node:
        """This is the node whose tensor holds the whole sum. It differs from `out` if that writes in place."""
        return holder(self.trace, self.out)

    @property
    def has_tokens_as_base(self) -> bool:
        """Tell whether the base is the tokens themselves, perhaps in another view."""
        return self.edges.base is not None and storage_of(tensor(self.edges.base)) == storage_of(tensor(self.x))

    @property
    def no_grad(self) -> bool:
        """Tell whether the code has switched gradients off for the sum, other than inside an autograd function."""
        markers = [call.marker for call in facts(self.out).call.chain if call.function and call.marker]
        return facts(markers[-1] if markers else self.out).no_grad

    @property
    def extra_inputs(self) -> list[Node]:
        """List the nodes, besides the tokens, that have a row for each token which the experts may read."""
        return [*filter(None, [self.edges.base]), *self.edges.others]

    @property
    def input_storages(self) -> list[int]:
        return [storage_of(value) for value in map(tensor_of, self.trace.inputs) if value is not None]

    @property
    def dense(self) -> bool:
        """Tell whether the routing weights have the shape `[tokens, experts]`."""
        return self.layout.weights == "expert"

    @property
    def flags(self) -> Node | None:
        """The node whose flags say which tokens or pairs to keep: a mask, a `[tokens, experts]` table, or None."""
        return self.edges.mask or (self.ids if self.layout.form is Form.TABLE else None)

    @property
    def boundary(self) -> Boundary:
        places = self.edges.map(lambda node: facts(node).place)
        site, start = facts(self.out).place.site, self.result
        while facts(start).place.site == site and (
            terms := [n for n in start.all_input_nodes if _is_shaped_like(n, start)]
        ):
            start = terms[0]
        return Boundary(places, site, self.layout, self.with_router, None if start is self.out else facts(start).place)


def like_tokens(tokens: Arrangement, routing: torch.Tensor) -> Arrangement:
    """Return the arrangement of ids or weights for each token, whose slots lie where the tokens have their features."""
    return Arrangement(tokens.order if routing.dim() == len(tokens.order) else ())


def _arranged(arrangement: Arrangement, value: torch.Tensor) -> torch.Tensor:
    if arrangement and not arrangement.fits(value):
        raise Decline("its tokens or its result have another layout at other sizes")
    return arrangement.of(value)


def tensor(node: Node) -> torch.Tensor:
    """Return the recorded tensor of a node that is known to have one."""
    value = tensor_of(node)
    assert value is not None
    return value


def holder(trace: Trace, node: Node) -> Node:
    """Return the node that created the storage which `node` writes in place, or `node` itself if it writes none."""
    return trace.creators[facts(node).writes[-1]] if facts(node).writes else node


def is_alias(node: Node, other: Node) -> bool:
    """Tell whether two nodes' tensors share a storage and have the same number of elements."""
    ours, theirs = tensor_of(node), tensor(other)
    return ours is not None and storage_of(ours) == storage_of(theirs) and ours.numel() == theirs.numel()


def _is_shaped_like(node: Node, other: Node) -> bool:
    return (value := tensor_of(node)) is not None and value.shape == tensor(other).shape and not facts(node).ragged


def locate(trace: Trace, boundary: Boundary) -> Region:
    """Return the expert loop in a new trace of the same code, found by the code locations of its inputs and result.

    Raises `Decline` if the code took another path in that trace.
    """
    nodes = {facts(node).place: node for node in trace.graph.nodes if tensor_of(node) is not None}
    outs = [node for node in trace.graph.nodes if facts(node).place.site == boundary.out and facts(node).ops]
    if not outs and boundary.after is not None:
        start = nodes.get(boundary.accumulator) if boundary.accumulator else None
        if start and (start.users or start.op == "placeholder"):
            outs = _end_of_idle_loop(trace, start, boundary.after)
        elif x := nodes.get(boundary.edges.x):
            outs = _zeros_for_an_idle_loop(trace, _arranged(boundary.layout.tokens, tensor(x)), boundary.layout.result)
    if not outs or any(place not in nodes for place in boundary.edges):
        branches = [facts(node).source for node in trace.graph.nodes if facts(node).escapes]
        raise Decline("it takes another path at other sizes or routings", branches[0] if branches else None)
    out = outs[-1] if boundary.after is None else _past_idle_experts(trace, outs[-1], boundary.after)
    return close(trace, boundary.edges.map(nodes.__getitem__), boundary.layout, out, boundary.with_router)


def _end_of_idle_loop(trace: Trace, accumulator: Node, later: frozenset[Hashable]) -> list[Node]:
    """Return the node that ends an expert loop in which no expert ran, as a list that is empty if there is none.

    With no (token, expert) pair to run, that is the last test before anything uses the accumulator, or before the code
    locations that follow the loop (`later`). It is marked as writing to the accumulator, so that it can stand for the
    sum.
    """
    total, last_test = storage_of(tensor(accumulator)), None
    for node in list(trace.graph.nodes)[facts(accumulator).index :]:
        about = facts(node)
        is_use = any(storage_of(each.tensor) == total for op in about.ops for each in op.inputs)
        if is_use or about.place.site in later or node.op == "output":
            break
        if (about.escapes or about.ragged) and not node.users:  # the fused node takes its place, and not its value
            last_test = node
    if last_test is None or facts(last_test).writes:
        return []
    facts(last_test).writes = [total]
    facts(last_test).reads.append(accumulator)
    return [last_test]


def makes_zeros(node: Node) -> bool:
    """Tell whether a traced node creates a tensor of zeros, as `zeros`, `zeros_like` and `new_zeros` do."""
    return any(op.traits.is_factory and "zeros" in op.target.__name__ for op in facts(node).ops)


def _zeros_for_an_idle_loop(trace: Trace, tokens: torch.Tensor, way: Arrangement) -> list[Node]:
    """List the tensors of zeros with a row for each token, of which the last may stand for the sum if no expert ran.

    Code that joins its experts' results needs that special case, as in `if not results: return zeros_like(x)`.
    """
    zeros = [node for node in trace.graph.nodes if makes_zeros(node) and tensor_of(node) is not None]
    fitting = (node for node in zeros if tensor(node).is_floating_point() and way.fits(tensor(node)))
    return [node for node in fitting if way.of(tensor(node)).shape[:-1].numel() == tokens.shape[:-1].numel()]


def _past_idle_experts(trace: Trace, out: Node, usual: frozenset[Hashable]) -> Node:
    """Return the last node that adds to the experts' sum: `out`, or a later one that belongs to an idle expert.

    After the last expert with tokens, idle ones may still add to the sum, as in `out + 0 * weight.sum()`. `usual` are
    the code locations that follow the loop when no expert is idle.
    """
    for node in list(trace.graph.nodes)[facts(out).index :]:
        about, total = facts(node), storage_of(tensor(holder(trace, out)))
        adds = [op for op in about.ops if getattr(op.target, "overloadpacket", None) is aten.add]
        is_added_to = any(storage_of(each.tensor) == total for op in adds for each in op.inputs)
        if about.place.site not in usual and (
            total in about.writes or (is_added_to and _is_shaped_like(node, holder(trace, out)))
        ):
            out = node
    return out


def close(
    trace: Trace,
    given: Edges[Node],
    layout: Layout,
    out: Node,
    with_router: bool = False,
    is_replaced: bool = True,
) -> Region:
    """Return the expert loop as a `Region`: the traced nodes between the `given` inputs and the final sum, `out`.

    `is_replaced` says that all of the traced code will be replaced. Whatever steers its Python control flow then
    belongs to the region too. Raises `Decline` if the region needs any other input, or changes an input in place.
    """
    x, ids, base, edges = given.x, given.ids[0], given.base, list(given)
    unfoldable = _unfoldable(trace, edges)
    escapes = [node for node in trace.graph.nodes if facts(node).escapes] if is_replaced else []
    inlined = set(facts(origin_of(ids) if with_router else ids).call.chain)
    while True:
        nodes = _collect(trace, [out, *(node for node in escapes if facts(node).call in inlined)], edges, out)
        calls = {facts(node).call for node in nodes if node.target is not targets.stored_tensor}
        wanted = {outer for call in calls for outer in call.chain} | {
            call for call in unfoldable if call.parent in inlined
        }
        if wanted <= inlined:
            break
        inlined |= wanted

    writers = [node for node in trace.graph.nodes if facts(node).writes]
    for edge in edges:
        storage = storage_of(tensor(edge))
        for node in writers:
            is_meanwhile = facts(edge).index < facts(node).index <= facts(out).index
            if is_meanwhile and storage in facts(node).writes and not (edge is base is not x and node in nodes):
                raise Decline("it changes the experts' inputs in place", facts(node).source)
    ordered = sorted(nodes, key=lambda node: facts(node).index)
    return Region(trace, given, layout, out, ordered, inlined, with_router)


def origin_of(ids: Node) -> Node:
    """Follow integer ids back to the node that first made integers out of floating values, such as a top-k."""
    sources = [read for read in facts(ids).reads if tensor_of(read) is None or not tensor(read).is_floating_point()]
    return origin_of(sources[0]) if sources else ids


def _collect(trace: Trace, roots: list[Node], edges: list[Node], out: Node) -> set[Node]:
    """Return the traced nodes that `roots` depend on, stopping at the expert loop's inputs (`edges`).

    Raises `Decline` if they also need another argument, a global tensor or a stored integer tensor.
    """
    later = itertools.takewhile(lambda node: node is not out, reversed(trace.graph.nodes))
    shapes_settle = not any(op.is_value_shaped for node in later for op in facts(node).ops)
    nodes: set[Node] = set()
    pending = [(root, root) for root in reversed(roots)]
    storages = {storage_of(tensor(edge)) for edge in edges}

    def is_edge(node: Node) -> bool:
        value = tensor_of(node)
        is_near = storages.intersection(facts(node).writes) or (value is not None and storage_of(value) in storages)
        return bool(is_near) and any(_is_edge(node, edge) for edge in edges)

    while pending:
        node, root = pending.pop()
        about = facts(node)
        if node in nodes or is_edge(node):
            continue
        is_table = about.path is not None and not tensor(node).is_floating_point()
        is_input = node.op == "placeholder" and tensor_of(node) is not None  # a graph's numeric inputs are sizes
        if is_input or node.target is targets.outside_tensor or is_table:
            if root is not out:
                raise Impure("it branches on the values in a tensor", facts(root).source)
            user = min((user for user in nodes if node in facts(user).reads), key=lambda n: facts(n).index)
            if about.path and is_in_block(about.path):
                reason = (
                    f"the experts read the integers in `{dotted(about.path)}`, such as quantised weights or a table"
                )
                raise Decline(reason, facts(user).source)
            what = "an input" if is_input else "a global tensor"
            raise Decline(
                f"the experts depend on {what} other than through tokens, ids and weights", facts(user).source
            )
        nodes.add(node)
        is_size = node.op == "call_method" and node.target in ("size", "numel")
        if not (is_size and shapes_settle and about.index > facts(out).index):
            pending += [(read, root) for read in about.reads]
    return nodes


def _is_edge(node: Node, edge: Node) -> bool:
    about = facts(node)
    if node is edge:  # a function such as `gumbel_softmax` may write to tensors of its own
        return True
    if about.writes:  # a write before the edge is part of its value; one after it is not
        return storage_of(tensor(edge)) in about.writes and about.index <= facts(edge).index
    return is_alias(node, edge)


def _unfoldable(trace: Trace, edges: Iterable[Node]) -> set[Call]:
    """Return the traced calls that the fused forward must inline, since more leaves them than returned tensors."""
    if trace.unfoldable is None:
        trace.unfoldable = _unfoldable_for_any_edges(trace)
    return trace.unfoldable.union(*(_left_unreturned(edge, trace.root) for edge in edges))


def _left_unreturned(source: Node, user: Call) -> set[Call]:
    """Return the calls that a node's value leaves on its way to the call `user`, other than as their result."""
    if facts(source).call is user or source.target in (targets.stored_tensor, targets.outside_tensor):
        return set()
    left = set(facts(source).call.chain) - set(user.chain)
    return {call for call in left if source not in leaves(call.result, Node)}


def _unfoldable_for_any_edges(trace: Trace) -> set[Call]:
    uses = ((source, facts(node).call) for node in trace.graph.nodes for source in node.all_input_nodes)
    unfoldable = set[Call]().union(*itertools.starmap(_left_unreturned, uses))
    unfoldable |= {call for call in trace.calls if call.result is not None and not _is_traceable(call.result)}
    unfoldable |= {call for call in trace.calls if call.function and not _is_replayable(call)}
    for read in trace.seen.reads:
        if read.written_by:
            unfoldable |= set(read.written_by.chain) - set(read.by.chain)
    return unfoldable


def _is_replayable(call: Call) -> bool:
    assert call.marker
    arguments = [*call.marker.args, *call.marker.kwargs.values()]
    return _is_traceable(call.result) and all(isinstance(a, (*CONSTANTS, Node)) or _is_traceable(a) for a in arguments)


def _is_traceable(result: object) -> bool:
    """Tell whether a call's result consists of tensors alone. A constant in it could differ on the next call."""
    if isinstance(result, (tuple, list, dict)):
        return all(map(_is_traceable, result.values() if isinstance(result, dict) else result))
    return isinstance(result, Node) and tensor_of(result) is not None
