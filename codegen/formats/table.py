"""Read 4-bit codes whose values have no arithmetic form."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.nibbles import NibbleReader
from moe_compiler.codegen.parts.source import Source, triton_type


class TableReader(NibbleReader):
    def matvec_dtype(self, tokens: torch.dtype) -> torch.dtype:
        return torch.float32 if tokens == torch.float32 else torch.float16

    def emit_portable(self, source: Source, dtype: torch.dtype) -> None:
        """Each bit of the code halves the candidates."""
        values = list(map(repr, self.storage.table))
        for bit in range(self.storage.bits):
            source.add(f"is_set = (code & {1 << bit}) != 0")
            for index, (clear, set_) in enumerate(zip(values[::2], values[1::2], strict=True)):
                source.add(f"value{index} = tl.where(is_set, {set_}, {clear})")
            values = [f"value{index}" for index in range(len(values) // 2)]
        source.add(f"return value0.to({triton_type(dtype)})")

    def pair_ptx(self, dtype: torch.dtype) -> list[str]:
        """Look up the four codes that share two bytes with the wanted ones. The compiler reuses that for the others.

        A `prmt` picks four of eight bytes, so each byte of the values takes three: one for each half of the table, and
        one that chooses by the codes' top bits.
        """
        planes = torch.tensor(self.storage.table, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2).T
        lines = [
            ".reg .b32 at, top, low, high; shr.b32 a, shift, 3; mad.lo.s32 a, a, 0x11, 0x20; prmt.b32 a, words, 0, a;",
            "and.b32 at, a, 0x7777; shr.b32 a, a, 1; lop3.b32 top, a, 0x4444, 0x3210, 0xEA;",
        ]
        for name, plane in zip(("low", "high"), planes, strict=True):
            parts = [f"{part:#010x}" for part in plane.contiguous().view(torch.uint32).tolist()]
            halves = f"prmt.b32 a, {parts[0]}, {parts[1]}, at; prmt.b32 b, {parts[2]}, {parts[3]}, at;"
            lines += [halves, f"prmt.b32 {name}, a, b, top;"]
        return [*lines, "bfe.u32 a, shift, 2, 1; mad.lo.s32 a, a, 0x1111, 0x6240; prmt.b32 values, low, high, a;"]
