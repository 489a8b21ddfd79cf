"""The base class for readers of 4-bit formats. A 16-bit word holds four codes, and PTX decodes two words at a time."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch

from moe_compiler.codegen.formats.reader import (
    PAIR_TYPES,
    Dequantization,
    FormatReader,
    PairCode,
    emit_ptx,
    plus_ptx,
    times_ptx,
    twice,
)
from moe_compiler.codegen.parts.source import Source, triton_type


class NibbleReader(FormatReader):
    """Prints `dequantize` for a 4-bit format: as inline PTX where possible, and otherwise in Triton's own ops."""

    @abstractmethod
    def emit_portable(self, source: Source, dtype: torch.dtype) -> None:
        """Print the statements that return the value of the low four bits of `code`, without inline PTX."""

    @abstractmethod
    def plain_pair_code(self, dtype: torch.dtype) -> PairCode:
        """Return the PTX of `dequantize`, whose `factor` must be a power of two. By default, matmuls use it too."""

    def pair_code(self, dtype: torch.dtype, native_fp8: bool) -> PairCode:
        return self.plain_pair_code(dtype)

    def left_out(self, to: Dequantization) -> float:
        return pair.factor if to.in_matvec and (pair := self._pair(to)) else 1

    def _pair(self, to: Dequantization) -> PairCode | None:
        return self.plain_pair_code(to.dtype) if to.dtype in PAIR_TYPES and to.inline_ptx else None

    def emit_dequantize(self, source: Source, to: Dequantization) -> None:
        with source.kernel(
            "dequantize", ["words", "SHIFT: tl.constexpr"], "Return the unscaled value of one nibble of each word."
        ):
            if (pair := self._pair(to)) is None:
                source.add("code = words >> SHIFT")
                return self.emit_portable(source, to.dtype)
            lines = ["mov.b32 words, $1; mov.b32 shift, $2;", *pair.lines]
            lines += plus_ptx(twice(-pair.offset, to.dtype), to.dtype, f"{-pair.offset:g}") if pair.offset else []
            if pair.factor != self.left_out(to):
                lines += times_ptx(twice(pair.factor, to.dtype), to.dtype, f"2^{math.log2(pair.factor):.0f}")
            emit_ptx(source, [*lines, "mov.b32 $0, values;"])
            source.add("shift = tl.full(words.shape, SHIFT, tl.int32)")
            dtype = triton_type(to.dtype)
            source.add(f'return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [words, shift], {dtype}, True, 2)')
