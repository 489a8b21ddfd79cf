"""What a kernel needs from a weight format, beyond the facts in its record."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.ir.formats import WeightFormat

PAIR_TYPES = {torch.bfloat16: "bf16x2", torch.float16: "f16x2"}  # PTX's names for two values in one register
HEADROOM = 6  # a 4-bit value times 2 to this power still fits e4m3
BAND = 12  # it stays exact under so many powers of two, from that one down


class Widening(NamedTuple):
    """Where a file's `widen` runs, and what it returns."""

    dtype: torch.dtype
    in_matvec: bool
    native_fp8: bool
    inline_ptx: bool


class PairCode(NamedTuple):
    """PTX that sets `values` from the codes at bit `shift` of the two `words`. It may use `a`, `b` and `c`.

    The weights are `(values - offset) * factor`. The compiler folds whatever depends on `shift` alone.
    """

    lines: list[str]
    offset: float = 0
    factor: float = 1


class FormatReader(ABC):
    """Prints the code that turns one format's codes into values. Addresses and scales follow from the record."""

    def __init__(self, storage: WeightFormat) -> None:
        self.storage = storage

    def matvec_dtype(self, tokens: torch.dtype) -> torch.dtype:
        """What `widen` gives in a matvec. fp16 is the cheapest way to fp32, and holds most formats' values exactly."""
        return torch.float16

    @abstractmethod
    def emit_widen(self, source: Source, to: Widening) -> None:
        """Define `widen(block)`, or for a packed format `widen(words, SHIFT)`: the codes' values, with no scale."""

    def left_out(self, to: Widening) -> float:
        """A factor that `widen` leaves to its caller. A matvec applies it once, to its sums."""
        return 1

    def pair_code(self, dtype: torch.dtype) -> PairCode | None:
        """A quicker way than `widen`, two values at a time. That of an 8-bit format runs only on Hopper."""
        return None

    def widened(self, block: str, run: int | str) -> str:
        """Call `widen` for the features whose codes come `run`th in their words."""
        shift = self.storage.bits * run if isinstance(run, int) else f"{self.storage.bits} * {run}"
        return f"widen({block}, {shift})" if self.storage.is_packed else f"widen({block})"

    def emit_scale_of(self, source: Source, converts_fp8: bool) -> None:
        """Define `scale_of(byte)`, if the scales are bytes."""
        if self.storage.scale_code == "e8m0":
            with source.kernel("scale_of", ["byte"], "2^(byte - 127). The least of these is subnormal."):
                source.add("return tl.maximum(byte.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)")
        elif self.storage.scale_code == "e4m3" and converts_fp8:
            with source.kernel("scale_of", ["byte"], "An e4m3's value."):
                source.add("return byte.to(tl.float8e4nv, bitcast=True).to(tl.float32)")
        elif self.storage.scale_code == "e4m3":
            with source.kernel("scale_of", ["byte"], "Move an e4m3's bits into fp16's, which any card can do."):
                source.add("""
                    bits = byte.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000  # its sign has spread
                    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
                """)

    def emit_unpack_to_fp8(self, source: Source, inline_ptx: bool) -> None:
        """Define `unpack_to_fp8(block, drops)`. Only a packed format that quantises tokens too needs this.

        Each element of `block` holds four words. It returns each run's values times `2 ** (HEADROOM - drop)`, or zeros
        if its drop is not in `range(BAND)`.
        """
        raise ValueError(f"{self.storage.name} cannot be widened to e4m3")

    def emit_round(self, source: Source) -> None:
        """Return `scaled` in this format, and `scale`. Only a format that tokens are rounded to needs this."""
        raise ValueError(f"tokens cannot be rounded to {self.storage.name}")


def twice(value: float, dtype: torch.dtype) -> str:
    """The bits of a register with two copies of the value."""
    return f"{torch.tensor([value, value], dtype=dtype, device='cpu').view(torch.uint32).item():#010x}"


def times_ptx(factor: str, dtype: torch.dtype) -> str:
    """Multiply `values` by a pair. Cards before Hopper have only this one instruction for arithmetic in bf16."""
    return f"mov.b32 a, {factor}; mov.b32 b, {twice(-0.0, dtype)}; fma.rn.{PAIR_TYPES[dtype]} values, values, a, b;"


def plus_ptx(term: str, dtype: torch.dtype) -> str:
    return f"mov.b32 a, {twice(1, dtype)}; mov.b32 b, {term}; fma.rn.{PAIR_TYPES[dtype]} values, values, a, b;"


def emit_ptx(source: Source, lines: list[str]) -> None:
    """Define `CODE`, with the registers that a `PairCode` expects."""
    with source.block("CODE: tl.constexpr = ("):
        for line in ["{ .reg .b32 words, shift, values, a, b, c;", *lines, "}"]:
            source.add(f'"{line} "')
    source.add(")")
