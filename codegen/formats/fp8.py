"""Decode e4m3 weights, and round tokens to e4m3."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.reader import Dequantization, FormatReader, PairCode
from moe_compiler.codegen.parts.source import Source, triton_type


class Fp8Reader(FormatReader):
    """Prints the conversions from and to e4m3. On a GPU without that type, weights are decoded by moving bits."""

    def emit_dequantize(self, source: Source, to: Dequantization) -> None:
        if to.native_fp8:
            # Straight from e4m3 to bf16 takes a conversion instruction for each value, which is slower than memory.
            by_fp32 = ".to(tl.float16).to(tl.float32)" if to.dtype == torch.bfloat16 else ""
            with source.kernel("dequantize", ["block"], "Convert e4m3 weights, exactly."):
                source.add(f"return block{by_fp32}.to({triton_type(to.dtype)})")
            return
        with source.kernel("dequantize", ["block"], "Move e4m3's bits into fp16's, since this GPU has no e4m3 type."):
            source.add(f"""
                bits = block.to(tl.uint16)
                bits = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
                return (bits.to(tl.float16, bitcast=True) * 256.0).to({triton_type(to.dtype)})
            """)

    def pair_code(self, dtype: torch.dtype, native_fp8: bool) -> PairCode:
        if not native_fp8:
            places = 4 if dtype == torch.bfloat16 else 1  # by which its exponent is wider than e4m3's
            size = f"shr.b32 b, a, {places}; and.b32 b, b, {0x7F007F00 >> places:#010x};"
            lines = [
                "# Put each e4m3's sign in a 16-bit float's, and its other bits at the low end of that one's exponent.",
                f"prmt.b32 a, words, 0, 0x1404; {size}",
                "lop3.b32 values, a, 0x80008000, b, 0xEA;",
            ]
            return PairCode(lines, factor=torch.finfo(torch.float8_e4m3fn).tiny / torch.finfo(dtype).tiny)
        to_fp16 = ".reg .b16 low, high; cvt.u16.u32 low, words; cvt.rn.f16x2.e4m3x2 values, low;"
        to_bf16 = (
            "mov.b32 {low, high}, values; cvt.f32.f16 a, low; cvt.f32.f16 b, high; cvt.rn.bf16x2.f32 values, b, a;"
        )
        lines = ["# Convert two e4m3 values to fp16.", to_fp16]
        return PairCode([*lines, "# Go on to bf16, through fp32.", to_bf16] if dtype == torch.bfloat16 else lines)

    def emit_round(self, source: Source, by_ptx: bool) -> None:
        if not by_ptx:
            return source.add("return scaled.to(tl.float8e4nv), scale")
        source.add("""
            # Round four values straight from fp32. Through fp16, some would go the wrong way.
            CODE: tl.constexpr = (
                "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; "
                "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
            )
            return tl.inline_asm_elementwise(CODE, "=r,r,r,r,r", [scaled], tl.float8e4nv, True, 4), scale
        """)
