"""Decode int4 weights, whose value is the 4-bit code minus 8."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.nibbles import NibbleReader
from moe_compiler.codegen.formats.reader import PairCode, twice
from moe_compiler.codegen.parts.source import Source, triton_type


class Int4Reader(NibbleReader):
    """Prints the code that converts int4 codes to floats, by placing them in a float's mantissa."""

    def emit_portable(self, source: Source, dtype: torch.dtype) -> None:
        # `code - 8` would become one addition to two int16, and ptxas 12.8 and 13.0 can lose its constant.
        source.add(f"""
            bits = code.to(tl.int32) & 15 | 0x4B000000  # of 2^23 + code
            return (bits.to(tl.float32, bitcast=True) - {2.0**23 + 8}).to({triton_type(dtype)})
        """)

    def plain_pair_code(self, dtype: torch.dtype) -> PairCode:
        # Conversion instructions cannot keep up with memory. A code in the mantissa of `base` makes `base + code`.
        base = 1 / torch.finfo(dtype).eps
        line = f"shr.b32 a, words, shift; lop3.b32 values, a, 0x000F000F, {twice(base, dtype)}, 0xEA;"
        return PairCode(
            [f"# Put each code in the mantissa of {base:g}, which makes {base:g} + code.", line], offset=base + 8
        )
