"""Decode 4-bit formats such as NF4, whose values come from a table and not from a formula."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.nibbles import NibbleReader
from moe_compiler.codegen.formats.reader import PairCode
from moe_compiler.codegen.parts.source import Source, triton_type

# NF4's values times this are bf16 numbers in which codes 2n and 2n + 1 have the same high byte. The 1.5 puts the high
# byte's steps between those pairs, and the tiny exponent lets zero share one with its neighbour.
_SHARES_HIGH_BYTES = 1.5 * 2.0**-123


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

    def plain_pair_code(self, dtype: torch.dtype) -> PairCode:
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

    def pair_code(self, dtype: torch.dtype, native_fp8: bool) -> PairCode:
        """Return PTX that looks four codes up at once with `prmt`, which picks four of eight bytes.

        Shuffles would compete with a matmul for shared memory's bandwidth. They remain for fp16, and for any table
        whose high bytes do not fit in eight entries. The compiler shares the lookups between two pairs of weights.
        """
        table = torch.tensor(self.storage.table, dtype=torch.float64, device="cpu") * _SHARES_HIGH_BYTES
        low, high = table.where(table != 0, -0.0).to(torch.bfloat16).view(torch.uint8).view(16, 2).T
        if dtype != torch.bfloat16 or not torch.equal(high[::2], high[1::2]):
            return self.plain_pair_code(dtype)

        def lookup(result: str, entries: torch.Tensor) -> str:
            first, second = entries.contiguous().view(torch.uint32).tolist()
            return f"add.u32 a, zero, {first:#010x}; prmt.b32 {result}, a, {second:#010x}, codes;"

        lines = [
            "# With a zero that the compiler cannot fold, half of each table stays in a register.",
            ".reg .b32 zero, codes, picks, low, high;",
            "mov.u32 a, %lanemask_eq; mov.u32 b, %lanemask_lt; and.b32 zero, a, b;",
            "# Gather the four codes in one byte of both words. Split off the low bit of each.",
            "prmt.b32 codes, words, 0, 0x3120; shl.b32 picks, codes, 2; shr.b32 codes, codes, 1;",
            "lop3.b32 picks, picks, 0x44444444, 0x32103210, 0xEA; and.b32 codes, codes, 0x77777777;",
            "shl.b32 a, byte, 4; shr.b32 picks, picks, a; shr.b32 codes, codes, a;",
            "# Look up the low bytes for even codes and for odd ones, pick between them, and look up the high bytes.",
            lookup("b", low[::2]),
            lookup("c", low[1::2]),
            "prmt.b32 low, b, c, picks;",
            lookup("high", high[::2]),
            "# Join the bytes of the two codes at `shift`.",
            "bfe.u32 a, shift, 2, 1; mad.lo.u32 a, a, 0x1111, 0x6240; prmt.b32 values, low, high, a;",
        ]
        return PairCode(lines, factor=1 / _SHARES_HIGH_BYTES, takes_byte=True)
