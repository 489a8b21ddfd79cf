"""This module makes the plan for one MoE block: it captures, detects, verifies, replaces, and writes the guard."""

from __future__ import annotations

import dataclasses
import hashlib
import linecache
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph

from moe_compiler.lowering.capture import capture, isolated
from moe_compiler.lowering.capture.trace import Trace, facts
from moe_compiler.lowering.decline import (
    Decline,
    Impure,
    NotTwoLayers,
    OverBudget,
    Refuted,
    Unexamined,
    WrongGuess,
    declining,
)
from moe_compiler.lowering.detect.capacity_buffers import propose_capacity_buffers
from moe_compiler.lowering.detect.propose import Extent, Proposals, Provenance, propose
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.guards import Guard, guard_source
from moe_compiler.lowering.guards.settings import Settings
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.groups import AnySpec
from moe_compiler.lowering.lift.router import why_router_untrainable
from moe_compiler.lowering.paths import Path, dotted, is_in_block, resolve
from moe_compiler.lowering.peft import Adapters, is_adapter, match
from moe_compiler.lowering.plan.listing import Listing, listing
from moe_compiler.lowering.replace.fusion import Ops as Ops
from moe_compiler.lowering.replace.graph import replace
from moe_compiler.lowering.replace.handover import hand_over
from moe_compiler.lowering.size_expressions import Expression
from moe_compiler.lowering.verify.verifier import Verified, verify

MAX_CANDIDATES = 8


@dataclass(frozen=True, eq=False)
class Lowered:
    """This class holds a fused block: its spec, its fused FX graph, and a listing of the original code."""

    spec: AnySpec
    graph: Graph  # of `forward(module, tensors, *tensor arguments)`
    original: Listing
    routing_dtypes: tuple[torch.dtype, torch.dtype]  # of the ids and the weights

    @property
    def block_spec(self) -> BlockSpec:
        """Return the block's spec (its shapes and activation), asserting that its experts are two-layer MLPs.

        That holds if the block was analysed for quantising or sharding its weights, which rules out a generic expert
        graph.
        """
        assert isinstance(self.spec, BlockSpec)
        return self.spec


@dataclass(frozen=True, eq=False)
class Plan(Lowered):
    """A plan is a fused forward with its guard. It serves any module, and any call, that passes the guard.

    It holds no tensor and no module.
    """

    device_type: str  # a guard passes meta tensors too, so it cannot tell which kind of device a plan is for
    tensors: tuple[Path, ...]
    fuses_router: bool  # it fuses the router or a shared expert too
    holder: str  # the child that has the experts, if the module itself does not
    adapters: Adapters
    untrainable: str  # why a call that needs gradients cannot use it, if so
    shares_weights: bool  # the code around the experts reads their weights too
    has_effects: bool  # it draws random numbers, or calls an op that is not known to be pure
    largest_value: int  # the elements of the largest tensor that the user's loop makes, for each token
    size_tests: tuple[Expression, ...]  # what the guard requires of a call's sizes
    settings: Settings  # the numbers and strings that the guard requires to stay the same
    guard: Guard
    # (module, the weights that the guard returned, the values of the loop's inputs) -> the loop's result
    forward: Callable[[nn.Module, Any, tuple[Any, ...]], Any]
    layers: tuple[Path, ...]  # the block's modules that the user's loop calls, in that order


def lower_block(
    module: nn.Module,
    example: Example,
    ops: Ops,
    usual: Provenance,
    extent: Extent = Extent.EXPERTS,
    block: Path = (),
    takes_capacity_buffers: bool = False,
) -> Plan:
    """Trace and verify the example call's function, and return a fused forward that replaces it, with its guard.

    Raises `Decline` if it cannot be fused. `usual` is what the code before that function was seen to guarantee about
    the expert ids. `extent` says whether to fuse the router or a shared expert too. `block` is the path of the part of
    `module` that has the experts.
    """
    with isolated(example), torch.no_grad():
        with declining(Unexamined):
            # Code that switches gradients on shows with them off; code that switches them off shows with them on.
            sample, on = (
                dataclasses.replace(distinctive(module, example), grad=False),
                dataclasses.replace(example, grad=True),
            )
            trace = capture(module, sample)
            if logs := _logs(module, sample, trace):
                example, sample, on = (dataclasses.replace(each, logs=logs) for each in (example, sample, on))
                trace = capture(module, sample)
            if trace.seen.asks(torch.is_grad_enabled):
                trace, on = capture(module, dataclasses.replace(sample, grad=example.grad)), example
            proposals = (
                propose_capacity_buffers(module, trace)
                if takes_capacity_buffers
                else propose(module, trace, sample.counts, extent)
            )
        with declining(Decline):
            verified = first_verified(module, on, proposals, ops, usual)
            if on.grad != example.grad and any(
                each.trace.seen.asks(torch.is_grad_enabled) for each in verified.regions
            ):
                verified = first_verified(
                    module, on := example, proposals, ops, usual
                )  # only some sizes read grad mode
            if Extent.ROUTER not in extent:
                return _finish(module, example, verified, verified.graph, extent, block)
            plan = _finish(module, example, verified, graph := _with_router(verified, on, ops), extent, block)
            (key,) = (node.args[1] for node in graph.nodes if node.target in (ops.route, ops.routed))
            reason = plan.untrainable or why_router_untrainable(verified.regions[0], key)
            return dataclasses.replace(plan, untrainable=reason)


def _logs(module: nn.Module, example: Example, trace: Trace) -> frozenset[int]:
    """Return the ids of the lists and dicts that a trace has changed, if its code only writes to them, or else none."""
    if trace.seen.written:
        with suppress(Decline):
            capture(module, dataclasses.replace(example, logs=trace.seen.written))
            return trace.seen.written
    return frozenset()


def first_verified(module: nn.Module, example: Example, proposals: Proposals, ops: Ops, usual: Provenance) -> Verified:
    """Return the first candidate subgraph that is verified to be an expert loop, or raise the most useful `Decline`.

    A generic expert graph (chain) and groups of unlike experts are the slowest ways to run experts. So within the usual
    candidates, and then within the rarer ones, all are first tried as two-layer MLPs that are alike.
    """
    failures: list[Decline] = []
    for batch in (lambda: proposals.candidates[:MAX_CANDIDATES], proposals.rarer):
        declines: dict[int, Decline] = {}
        candidates = batch()
        for allowed in dict.fromkeys([dataclasses.replace(ops, rows=None), ops]):
            for index, candidate in enumerate(candidates):
                try:
                    if (earlier := declines.get(index)) is None or isinstance(earlier, NotTwoLayers):
                        return verify(module, example, candidate, allowed, usual, earlier)
                except OverBudget:
                    raise
                except Decline as decline:
                    declines[index] = decline
        failures += declines.values()
    first = [*(each for each in failures if not isinstance(each, WrongGuess)), *failures, *proposals.failures][0]
    if not isinstance(first, (Impure, Refuted)) and (
        furthest := [each for each in failures if isinstance(each, Refuted)]
    ):
        raise Decline(furthest[0].reason, furthest[0].source)  # it passed the first probe, so it says more
    if type(first) is Decline:  # a guess whose experts could be read says more
        raise next((each for each in failures if isinstance(each, NotTwoLayers)), first)
    raise first


def _with_router(verified: Verified, example: Example, ops: Ops) -> Graph:
    """Return the fused graph of a verified block, with its router fused too.

    The graph is built at two token counts, which must agree, since one count could equal another size by chance.
    """
    first, drops = verified.regions[0], verified.fusion.drops
    if (drops.limit and drops.limit.queue.by_weight) or (drops.weight_test and drops.weight_test.constant):
        raise Decline("the last bit of a routing weight may decide whether its pair is dropped")
    second = next(region for region in verified.regions if region.tokens not in (1, first.tokens))
    fusion = dataclasses.replace(verified.fusion, counts_ids=False)  # the router fills every slot
    graphs = [replace(region, fusion, example, ops.route) for region in (first, second)]
    if str(graphs[0]) != str(graphs[1]):
        raise Decline("its router depends on the number of tokens")
    hand_over(graphs[0], ops)
    return graphs[0]


def _finish(module: nn.Module, example: Example, verified: Verified, graph: Graph, extent: Extent, block: Path) -> Plan:
    """Return the `Plan` for a verified block: its fused FX graph and its run-time guard, compiled to Python functions.

    Raises `Decline` if the block's adapters, dropout or state rule out fusion.
    """
    fusion = verified.fusion
    calls = {call.path for region in verified.regions for call in region.inlined if not call.function}
    store_at = block if isinstance(fusion.spec, BlockSpec) else None
    layers = [path for path in calls if is_adapter(type(resolve(module, path)))]
    if layers and not isinstance(fusion.spec, BlockSpec):
        raise Decline(
            "its experts have adapters, and are not all alike, as two matmuls with an activation between them"
        )
    if verified.untrainable and any(op.is_random for node in verified.regions[0].nodes for op in facts(node).ops):
        # A reentrant checkpoint would draw our masks in its forward, and the loop's own when it recomputes.
        raise Decline(f"it applies dropout, and {verified.untrainable}")
    adapters = match(module, layers, fusion.spec, fusion.tensors) if isinstance(fusion.spec, BlockSpec) else ()
    shared = len({view.operand for view in fusion.spec.shared})
    source, names, settings = guard_source(
        module,
        example,
        verified.regions,
        fusion.tensors,
        verified.size_tests,
        store_at,
        adapters,
        shared,
        verified.checks_counts,
    )
    called = dict.fromkeys(call.path for region in verified.regions for call in region.trace.calls)
    return Plan(
        fusion.spec,
        graph,
        listing(verified.regions[0]),
        verified.routing_dtypes,
        example.device.type,
        fusion.tensors,
        extent is not Extent.EXPERTS,
        dotted(block),
        adapters,
        "a shared expert is fused only for inference" if fusion.spec.shared else verified.untrainable,
        verified.shares_weights,
        any(op.is_random or op.has_effect for node in verified.regions[0].trace.graph.nodes for op in facts(node).ops),
        verified.largest_value,
        tuple(verified.size_tests),
        settings,
        _define("guard", source, names),
        _forward_of(graph, example),
        tuple(path for path in called if path and is_in_block(path)),
    )


def _forward_of(graph: Graph, example: Example) -> Callable[..., Any]:
    """Compile a fused graph to a function that takes the loop's inputs as one tuple, and picks those it needs."""
    code = graph.python_code("module")
    header = re.search(r"^def forward\(self, module, tensors, (.*)\):$", code.src, re.MULTILINE)
    assert header
    picked = ", ".join(
        f"torch.tensor(values[{index}], device='cpu')" if isinstance(value, list) else f"values[{index}]"
        for index, value in enumerate(example.values)
        if example.is_traced(index)
    )
    source = code.src.replace(header[0], f"def forward(module, tensors, values):\n    {header[1]} = {picked}", 1)
    return _define("forward", source, code.globals)


def distinctive(module: nn.Module, example: Example) -> Example:
    """Return the example resized to a token count that is unlikely to equal or to divide any other size."""
    tensors = [*module.parameters(), *(tensor for tensor in example.tensors if tensor.dim() > 1)]
    sizes = {tensor.shape[-1] for tensor in tensors if tensor.dim()} | {
        size for p in module.parameters() for size in p.shape
    }
    return example.resized(3, next((n for n in (7, 11, 13, 17, 19) if all(size % n for size in sizes)), 23))


def _define(name: str, source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    file = f"<moe-compiler {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks
    scope = dict(namespace)
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return scope[name]
