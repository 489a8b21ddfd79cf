"""Run quantised matmuls on the CPU with torch's packed kernels, which are private API and are used nowhere else."""

from __future__ import annotations

import functools
import math
import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir.formats import BLOCK, INT4, Format
from . import rounding

_FEW_ROWS = 2  # only bf16 is vectorised; in other dtypes, more rows than this are quicker by dequantising


def packing() -> str:
    """Return the name of the x86 instruction set whose int4 layout `repack` produces on this CPU.

    Return an empty string on other CPUs, where the weights stay in the stored layout.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return torch.backends.cpu.get_cpu_capability() if is_x86 else ""


def packed_group(form: Format) -> int:
    """Return the scale group size of int4 weights once they are repacked for the CPU, which divides `BLOCK`."""
    return math.gcd(form.group, BLOCK)


def repack(words: Tensor) -> Tensor:
    """Convert one matrix of stored int4 words to the layout of this CPU's packed matmul, keeping its shape.

    The number of output features must be a multiple of 16.
    """
    packed = torch._convert_weight_to_int4pack_for_cpu(rounding.unpack(words, INT4).int(), 1)
    return packed.view(torch.int16).unflatten(1, (-1, INT4.words)).transpose(0, 1)


def unpack(packed: Tensor) -> Tensor:
    """Convert one int4 matrix from this CPU's packed layout back to the stored layout, undoing `repack`."""
    return rounding.pack(_nibbles(_bytes(packed))[_places(packed.shape[1], BLOCK * len(packed))], INT4)


def _bytes(packed: Tensor) -> Tensor:
    return packed.transpose(-3, -2).flatten(-2).view(torch.uint8)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten()


@functools.lru_cache(maxsize=2)
def _places(width: int, depth: int) -> Tensor:
    """Return the index of each weight of a `[width, depth]` matrix among the nibbles of torch's packed layout.

    Torch does not document the layout, so it is found by packing each hex digit of the weights' indices in turn.
    """
    index = torch.arange(width * depth, dtype=torch.int32, device="cpu")
    sources = torch.zeros_like(index)
    for shift in range(0, (width * depth).bit_length(), 4):
        digits = (index >> shift & 15).view(width, depth)
        sources |= _nibbles(torch._convert_weight_to_int4pack_for_cpu(digits, 1)).int() << shift
    return torch.empty_like(index).index_put_((sources,), index).view(width, depth)


class PackedMatrices:
    """Multiplies rows by the experts' quantised matrices for one projection, with torch's packed CPU matmuls.

    The views of the weights are made once for all experts, since making them takes as long as a token's matmuls.
    """

    def __init__(self, values: Tensor, scales: Tensor, form: Format) -> None:
        """Keep all experts' quantised weights and scales, viewed as torch's packed matmul takes them if repacked."""
        self._values, self._scales, self._form = values, scales, form
        if form.packing:
            (experts, width, groups), step = scales.shape, scales.stride(0)
            self._bytes = _bytes(values)
            self._with_zeros = scales.as_strided((experts, groups, width, 2), (step, 2 * width, 2, 1))

    def linear(self, rows: Tensor, expert: int) -> Tensor | None:
        """Return the rows times one expert's weights, or None if no packed matmul applies or it would be slow."""
        form, (count, features), dtype = self._form, rows.shape, rows.dtype
        is_quick = dtype == torch.bfloat16 or (count <= _FEW_ROWS and dtype != torch.float64)
        bits = form.storage.cpu_matmul_bits
        if bits and is_quick and dtype == torch.float16:  # fp16 cannot hold every scale, or unscaled sums
            rows = rows.float()
        if bits == 8 and is_quick and features % 64 == 0 and (values := self._values[expert]).is_contiguous():
            product = torch._weight_int8pack_mm(rows.contiguous(), values, rows.new_full((len(values),), 2**-7))
            return (product * (self._scales[expert].T * 2**7)).to(dtype)  # the matmul would round the scales to 16 bits
        if not (bits == 4 and form.packing and is_quick):
            return None
        padding = form.padded(features) - features
        rows = F.pad(rows, (0, padding)) if padding else rows.contiguous()
        scales = self._with_zeros[expert].to(rows.dtype)
        return torch._weight_int4pack_mm_for_cpu(rows, self._bytes[expert], form.group, scales).to(dtype)
