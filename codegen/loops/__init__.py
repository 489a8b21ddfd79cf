"""Prints a grouped matmul's main loops, with a printer for each tile class in `lowering/schedule/loops/`."""

from __future__ import annotations

from moe_compiler.codegen.loops import dequantize, dequantize_fp8, dequantize_transposed, eight_bit, plain, specialized
from moe_compiler.codegen.loops.loop import MainLoop

LOOPS: dict[str, type[MainLoop]] = {  # by `Tile.loop`
    "plain": plain.PlainLoop,
    "plain_unrolled": plain.PlainLoop,
    "dequantize": dequantize.DequantizeLoop,
    "dequantize_ahead": dequantize.DequantizeAheadLoop,
    "dequantize_sweep": dequantize.DequantizeSweepLoop,
    "dequantize_to_fp8": dequantize_fp8.DequantizeToFp8Loop,
    "dequantize_transposed": dequantize_transposed.DequantizeTransposedLoop,
    "dequantize_transposed_ahead": dequantize_transposed.DequantizeTransposedAheadLoop,
    "8_bit": eight_bit.EightBitLoop,
    "8_bit_late": eight_bit.EightBitLateLoop,
    "8_bit_halves": eight_bit.EightBitHalvesLoop,
    "8_bit_sweep": eight_bit.EightBitSweepLoop,
    "8_bit_specialized": specialized.SpecializedLoop,
}
