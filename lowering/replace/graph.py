"""This module rebuilds a trace with one fused node in place of the traced expert loop (region).

Modules that hold no part of the region stay calls.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.fake import leaves, map_leaves, storage_of
from moe_compiler.lowering.capture.logs import END
from moe_compiler.lowering.capture.skipped import Skipped
from moe_compiler.lowering.capture.trace import Call, Facts, Opaque, facts, tensor_of
from moe_compiler.lowering.decline import Decline, Impure
from moe_compiler.lowering.detect.kept_calls import relied_on
from moe_compiler.lowering.detect.region import Region, is_alias, tensor
from moe_compiler.lowering.example import CONSTANTS, Example
from moe_compiler.lowering.ir.arrangement import from_tokens
from moe_compiler.lowering.ir.selection import Form, at_batch_ids, running_count
from moe_compiler.lowering.lift.router import Router, find_router
from moe_compiler.lowering.paths import Item, Path, dotted, is_in_argument, is_in_block
from moe_compiler.lowering.replace import effects, strides
from moe_compiler.lowering.replace.contexts import (
    applying,
    expect,
    looking_up,
    report,
    under_autocast,
    without_gradients,
)
from moe_compiler.lowering.replace.experts import ExpertNodes, capacity_node
from moe_compiler.lowering.replace.fusion import Fusion


def replace(region: Region, fusion: Fusion, example: Example, route: Callable[..., Any] | None = None) -> Graph:
    """Return the FX graph of `forward(module, tensors, *tensor arguments)`, with the region's expert loop fused.

    If `route` is given, the router's ops become one call of it. Raises `Decline` if the code around the loop cannot be
    kept in a graph.
    """
    return _Builder(region, fusion, example, route).build()


class _Builder:
    """This class copies the nodes of a trace that are still needed into a new graph, around the fused node."""

    def __init__(self, region: Region, fusion: Fusion, example: Example, route: Callable[..., Any] | None) -> None:
        self.region, self.trace, self.fusion, self.example = region, region.trace, fusion, example
        self.graph = Graph()
        self.module, self.tensors = self.graph.placeholder("module"), self.graph.placeholder("tensors")
        self.copies = {node: self.graph.placeholder(str(node.target)) for node in self.trace.inputs}
        self.attributes: dict[Path, Node] = {(): self.module}
        self.inputs = [node for node in self.trace.inputs if tensor_of(node) is not None]
        self.inside = set(region.nodes)
        self.route, self.router = route, route and find_router(region)
        self.used: set[Node] = set()  # the router's nodes whose values other code needs
        self.in_place = region.edges.base is not None and is_alias(region.result, region.edges.base)
        if self.in_place and not fusion.adds_base:
            raise Decline("it overwrites a tensor that it is given", facts(region.out).source)
        self.relied_on = relied_on(region)
        place = None if self.in_place else fusion.strides.source
        self.strides_source = next((node for node in self.trace.graph.nodes if facts(node).place == place), None)
        self.restrided: Node | None = None

    def build(self) -> Graph:
        effects.check_weights_are_constant(self.region)
        live = self._live()
        for node in live:  # up front, in case the forward assigns to one of them
            path = call.path if (call := self._folded(node)) else facts(node).path
            if path and not is_in_block(path) and (node.target is not targets.assignment or is_in_argument(path)):
                raise Impure(
                    f"it uses `{dotted(path)}`, which is neither an argument nor kept in the module", facts(node).source
                )
            if node.target is targets.stored_tensor:
                self.copies[node] = self._attribute(facts(node).path or ())
        for node in live:
            call = self._folded(node)
            if node is self.region.out:
                self._fuse()
            elif self.router and node is self.router.nodes[0]:
                self._fuse_router(self.router, [node for node in self.router.nodes if node in self.used])
            elif call:
                self._call(call)
            elif node not in self.copies:
                self._copy(node)
            next(iter(reversed(self.graph.nodes))).meta.setdefault("source", facts(node).source)
        return self.graph

    def _folded(self, node: Node) -> Call | None:
        """Return the outermost module or autograd call around a node that the fused graph does not inline, or None."""
        if node.target in (targets.stored_tensor, targets.outside_tensor):
            return None
        return next((call for call in reversed(list(facts(node).call.chain)) if call not in self.region.inlined), None)

    def _is_replaced(self, source: Node, user: Node) -> bool:
        """Tell whether `user` must read the fused result in place of `source`.

        That is so if `source` is the loop's accumulator or a view of it, `user` comes after the loop, and the fused sum
        is not added in place.
        """
        value, out = tensor_of(source), facts(self.region.out).index
        is_result = value is not None and storage_of(value) == storage_of(tensor(self.region.result))
        return is_result and not self.in_place and facts(source).index <= out < facts(user).index

    def _feature_count(self, node: Node) -> int | None:
        """Return the number that a `size` node gave, if it reads the feature axis of a tensor in the loop, or None.

        That size cannot change, and the tensor will not exist in the fused graph.
        """
        if node.op == "call_method" and node.target == "size" and (source := node.all_input_nodes[0]) in self.inside:
            spec, value = self.fusion.spec, facts(node).value
            is_last = node.args[1] in (-1, tensor(source).dim() - 1)
            is_last &= not self.region.is_rearranged
            return value if is_last and value in (spec.hidden, spec.out_features) else None
        return None

    def _live(self) -> list[Node]:
        """Return the traced nodes that the fused forward needs for its results and side effects, in their order.

        Raises `Decline` if they use a single expert's result, or the experts' sum before it is complete.
        """
        region, nodes = self.region, list(self.trace.graph.nodes)
        outer, total = effects.lasting_storages(region), storage_of(tensor(region.result))
        if not self.in_place:
            outer.discard(total)
        pending = [
            node
            for node in nodes
            if node.op == "output"
            or node.target is targets.assignment
            or (node.target is targets.module_call and self._folded(node))
            or outer.intersection(facts(node).writes)
            or (effects.may_divide_by_zero(node) and node not in self.inside)
            or any((op.is_random and node not in self.inside) or op.has_effect for op in facts(node).ops)
        ]
        live: set[Node] = set()
        while pending:
            node = pending.pop()
            if (call := self._folded(node)) and call.marker:
                node = call.marker
            if self.router and node in self.router.nodes:
                self.used.add(node)
                live.add(self.router.nodes[0])
                pending += [source for source in self.router.inputs for source in self._with_writers(source)]
                continue
            is_summing = self.in_place and node in self.inside and total in facts(node).writes
            if node in live or (is_summing and node is not region.out):
                continue
            live.add(node)
            if node is region.out:
                edges = list(region.edges)
                storages = {storage_of(tensor(edge)) for edge in edges}
                pending += filter(None, [capacity_node(region, self.fusion), self.strides_source])
                earlier = nodes[: facts(node).index - 1]
                pending += edges + [
                    n for n in earlier if n not in self.inside and storages.intersection(facts(n).writes)
                ]
            elif self._feature_count(node) is None:
                sources = [*node.all_input_nodes, *facts(node).reads]
                pending += [region.out if self._is_replaced(source, node) else source for source in sources]
        ordered = [node for node in nodes if node in live]
        effects.check_sum_is_private(region, ordered, self.in_place)
        paths = set(self.fusion.tensors)
        for node in live & self.inside - {region.out}:
            if facts(node).ops and any(facts(source).path in paths for source in self._stored_behind(node)):
                outside = (
                    n
                    for n in nodes
                    if n in live and n not in self.inside and self.inside.intersection(facts(n).reads) - {region.out}
                )
                raise Decline(
                    "an expert's own result is used outside the weighted sum", facts(next(outside, node)).source
                )
        return ordered

    def _with_writers(self, source: Node) -> list[Node]:
        assert self.router
        earlier = list(self.trace.graph.nodes)[: facts(self.router.nodes[0]).index]
        return [source, *(node for node in earlier if storage_of(tensor(source)) in facts(node).writes)]

    def _stored_behind(self, node: Node) -> list[Node]:
        tensors = [operand.tensor for op in facts(node).ops for operand in op.inputs]
        return [creator for value in tensors if (creator := self.trace.creators.get(storage_of(value)))]

    def _attribute(self, path: Path) -> Node:
        if path not in self.attributes:
            function, key = (operator.getitem, path[-1].key) if isinstance(path[-1], Item) else (getattr, path[-1])
            self.attributes[path] = self.graph.call_function(function, (self._attribute(path[:-1]), key))  # type: ignore[arg-type]
        return self.attributes[path]

    def _arguments(self, node: Node) -> tuple[Any, Any]:
        def copy_of(source: Node) -> Node:
            return self._result_like(source) if self._is_replaced(source, node) else self.copies[source]

        for value in _constants((node.args, node.kwargs)):
            if not isinstance(value, (*CONSTANTS, type(...), torch.memory_format, torch.layout)) or isinstance(
                value, Skipped
            ):
                kind = value.class_name if isinstance(value, Opaque) else type(value).__name__
                raise Impure(f"it passes on a {kind}, which a graph cannot hold", facts(node).source)
        arguments = map_leaves((tuple(node.args), dict(node.kwargs)), Node, copy_of)
        return map_leaves(arguments, torch.device, self._device)

    def _device(self, device: torch.device) -> Any:
        """Return an FX node that reads an input's device in place of the traced one, so that a graph serves any GPU.

        Any other device, or one in another tracer's graph, is returned unchanged.
        """
        if device != self.example.device or self.example.is_graph:
            return device
        first = next((each for each in self.inputs if tensor(each).is_floating_point()), self.inputs[0])
        return self.graph.call_function(getattr, (self.copies[first], "device"))

    def _copy(self, node: Node) -> None:
        about = facts(node)
        if node.target is targets.outside_tensor:
            raise Decline("it uses a tensor that is neither an argument nor kept in the module", about.source)
        if node.target in (targets.escape, targets.array_item):
            raise Impure("it uses counts outside the sum that have passed through NumPy", about.source)
        if (count := self._feature_count(node)) is not None:
            self.copies[node] = count  # type: ignore[assignment]
            return
        args, kwargs = self._arguments(node)
        if node.target is targets.assignment:
            assert about.path
            self._assign(about.path, *args)
        elif node.op == "output":
            self.graph.output(*args)
        elif (axis := _outer_axis_of_count(node)) is not None:
            self.copies[node] = self.graph.call_function(running_count, (args[0], axis, tensor(node).dtype))
        elif self._indexes_by_batch_ids(node):
            ids = args[1][-1] if isinstance(args[1], tuple) else args[1]
            self.copies[node] = self._add("call_function", at_batch_ids, (args[0], ids), {}, about)
        else:
            self.copies[node] = self._add(node.op, node.target, args, kwargs, about)

    def _indexes_by_batch_ids(self, node: Node) -> bool:
        """Tell whether a node is `scores[..., ids]`, in any spelling, where `ids` are the whole batch's experts."""
        if self.region.layout.form is not Form.BATCH or node.target is not operator.getitem:
            return False
        scores, index = node.args
        *others, ids = index if isinstance(index, tuple) and index else (index,)
        if not (isinstance(scores, Node) and isinstance(ids, Node) and is_alias(ids, self.region.ids)):
            return False
        if tensor_of(scores) is None or tensor(ids).dim() != 1 or tensor(ids).dtype not in (torch.int32, torch.int64):
            return False
        return others in ([...], [slice(None)] * (tensor(scores).dim() - 1))

    def _assign(self, path: Path, value: Any) -> None:
        holder, step = path[:-1], path[-1]
        owner = self._attribute(holder) if is_in_block(holder) else self.graph.call_function(looking_up(holder))
        if isinstance(step, Item):
            self.graph.call_function(report, (owner, *(("append", None) if step == END else ("item", step.key)), value))  # type: ignore[arg-type]
        elif is_in_block(holder):
            self.graph.call_function(setattr, (owner, step, value))  # type: ignore[arg-type]
        else:
            self.graph.call_function(report, (owner, "attribute", step, value))  # type: ignore[arg-type]

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, about: Facts) -> Node:
        if about.autocast != self.example.autocast:
            kind, target = "call_function", under_autocast(target, self.example.device.type, about.autocast)
        if about.no_grad and not isinstance(about.value, (int, float)):
            kind, target = "call_function", without_gradients(target)
        return self.graph.create_node(kind, target, tuple(args), kwargs)

    def _call(self, call: Call) -> None:
        assert call.marker
        args, kwargs = self._arguments(call.marker)
        if call.function:
            node = self._add("call_function", applying(call.function), args, kwargs, facts(call.marker))
        else:
            node = self._add("call_method", "__call__", (self._attribute(call.path), *args), kwargs, facts(call.marker))
        if call.result is None and not self.example.is_graph:
            self.graph.call_function(expect, (node, None, 0, dotted(call.path)))
        self._unpack(call, call.result, node)

    def _unpack(self, call: Call, result: Any, node: Node) -> None:
        if isinstance(result, Node):
            if not self.example.is_graph and call in self.relied_on:
                self.graph.call_function(expect, (node, tensor(result).dtype, tensor(result).dim(), dotted(call.path)))
            if call in facts(result).call.chain:
                self.copies.setdefault(result, node)
        elif isinstance(result, (tuple, list, dict)):
            for key, item in result.items() if isinstance(result, dict) else enumerate(result):
                if leaves(item, Node):
                    self._unpack(call, item, self.graph.call_function(operator.getitem, (node, key)))

    def _fuse_router(self, router: Router, used: list[Node]) -> None:
        assert self.route
        places = {node: (storage_of(value), value.shape) for node in used if (value := tensor_of(node)) is not None}
        outputs = {place: node for node, place in places.items()}
        if len(dict(outputs.keys())) < len(outputs):
            raise Decline("a router's value is used in two shapes")
        arguments = ([self.copies[node] for node in router.inputs], router.program(list(outputs.values())).key)
        results = self.graph.call_function(self.route, arguments)
        items = {
            place: self.graph.call_function(operator.getitem, (results, index)) for index, place in enumerate(outputs)
        }
        self.copies |= {node: items[place] for node, place in places.items()}

    def _fuse(self) -> None:
        region, graph, spec = self.region, self.graph, self.fusion.spec
        self.experts = ExpertNodes(graph, region, self.fusion, self.copies)
        self.fused = self.experts.build(self.tensors)
        if region.edges.base and self.fusion.adds_base:
            is_arranged_x = region.has_tokens_as_base and region.is_rearranged
            base = self.experts.arranged(edge := region.x if is_arranged_x else region.edges.base)
            summand = graph.call_method("view_as", (self.fused, base))
            if self.in_place and (way := region.arrangement_of(edge)):  # arranging the base may have copied it
                base, summand = self.copies[edge], graph.call_function(from_tokens, (summand, *way.arguments))
            terms = (base, summand) if self.in_place else (summand, base)
            about = dataclasses.replace(facts(region.out), autocast=self.example.autocast, no_grad=region.no_grad)
            total = self._add("call_method", "add_" if self.in_place else "add", terms, {}, about)
            if self.in_place:
                self.copies[region.out] = total
            else:
                self.fused = graph.call_method(
                    "reshape", (graph.call_method("to", (total, spec.out_dtype)), -1, spec.out_features)
                )

    def _result_like(self, alias: Node) -> Node:
        """Return an FX node for the fused sum, with the shape and strides of `alias`, a view of the loop's result."""
        order, result = self.fusion.strides.order, tensor(self.region.result)
        if self.region.layout.result:
            order = order or tuple(range(result.dim()))
            if (tensor(alias).shape, tensor(alias).stride()) != (result.shape, result.stride()):
                raise Decline("it keeps another view of its result", facts(alias).source)
        if not (self.strides_source or order) or tensor(alias).shape != result.shape:
            return self._viewed_like(alias)
        if tensor(alias).stride() != result.stride() and not result.is_contiguous():
            raise Decline("it keeps a view of a part of its result", facts(alias).source)
        if self.restrided is None:
            view = self._arranged() if self.region.layout.result else self._viewed_like(self.region.result)
            if self.strides_source:
                self.restrided = self.graph.call_function(
                    strides.with_strides_like, (view, self.copies[self.strides_source])
                )
            else:
                self.restrided = self.graph.call_function(strides.with_axis_order, (view, order))
        return self.restrided

    def _arranged(self) -> Node:
        """Return an FX node for the fused sum in the shape of the loop's result, where a tensor is rearranged."""
        region, graph = self.region, self.graph
        if (shape := region.result_rows.shape[:-1]) != region.values(region.x).shape[:-1]:
            raise Decline("the shape of its result does not follow its input's", facts(region.out).source)
        tokens = self.experts.arranged(region.x)
        sizes = [graph.call_method("size", (tokens, axis)) for axis in range(len(shape))]
        rows = graph.call_method("view", (self.fused, *sizes, self.fusion.spec.out_features))
        return graph.call_function(from_tokens, (rows, *region.layout.result.arguments))

    def _viewed_like(self, alias: Node) -> Node:
        value, result, width = tensor(alias), tensor(self.region.result), self.fusion.spec.out_features
        is_whole = alias is self.region.result or (
            value.is_contiguous() and result.is_contiguous() and value.numel() == result.numel()
        )
        if not is_whole:
            raise Decline("it keeps a view of a part of its result", facts(alias).source)
        if value.dim() == 2 and value.shape[-1] == width:
            return self.fused
        if self.region.layout.tokens and value.dim() == 3 and value.shape[-1] == width:  # [sequences, tokens, features]
            if len(value) != len(self.region.values(self.region.x)):
                raise Decline("the shape of its result does not follow its input's", facts(alias).source)
            sequences = self.graph.call_method("size", (self.experts.arranged(self.region.x), 0))
            return self.graph.call_method("view", (self.fused, sequences, -1, width))
        if self.region.layout.tokens and value.shape[:-1] == self.region.values(self.region.x).shape[:-1]:
            return self._arranged()
        models = [self.region.x, *self.inputs]
        matches = (index for index, model in enumerate(models) if tensor(model).shape[:-1] == value.shape[:-1])
        match = self.fusion.token_axes.setdefault(facts(alias).place.site, next(matches, None))
        if match is None:
            return self.graph.call_method("view", (self.fused, -1, *value.shape[1:]))
        if tensor(models[match]).shape[:-1] != value.shape[:-1]:
            raise Decline("the shape of its result does not follow its input's", facts(alias).source)
        sizes = [self.graph.call_method("size", (self.copies[models[match]], axis)) for axis in range(value.dim() - 1)]
        return self.graph.call_method("view", (self.fused, *sizes, value.shape[-1]))


def _outer_axis_of_count(node: Node) -> int | None:
    """Return the axis of a node that is a `cumsum` of integers along another axis than the last, or else None."""
    ops = facts(node).ops
    if node.target not in ("cumsum", torch.cumsum) or not node.args or "out" in node.kwargs or len(ops) != 1:
        return None
    rank, is_integer = (
        tensor(node).dim(),
        not (tensor(node).is_floating_point() or ops[0].inputs[0].tensor.is_floating_point()),
    )
    return ops[0].args[1] % rank if is_integer and rank > 1 and ops[0].args[1] % rank < rank - 1 else None


def _constants(value: Any) -> Sequence[Any]:
    if isinstance(value, (tuple, list, dict, slice)):
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        return [leaf for item in (items.values() if isinstance(items, dict) else items) for leaf in _constants(item)]
    return [] if isinstance(value, Node) else [value]
