"""This module builds the FX nodes that lead from a region's inputs to the weighted sum of each token's experts."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from moe_compiler.lowering.capture.trace import facts
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir import arrangement, grouping, selection
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.replace.chains import chain_function
from moe_compiler.lowering.replace.contexts import without_gradients
from moe_compiler.lowering.replace.fusion import Drops, Fusion, Group, Limit, Skipping


def capacity_node(region: Region, fusion: Fusion) -> Node | None:
    """Return the traced node that computes the experts' capacity, or None if that is constant or there is no limit.

    Raises `Decline` if this region's trace lacks the node.
    """
    limit = fusion.drops.limit
    if limit is None or isinstance(limit.source, int):
        return None
    earlier = (node for node in region.nodes if facts(node).index < facts(region.out).index)
    if node := next((node for node in earlier if facts(node).place == limit.source), None):
        return node
    raise Decline("it does not always compute its capacity in the same way")


def _unused(rule: Skipping, inputs: list[Node]) -> list[Node]:
    """Return those of the tokens, the routing weights and further inputs that get no gradient if all experts idle."""
    flags = (rule.tokens, rule.weights, *rule.others)
    return [node for node, is_unused in zip(inputs, flags, strict=False) if is_unused]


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
        groups = fusion.groups
        results = [
            self._run(group, rule, rows, (chosen, ids), weights, self._part(tensors, group, len(groups)))
            for group, rule in itertools.zip_longest(groups, fusion.skipping)
        ]
        total = results[0] if len(results) == 1 else self._in_mode(selection.added_up, results)
        passed = []
        if fusion.identities:
            passed.append(self._method("ge", self._call(selection.renumbered, ids, fusion.identities), 0))
        if fusion.drops.passes_token:
            dropped = self._call(torch.where, self._method("ne", ids, chosen), chosen, -1)
            passed.append(self._method("ge", self._call(selection.renumbered, dropped, ((0, fusion.choices),)), 0))
        for is_passed in passed:
            total = self._in_mode(selection.passed_through, total, rows, weights, is_passed)
        return total

    def _part(self, tensors: Node, group: Group, groups: int) -> Node:
        return tensors if groups == 1 else self._call(operator.getitem, tensors, group.part)

    def _run(
        self, group: Group, rule: Skipping | None, rows: Node, ids: tuple[Node, Node], weights: Node, tensors: Node
    ) -> Node:
        """Add the nodes that run one group of experts, and return the one with each token's sum over that group.

        `ids` are those from before and after pairs were dropped.
        """
        region, fusion, spec, (chosen, kept) = self.region, self.fusion, group.spec, ids
        own, x, others = self._renumbered(kept, group), rows, []
        if isinstance(spec, Chain):
            assert fusion.ops.rows
            others = self._other_rows(rows)
            steps = chain_function(spec, fusion.ops.rows)
            total = self._in_mode(steps, x, own, weights, others, tensors, *self._length(spec, rows))
        else:
            x = rows if tensor(region.x).dtype == spec.dtype else self._method("to", rows, spec.dtype)
            text: Node | str = spec.text
            if fusion.recomputes and fusion.ops.recomputing_spec:
                text = self._in_mode(fusion.ops.recomputing_spec, text)
            elif fusion.counts_ids and fusion.ops.recomputing_if_sparse:
                module = next(iter(self.graph.nodes))
                text = self._in_mode(fusion.ops.recomputing_if_sparse, module, own, spec.experts, text)
            if rule and self._has_one_choice:
                return self._run_one_choice(rule, x, own, weights, tensors, text)
            total = self._in_mode(fusion.ops.experts, x, own, weights, tensors, text)
        if rule is None:
            return total
        if rule.drops != fusion.drops:
            own = self._renumbered(self._after_drops(chosen, weights, rule.drops), group)
        return self._skipping_idle(rule, spec.experts, total, own, tensors, [x, weights, *others])

    @property
    def _has_one_choice(self) -> bool:
        """Whether all tokens run through the same few of a list of experts, and no other's tensors get a gradient."""
        region, fusion, spec = self.region, self.fusion, self.fusion.spec
        if not (region.layout.form is Form.BATCH and fusion.ops.one_choice and isinstance(spec, BlockSpec)):
            return False
        keeps_ids = fusion.drops == Drops() and not fusion.kept_repeat and fusion.choices == spec.experts
        rule = fusion.skipping[0] if fusion.skipping else None
        skips_all = rule and rule.drops == Drops() and len(rule.starts) == len(spec.operands) and not rule.kept_busy
        return bool(keeps_ids and skips_all and spec.top_k < spec.experts and not region.no_grad)

    @property
    def _wraps_ids_late(self) -> bool:
        """Whether negative ids are left for the op `one_choice` to wrap, which it may do without a launch."""
        region, fusion = self.region, self.fusion
        if region.dense and region.weights and region.values(region.weights).shape[-1] != fusion.choices:
            return False  # the last expert's routing weight is not the last of all
        return fusion.ids_wrap and self._has_one_choice

    def _run_one_choice(
        self, rule: Skipping, x: Node, ids: Node, weights: Node, tensors: Node, text: Node | str
    ) -> Node:
        assert self.fusion.ops.one_choice
        return self._call(
            self.fusion.ops.one_choice,
            *(next(iter(self.graph.nodes)), x, ids, weights, tensors, text),
            experts=self.fusion.choices,
            ids_wrap=self._wraps_ids_late,
            owns_weights=weights.target in (selection.at_ids, selection.at_wrapping_ids),
            starts=rule.starts,
            adapted=rule.adapted,
            unused=_unused(rule, [x, weights]),
        )

    def _length(self, chain: Chain, rows: Node) -> list[Node]:
        """Return a list with the node of the tokens in a sequence, if a step takes those together, or else none.

        Raises `Decline` if some of a sequence's pairs may be dropped.
        """
        region, drops = self.region, self.fusion.drops
        if not chain.mixes_sequences or region.layout.form is not Form.SEQUENCES:
            return []
        if drops.mask_test or drops.limit or (drops.weight_test and region.layout.has_own_weights):
            raise Decline("it drops some of the tokens that a group norm takes together")
        sizes = (self._method("size", each, 0) for each in (rows, self.copies[region.ids]))
        return [self._call(operator.floordiv, *sizes)]

    def _other_rows(self, rows: Node) -> list[Node]:
        """Return the nodes of the experts' further inputs for each token. `rows` are the tokens."""
        region = self.region
        same = region.edges.base if region.has_tokens_as_base else None
        return [
            rows if each is same else self._rows(each, region.values(each).shape[-1]) for each in region.extra_inputs
        ]

    def _renumbered(self, ids: Node, group: Group) -> Node:
        """Return an FX node for the ids, renumbered to count only a group's experts, and no identity or empty ones."""
        return ids if group.ids == ((0, group.spec.experts),) else self._call(selection.renumbered, ids, group.ids)

    def _skipping_idle(
        self,
        rule: Skipping,
        experts: int,
        total: Node,
        ids: Node,
        tensors: Node,
        inputs: list[Node],
    ) -> Node:
        """Add the nodes that leave idle experts without gradients.

        `inputs` are the tokens, the routing weights, and any further inputs of a generic expert graph.
        """
        skip_idle, module = self.fusion.ops.skip_idle, next(iter(self.graph.nodes))
        assert skip_idle
        own, unused = (rule.starts, rule.adapted), _unused(rule, inputs)
        if rule.kept_busy:  # the experts' own tensors then follow other ids than all the rest
            busy = self._call(selection.never_all_idle, ids, experts, rule.kept_busy)
            total, own = self._call(skip_idle, module, total, busy, experts, tensors, *own, (), inputs, []), ((), ())
        return self._call(skip_idle, module, total, ids, experts, tensors, *own, rule.shared, inputs, unused)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self.graph.call_function(function, args, kwargs)

    def _method(self, name: str, *args: Any) -> Node:
        return self.graph.call_method(name, args)

    def _in_mode(self, function: Callable[..., Any], *args: Any) -> Node:
        """Add a call of `function`, with gradients off if the user's loop had switched them off."""
        return self._call(without_gradients(function) if self.region.no_grad else function, *args)

    def arranged(self, edge: Node) -> Node:
        """Return the node of one of the region's inputs, with each token's values along the last axis."""
        way = self.region.arrangement_of(edge)
        return self._call(arrangement.as_tokens, self.copies[edge], *way.arguments) if way else self.copies[edge]

    def _rows(self, source: Node, width: int) -> Node:
        shape, given = self.region.values(source).shape, self.arranged(source)
        is_flat = len(shape) == self.region.values(self.region.x).dim() == 2 and shape[-1] == width > 1
        return given if is_flat else self._method("reshape", given, -1, width)

    def _by_token(self, sources: tuple[Node, ...], width: int, shared_by: Node | None) -> Node:
        """Return a node for ids or weights as `[tokens, width]`. If their rows serve many tokens, those are given."""
        if len(sources) > 1:
            return self._call(torch.cat, [self._rows(source, 1) for source in sources], 1)
        table = self._rows(sources[0], width)
        if shared_by and self.region.layout.form is Form.BATCH and not self.region.layout.has_weights_by_sequence:
            return self._method("expand", table, self._method("size", shared_by, 0), -1)
        return self._call(selection.for_each_token, table, shared_by) if shared_by else table

    def _pairs(self, rows: Node) -> tuple[Node, Node]:
        """Return the nodes of the expert ids and the routing weights, both converted to `[tokens, slots]`."""
        region, fusion, layout, slots = self.region, self.fusion, self.region.layout, self.fusion.spec.top_k
        if layout.form is Form.LISTS:
            ids = self._call(selection.tabulated, self.copies[region.ids], None, rows, layout.axes)
        elif layout.form is Form.CAPACITY_BUFFERS:
            ids = self._call(selection.capacity_buffer_ids, self.copies[region.x], *layout.axes)
        elif layout.form is Form.GROUPED:
            ids = self._call(grouping.ids_of_rows, self.copies[region.ids], int(layout.axes[0]), rows)
        elif layout.form is Form.LAST:
            ids = self._call(selection.last_flagged, self._rows(region.ids, tensor(region.ids).shape[-1]))
        else:
            ids = table = self._by_token(region.edges.ids, slots, rows if layout.form.is_shared else None)
            if not layout.form.has_ids:
                ids = self._call(selection.every_expert, table)
            if layout.form is Form.TABLE:
                ids = self._call(torch.where, self._method("bool", table), ids, fusion.choices)
        if fusion.ids_wrap and not self._wraps_ids_late:
            wrapped = selection.wrapped_for_batch if layout.form is Form.BATCH else selection.wrapped
            ids = self._call(wrapped, ids, fusion.choices)
        if region.weights is None:
            return ids, self._call(torch.ones_like, ids, dtype=torch.float32)
        if layout.form is Form.LISTS and not region.dense:
            lists = self.copies[region.ids]
            return ids, self._call(selection.tabulated, lists, self.copies[region.weights], rows, layout.axes)
        width = region.values(region.weights).shape[-1] if region.dense else slots if layout.weights == "slot" else 1
        table = self._by_token(region.edges.weights, width, rows if layout.shares_weights else None)
        return ids, self._in_slots(table, width, ids, region.dense)

    def _in_slots(self, table: Node, width: int, ids: Node, is_by_expert: bool) -> Node:
        if is_by_expert and self._wraps_ids_late:
            return self._call(selection.at_wrapping_ids, table, ids)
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
