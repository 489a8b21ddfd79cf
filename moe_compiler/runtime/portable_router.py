"""Run a router's graph with PyTorch's own ops, which autograd can differentiate again."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..lowering.ir import pointwise
from ..lowering.ir.router import RouterGraph, RowOp, symbol


def evaluate(router: RouterGraph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Compute a router's outputs with PyTorch's own ops. Each input and each output has one row for each token."""
    tokens, values = len(inputs[0]), dict[int, Tensor]()
    for index, op in enumerate(router.ops):
        if op.kind == "input":
            values[index] = inputs[op.detail[0]].reshape(tokens, *op.shape).float()
        elif op.kind != "unused":
            value = _value(op, [values[operand] for operand in op.operands], inputs[0].device)
            values[index] = value.to(op.dtype).float().expand(tokens, *op.shape)
    return [values[op].reshape(tokens, *tail).to(router.ops[op].dtype) for op, tail, _ in router.outputs]


def _value(op: RowOp, operands: list[Tensor], device: torch.device) -> Tensor:
    groups, places = torch.arange(op.shape[0], device=device)[:, None], torch.arange(op.shape[1], device=device)
    if op.kind == "formula":
        value = pointwise.evaluator(op.detail)(dict(zip(map(symbol, op.operands), operands, strict=True)))
        return value if isinstance(value, Tensor) else torch.full((), value, device=device)
    if op.kind == "range":
        return op.detail[0] + places * op.detail[1]
    first = operands[0]
    if op.kind == "take":
        return first.flatten(1)[:, op.detail[0] + groups * op.detail[1] + places * op.detail[2]]
    if op.kind == "softmax":
        return first.softmax(2)
    if op.kind == "sum":
        return first.sum(2, keepdim=True)
    if op.kind == "top":
        return first.topk(op.shape[1], 2).indices
    if op.kind == "gather":
        return first.gather(2, operands[1].long())
    if op.kind == "scatter":
        return first.scatter(2, operands[1].long(), operands[2])
    assert op.kind == "scatter_add", op.kind
    return operands[1].new_zeros(len(first), *op.shape).scatter_add(2, first.long(), operands[1])
