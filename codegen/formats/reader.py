"""Define `FormatReader`, which prints the code for decoding a weight format, and the PTX helpers that readers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.ir.formats import WeightFormat

PAIR_TYPES = {torch.bfloat16: "bf16x2", torch.float16: "f16x2"}  # PTX's names for two values in one register
HEADROOM = 6  # a 4-bit value times 2**HEADROOM still fits e4m3
BAND = 12  # a 4-bit value stays exact in e4m3 under this many powers of two, from 2**HEADROOM down


class Dequantization(NamedTuple):
    """Describes the `dequantize` function of a generated file, which converts quantised codes to floats.

    The fields give the result's dtype, whether a matrix-vector kernel calls it, and what the target GPU supports.
    """

    dtype: torch.dtype
    in_matvec: bool
    native_fp8: bool
    inline_ptx: bool


class PairCode(NamedTuple):
    """Holds PTX that decodes two quantised weights at once, into one register of two 16-bit floats.

    The PTX sets `values` from the codes at bit `shift` of the two words in `words`, and may overwrite `a`, `b` and `c`.
    The unscaled weights are `(values - offset) * factor`. The compiler folds whatever depends on `shift` alone.
    """

    lines: list[str]  # with comments, as `emit_ptx` takes them
    offset: float = 0
    factor: float = 1
    takes_byte: bool = False  # the PTX also reads `byte`, which is `shift // 8`


class FormatReader(ABC):
    """Prints the Triton code that turns one weight format's codes into values.

    The addresses of weights and scales are not a reader's concern: they follow from the `WeightFormat` record.
    """

    def __init__(self, storage: WeightFormat) -> None:
        self.storage = storage

    def matvec_dtype(self, tokens: torch.dtype) -> torch.dtype:
        """Return the dtype that `dequantize` converts weights to in a matrix-vector kernel.

        fp16 is the cheapest way to fp32, and holds most formats' values exactly.
        """
        return torch.float16

    @abstractmethod
    def emit_dequantize(self, source: Source, to: Dequantization) -> None:
        """Define the Triton function `dequantize`, which converts codes to their unscaled values.

        Its signature is `dequantize(block)`, or `dequantize(words, SHIFT)` for a packed format.
        """

    def left_out(self, to: Dequantization) -> float:
        """Return the constant factor that the results of `dequantize` still have to be multiplied by.

        A matrix-vector kernel applies the factor once, to its sums.
        """
        return 1

    def pair_code(self, dtype: torch.dtype, native_fp8: bool) -> PairCode | None:
        """Return PTX with which a matmul decodes two weights at a time, or None if the format has none."""
        return None

    def dequantized(self, block: str, run: int | str) -> str:
        """Return the Triton expression that decodes a block of quantised weights to unscaled floats, with `dequantize`.

        If a stored word packs several weights, only the one at position `run` in each word is decoded.
        """
        shift = self.storage.bits * run if isinstance(run, int) else f"{self.storage.bits} * {run}"
        return f"dequantize({block}, {shift})" if self.storage.is_packed else f"dequantize({block})"

    def emit_scale_of(self, source: Source, converts_fp8: bool) -> None:
        """Define `scale_of(byte)`, which converts a stored scale to fp32, if the format stores its scales as bytes."""
        if self.storage.scale_code == "e8m0":
            with source.kernel("scale_of", ["byte"], "Return 2^(byte - 127). The least of these is subnormal."):
                source.add("return tl.maximum(byte.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)")
        elif self.storage.scale_code == "e4m3" and converts_fp8:
            with source.kernel("scale_of", ["byte"], "Return an e4m3's value."):
                source.add("return byte.to(tl.float8e4nv, bitcast=True).to(tl.float32)")
        elif self.storage.scale_code == "e4m3":
            with source.kernel("scale_of", ["byte"], "Move an e4m3's bits into fp16's, which any GPU can do."):
                source.add("""
                    bits = byte.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000  # its sign has spread
                    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
                """)

    def emit_unpack_to_fp8(self, source: Source, inline_ptx: bool) -> None:
        """Define `unpack_to_fp8(block, drops)`, which converts packed weights to e4m3 and scales them.

        Each element of `block` holds four words. `drops` has an entry for each span of features whose codes have the
        same position in their words. The span's values are multiplied by `2 ** (HEADROOM - drop)`, or become zeros if
        its drop is not in `range(BAND)`. Only a packed format that can be used with fp8 tokens needs this function.
        """
        raise ValueError(f"{self.storage.name} cannot be converted to e4m3")

    def emit_round(self, source: Source, by_ptx: bool) -> None:
        """Print the end of the Triton function that quantises tokens: it returns `scaled` in this format, and `scale`.

        Only a format that tokens are quantised to needs this method. `by_ptx` is `Settings.rounds_fp8_by_ptx`.
        """
        raise ValueError(f"tokens cannot be rounded to {self.storage.name}")


def twice(value: float, dtype: torch.dtype) -> str:
    """Return the hex literal of a 32-bit register that holds two copies of a 16-bit value."""
    return f"{torch.tensor([value, value], dtype=dtype, device='cpu').view(torch.uint32).item():#010x}"


def times_ptx(factor: str, dtype: torch.dtype, what: str) -> list[str]:
    """Return PTX that multiplies the two 16-bit floats in `values` by the two in `factor`. `what` is for its comment.

    The PTX uses `fma`, which is the only instruction for bf16 arithmetic on GPUs before Hopper.
    """
    code = f"mov.b32 a, {factor}; mov.b32 b, {twice(-0.0, dtype)}; fma.rn.{PAIR_TYPES[dtype]} values, values, a, b;"
    return [f"# Multiply by {what}, in an fma that adds -0.", code]


def plus_ptx(term: str, dtype: torch.dtype, what: str) -> list[str]:
    """Return PTX that adds the two 16-bit floats in `term` to the two in `values`. `what` is for its comment."""
    code = f"mov.b32 a, {twice(1, dtype)}; mov.b32 b, {term}; fma.rn.{PAIR_TYPES[dtype]} values, values, a, b;"
    return [f"# Add {what}, in an fma that multiplies by one.", code]


def emit_ptx(source: Source, lines: list[str]) -> None:
    """Print a kernel's string constant `CODE`: these lines of PTX, in a scope that declares their 32-bit registers.

    A line that starts with `#` is printed as a comment.
    """
    with source.block("CODE: tl.constexpr = ("):
        for line in ["{ .reg .b32 words, shift, values, a, b, c;", *lines, "}"]:
            source.add(line if line.startswith("#") else f'"{line} "')
    source.add(")")
