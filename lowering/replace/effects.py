"""This module finds the traced nodes whose effects outlast a call, and declines effects that fusing would reorder."""

from __future__ import annotations

import operator

from torch.fx import Node

from moe_compiler.lowering.capture import trace as targets
from moe_compiler.lowering.capture.fake import storage_of
from moe_compiler.lowering.capture.trace import facts, tensor_of
from moe_compiler.lowering.decline import Decline, Impure
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.paths import dotted


def lasting_storages(region: Region) -> set[int]:
    """Return the ids of the tensor storages that other code can still see after the traced forward returns.

    Those are the storages of the arguments, of the module's and global tensors, and of tensors that are assigned to an
    attribute or passed to a module that stays a call.
    """
    trace = region.trace
    given = [node for node in trace.graph.nodes if node.target in (targets.stored_tensor, targets.outside_tensor)]
    stored = [each for node in trace.graph.nodes if _may_store(region, node) for each in node.all_input_nodes]
    return {storage_of(value) for value in map(tensor_of, [*trace.inputs, *given, *stored]) if value is not None}


def _may_store(region: Region, node: Node) -> bool:
    """Tell whether a traced node may retain its arguments: it assigns an attribute, or calls a module not inlined."""
    return node.target is targets.assignment or (
        node.target is targets.module_call and facts(node).call not in region.inlined
    )


def may_divide_by_zero(node: Node) -> bool:
    """Tell whether the node is Python's division by a size or a count, which raises even if nothing uses it."""
    return node.target in (operator.truediv, operator.floordiv, operator.mod) and isinstance(node.args[1], Node)


def check_weights_are_constant(region: Region) -> None:
    """Decline if a tensor that the experts read is changed, or replaced, before their sum is complete."""
    read = {storage_of(tensor(node)): node for node in region.nodes if node.target is targets.stored_tensor}
    for node in region.trace.graph.nodes:
        about = facts(node)
        if about.index > facts(region.out).index:
            return
        for source in (read[storage] for storage in about.writes if storage in read):
            if storage_of(tensor(source)) != storage_of(tensor(region.result)):
                raise Decline(f"it changes `{dotted(facts(source).path or ())}` while the experts use it", about.source)


def check_sum_is_private(region: Region, live: list[Node], is_in_place: bool) -> None:
    """Raise `Decline` if code that stays in the fused forward (`live`) uses the experts' sum before it is complete.

    The fused node adds all experts at once. Unless it does so in place, its result is also another tensor than the
    loop's accumulator.
    """
    total, end = storage_of(tensor(region.result)), facts(region.out).index
    inside = set(region.nodes)
    writes = [facts(node).index for node in region.nodes if total in facts(node).writes]
    for node in live:
        about = facts(node)
        if about.index >= end or not writes:
            continue
        operands = [operand.tensor for op in about.ops for operand in op.inputs]
        held = [value for value in map(tensor_of, node.all_input_nodes) if value is not None]
        if _may_store(region, node) and not is_in_place and total in map(storage_of, held):
            raise Impure("it hands its sum on before the experts have added to it", about.source)
        read = held if node.target is targets.module_call else operands
        if about.index > writes[0] and total in map(storage_of, read):
            reader = next((each for each in live if each not in inside and node in facts(each).reads), node)
            raise Decline("it reads or changes its sum before that is complete", facts(reader).source)
