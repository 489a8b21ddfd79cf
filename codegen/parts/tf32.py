"""Print `tl.dot` for fp32 blocks.

Tensor cores truncate their operands to TF32, which biases each product towards zero, so operands are rounded first.
"""

from __future__ import annotations

import torch

from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.schedule.program import Settings


def emit_to_tf32(source: Source) -> None:
    """Define `to_tf32(block)`, which rounds fp32 values to the nearest TF32 value."""
    with source.kernel("to_tf32", ["block"], "Round to the nearest TF32 value, as cuBLAS does. NaN and infinity stay."):
        source.add("""
            power_of_two = (block.to(tl.uint32, bitcast=True) & 0xFF800000).to(tl.float32, bitcast=True)
            half_a_step_on = block + power_of_two * 0.00048828125  # 2^-11; a sum of integers would wrap a NaN around
            return (half_a_step_on.to(tl.uint32, bitcast=True) & 0xFFFFE000).to(tl.float32, bitcast=True)
        """)


def rounded(factor: str, stored: torch.dtype, settings: Settings) -> str:
    """Return the expression for an operand of `tl.dot`, rounded to TF32 if the kernel multiplies in TF32.

    Values that were stored in 16 bits or fewer are exact in TF32, and are left as they are.
    """
    return f"to_tf32({factor})" if settings.tf32 and stored.itemsize > 2 else factor


def precision(dtype: torch.dtype, settings: Settings) -> str:
    """Return the `input_precision` argument of `tl.dot` for fp32 operands, and an empty string for other dtypes."""
    return f', input_precision="{"tf32" if settings.tf32 else "ieee"}"' if dtype == torch.float32 else ""
