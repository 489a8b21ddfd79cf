"""Read int4 weights: a code, less 8."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats.nibbles import NibbleReader
from moe_compiler.codegen.formats.reader import PAIR_TYPES, twice
from moe_compiler.codegen.parts.source import Source, triton_type


class Int4Reader(NibbleReader):
    def emit_portable(self, source: Source, dtype: torch.dtype) -> None:
        source.add(f"return ((code & 15) - 8).to({triton_type(dtype)})")

    def pair_ptx(self, dtype: torch.dtype) -> list[str]:
        # Conversion instructions cannot keep up with memory. Under the exponent of `base`, a code makes `base + code`.
        base = 1 / torch.finfo(dtype).eps
        return [
            f"shr.b32 a, words, shift; lop3.b32 a, a, 0x000F000F, {twice(base, dtype)}, 0xEA;",
            f"mov.b32 b, {twice(1, dtype)}; mov.b32 c, {twice(-base - 8, dtype)};",
            f"fma.rn.{PAIR_TYPES[dtype]} values, a, b, c;",
        ]
