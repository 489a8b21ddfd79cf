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

    def pair_code(self, dtype: torch.dtype) -> PairCode:
        to_fp16 = ".reg .b16 low, high; cvt.u16.u32 low, words; cvt.rn.f16x2.e4m3x2 values, low;"
        to_bf16 = (
            "mov.b32 {low, high}, values; cvt.f32.f16 a, low; cvt.f32.f16 b, high; cvt.rn.bf16x2.f32 values, b, a;"
        )
        lines = ["# Convert two e4m3 values to fp16.", to_fp16]
        return PairCode([*lines, "# Go on to bf16, through fp32.", to_bf16] if dtype == torch.bfloat16 else lines)

    def emit_round(self, source: Source) -> None:
        source.add("return scaled.to(tl.float8e4nv), scale")
