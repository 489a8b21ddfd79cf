"""Decode int8 weights, and round tokens to int8."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.reader import PAIR_TYPES, Dequantization, FormatReader, PairCode, twice
from moe_compiler.codegen.parts.source import Source, triton_type


class Int8Reader(FormatReader):
    """Prints the conversions from and to int8."""

    def emit_dequantize(self, source: Source, to: Dequantization) -> None:
        dtype = triton_type(to.dtype)
        if not (to.in_matvec and to.inline_ptx):
            with source.kernel("dequantize", ["block"], "Convert int8 weights, exactly."):
                source.add(f"return block.to({dtype})")
            return
        with source.kernel("dequantize", ["block"], "Convert int8 weights to fp16, four at a time."):
            source.add(f"""
                # The fp16 with the bits 0x6400 | n is 1024 + n. So add 128, put it under 0x64, and subtract 1152.
                CODE: tl.constexpr = (
                    "{{ .reg .b32 a, b, c; xor.b32 a, $2, 0x80808080; prmt.b32 b, a, 0x64, 0x4140; "
                    "prmt.b32 c, a, 0x64, 0x4342; mov.b32 a, 0x64806480; sub.f16x2 $0, b, a; sub.f16x2 $1, c, a; }}"
                )
                return tl.inline_asm_elementwise(CODE, "=r,=r,r", [block], {dtype}, True, 4)
            """)

    def pair_code(self, dtype: torch.dtype, native_fp8: bool) -> PairCode:
        """Return PTX that converts two int8 weights to 16-bit floats with no conversion instruction.

        In the mantissa of `base`, the low seven bits give `base + low`, and the sign bit gives `base` or `base + 128`.
        The first minus the second is the signed value.
        """
        base = twice(1 / torch.finfo(dtype).eps, dtype)
        low = f"prmt.b32 c, words, 0, 0x4140; lop3.b32 a, c, 0x007F007F, {base}, 0xEA;"
        return PairCode(
            [
                "# In one mantissa go the low seven bits, and in another the sign bit. Their difference is the value.",
                low,
                f"lop3.b32 b, c, 0x00800080, {base}, 0xEA; mov.b32 c, {twice(-1, dtype)};",
                f"fma.rn.{PAIR_TYPES[dtype]} values, b, c, a;",
            ]
        )

    def emit_round(self, source: Source, by_ptx: bool) -> None:
        source.add("""
            scale += tl.sum(scaled * 0.0, 1)  # an integer cannot carry a NaN on
            return tl.floor(scaled + 0.5).to(tl.int8), scale
        """)
