"""This module gives the fused result the strides that the loop's own would have, since later code may view it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from moe_compiler.lowering.capture.fake import Argument, Op, map_leaves, storage_of, to_meta
from moe_compiler.lowering.capture.trace import Place, facts, tensor_of
from moe_compiler.lowering.detect.region import Region, tensor


@dataclass(frozen=True)
class Strides:
    """This class says how an expert loop's result lies in memory. With neither field set, it is contiguous."""

    source: Place | None = None  # of a tensor whose strides it takes on, as `zeros_like(x)` takes those of `x`
    order: tuple[int, ...] | None = None  # of its axes in memory, if that is fixed


def strides_of_result(region: Region) -> Strides:
    """Return the memory layout of a traced expert loop's result: a tensor that it follows, or a fixed axis order.

    The trace must have several tokens. For one token, all orders of the axes agree.
    """
    if source := _source_of_strides(region):
        return Strides(facts(source).place)
    result = tensor(region.result)
    return Strides(order=None if result.is_contiguous() else _axis_order(result))


def _source_of_strides(region: Region) -> Node | None:
    """Return the node outside the expert loop whose strides its result inherits, as by `zeros_like`, or None."""
    node, inside = region.result, set(region.nodes)
    while node in inside:
        creator = region.trace.creators[storage_of(tensor(node))]
        if creator not in inside or creator.op == "placeholder":
            break  # it is a view of something that the region is given
        sources = [each for each in creator.all_input_nodes if _decides_strides(each, creator)]
        if not sources or tensor(creator).shape != tensor(node).shape:
            return None
        node = sources[0]
    return None if facts(node).path else node


def _decides_strides(source: Node, node: Node) -> bool:
    """Tell whether `node`'s strides follow `source`'s, by running its op on meta tensors with two axis orders.

    One order would not do, since the op may give its result that order whatever it is given.
    """
    given, made, ops = tensor_of(source), tensor_of(node), facts(node).ops
    if given is None or made is None or given.shape != made.shape or not ops or not all(given.stride()):
        return False
    if given.dim() < 2 or not isinstance(ops[0].target, torch._ops.OpOverload):
        return False
    orders = _axis_order(given), _axis_order(given)[::-1]
    trials = [torch.empty_permuted(given.shape, order, dtype=given.dtype, device="meta") for order in orders]
    return all(_strides_of(ops[0], given, trial) == trial.stride() for trial in trials)


def _strides_of(op: Op, given: Tensor, replacement: Tensor) -> tuple[int, ...] | None:
    def blank(operand: Argument) -> Tensor:
        return replacement if operand.tensor is given else to_meta(operand.tensor)

    args, kwargs = map_leaves((op.args, op.kwargs), Argument, blank)
    try:
        return op.target(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {})).stride()
    except (RuntimeError, AttributeError):  # it needs values, or has several results
        return None


def _axis_order(value: Tensor) -> tuple[int, ...]:
    """List the axes from the one with the largest stride to the one with the smallest."""
    return tuple(sorted(range(value.dim()), key=lambda axis: -value.stride()[axis]))


# These are called by a plan's graph.


def with_strides_like(result: Tensor, source: Tensor) -> Tensor:
    """Return `result` with the memory layout of `source`, copying it unless both are contiguous."""
    if source.is_contiguous():
        return result.contiguous()
    return torch.empty_like(source, dtype=result.dtype).copy_(result)


def with_axis_order(result: Tensor, order: tuple[int, ...]) -> Tensor:
    """Return `result` or a copy, with its axes in memory in the given order, the outermost first."""
    if order == tuple(range(len(order))):
        return result.contiguous()
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)
