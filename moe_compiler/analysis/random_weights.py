"""Makes random fp32 stand-ins for a block's tensors, for the numerical check of a plan.

The experts' weights overlap in memory, so that together they take about as much as one matrix.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.chain import Chain
from ..lowering.ir.groups import AnySpec, members_of
from ..lowering.ir.operands import Operand, Projection, View
from ..lowering.ir.sizes import ceil_div, span
from .float32 import widened

_SHIFT = 208  # elements between the starts of two matrices; a multiple of the alignment that grouped matmuls need
_SMALL = 2**20  # a stack of up to this many elements keeps its strides, so that any view of it works
_DRAWN = 2**20 + 7  # this many random numbers are drawn, and then repeated


def overlapping(spec: BlockSpec | Chain) -> BlockSpec | Chain:
    """Return a copy of a block's spec in fp32, with strides that overlap the experts of each large weight stack.

    Random test weights then need little memory. For experts that run op by op (`Chain`), only the dtypes change.
    """
    operands = [dataclasses.replace(operand, dtype=widened(operand.dtype)) for operand in spec.operands]
    if isinstance(spec, Chain):
        return dataclasses.replace(spec, operands=tuple(operands))
    views = [view for each in spec.projections for view in (each.weight, each.bias) if view]
    shortened = set()
    for index, operand in enumerate(operands):
        is_stack = len(operand.shape) > 2 and span(operand.shape, operand.strides) > _SMALL
        own = [view for view in views if view.operand == index]
        if is_stack and all(view.offset < view.expert_stride == operand.strides[0] for view in own):
            operands[index] = dataclasses.replace(operand, strides=(_SHIFT, *operand.strides[1:]))
            shortened.add(index)

    def moved(view: View) -> View:
        return dataclasses.replace(view, expert_stride=_SHIFT) if view.operand in shortened else view

    def projection(each: Projection) -> Projection:
        return dataclasses.replace(each, weight=moved(each.weight), bias=each.bias and moved(each.bias))

    return dataclasses.replace(
        spec,
        dtype=widened(spec.dtype),
        out_dtype=widened(spec.out_dtype),
        operands=tuple(operands),
        gate=spec.gate and projection(spec.gate),
        up=projection(spec.up),
        down=projection(spec.down),
    )


def layouts_of(spec: AnySpec) -> list[Operand]:
    """Return the shape, strides and dtype of each weight tensor of a block, repeated where each expert has its own."""
    operands = ((each, member.experts) for member in members_of(spec) for each in member.operands)
    return [operand for operand, experts in operands for _ in range(experts if operand.per_expert else 1)]


def overlapping_layouts(spec: AnySpec) -> list[Operand]:
    """Return the layout of the random fp32 tensor that stands for each weight tensor of a block."""
    return [layout for member in members_of(spec) for layout in layouts_of(overlapping(member))]


def pool_size(layouts: Sequence[Operand]) -> int:
    """Return the number of elements in a buffer from which random weights of all these layouts can be cut as views."""
    return max(span(each.shape, each.strides) for each in layouts) + _SHIFT * len(layouts)


def expert_weights(layouts: Sequence[Operand], scale: float) -> list[Tensor]:
    """Return a random tensor for each given shape, strides and dtype.

    To save memory, those of one dtype are overlapping views of one buffer, each at an offset of its own.
    """
    pools = {dtype: _drawn(pool_size(layouts), 0, scale, dtype) for dtype in {each.dtype for each in layouts}}
    return [pools[each.dtype].as_strided(each.shape, each.strides, _SHIFT * n) for n, each in enumerate(layouts)]


def other_tensor(like: Tensor, seed: int) -> Tensor:
    """Make a random CPU stand-in for a tensor that is not an expert's weight. Integer tensors keep their values."""
    if not like.is_floating_point():
        return torch.zeros_like(like, device="cpu") if like.is_meta else like.detach().to("cpu", copy=True)
    scale = like.shape[-1] ** -0.5 if like.dim() > 1 and like.numel() else 0.1
    values = _drawn(span(like.shape, like.stride()), seed, scale, widened(like.dtype))
    return (values if like.dim() > 1 else values + 1).as_strided(like.shape, like.stride())  # a vector may be a scale


def _drawn(count: int, seed: int, scale: float, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    values = scale * torch.randn(min(count, _DRAWN), generator=generator, dtype=dtype, device="cpu")
    return values.repeat(ceil_div(count, _DRAWN))
