"""Prepares the experts' weights for a training step, copying them where the kernels need that or gain from it."""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..lowering.ir.operands import Operand, Projection, View
from ..lowering.ir.sizes import overlaps
from ..lowering.schedule.choose import repays_kept_copies
from ..runtime.compiled import CompiledExperts, compiled_experts
from ..runtime.loader import has_kernels
from ..runtime.runner import Tensors
from ..runtime.torch_state import is_watched
from .stages import any_require_gradients


class Prepared(NamedTuple):
    """Holds the experts and the tensors that a training step's kernels read."""

    experts: CompiledExperts
    tensors: Tensors
    originals: tuple[CompiledExperts, Tensors] | None = None  # set if `tensors` are contiguous copies of these


def prepare_weights(experts: CompiledExperts, tensors: Tensors, x: Tensor) -> Prepared:
    """Return the weights for a training step on the tokens `x`: as they are, or with copies.

    Raises if the step cannot give the gradients that the weights require.
    """
    spec = experts.spec
    if spec.shared:
        raise RuntimeError("a block that was fused with its shared expert has no backward")
    if spec.offloaded:
        return Prepared(experts, tensors)
    if spec.format:
        groups = spec.group(tensors)
        views = [view for each in spec.projections for view in (each.weight, *each.scaling)]
        if any(tensor.requires_grad for view in views for tensor in groups[view.operand]):
            raise RuntimeError(f"{spec.format.name} weights have no gradient: freeze them, or train them unquantised")
    elif not experts.fills_operands and any_require_gradients(tensors):
        return Prepared(*with_plain_copies(experts, tensors), originals=(experts, tensors))
    elif tensors[0].dtype != spec.dtype and not spec.recomputes and not is_watched(x):
        return Prepared(*_with_converted_copies(experts, tensors, len(x)))
    return Prepared(experts, tensors)


def _with_converted_copies(experts: CompiledExperts, tensors: Tensors, tokens: int) -> tuple[CompiledExperts, Tensors]:
    """Extend the experts by copies of their weights in the tokens' dtype, as autocast makes, if the copies pay off.

    Only weights that train are copied, since their gradients will take more memory than the copies do.
    """
    spec = experts.spec
    if not (repays_kept_copies(spec, tokens) and has_kernels(spec.dtype, experts.device)):
        return experts, tensors
    (extended, copied), groups = experts.with_copies, spec.group(tensors)
    originals = [groups[index][0] for index in copied]
    if not all(each.requires_grad for each in originals):
        return experts, tensors
    return extended, [*tensors, *(each.detach().to(spec.dtype) for each in originals)]


def with_plain_copies(experts: CompiledExperts, tensors: Tensors) -> tuple[CompiledExperts, Tensors]:
    """Copy each projection's weights and biases into contiguous stacks, and return the new experts and tensors.

    This is for weights that overlap, leave gaps or share a tensor, whose gradients the kernels cannot write in place.
    Autograd takes the gradients back to the originals.
    """
    _warn_once(experts.text)
    spec = experts.spec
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
        for matmul in (experts.up.matmul, experts.down.matmul)
        for name, each in matmul.projections
    }
    plain = replace(spec, operands=tuple(map(Operand.of, copies)), **projections)
    return compiled_experts(plain.text, experts.device), copies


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
