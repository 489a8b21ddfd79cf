"""Print the function that dequantises a whole block of stored words into weights, in the order of their features."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from moe_compiler.codegen.formats.reader import PAIR_TYPES, PairCode, emit_ptx, plus_ptx, times_ptx, twice
from moe_compiler.codegen.parts.source import Source, times, triton_type
from moe_compiler.lowering.ir.formats import Format


@dataclass(frozen=True)
class Unpack:
    """Prints the Triton function that dequantises a block of weights.

    Without `pair`, the function is `unpack`, which calls `dequantize`. With `pair`, it is `unpack_pairs`, which uses
    inline PTX and takes a block with two words in each element. Zero points and scales are passed in fp32, with the
    axes (output feature, code position, word).
    """

    form: Format
    dtype: torch.dtype
    pair: PairCode | None

    @property
    def name(self) -> str:
        return "unpack_pairs" if self.pair else "unpack"

    @property
    def parameters(self) -> list[str]:
        zeros = ["zeros"] if self.form.storage.has_zeros else []
        scales = ["scales"] if self.form.group else []
        return ["block", *zeros, *scales]

    @property
    def shortfall(self) -> float:
        """The power of two that the matmul's result must still be multiplied by.

        In bf16, the format's constant factor is split between this number and the scales, which saves a multiplication
        for each weight.
        """
        shares = self.pair and self.form.group and self.dtype == torch.bfloat16
        return math.sqrt(self.pair.factor) if self.pair and shares else 1

    def emit(self, source: Source) -> None:
        if source.defines(self.name):
            return
        storage, kind = self.form.storage, triton_type(self.dtype)
        with source.kernel(
            self.name,
            self.parameters,
            "Dequantise a block of stored words, into weights in the order of their features.",
        ):
            # With a reshape in place of these subscripts, Triton would pass the weights through shared memory.
            source.add("words = block[:, None, :]")
            source.add(f"shift = {storage.bits} * tl.arange(0, {storage.per_word})[None, :, None]")
            if self.pair and self.form.scales_in_fp32:
                self._emit_pairs(source, [*self.pair.lines, *self._scaling_in_fp32], {"scales": "r"})
            elif self.pair:
                self._emit_scaled_pairs(source, self.pair)
            else:
                values = f"dequantize({'(words >> shift).to(block.dtype), 0' if storage.is_packed else 'words'})"
                values = f"({values} - zeros)" if storage.has_zeros else values
                source.add(f"values = {values} * scales" if self.form.group else f"values = {values}")
            features = times("block.shape[1]", storage.per_word * (2 if self.pair else 1))
            source.add(f"return values.to({kind}).reshape(block.shape[0], {features})")

    def _emit_scaled_pairs(self, source: Source, pair: PairCode) -> None:
        """Print one piece of PTX that decodes two weights, subtracts their zero point and scales them.

        If any of that arithmetic stood outside the PTX, Triton would pair the values up differently.
        """
        dtype, kind, lines, names = self.dtype, triton_type(self.dtype), list(pair.lines), self.parameters[1:]
        given = {name: f"{{${place}, ${place}}}" for place, name in enumerate(names, start=4)}
        if "zeros" in given:
            source.add(f"zeros = ({-pair.offset} - zeros).to({kind})")
        if "zeros" in given or pair.offset:
            what = "`zeros`" if "zeros" in given else f"{-pair.offset:g}"
            lines += plus_ptx(given.get("zeros", twice(-pair.offset, dtype)), dtype, what)
        if pair.factor != 1 and self.shortfall == 1:
            lines += times_ptx(twice(pair.factor, dtype), dtype, f"2^{math.log2(pair.factor):.0f}")
        if "scales" in given:
            scales = "scales" if self.shortfall == 1 else f"(scales * 2.0**{math.log2(self.shortfall):.0f})"
            source.add(f"scales = {scales}.to({kind})")
            lines += times_ptx(given["scales"], dtype, "the scale")
        self._emit_pairs(source, lines, dict.fromkeys(names, "h"))

    @property
    def _scaling_in_fp32(self) -> list[str]:
        """The PTX that scales two fp16 values in fp32, and rounds them to the matmul's dtype."""
        return [
            "# Scale both values in fp32, and round them.",
            "{ .reg .b16 even, odd; mov.b32 {even, odd}, values; cvt.f32.f16 a, even; cvt.f32.f16 b, odd; }",
            f"mul.f32 a, a, $4; mul.f32 b, b, $4; cvt.rn.{PAIR_TYPES[self.dtype]}.f32 values, b, a;",
        ]

    def _emit_pairs(self, source: Source, lines: list[str], registers: dict[str, str]) -> None:
        """Print an inline PTX call that decodes two weights from each element of `words`, and joins them as `values`.

        `lines` is the PTX. `registers` has its further arguments, each with its register constraint.
        """
        is_packed, kind = self.form.storage.is_packed, triton_type(self.dtype)
        first = f"{'mov.b32' if is_packed else 'cvt.u32.u16'} words, $2; mov.b32 shift, $3;"
        emit_ptx(source, [first, *lines, "mov.b32 {$0, $1}, values;"])
        constraints = ",".join(["=h", "=h", "r" if is_packed else "h", "r", *registers.values()])
        arguments = ", ".join(["words", "shift", *registers])
        source.add(f"""
            even, odd = tl.inline_asm_elementwise(CODE, "{constraints}", [{arguments}], ({kind}, {kind}), True, 1)
            values = tl.join(even, odd)
        """)
