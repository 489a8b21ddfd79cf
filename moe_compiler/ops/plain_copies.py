"""Copies weights that overlap, leave gaps or share a tensor, whose gradients the kernels cannot write in place."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import down_matmul, up_matmul
from ..lowering.ir.operands import Operand, Projection, View
from ..lowering.ir.sizes import overlaps

Tensors = Sequence[Tensor]


def with_plain_copies(spec: BlockSpec, tensors: Tensors) -> tuple[BlockSpec, Tensors]:
    """Copy each projection's weights and biases into contiguous stacks, and return the new spec and tensors.

    Autograd takes the gradients back to the originals.
    """
    _warn_once(spec.text)
    groups, copies = spec.group(tensors), list[Tensor]()

    def copy(view: View, *shape: int) -> View:
        strides = (view.expert_stride, view.out_stride, view.in_stride)[: 1 + len(shape)]
        owners = _apart(groups[view.operand], spec.operands[view.operand], view, spec.experts)
        count = spec.experts // len(owners)
        parts = [each.as_strided((count, *shape), strides, each.storage_offset() + view.offset) for each in owners]
        copies.append(torch.cat(parts).contiguous())
        return View(len(copies) - 1, 0, *copies[-1].stride())

    projections: dict[str, Any] = {
        name: Projection(copy(each.weight, matmul.width, matmul.size_k), each.bias and copy(each.bias, matmul.width))
        for matmul in (up_matmul(spec), down_matmul(spec))
        for name, each in matmul.projections
    }
    return replace(spec, operands=tuple(map(Operand.of, copies)), **projections), copies


def _apart(group: Tensors, operand: Operand, view: View, experts: int) -> Tensors:
    """Return the tensors from which to copy an operand. A stack whose experts overlap is split into its experts.

    That is needed because `as_strided` spreads a gradient evenly over elements that share an address. Raises if a
    trained leaf overlaps itself in any other way.
    """
    if not overlaps(operand.shape, operand.strides):
        return group
    is_stack = not operand.per_expert and (operand.shape[0], operand.strides[0]) == (experts, view.expert_stride)
    if is_stack and not overlaps(operand.shape[1:], operand.strides[1:]):
        return group[0].unbind()
    if any(tensor.is_leaf and tensor.requires_grad for tensor in group):
        raise RuntimeError(
            f"the entries of an expert's weight of shape {list(operand.shape)} and strides {list(operand.strides)} "
            "share memory, so their gradients cannot be told apart: make it contiguous"
        )
    return group  # the even shares add up again in the tensor that these are views of


@functools.lru_cache(maxsize=1024)
def _warn_once(spec: str) -> None:
    warnings.warn(
        "moe-compiler copies these experts' weights on each training step: "
        "they overlap, leave gaps or share a tensor with others.",
        stacklevel=2,
    )
