"""This module builds the FX nodes that lead from a region's inputs to the weighted sum of each token's experts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir import selection
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.replace.chains import chain_function
from moe_compiler.lowering.replace.contexts import without_gradients
from moe_compiler.lowering.replace.fusion import Drops, Fusion, Limit, Skipping


def capacity_node(region: Region, fusion: Fusion) -> Node | None:
    """Return the traced node that computes the experts' capacity, or None if that is constant or there is no limit.

    Raises `Decline` if this region's trace lacks the node.
    """
    limit = fusion.drops.limit
    if limit is None or isinstance(limit.source, int):
        return None
    if node := next((node for node in region.nodes if facts(node).place == limit.source), None):
        return node
    raise Decline("it does not always compute its capacity in the same way")


class ExpertNodes:
    """This class adds the fused experts op to a plan's graph, with the nodes that prepare its ids and weights."""

    def __init__(self, graph: Graph, region: Region, fusion: Fusion, copies: Mapping[Node, Node]) -> None:
        """Prepare to add the fused experts op to the FX `graph`.

        `copies` maps the traced loop's inputs, and the node that computes its capacity, to nodes of `graph`.
        """
        self.graph, self.region, self.fusion, self.copies = graph, region, fusion, copies

    def build(self, tensors: Node) -> Node:
        """Add FX nodes that route, run and sum the experts, and return the one with the `[tokens, features]` result.

        `tensors` is the node of the experts' weights.
        """
        region, fusion, spec = self.region, self.fusion, self.fusion.spec
        rows = self._rows(region.x, spec.hidden)
        chosen, weights = self._pairs(rows)
        ids = self._after_drops(chosen, weights, fusion.drops)
        own, x, other = self._renumbered(ids), rows, None
        if isinstance(spec, Chain):
            assert fusion.ops.rows
            other = self._rows(region.edges.base, tensor(region.edges.base).shape[-1]) if region.edges.base else None
            steps = chain_function(spec, fusion.ops.rows)
            total = self._in_mode(steps, x, own, weights, other, tensors)
        else:
            x = rows if tensor(region.x).dtype == spec.dtype else self._method("to", rows, spec.dtype)
            text: Node | str = spec.text
            if fusion.recomputes and fusion.ops.recomputing_spec:
                text = self._in_mode(fusion.ops.recomputing_spec, text)
            elif fusion.counts_ids and fusion.ops.recomputing_if_sparse:
                module = next(iter(self.graph.nodes))
                text = self._in_mode(fusion.ops.recomputing_if_sparse, module, own, spec.experts, text)
            total = self._in_mode(fusion.ops.experts, x, own, weights, tensors, text)
        if rule := fusion.skipping:
            busy = (
                own if rule.drops == fusion.drops else self._renumbered(self._after_drops(chosen, weights, rule.drops))
            )
            total = self._skipping_idle(rule, total, busy, tensors, (x, weights, other))
        passed = []
        if fusion.identities:
            passed.append(self._method("ge", self._call(selection.renumbered, ids, fusion.identities), 0))
        if fusion.drops.passes_token:
            dropped = self._call(torch.where, self._method("ne", ids, chosen), chosen, -1)
            passed.append(self._method("ge", self._call(selection.renumbered, dropped, ((0, fusion.choices),)), 0))
        for is_passed in passed:
            total = self._in_mode(selection.passed_through, total, rows, weights, is_passed)
        return total

    def _renumbered(self, ids: Node) -> Node:
        """Return an FX node for the ids, renumbered to count only experts with weights, not identity or empty ones."""
        computing = self.fusion.computing
        return (
            ids if computing == ((0, self.fusion.spec.experts),) else self._call(selection.renumbered, ids, computing)
        )

    def _skipping_idle(
        self, rule: Skipping, total: Node, ids: Node, tensors: Node, inputs: tuple[Node, Node, Node | None]
    ) -> Node:
        """Add the node that leaves idle experts without gradients.

        `inputs` are the tokens, the routing weights, and any second input of a generic expert graph.
        """
        assert self.fusion.ops.skip_idle
        module = next(iter(self.graph.nodes))
        flags = (rule.tokens, rule.weights, rule.other)
        unused = [node for node, is_unused in zip(inputs, flags, strict=True) if node and is_unused]
        selected = (self.fusion.spec.experts, tensors, rule.starts, rule.adapted, rule.shared)
        return self._call(self.fusion.ops.skip_idle, module, total, ids, *selected, [*filter(None, inputs)], unused)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self.graph.call_function(function, args, kwargs)

    def _method(self, name: str, *args: Any) -> Node:
        return self.graph.call_method(name, args)

    def _in_mode(self, function: Callable[..., Any], *args: Any) -> Node:
        """Add a call of `function`, with gradients off if the user's loop had switched them off."""
        return self._call(without_gradients(function) if facts(self.region.out).no_grad else function, *args)

    def _rows(self, source: Node, width: int) -> Node:
        is_flat = tensor(source).dim() == tensor(self.region.x).dim() == 2 and tensor(source).shape[-1] == width > 1
        return self.copies[source] if is_flat else self._method("reshape", self.copies[source], -1, width)

    def _by_token(self, sources: tuple[Node, ...], width: int) -> Node:
        if len(sources) > 1:
            return self._call(torch.cat, [self._rows(source, 1) for source in sources], 1)
        if self.region.layout.form is Form.SEQUENCES:
            return self._call(selection.for_each_token, self._rows(sources[0], width), self.copies[self.region.x])
        return self._rows(sources[0], width)

    def _pairs(self, rows: Node) -> tuple[Node, Node]:
        """Return the nodes of the expert ids and the routing weights, both converted to `[tokens, slots]`."""
        region, fusion, layout, slots = self.region, self.fusion, self.region.layout, self.fusion.spec.top_k
        if layout.form is Form.LISTS:
            ids = self._call(selection.tabulated, self.copies[region.ids], None, rows, layout.axes)
        elif layout.form is Form.CAPACITY_BUFFERS:
            ids = self._call(selection.capacity_buffer_ids, self.copies[region.x], *layout.axes)
        elif layout.form is Form.LAST:
            ids = self._call(selection.last_flagged, self._rows(region.ids, tensor(region.ids).shape[-1]))
        else:
            ids = table = self._by_token(region.edges.ids, slots)
            if not layout.form.has_ids:
                ids = self._call(selection.every_expert, table)
            if layout.form is Form.TABLE:
                ids = self._call(torch.where, self._method("bool", table), ids, fusion.choices)
        if fusion.ids_wrap:
            ids = self._call(selection.wrapped, ids, fusion.choices)
        if region.weights is None:
            return ids, self._call(torch.ones_like, ids, dtype=torch.float32)
        if layout.form is Form.LISTS and not region.dense:
            lists = self.copies[region.ids]
            return ids, self._call(selection.tabulated, lists, self.copies[region.weights], rows, layout.axes)
        width = {"slot": slots, "expert": tensor(region.weights).shape[-1], "token": 1}[layout.weights]
        return ids, self._in_slots(self._by_token(region.edges.weights, width), width, ids, region.dense)

    def _in_slots(self, table: Node, width: int, ids: Node, is_by_expert: bool) -> Node:
        if is_by_expert and not self.region.layout.form.has_slot_for_each_expert:
            return self._call(selection.at_ids, table, ids, self.fusion.ids_in_range)
        return table if width == self.fusion.spec.top_k else self._method("expand_as", table, ids)

    def _after_drops(self, ids: Node, weights: Node, drops: Drops) -> Node:
        """Add FX nodes that apply a block's mask, weight threshold and capacity, and return the node of the new ids.

        Each dropped (token, expert) pair gets the id of no expert, as does a repeat that the loop counts only once.
        """
        region, fusion = self.region, self.fusion

        def keeping(is_kept: Node) -> Node:
            return self._call(torch.where, is_kept, ids, fusion.choices)

        if drops.mask_test and region.flags:
            width = tensor(region.flags).numel() // region.tokens
            mask = self._in_slots(self._rows(region.flags, width), width, ids, width not in (1, fusion.spec.top_k))
            ids = keeping(self._call(selection.passes, mask, *drops.mask_test.arguments))
        passes = drops.weight_test and self._call(selection.passes, weights, *drops.weight_test.arguments)
        if passes and not drops.is_late:
            ids = keeping(passes)
        if fusion.kept_repeat:
            ids = self._call(selection.without_repeats, ids, fusion.choices, fusion.kept_repeat)
        if drops.limit:
            ids = keeping(self._fitting(drops.limit, ids, weights))
        return keeping(passes) if passes and drops.is_late else ids

    def _fitting(self, limit: Limit, ids: Node, weights: Node) -> Node:
        """Return the node that flags each (token, expert) pair that fits within its expert's capacity."""
        fusion, queue, source = self.fusion, limit.queue, capacity_node(self.region, self.fusion)
        capacity: Any = self.copies[source] if source else limit.source
        capacity = self._call(operator.add, capacity, limit.offset) if limit.offset else capacity
        capacity = self._call(max, capacity, limit.least) if limit.least else capacity
        sequences: Any = 1
        if queue.scope == "sequence":
            sequences = self._method("size", self.copies[getattr(self.region, fusion.sequences_from)], 0)
        assert fusion.ops.within_capacity
        priorities = weights if queue.by_weight else None
        order = (queue.scope, queue.by_slot, sequences)
        return self._call(fusion.ops.within_capacity, ids, priorities, fusion.choices, capacity, *order)
