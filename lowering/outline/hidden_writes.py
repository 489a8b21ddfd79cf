"""Finds writes that autograd cannot see, as through `.data`, to tensors that a fused backward might read.

A loop saves the rows that it has gathered. A fused block saves its inputs, and relies on autograd to guard them.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.fake import storage_of
from moe_compiler.lowering.capture.trace import Trace, facts, tensor_of
from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.dataflow import Dataflow
from moe_compiler.lowering.detect.families import expert_projections


def why_inputs_cannot_be_saved(module: nn.Module, trace: Trace) -> str:
    """Return a reason if a block writes to its experts' inputs through a detached view after they start, or ""."""
    if not (writes := list(_writes_through_detached_views(trace))):
        return ""
    flow = Dataflow(trace)
    start = min((facts(node).index for node in expert_projections(module, flow)), default=0)
    for node, storage in writes:
        maker = trace.creators[storage]
        if maker in flow.from_floats and not facts(maker).path and facts(maker).index < start < facts(node).index:
            reason = "it changes its tokens or routing weights through a detached view"
            return Decline(reason, facts(node).source).described
    return ""


def _writes_through_detached_views(trace: Trace) -> Iterator[tuple[Node, int]]:
    """Yield each node that writes to a storage by way of a view that was detached from it, with that storage."""
    detached: dict[Node, int] = {}
    for node in trace.graph.nodes:
        about, given = facts(node), {detached[each] for each in node.all_input_nodes if each in detached}
        yield from ((node, storage) for storage in given.intersection(about.writes))
        if (value := tensor_of(node)) is not None and (about.detaches or storage_of(value) in given):
            detached[node] = storage_of(value)
