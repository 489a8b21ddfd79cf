"""This module proposes regions for an expert loop that is given a capacity buffer of equal size for each expert.

The block's own code has filled the buffers with routed tokens, and reads the results back. Whatever it does to drop or
to exchange tokens therefore stays as it is, and a row's position alone tells its expert.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from torch import nn
from torch.fx import Node

from moe_compiler.lowering.capture.trace import Trace, facts
from moe_compiler.lowering.decline import Decline, NoExperts
from moe_compiler.lowering.detect.dataflow import Dataflow, is_float
from moe_compiler.lowering.detect.families import expert_projections
from moe_compiler.lowering.detect.propose import Candidate, Extent, Proposals, propose_grouped_rows
from moe_compiler.lowering.detect.provenance import Provenance
from moe_compiler.lowering.detect.region import Edges, Layout, close, holder, is_alias, tensor
from moe_compiler.lowering.ir.selection import Form


def propose_capacity_buffers(module: nn.Module, trace: Trace, is_replaced: bool = True) -> Proposals:
    """Return guesses at the traced nodes that form a loop which runs each expert on an equal part of one tensor.

    Loops over rows that are sorted by expert follow, since they too leave the dispatch to the block's own code.
    With `is_replaced`, the nodes that steer Python control flow count as part of the loop. Raises `NoExperts` if the
    trace has no such loop.
    """
    if candidates := [*_candidates(module, trace, is_replaced), *propose_grouped_rows(module, trace, is_replaced)]:
        return Proposals(candidates, [])
    raise NoExperts("its experts are not given equal parts of one tensor, or rows that are sorted by expert")


def _candidates(module: nn.Module, trace: Trace, is_replaced: bool) -> Iterator[Candidate]:
    flow = Dataflow(trace)
    families = expert_projections(module, flow)
    visits = Counter(facts(node).place.site for node in families)
    looped = [node for node in families if visits[facts(node).place.site] > 1]  # batched matmuls have nothing to gain
    matmuls, count = flow.bits(looped), min(map(families.__getitem__, looped), default=0)
    first_layer = flow.earliest(looped)
    if not 0 < count <= len(first_layer):
        return
    rows = count * _rows(first_layer[0])
    whole = [node for node in flow.nodes if is_float(node) and tensor(node).dim() > 1 and _rows(node) == rows]
    complete = (node for node in flow.nodes if facts(node).ops and flow.all_of(node, matmuls))
    if (out := next((node for node in complete if holder(trace, node) in whole), None)) is None:
        return
    inputs = [node for node in whole if all(flow.feeds(node, each) for each in first_layer)]
    views = {tensor(node).shape: node for node in inputs if is_alias(node, inputs[-1])}
    for x in reversed(views.values()):
        bases = [None, x] if is_replaced else [None]  # a residual does not change the loop site
        for axis, base in itertools.product(_axes_of_experts(x, count), bases):
            with suppress(Decline):
                edges, layout = Edges(x, (x,), (), base, None), Layout(Form.CAPACITY_BUFFERS, "slot", (axis, count))
                region = close(trace, edges, layout, out, is_replaced=is_replaced)
                yield Candidate(region, count, Provenance(count, distinct=True), matmuls, Extent.EXPERTS)


def _rows(node: Node) -> int:
    return tensor(node).shape[:-1].numel()


def _axes_of_experts(x: Node, count: int) -> Iterator[int]:
    """Yield the axes of `x` along which `count` experts' buffers may lie.

    Those are the axes of size `count`, or if there are none, the axes whose size is a multiple of it.
    """
    sizes = tensor(x).shape[:-1]
    yield from [axis for axis, size in enumerate(sizes) if size == count] or (
        axis for axis, size in enumerate(sizes) if size and not size % count
    )
