"""Describes where each expert's bytes lie: in host memory, in a layer's buffer on the device, and in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...lowering.ir.block import BlockSpec
from ...lowering.ir.matmuls import down_matmul, up_matmul
from ...lowering.ir.operands import Operand
from ...lowering.ir.sizes import ceil_div, span

ALIGNMENT = 256  # of each operand's first byte, as torch's allocator would have it
VECTOR = 16  # bytes in the widest load


class Part(NamedTuple):
    """Locates one operand of the experts, in bytes: expert or slot `i` has `size` of them at `start + i * stride`."""

    start: int
    stride: int
    size: int

    def rows(self, memory: Tensor, count: int) -> Tensor:
        """Return the bytes of the first `count` experts or slots, as a view of `memory` with a row for each."""
        return memory.as_strided((count, self.size), (self.stride, 1), self.start)


@dataclass(frozen=True)
class Layout:
    """Says where a block's operands lie in one flat piece of memory. Blocks with equal layouts can share a cache.

    Each operand keeps the strides that it had on the device, so the kernels and their results are the same.
    """

    experts: int
    top_k: int
    operands: tuple[Operand, ...]
    parts: tuple[Part, ...]
    size: int  # of the whole layer, in bytes

    @staticmethod
    def of(spec: BlockSpec) -> Layout:
        """Return the layout of a block's experts. Raises `ValueError` unless each has a range of memory to itself."""
        parts, start = [], 0
        for index, operand in enumerate(spec.operands):
            whole, stride = _bytes_of(operand), _expert_stride(spec, index) * operand.dtype.itemsize
            if operand.per_expert:
                stride = _rounded_up(whole, VECTOR)
            parts.append(Part(start, stride, stride or whole))  # with a stride of 0, all experts read the same bytes
            start += _rounded_up(max(whole, spec.experts * stride), ALIGNMENT)
        return Layout(spec.experts, spec.top_k, spec.operands, tuple(parts), start)

    @property
    def slot_size(self) -> int:
        """The bytes that one expert takes in the cache."""
        return sum(part.size for part in self.parts)

    @property
    def unit(self) -> int:
        """The width in bytes of the widest load that suits all parts."""
        return math.gcd(VECTOR, *(part.size for part in self.parts))

    def in_slots(self, slots: int) -> tuple[tuple[Part, ...], int]:
        """Return where the operands lie in a cache of this many experts, and that cache's size in bytes."""
        parts, start = [], 0
        for part in self.parts:
            parts.append(Part(start, part.size, part.size))
            start += _rounded_up(slots * part.size, ALIGNMENT)
        return tuple(parts), start

    def starts(self) -> Iterable[tuple[Operand, int]]:
        """Yield the operand and the first byte of each tensor, in the order in which the fused op takes them."""
        for operand, part in zip(self.operands, self.parts, strict=True):
            for expert in range(self.experts if operand.per_expert else 1):
                yield operand, part.start + expert * part.stride

    def tensors(self, memory: Tensor) -> list[Tensor]:
        """Return the fused op's tensors, as views of a layer's bytes."""
        return [
            memory[start : start + _bytes_of(operand)].view(operand.dtype).as_strided(operand.shape, operand.strides)
            for operand, start in self.starts()
        ]

    def table(self, parts: tuple[Part, ...], device: torch.device) -> Tensor:
        """Return `parts` as the tensor that the copying kernel reads, which counts in units of `unit` bytes."""
        return torch.tensor([[each // self.unit for each in part] for part in parts], device=device)


def _expert_stride(spec: BlockSpec, operand: int) -> int:
    """Return the elements from one expert to the next in an operand, or raise `ValueError` if experts interleave."""
    strides, end = set(), 0
    for matmul in (up_matmul(spec), down_matmul(spec)):
        for _, projection in matmul.projections:
            for view in (projection.weight, projection.bias, *projection.scaling):
                if view and view.operand == operand:
                    strides.add(view.expert_stride)
                    if not spec.format:  # quantised operands are always plain stacks
                        extent = span((matmul.width, matmul.size_k), (view.out_stride, view.in_stride))
                        end = max(end, view.offset + extent)
    stride = strides.pop() if strides else 0
    if strides or 0 < stride < end:
        raise ValueError("its experts' weights are interleaved in memory, so one expert cannot be copied by itself")
    return stride


def _bytes_of(operand: Operand) -> int:
    return span(operand.shape, operand.strides) * operand.dtype.itemsize


def _rounded_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
