"""Decode E2M1 weights (MXFP4 and NVFP4), whose codes have a sign, two exponent bits and one mantissa bit.

If a code's exponent bits are placed at the low end of a wider float's exponent, that float equals the code's value
divided by a fixed power of two. This holds for subnormals too.
"""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.nibbles import NibbleReader
from moe_compiler.codegen.formats.reader import BAND, HEADROOM, Dequantization, PairCode, emit_ptx
from moe_compiler.codegen.parts.source import Source, triton_type
from moe_compiler.lowering.ir.formats import BLOCK

_PLACES = {
    torch.bfloat16: [
        "# One multiplication makes two shifted copies of each code: one for the sign, and one for the magnitude.",
        "and.b32 a, shift, 8; shr.b32 a, words, a; and.b32 b, shift, 4; shl.b32 c, 0x000F000F, b; and.b32 a, a, c;",
        "shr.b32 c, 0x1040, b; mul.lo.s32 a, a, c; and.b32 values, a, 0x81C081C0;",
    ],
    # In fp16 the two copies would overlap.
    torch.float16: [
        "# Shift each code's sign and its magnitude into their places in an fp16.",
        "sub.s32 a, 12, shift; shl.b32 a, words, a; shr.b32 b, a, 3; and.b32 b, b, 0x0E000E00;",
        "lop3.b32 values, a, 0x80008000, b, 0xEA;",
    ],
}
_LOOKUP = [
    ".reg .b32 x, y, odd, late; mov.b64 {x, y}, $1; and.b32 odd, $2, 1; shr.b32 late, $2, 1; shl.b32 shift, odd, 2;",
    "# Gather the codes at position `run` of all four words into 16 bits, and look up their magnitudes.",
    "prmt.b32 a, x, y, 0x5140; prmt.b32 b, x, y, 0x7362; shr.b32 a, a, shift; sub.s32 shift, 4, shift;",
    "shl.b32 b, b, shift; lop3.b32 a, a, b, 0x0F0F0F0F, 0xE4; and.b32 a, a, 0x77777777;",
    "shl.b32 c, late, 4; shr.b32 a, a, c; prmt.b32 values, $3, $4, a;",
    "# Take their signs from the bytes that hold them.",
    "mad.lo.s32 c, late, 0x1111, 0x6420; prmt.b32 a, x, y, c; shl.b32 a, a, shift;",
    "lop3.b32 $0, a, 0x80808080, values, 0xEA;",
]


class E2M1Reader(NibbleReader):
    """Prints the code that converts E2M1 codes to the matmul's dtype, or to e4m3 for fp8 matmuls."""

    def emit_portable(self, source: Source, dtype: torch.dtype) -> None:
        source.add(f"""
            bits = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16)
            return (bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0).to({triton_type(dtype)})
        """)

    def plain_pair_code(self, dtype: torch.dtype) -> PairCode:
        return PairCode(_PLACES[dtype], factor=1 / torch.finfo(dtype).smallest_normal)

    def emit_unpack_to_fp8(self, source: Source, inline_ptx: bool) -> None:
        if not inline_ptx and not source.defines("dequantize"):
            self.emit_dequantize(source, Dequantization(torch.float32, False, False, False))
        with source.kernel(
            "unpack_to_fp8", ["block", "drops"], "Convert a block to e4m3, with each run halved `drops` times."
        ):
            source.add(f"""
                words, drops, run = block[:, None, :], drops[:, :, None], tl.arange(0, 4)[None, :, None]
                is_in_band = drops.to(tl.uint32) < {BAND}
            """)
            if inline_ptx:
                self._emit_lookup(source)
            else:
                source.add(f"""
                    factors = tl.where(is_in_band, tl.exp2({HEADROOM}.0 - drops), 0.0)
                    word = tl.arange(0, 4)[None, None, None, :]
                    codes = ((words >> 4 * run)[:, :, :, None] >> 16 * word).to(tl.int16)
                    values = (dequantize(codes, 0) * factors[:, :, :, None]).to(tl.float8e4nv)
                """)
            source.add(f"return values.reshape(block.shape[0], {BLOCK})")

    def _emit_lookup(self, source: Source) -> None:
        """Print Triton and PTX that set `values` to the FP4 codes in `words`, as e4m3, times `2 ** (HEADROOM - drops)`.

        The magnitudes come from a table of eight bytes, which is all zeros where `drops` is outside `[0, BAND)`.
        """
        sizes = torch.tensor(self.storage.table[:8], device="cpu") * 2**HEADROOM
        low, high = sizes.to(torch.float8_e4m3fn).view(torch.uint32).tolist()
        source.add(f"""
            low = tl.where(is_in_band, {low:#x} - drops * 0x08080800, 0)
            high = tl.where(is_in_band, {high:#x} - drops * 0x08080808, 0)
        """)
        emit_ptx(source, _LOOKUP)
        source.add("""
            fours = tl.inline_asm_elementwise(CODE, "=r,l,r,r,r", [words, run, low, high], tl.int32, True, 1)
            even = tl.join(fours.to(tl.int8), (fours >> 16).to(tl.int8))
            odd = tl.join((fours >> 8).to(tl.int8), (fours >> 24).to(tl.int8))
            values = tl.join(even, odd).to(tl.float8e4nv, bitcast=True)
        """)
