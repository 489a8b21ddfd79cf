"""This module cuts the overhead between a fused router and the fused experts in a plan's graph."""

from __future__ import annotations

import operator
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.replace.fusion import Ops


def hand_over(graph: Graph, ops: Ops) -> None:
    """Edit a block's FX graph to tell the fused router which of its results only the fused experts use.

    If nothing runs between the router and the experts, also merge the two into one call.
    """
    (router,) = graph.find_nodes(op="call_function", target=ops.route)
    places: dict[Any, Any] = {result: result.args[1] for result in router.users}
    users = {result: [user.target for user in result.users if user.target is not ops.skip_idle] for result in places}
    private = [place for result, place in places.items() if users[result] == [ops.experts]]
    router.args = (*router.args, tuple(private))
    experts = router.next
    while experts in places:
        experts = experts.next
    if experts.target is not ops.experts:
        return
    x, ids, weights, tensors, spec = experts.args
    _drop_idle_reshapes(x, spec)
    if ops.routed and ids in places and weights in places and x not in places:
        router.target, router.args = ops.routed, (*router.args, places[ids], places[weights], x, tensors, spec)
        experts.target, experts.args = operator.getitem, (router, -1)
        for result in [each for each in places if not each.users]:
            graph.erase_node(result)


def _drop_idle_reshapes(x: Node, spec: Node | str) -> None:
    """Let a router's `linear` read the `[tokens, hidden]` tokens `x` directly, where it first reshapes them to that."""
    if not isinstance(spec, str):
        return
    for node in list(x.users):
        is_idle = node.target in ("reshape", "view") and node.args == (x, -1, BlockSpec.parse(spec).hidden)
        if is_idle and x.op == "placeholder" and all(user.target is F.linear for user in node.users):
            node.replace_all_uses_with(x)
            x.graph.erase_node(node)
