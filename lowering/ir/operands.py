"""Describes the tensors that hold a block's weights, and where each matrix lies in them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from moe_compiler.lowering.ir.sizes import span

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Operand:
    """The layout of a tensor that holds weights for all experts, or of the equal tensors that hold one expert each."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    per_expert: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, per_expert: bool = False) -> Operand:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, per_expert)

    def offset_unit(self, aligned: bool) -> int:
        """Return the unit, in elements, of the offsets between per-expert tensors: 16 bytes' worth if aligned, or 1."""
        return 16 // self.dtype.itemsize if aligned else 1

    def stacked(self, experts: int) -> Operand:
        """Return the operand's layout as one tensor for all experts, which is the layout of its gradient."""
        if not self.per_expert:
            return self
        return Operand((experts, *self.shape), (span(self.shape, self.strides), *self.strides), self.dtype)


@dataclass(frozen=True)
class InSlots(Operand):
    """The layout of an operand whose experts lie in the slots of a cache. Its table of offsets counts slots."""

    slot_size: int = 1  # in elements

    def offset_unit(self, aligned: bool) -> int:
        return self.slot_size


@dataclass(frozen=True)
class InTurns(Operand):
    """The layout of a temporary copy that holds a few experts at a time. Expert `e` lies at index `e % shape[0]`."""


@dataclass(frozen=True)
class View:
    """Locates a matrix or a bias in an operand, by an offset and strides in elements.

    Entry `[o, i]` of expert `e` is at `offset + e * expert_stride + o * out_stride + i * in_stride`.
    For packed weights, `i` counts entries of several words: see `WeightFormat`.
    """

    operand: int
    offset: int
    expert_stride: int
    out_stride: int
    in_stride: int = 0


@dataclass(frozen=True)
class Projection:
    """Locates one linear layer of the experts (gate, up or down): its matrix, and any bias and scales."""

    weight: View
    bias: View | None = None
    scales: View | None = None  # entry [(first_row + o) // scale_rows, i // group] scales weight [o, i]
    first_row: int = 0
    zeros: View | None = None  # laid out like the scales
    global_scales: View | None = None  # entry [first_row + o] multiplies the scales of output `o`
    copy: View | None = None  # of `weight` in the tokens' dtype, which kernels read in its place. It has no gradient

    @property
    def scaling(self) -> list[View]:
        """The views that dequantisation reads besides the codes: scales, zero points and global scales."""
        return [view for view in (self.scales, self.zeros, self.global_scales) if view]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
