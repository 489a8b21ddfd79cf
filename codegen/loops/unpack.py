"""Print the functions that dequantise a whole block of stored words into weights, for the forward and the backward."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.formats.reader import PAIR_TYPES, PairCode, emit_ptx, plus_ptx, times_ptx, twice
from moe_compiler.codegen.parts.source import Source, times, triton_type
from moe_compiler.lowering.ir.formats import Format
from moe_compiler.lowering.schedule.loops.dequantize import Scaling, WeightLoads
from moe_compiler.lowering.schedule.program import Settings


@dataclass(frozen=True)
class Unpack:
    """Prints the Triton function that dequantises a block of weights, into the order of their features.

    Without `pair`, the function is `unpack`, which calls `dequantize`. With `pair`, it is `unpack_pairs`, which uses
    inline PTX and takes a block with two words in each element. Zero points and scales are passed in fp32, with the
    axes (output feature, code position, word).
    """

    form: Format
    dtype: torch.dtype
    pair: PairCode | None
    scaling: Scaling

    # The prefixes of the PTX's operands for a scale or a zero point: one if both weights of a pair share it.
    halves: ClassVar[tuple[str, ...]] = ("",)

    @classmethod
    def of(cls, form: Format, dtype: torch.dtype, loads: WeightLoads, settings: Settings) -> Unpack:
        """Build the printer for a loop that loads its weights as `loads` says, and multiplies in `dtype`."""
        decoded = torch.float16 if loads.scaling == "fp32" else dtype
        pair = reader_of(form).pair_code(decoded, settings.native_fp8) if loads.words_at_once == 2 else None
        return cls(form, dtype, pair, loads.scaling)

    @property
    def call(self) -> str:
        """The expression that calls the function, on the kernel's variables that have its parameters' names."""
        return f"{self.name}({', '.join(self.parameters)})"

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
        """The constant that the matmul's result must still be multiplied by: the rest of the PTX's own factor."""
        return self.pair.factor / self._power_of_two if self.pair else 1

    @property
    def _power_of_two(self) -> float:
        """The part of the PTX's constant factor that the loop applies.

        With `"split"` scaling it goes into the scales, which saves a multiplication for each weight. It is then only
        half of the factor's exponent, or the scales would overflow.
        """
        assert self.pair
        exponent = math.ceil(math.log2(self.pair.factor))
        return 2.0 ** (exponent // 2 if self.scaling == "split" else exponent)

    def emit(self, source: Source) -> None:
        if source.defines(self.name):
            return
        storage = self.form.storage
        doc = "Dequantise a block of stored words, into weights in the order of their features."
        with source.kernel(self.name, self.parameters, doc):
            # With a reshape in place of these subscripts, Triton would pass the weights through shared memory.
            source.add("words = block[:, None, :]")
            source.add(f"shift = {storage.bits} * tl.arange(0, {storage.per_word})[None, :, None]")
            self._emit_values(source)
            features = times("block.shape[1]", storage.per_word * (2 if self.pair else 1))
            source.add(f"return values.to({triton_type(self.dtype)}).reshape(block.shape[0], {features})")

    def _emit_values(self, source: Source) -> None:
        """Print the lines that set `values` to the scaled weights whose codes lie at bit `shift` of `words`."""
        if self.pair:
            return self._emit_pairs(source, self.pair)
        storage = self.form.storage
        values = f"dequantize({'(words >> shift).to(block.dtype), 0' if storage.is_packed else 'words'})"
        values = f"({values} - zeros)" if storage.has_zeros else values
        source.add(f"values = {values} * scales" if "scales" in self.parameters else f"values = {values}")

    def _emit_pairs(self, source: Source, pair: PairCode) -> None:
        """Print one piece of PTX that decodes two weights from each element of `words`, and joins them as `values`.

        It also subtracts their zero points and scales them. If any of that arithmetic stood outside the PTX, Triton
        would pair the values up differently.
        """
        is_packed, kind = self.form.storage.is_packed, triton_type(self.dtype)
        inputs = {"words": "r" if is_packed else "h", "shift": "r"}  # the PTX's arguments, with their constraints
        for name in self.parameters[1:]:
            inputs |= {half + name: "r" if (name, self.scaling) == ("scales", "fp32") else "h" for half in self.halves}
        lines = [f"{'mov.b32' if is_packed else 'cvt.u32.u16'} words, $2; mov.b32 shift, $3;"]
        if pair.takes_byte:
            lines.append(f".reg .b32 byte; mov.b32 byte, ${2 + len(inputs)};")
            inputs["shift >> 3"] = "r"
        arithmetic = self._emit_arithmetic(source, pair, {name: f"${at}" for at, name in enumerate(inputs, start=2)})
        emit_ptx(source, [*lines, *pair.lines, *arithmetic, "mov.b32 {$0, $1}, values;"])
        constraints, arguments = ",".join(["=h", "=h", *inputs.values()]), ", ".join(inputs)
        source.add(f"""
            even, odd = tl.inline_asm_elementwise(CODE, "{constraints}", [{arguments}], ({kind}, {kind}), True, 1)
            values = tl.join(even, odd)
        """)

    def _emit_arithmetic(self, source: Source, pair: PairCode, registers: dict[str, str]) -> list[str]:
        """Print the conversions of the zero points and scales, and return the PTX that applies them to `values`.

        `registers` has the PTX's name for each of its arguments.
        """
        dtype, lines = torch.float16 if self.scaling == "fp32" else self.dtype, list[str]()
        first, last, power = self.halves[0], self.halves[-1], f"{math.log2(self._power_of_two):.0f}"
        if "zeros" in self.parameters:
            self._emit_operand(source, "zeros", f"({-pair.offset} - zeros).to({triton_type(dtype)})")
            lines += plus_ptx(f"{{{registers[f'{first}zeros']}, {registers[f'{last}zeros']}}}", dtype, "`zeros`")
        elif pair.offset:
            lines += plus_ptx(twice(-pair.offset, dtype), dtype, f"{-pair.offset:g}")
        scales = "scales"
        if self._power_of_two != 1 and self.scaling == "split":
            scales = f"(scales * 2.0**{power})"
        elif self._power_of_two != 1:
            lines += times_ptx(twice(self._power_of_two, dtype), dtype, f"2^{power}")
        if "scales" not in self.parameters:
            return lines
        even, odd = registers[f"{first}scales"], registers[f"{last}scales"]
        if self.scaling == "fp32":
            self._emit_operand(source, "scales", scales)
            return lines + self._times_in_fp32(even, odd)
        self._emit_operand(source, "scales", f"{scales}.to({triton_type(dtype)})")
        return lines + times_ptx(f"{{{even}, {odd}}}", dtype, "the scale")

    def _emit_operand(self, source: Source, name: str, value: str) -> None:
        """Print the lines that define the PTX's operands for the scales or the zero points, from their `value`."""
        if value != name:
            source.add(f"{name} = {value}")

    def _times_in_fp32(self, even: str, odd: str) -> list[str]:
        """Return the PTX that scales two fp16 values in fp32, and rounds them to the matmul's dtype."""
        return [
            "# Scale both values in fp32, and round them.",
            "{ .reg .b16 even, odd; mov.b32 {even, odd}, values; cvt.f32.f16 a, even; cvt.f32.f16 b, odd; }",
            f"mul.f32 a, a, {even}; mul.f32 b, b, {odd}; cvt.rn.{PAIR_TYPES[self.dtype]}.f32 values, b, a;",
        ]


class UnpackTransposed(Unpack):
    """Prints the Triton function that dequantises the transpose of a block of packed weights.

    The block has the axes (entry, output feature, word), and the result (entry, code position, word, output feature).
    So do the zero points and scales, which are passed in fp32. The PTX's pairs are of neighbouring output features.
    """

    halves = ("even_", "odd_")

    @property
    def name(self) -> str:
        return "unpack_transposed"

    @property
    def parameters(self) -> list[str]:
        return ["block", "zeros", "scales"] if self.form.storage.has_zeros else ["block", "scales"]

    def emit(self, source: Source) -> None:
        if source.defines(self.name):
            return
        storage = self.form.storage
        if self.pair and not source.defines("neighbours"):
            with source.kernel("neighbours", ["block"], "Return a block's even and odd entries along its last axis."):
                source.add("return block.reshape(*block.shape[:3], block.shape[3] // 2, 2).split()")
        with source.kernel(self.name, self.parameters, "Dequantise a block of stored words, with its outputs last."):
            source.add("words = block.permute(0, 2, 1)[:, None, :, :]")
            if self.pair:
                source.add("""
                    low, high = neighbours(words.to(tl.uint16, bitcast=True))
                    words = tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1)
                """)
            source.add(f"shift = {storage.bits} * tl.arange(0, {storage.per_word})[None, :, None, None]")
            self._emit_values(source)
            source.add(f"return values.to({triton_type(self.dtype)})")

    def _emit_operand(self, source: Source, name: str, value: str) -> None:
        source.add(f"even_{name}, odd_{name} = neighbours({value})")
