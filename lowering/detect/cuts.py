"""This module finds where a region (traced expert loop) may begin and end, given a guess at its ids."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node

from moe_compiler.lowering.capture.contractions import Contraction
from moe_compiler.lowering.capture.fake import aten, storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect import arrangements, choices
from moe_compiler.lowering.detect.choices import Choice, columns, is_choice
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.region import Edges, Layout, Region, close, holder, is_alias, tensor
from moe_compiler.lowering.ir.arrangement import Arrangement
from moe_compiler.lowering.ir.selection import Form

MAX_MASKS = 3


class Extent(enum.Flag):
    """An extent says what a plan fuses along with the routed experts."""

    EXPERTS = 0
    ROUTER = enum.auto()
    SHARED_EXPERT = enum.auto()


class Tokens(NamedTuple):
    """Holds a guess at how many tokens an expert loop routes, and at how its input holds them."""

    number: int
    way: Arrangement | None = None  # None if the input and the result are both taken to be `[..., features]`
    routing: Arrangement | None = None  # as in `Layout`


class Cuts:
    """This class finds where a region's tokens, routing weights and result may be, given its ids and its matmuls.

    With one expert for each token, routed tokens that are sorted by expert have the input's shape too. `around_moves`
    passes over such tensors: it starts the region before the ids are sorted or picked from, and ends it after the
    results are moved back.
    """

    def __init__(
        self,
        trace: Trace,
        flow: Dataflow,
        tokens: Tokens,
        choice: Choice,
        experts: list[Node],
        count: int,
        around_moves: bool,
        batch: int,
    ) -> None:
        self.trace, self.flow, (self.tokens, self.way, self.routing) = trace, flow, tokens
        self.choice, self.ids, self.experts, self.count = choice, choice.nodes[0], experts, count
        self.expert_bits, self.around_moves, self.batch = flow.bits(experts), around_moves, batch
        dispatch = [node for node in flow.nodes if around_moves and (_sorts_integers(node) or facts(node).ragged)]
        inside = self.expert_bits | (flow.bits(dispatch) & ~flow.ancestors([self.ids]))
        floats = [node for node in reversed(flow.nodes) if node in flow.floats and not flow.any_of(node, inside)]
        floats = list(filter(flow.follows_inputs, floats))
        self.before = [node for node in floats if columns(node, self.tokens, self.routing)]
        unrouted = self.before if self.way is None else floats
        self.unrouted = [node for node in unrouted if not flow.feeds(self.ids, node) and tensor(node).dim() > 1]

    def regions(self, extent: Extent, is_replaced: bool, with_masks: bool, with_others: bool) -> Iterator[Region]:
        """Yield a candidate expert loop for each plausible output node and layout of the routing weights.

        With `with_others`, only loops are yielded whose experts read further tensors with a row for each token. Raises
        `Decline` if all that were tried fail.
        """
        with_shared = Extent.SHARED_EXPERT in extent
        if (x := self._tokens(with_others)) is None:
            return  # everything depends on these integers, as it does on a model's input ids
        outs = [out for out in self._results(x) if not with_shared or self._adds_more(out)][:3]
        if not outs:
            raise Decline("how it gathers its experts' results is not understood", facts(self.experts[-1]).source)
        failures, is_closed = [], False
        masks: dict[Node, Sequence[Node | None]] = {out: self._masks(out) if with_masks else [None] for out in outs}
        for out, layout in itertools.product(filter(masks.get, outs), self._layouts()):
            for mask, weights in itertools.product(masks[out], self._all_weights(x, out, layout) if layout else [()]):
                try:
                    edges = Edges(
                        x, self.choice.nodes, weights, None if with_shared else self._base(x, out, weights), mask
                    )
                    if with_others:
                        edges = replace(edges, others=self._others(edges, out))
                    cut = layout or Layout(self.choice.form, "slot", self.choice.axes)
                    result = self._way_of(holder(self.trace, out), x) or Arrangement()
                    cut = replace(
                        cut, tokens=self.way or Arrangement(), result=result, routing=self.routing or Arrangement()
                    )
                    region = close(self.trace, edges, cut, out, Extent.ROUTER in extent, is_replaced)
                    yield self._without_router(region)
                except Decline as decline:
                    failures.append(decline)
                    continue
                is_closed = True
                break
        if failures and not is_closed:
            raise failures[0]

    def _layouts(self) -> list[Layout | None]:
        """Return the layouts of routing weights to try: one per top-k slot, expert or token, or None if unweighted."""
        form, axes = self.choice.form, self.choice.axes
        slot, expert, token = (Layout(form, each, axes) for each in ("slot", "expert", "token"))
        if form is Form.GROUPED:
            return [slot, None]
        if form.is_shared:
            own = [replace(each, has_own_weights=True) for each in (slot, expert)]
            by_sequence = [replace(each, has_weights_by_sequence=True) for each in (slot, expert) if form is Form.BATCH]
            return [slot, expert, *own, *by_sequence, None]
        if form.has_ids:
            return [slot, expert, None]
        return [expert] if form is Form.GATES else [slot, expert, None] if form is Form.LISTS else [expert, token, None]

    def _masks(self, out: Node) -> list[Node]:
        """Return the nodes that may be masks, with a flag for each token, slot or expert, the latest first.

        A tensor that is not boolean counts only if it is not computed from the ids.
        """
        flow, widths = self.flow, (1, self.choice.width, self.count)
        options = [node for node in flow.made_once if columns(node, self.tokens) in widths and flow.feeds(node, out)]
        options = [node for node in options if not is_alias(node, self.ids)]
        options = [node for node in options if not is_float(node) or choices.holds_floating_flags(node)]
        options = [node for node in options if tensor(node).dtype == torch.bool or not flow.feeds(self.ids, node)]
        options = [
            node for node in options if not flow.feeds(node, self.ids) and not flow.any_of(node, self.expert_bits)
        ]
        firsts = {storage_of(tensor(node)): node for node in reversed(options)}
        return [*firsts.values()][:MAX_MASKS]

    def _without_router(self, region: Region) -> Region:
        """Return a candidate expert loop unchanged, or raise `Decline` if it ranks or uses the router's scores itself.

        It may still rank tokens by their routing weights, as a capacity limit does.
        """
        for node in filter(is_choice, reversed(region.nodes)):
            if choices.finds_a_flag(self.flow, node):
                continue
            if any(choices.chooses_for_each_token(node, rows) for rows in (self.tokens, region.choice_count)):
                raise Decline("after choosing experts, it ranks each token's scores again", facts(node).source)
            if not region.weights or not self.flow.feeds(region.weights, node):
                raise Decline("it ranks tokens by other values than their routing weights", facts(node).source)
        scores = self.flow.ancestors(list(region.edges.ids))
        for node in (
            node for node in region.nodes if facts(node).ops and is_float(node) and node in self.flow.from_floats
        ):
            if scores >> facts(node).index & 1:
                raise Decline("the experts use the router's scores other than as their weights", facts(node).source)
        return region

    def _tokens(self, with_others: bool) -> Node | None:
        """Return the node that most likely holds the experts' input tokens, or None if there is none."""
        flow = self.flow
        first_layer = flow.earliest(self.experts)
        depths = arrangements.depths_of(first_layer)
        first_layer = first_layer[: 1 if with_others else None]  # the others may read other tensors
        options = [x for x in self.unrouted if self._width(x) in depths and all(flow.feeds(x, n) for n in first_layer)]
        if self.way:
            return next(iter(options), None)
        return next(
            (x for x in options if not _feeds_only_routing(x, first_layer, self.ids)), next(iter(options), None)
        )

    def _width(self, x: Node) -> int | None:
        """Return the features of each token if a node may hold the tokens in their arrangement, or else None."""
        if self.way is None:
            return tensor(x).shape[-1]
        shape = self.way.of(tensor(x)).shape if self.way.fits(tensor(x)) else None
        return shape[-1] if shape and shape[:-1].numel() == self.tokens else None

    def _way_of(self, node: Node, x: Node) -> Arrangement | None:
        """Return the arrangement in which a node's tensor has a row for each token of `x`, or None if it has none."""
        if self.way is None:
            return Arrangement() if tensor(node).shape[:-1].numel() == self.tokens else None
        return arrangements.of_result(tensor(node), self.way, self.way.of(tensor(x)).shape[:-1])

    def _results(self, x: Node) -> list[Node]:
        """Return the nodes that depend on all experts' matmuls and have a row for each token, the earliest first."""
        complete = [node for node in self.flow.nodes if facts(node).ops and self.flow.all_of(node, self.expert_bits)]
        complete = [node for node in complete if any(op.inputs for op in facts(node).ops)]  # zeros may take their shape
        if self.around_moves:
            complete = list(itertools.dropwhile(lambda node: not _moves_rows(node), complete))
        complete = list(dict.fromkeys(map(self._last_of_parts, complete)))
        results = ((node, holder(self.trace, node)) for node in complete)
        return [node for node, result in results if is_float(result) and self._way_of(result, x) is not None]

    def _last_of_parts(self, node: Node) -> Node:
        """Return the last of the nodes from `node` on that write through views, before anything else reads the whole.

        A loop may fill each expert's part of a buffer, and a second one add their biases.
        """
        total = storage_of(tensor(holder(self.trace, node))) if facts(node).writes else None
        for later in self.flow.nodes[facts(node).index :] if total and _writes_a_part(self.trace, node) else ():
            if total in facts(later).writes and _writes_a_part(self.trace, later):
                node = later
            elif any(storage_of(each.tensor) == total for op in facts(later).ops for each in op.inputs):
                break
        return node

    def _adds_more(self, out: Node) -> bool:
        """Tell whether `out` depends on two or more matmuls that are neither the router's nor the routed experts'."""
        others = self.flow.ancestors([out]) & ~self.flow.ancestors([self.ids, *self.experts])
        matmuls = [
            node for node in self.flow.nodes if any(isinstance(op.target, Contraction) for op in facts(node).ops)
        ]
        return (others & self.flow.bits(matmuls)).bit_count() >= 2

    def _all_weights(self, x: Node, out: Node, layout: Layout) -> list[tuple[Node, ...]]:
        """Return the guesses at the routing weights, each as the tuple of nodes that would hold them.

        Where each slot has an ids tensor of its own, the last tensors with one value for each token are taken as the
        slots' weights.
        """
        slots = len(self.choice.nodes)
        if slots == 1 or layout.weights != "slot":
            return [(node,) for node in self._weights(x, out, layout)]
        options = [node for node in self.before if columns(node, self.tokens) == 1 and node in self.flow.from_floats]
        options = [node for node in options if (facts(node).ops or facts(node).is_item) and self.flow.feeds(node, out)]
        latest = tuple({storage_of(tensor(node)): node for node in reversed(options)}.values())[-slots:]
        return [latest] if len(latest) == slots else []

    def _weights(self, x: Node, out: Node, layout: Layout) -> list[Node]:
        """Return the traced nodes that may hold the routing weights, the latest first, so renormalising stays unfused.

        Nodes that feed all later options come before the rest, since only they can be the loop's sole source of
        weights.
        """
        if layout.form is Form.GATES:
            return [self.ids]
        dense, ids = layout.weights == "expert", tensor(self.ids)
        width = {"slot": self.choice.width, "expert": self.count, "token": 1}[layout.weights]
        if layout.shares_weights or (layout.form is Form.LISTS and not dense):
            options = [node for node in reversed(self.flow.made_once) if is_float(node)]
            options = [node for node in options if not self.flow.any_of(node, self.expert_bits)]
            if layout.form is Form.LISTS:
                options = [node for node in options if tensor(node).shape == ids.shape]
            else:
                rows = 1 if layout.form is Form.BATCH else len(ids)
                rows = self.batch if layout.has_weights_by_sequence else rows
                options = [node for node in options if _has_rows(tensor(node), rows, width, dense)]
        else:
            options = [node for node in self.before if columns(node, self.tokens, self.routing) == width]
        options = [node for node in options if self.flow.feeds(node, out)]
        options = [node for node in options if node in self.flow.from_floats and not is_alias(node, x)]
        if dense and not layout.shares_weights:
            options = [node for node in options if tensor(node).dim() > 1]
        options = [node for node in options if not self._is_view_in_loop(node)]
        if layout.form is Form.BATCH and width == 1:  # a loop of one turn makes a single view, as in `weights[:, slot]`
            options = [node for node in options if not _is_view_of_any(node, options)]
        sources = [
            node for index, node in enumerate(options) if all(self.flow.feeds(node, later) for later in options[:index])
        ]
        return list(dict.fromkeys([*sources[:3], *options[:3]]))

    def _is_view_in_loop(self, node: Node) -> bool:
        alike = (
            other for other in self.before if other is not node and facts(other).place.site == facts(node).place.site
        )
        return any(is_alias(other, node) for other in alike)

    def _base(self, x: Node, out: Node, weights: tuple[Node, ...]) -> Node | None:
        """Return a tensor that reaches the result past all experts and all routing, such as a residual, or None."""
        shape = tensor(holder(self.trace, out)).shape
        compared = slice(-1, None) if self.way is None else slice(None)
        options = {node for node in self.unrouted if tensor(node).shape[compared] == shape[compared]}
        wanted, keys = self.flow.bits(list(options)), self.flow.alias_keys
        pending, seen, ends = [out], set(self.experts), {keys[node] for node in (*self.choice.nodes, *weights)}
        while pending:
            node = pending.pop()
            if node in seen or not self.flow.any_of(node, wanted) or keys[node] in ends:
                continue
            if node in options and not _is_copy_of(node, x):
                return node
            seen.add(node)
            pending += [read for read in facts(node).reads if read in self.flow.floats or facts(read).writes]
        return None

    def _others(self, edges: Edges[Node], out: Node) -> tuple[Node, ...]:
        """Return the latest tensors with a row for each token that reach the result, besides the region's `edges`.

        Raises `Decline` if there are none.
        """
        options = {node for node in self.unrouted if self._width(node)}
        options |= {
            node for node in self.before if tensor(node).numel() == self.tokens and not self.flow.feeds(self.ids, node)
        }
        options &= self.flow.from_floats
        keys = self.flow.alias_keys
        ends = {keys[edge] for edge in edges}
        found, pending, seen = dict[int, Node](), [out], set[Node]()
        while pending:
            if (node := pending.pop()) in seen or keys[node] in ends:
                continue
            seen.add(node)
            if node in options and not _is_copy_of(node, edges.x):
                found.setdefault(storage_of(tensor(node)), node)
            else:
                pending += [read for read in facts(node).reads if read in self.flow.floats or facts(read).value is None]
        if not found:
            raise Decline("the experts read no further tensor for each token")
        return tuple(sorted(found.values(), key=lambda node: facts(node).index))


def _writes_a_part(trace: Trace, node: Node) -> bool:
    whole = tensor(holder(trace, node)).numel()
    return all(each.tensor.numel() < whole for op in facts(node).ops for each in op.written)


def _is_copy_of(node: Node, x: Node) -> bool:
    is_copy = [getattr(op.target, "overloadpacket", None) for op in facts(node).ops] == [aten.clone]
    return is_copy and is_alias(node.all_input_nodes[0], x)


def _is_view_of_any(node: Node, others: list[Node]) -> bool:
    return not facts(node).ops and any(source in others and is_alias(source, node) for source in node.all_input_nodes)


def _has_rows(weights: torch.Tensor, rows: int, width: int, is_by_expert: bool) -> bool:
    """Tell whether a tensor has `rows` rows of `width` routing weights, give or take axes of size one."""
    is_shaped = [size for size in weights.shape if size > 1] == [size for size in (rows, width) if size > 1]
    return is_shaped and (not is_by_expert or weights.shape[-1] == width)


def _sorts_integers(node: Node) -> bool:
    sorts = (op for op in facts(node).ops if getattr(op.target, "overloadpacket", None) in (aten.sort, aten.argsort))
    return any(not op.inputs[0].tensor.is_floating_point() for op in sorts)


def _moves_rows(node: Node) -> bool:
    """Tell whether a node gathers or scatters values by a tensor of positions, or by a mask."""
    names = (getattr(op.target, "__name__", "") for op in facts(node).ops)
    return any(name.startswith(("index", "gather", "scatter")) for name in names)


def _feeds_only_routing(x: Node, first_layer: list[Node], ids: Node) -> bool:
    """Tell whether `x` reaches the experts' first matmuls only by way of the routing.

    Router logits do, and they look like tokens if there are as many experts as features.
    """
    width, pending, seen = tensor(x).shape[-1], list(first_layer), set()
    while pending:
        node = pending.pop()
        if node is x:
            return False
        if node not in seen:
            seen.add(node)
            is_wide = [read for read in facts(node).reads if (value := tensor_of(read)) is None or width in value.shape]
            pending += [read for read in is_wide if not is_alias(read, ids) and not is_choice(read)]
    return True
