"""Decode 4-bit formats such as NF4, whose values come from a table and not from a formula."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.nibbles import NibbleReader
from moe_compiler.codegen.formats.reader import PairCode
from moe_compiler.codegen.parts.source import Source, triton_type


class TableReader(NibbleReader):
    """Prints the code that looks 4-bit codes up in the format's table of 16 values."""

    def matvec_dtype(self, tokens: torch.dtype) -> torch.dtype:
        return torch.float32 if tokens == torch.float32 else torch.float16

    def emit_portable(self, source: Source, dtype: torch.dtype) -> None:
        """Print the table lookup as a tree of `tl.where`, in which each bit of the code halves the candidates."""
        values = list(map(repr, self.storage.table))
        for bit in range(self.storage.bits):
            source.add(f"is_set = (code & {1 << bit}) != 0")
            for index, (clear, set_) in enumerate(zip(values[::2], values[1::2], strict=True)):
                source.add(f"value{index} = tl.where(is_set, {set_}, {clear})")
            values = [f"value{index}" for index in range(len(values) // 2)]
        source.add(f"return value0.to({triton_type(dtype)})")

    def pair_code(self, dtype: torch.dtype) -> PairCode:
        """Return PTX that does the table lookup with warp shuffles.

        Each thread holds the table entry that the low four bits of its lane number select, and the other threads fetch
        the entry from there.
        """
        pairs = torch.tensor(self.storage.table, dtype=dtype, device="cpu").view(torch.uint32).tolist()
        return PairCode(
            [
                "# Each lane takes the table's entry for the low four bits of its own number.",
                ".reg .pred is_own; mov.u32 a, %laneid; bfe.u32 b, a, 1, 3; mov.b32 c, 0;",
                *(f"setp.eq.u32 is_own, b, {n}; selp.b32 c, {bits:#010x}, c, is_own;" for n, bits in enumerate(pairs)),
                "and.b32 a, a, 1; shl.b32 a, a, 4; shr.b32 c, c, a;",
                "# Fetch each code's value from the lane with that number.",
                "shr.b32 a, words, shift; add.s32 b, shift, 16; shr.b32 b, words, b;",
                "shfl.sync.idx.b32 a, c, a, 31, -1; shfl.sync.idx.b32 b, c, b, 31, -1; prmt.b32 values, a, b, 0x5410;",
            ]
        )
