"""This module fuses the MoE blocks in an FX graph that another tracer made.

The graph is run as a module through the usual stages, and one block is fused at a time.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from moe_compiler.lowering.capture import capture, isolated, selftest
from moe_compiler.lowering.capture.trace import Trace, tensor_of
from moe_compiler.lowering.decline import Decline, NoExperts, Unexamined, declining
from moe_compiler.lowering.detect.choices import is_choice
from moe_compiler.lowering.detect.propose import Proposals, Provenance, propose
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.guards import check_plain
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.paths import Item, Path, dotted, resolve
from moe_compiler.lowering.plan.block import Lowered, first_verified
from moe_compiler.lowering.plan.listing import listing
from moe_compiler.lowering.replace.fusion import Fusion, Ops
from moe_compiler.lowering.replace.graph import replace as replace_region
from moe_compiler.lowering.thread_state import interruptible
from moe_compiler.lowering.verify.saved_memory import are_sparse
from moe_compiler.lowering.verify.verifier import Verified

_LIFTED = "moe_compiler_inputs"  # holds, for the analysis, the parameters that a graph takes as arguments
_CHECKS = ("_assert", "_check", "sym_constrain_range")


@dataclass
class Outcome:
    """An outcome holds the rewritten graph module, the blocks that were fused, and why others were declined."""

    module: GraphModule
    fused: list[Lowered]
    declined: list[Decline]


@interruptible
def lower_graph(
    original: GraphModule, inputs: Sequence[Any], op: Callable[..., torch.Tensor], op_without_backward: Any
) -> Outcome:
    """Replace each expert loop in an FX graph module by a call of `op`. The original is not changed.

    `inputs` has a value for each placeholder. A block whose gradients `op` would not reproduce calls
    `op_without_backward` instead.
    """
    placeholders = [node for node in original.graph.nodes if node.op == "placeholder"]
    lifted = {
        node.name: value for node, value in zip(placeholders, inputs, strict=True) if isinstance(value, nn.Parameter)
    }
    values = [_concrete(value) for value in inputs if not isinstance(value, nn.Parameter)]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    device = max(tensors, key=torch.Tensor.dim).device if tensors else torch.device("cpu")
    example = Example.of(tuple(values), (), device, is_graph=True).map_tensors(torch.Tensor.contiguous)

    outcome, module = Outcome(original, [], []), _prepared(original, lifted)
    while verified := _next_block(module, example, op, outcome.declined):
        fusion, spec = verified.fusion, verified.fusion.spec
        if verified.untrainable:
            fusion = replace(fusion, ops=Ops(op_without_backward))
        elif isinstance(spec, BlockSpec) and _recomputes(fusion, tensors):  # a graph holds its spec as a constant
            fusion = replace(fusion, spec=replace(spec, recomputes=True))
        if fusion is not verified.fusion:
            verified.graph = replace_region(verified.regions[0], fusion, example)
        outcome.fused.append(Lowered(spec, verified.graph, listing(verified.regions[0]), verified.routing_dtypes))
        module = _as_module(module, example, verified)
    if outcome.fused:
        outcome.module = _finished(original, module, lifted)
    return outcome


def _recomputes(fusion: Fusion, inputs: Sequence[torch.Tensor]) -> bool:
    """Tell whether a graph's block must recompute its pre-activations. Ids among the example `inputs` are counted."""
    given = [each for each in inputs if type(each) is torch.Tensor and not (each.is_meta or each.is_floating_point())]
    ids = [each for each in given if each.shape[-1:] == (fusion.spec.top_k,)] if fusion.counts_ids else []
    return fusion.recomputes or any(are_sparse(each, fusion.choices) for each in ids)


def _concrete(value: Any) -> Any:
    return value.node.hint if isinstance(value, (torch.SymInt, torch.SymFloat)) else value


def _prepared(original: GraphModule, lifted: dict[str, nn.Parameter]) -> GraphModule:
    """Return a copy of a graph module that is ready for analysis.

    The copy has flat arguments, has the `lifted` parameters as attributes, and lacks the checks on sizes that a tracer
    puts inside the loops.
    """
    graph, copies = Graph(), dict[Node, Node]()
    for node in sorted(original.graph.nodes, key=lambda node: node.op != "placeholder" or node.name in lifted):
        if node.op == "placeholder":
            copies[node] = (
                graph.get_attr(f"{_LIFTED}.{node.name}") if node.name in lifted else graph.placeholder(node.name)
            )
        elif node.users or node.op != "call_function" or not node.target.__name__.startswith(_CHECKS):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and node.target.__module__ == "_operator" and node.target is not operator.setitem:
            is_number = not isinstance(
                node.meta.get("val", node.meta.get("example_value", torch.empty(0))), torch.Tensor
            )
            if is_number and not node.users:
                graph.erase_node(node)
    return GraphModule(_attributes(original, graph) | {f"{_LIFTED}.{name}": p for name, p in lifted.items()}, graph)


def _attributes(owner: nn.Module, graph: Graph) -> dict[str, Any]:
    names = {str(node.target) for node in graph.nodes if node.op in ("get_attr", "call_module")}
    return {name: resolve(owner, tuple(name.split("."))) for name in sorted(names) if not name.startswith(_LIFTED)}


def _next_block(
    module: GraphModule, example: Example, op: Callable[..., torch.Tensor], declined: list[Decline]
) -> Verified | None:
    """Return the first MoE block in an FX graph that is verified to equal the fused op, or None if none is left.

    `declined` is overwritten with the reasons for the blocks that were passed over.
    """
    declined.clear()
    with isolated(example), torch.no_grad():
        try:
            selftest.check()
            with declining(Unexamined):
                blocks = list(_blocks(module, capture(module, example), example))
        except Decline as decline:
            declined.append(decline)
            return None
        for proposals in blocks:
            try:
                with declining(Decline):
                    verified = first_verified(module, example, proposals, Ops(op), Provenance())
                    for path in verified.fusion.tensors:
                        check_plain(module, path)
                    return verified
            except Decline as decline:
                declined.append(decline)
    return None


def _blocks(module: GraphModule, trace: Trace, example: Example) -> Iterator[Proposals]:
    """Yield, for each MoE block in the trace of an FX graph, the subgraphs that may be its expert loop.

    A graph does not say how many tokens it has, so the rows of each top-k and of each integer input are tried.
    """
    sources = [node.all_input_nodes[0] for node in trace.graph.nodes if is_choice(node)]
    rows = [*map(tensor_of, sources), *(tensor for tensor in example.tensors if not tensor.is_floating_point())]
    for tokens in dict.fromkeys(
        tensor.shape[:-1].numel() for tensor in rows if tensor is not None and tensor.dim() > 1
    ):
        try:
            proposals = propose(module, trace, (tokens,), seeks_rarer=False)
        except NoExperts:
            continue
        for experts in dict.fromkeys(candidate.projections for candidate in proposals.candidates):
            yield Proposals([candidate for candidate in proposals.candidates if candidate.projections == experts], [])
        if not proposals.candidates:
            yield proposals


def _as_module(owner: GraphModule, example: Example, verified: Verified) -> GraphModule:
    """Return a `GraphModule` for a fused graph, with `get_attr` and `call_module` nodes in place of its lookups.

    The fused graph takes the module and the expert weights as arguments. The result has the inputs of `owner`.
    """
    graph, (module, tensors, *rest) = Graph(), verified.graph.nodes
    old_inputs = [node for node in owner.graph.nodes if node.op == "placeholder"]
    inputs = [graph.placeholder(node.name) for node in old_inputs]
    traced = [node for index, node in enumerate(inputs) if example.is_traced(index)]
    copies: dict[Node, Any] = dict(zip(rest, traced, strict=False))
    paths: dict[Node, Path] = {module: ()}

    def copy_of(node: Node) -> Any:
        if node is tensors:
            return [graph.get_attr(dotted(path)) for path in verified.fusion.tensors]
        return graph.get_attr(dotted(paths[node])) if node in paths else copies[node]

    for node in rest[len(traced) :]:
        owner_path = paths.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
        is_step = node.target in (getattr, operator.getitem) and owner_path is not None
        if is_step and owner_path is not None and not isinstance(resolve(owner, owner_path), torch.Tensor):
            paths[node] = (*owner_path, node.args[1] if node.target is getattr else Item(node.args[1]))
        elif node.target == "__call__" and owner_path is not None:
            args, kwargs = torch.fx.map_arg((node.args[1:], node.kwargs), copy_of)
            copies[node] = graph.call_module(dotted(owner_path), args, kwargs)
        else:
            copies[node] = graph.node_copy(node, copy_of)
    return GraphModule(owner, graph)


def _finished(original: GraphModule, lowered: GraphModule, lifted: dict[str, nn.Parameter]) -> GraphModule:
    """Return the lowered graph with the original's signature, and all its parameters and modules under their names."""
    graph, copies = Graph(), dict[Node, Node]()
    inputs = {node.name: graph.node_copy(node) for node in original.graph.nodes if node.op == "placeholder"}
    given = (node for name, node in inputs.items() if name not in lifted)
    for node in lowered.graph.nodes:
        if node.op == "placeholder":
            copies[node] = next(given)
        elif node.op == "get_attr" and str(node.target).startswith(_LIFTED):
            copies[node] = inputs[str(node.target).partition(".")[2]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.set_codegen(copy.deepcopy(original.graph._codegen))
    finished = GraphModule(original, graph)
    for registry in ("_modules", "_parameters", "_buffers"):
        getattr(finished, registry).update(getattr(original, registry))
    return finished
