"""Find the modules and code that a plan still runs, and whose results it takes to have a certain dtype and shape."""

from __future__ import annotations

from torch.fx import Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.trace import Call, facts
from moe_compiler.lowering.detect.dataflow import arithmetic_behind
from moe_compiler.lowering.detect.region import Region, is_alias


def relied_on(region: Region) -> set[Call]:
    """Return the submodule calls that stay in the fused forward, and must keep returning the traced dtype and shape.

    Those are the calls whose results reach the fused op, or are inspected by the replaced Python code, and the calls
    nested in them. A router is one. A shared expert whose result is only added afterwards is not, and may return
    anything.
    """
    kept = {call for node in _sources(region) for call in facts(node).call.chain if call not in region.inlined}
    return {call for call in region.trace.calls if not call.function and kept.intersection(call.chain)}


def _sources(region: Region) -> list[Node]:
    """List the nodes whose results reach the fused op, or are inspected by the replaced Python code."""
    trace, base = region.trace, region.edges.base
    edges = [edge for edge in region.edges if edge is not base or not is_alias(region.result, edge)]
    asked = [node for node in trace.graph.nodes if node.target is targets.query and facts(node).call in region.inlined]
    escapes = [node for node in region.nodes if facts(node).escapes and not facts(node).ragged]
    sources = [*edges, *asked, *escapes]
    seen = set(sources)
    for node in sources:
        new = {*node.all_input_nodes, *facts(node).reads} - seen - {region.out}
        sources += new
        seen |= new
    return sources


def numbers_in_kept_code(region: Region) -> list[Node]:
    """List the numbers that the code before the fused op computes from sizes, in a kept call or in the plan's graph."""
    calls, before = relied_on(region), set(_sources(region)).difference(region.nodes)
    nodes = (node for node in region.trace.graph.nodes if node in before or facts(node).call in calls)
    numbers = (node for node in nodes if not facts(node).from_values)
    return list(dict.fromkeys(each for node in numbers for each in arithmetic_behind(node)))
