"""Makes the choices for a spec's C++ kernels: the arithmetic and the tiles for an instruction set."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import BLOCK, Format, WeightFormat

Arithmetic = Literal["fp32", "bf16", "bytes", "shorts"]  # the last two are integers, and round the activations
MIN_WEIGHTS = 2**20  # a block with fewer is a toy or a test, and runs on PyTorch's own ops
ROUNDED_GROUP = 32  # the activations that share a scale once they are rounded to 8 bits


@dataclass(frozen=True)
class InstructionSet:
    """Describes a kind of CPU, by what its kernels may use."""

    name: str
    family: Literal["x86", "neon", "plain"]
    lanes: int  # 32-bit lanes in a vector
    registers: int
    flags: tuple[str, ...] = ()  # for the compiler
    dot: Literal["", "avx2", "vnni", "neon"] = ""  # its kind of integer dot products
    has_bf16: bool = False


_AVX2 = InstructionSet("avx2", "x86", 8, 16, ("-mavx2", "-mfma", "-mf16c"), "avx2")
_AVX512 = InstructionSet(
    "avx512", "x86", 16, 32, (*_AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"), "avx2"
)
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("plain", "plain", 4, 16),
        _AVX2,
        replace(_AVX2, name="avx2_vnni", dot="vnni"),
        _AVX512,
        replace(_AVX512, name="avx512_vnni", dot="vnni"),
        replace(_AVX512, name="avx512_bf16", dot="vnni", has_bf16=True),
        InstructionSet("neon", "neon", 4, 32, ("-march=armv8.2-a+dotprod",), "neon"),
    )
}


@dataclass(frozen=True)
class CpuSchedule:
    """Holds the choices for one file of C++ kernels. A tile of weights has `vectors * lanes` outputs."""

    instructions: InstructionSet
    arithmetic: Arithmetic
    vectors: int
    tile_inputs: int
    tile_rows: int  # the rows whose sums for a tile fit in registers
    tiles_ahead: int  # how far the prefetches run ahead, which is best at a little over 4 KiB
    strip: int = 512  # the most outputs in a thread's task
    strip_rows: int = 192  # the most rows for which a tile is unpacked once
    few_rows: int = 16  # up to this many, reading the weights takes longer than multiplying by them

    @property
    def rounds(self) -> bool:
        """Whether activations are rounded to 8 bits."""
        return self.arithmetic in ("bytes", "shorts")


def has_reader(spec: BlockSpec) -> bool:
    """Tell whether C++ kernels can read a spec's tokens and weights. They cannot read float64, for one."""
    if torch.float64 in {spec.dtype, spec.out_dtype, *(operand.dtype for operand in spec.operands)}:
        return False
    if not spec.format:
        views = zip(spec.shared, (each.weight for each in spec.projections), strict=False)
        return all(spec.operands[own.operand].dtype == spec.operands[other.operand].dtype for own, other in views)
    storage = spec.format.storage
    is_known = storage.bits == 4 and storage.per_word <= 4 if storage.is_packed else storage.group % BLOCK == 0
    return is_known and not spec.shared


def repays_compiling(spec: BlockSpec) -> bool:
    """Tell whether a block is large enough to be worth the second or two that compiling its kernels takes."""
    return spec.experts * _expert_size(spec) >= MIN_WEIGHTS


def rounds_on_cpu(dtype: torch.dtype, form: Format) -> bool:
    """Tell whether a model in `dtype` that is quantised to `form` lets a CPU round its activations, in eval mode."""
    return dtype.itemsize == 2 and not form.keeps_float_tokens


def rows_for_torch(spec: BlockSpec, schedule: CpuSchedule, features: Mapping[str, object]) -> float:
    """Return the number of rows for each expert from which torch's matmul is quicker than ours, or infinity.

    It soon is where it has instructions that our kernels lack, such as AMX. With the same instructions it is only for
    large matmuls, which it blocks better for the caches. `features` are the CPU's, as torch names them.
    """
    instructions, is_bf16 = schedule.instructions, spec.dtype == torch.bfloat16
    amx = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(spec.dtype, "")
    if instructions.lanes == 16 and features.get(amx):
        return 128 if schedule.rounds else 16
    has_dtype = spec.dtype == torch.float32 or (is_bf16 and (instructions.has_bf16 or features.get("bf16")))
    if schedule.rounds or not has_dtype:
        return math.inf
    has_same_instructions = instructions.family == "x86" and is_bf16 == (schedule.arithmetic == "bf16")
    return 192 if has_same_instructions and _expert_size(spec) <= 2**23 else 48


def _expert_size(spec: BlockSpec) -> int:
    return spec.inner * (len(spec.branches) * spec.hidden + spec.out_features)


def choose_for_cpu(spec: BlockSpec, instructions: InstructionSet) -> CpuSchedule:
    """Return the arithmetic and the tiles for a spec's kernels on one kind of CPU."""
    arithmetic = _arithmetic(spec, instructions)
    is_rounded, is_avx512 = arithmetic in ("bytes", "shorts"), instructions.lanes == 16
    # A result takes a register, and with rounding a second: for an integer sum and for a float.
    if instructions.family == "neon":
        vectors, rows = 4, 3 if is_rounded else 5
    elif is_avx512 and arithmetic == "shorts" and spec.format and spec.format.storage.is_packed:
        vectors, rows = 4, 4  # its sums are long enough for the floats to wait in memory
    else:
        vectors, rows = 2, 3 if is_rounded and not is_avx512 else 6
    # Memory is slow to stream from over 32 places at once, and a matrix of [inputs, outputs] has one for each input.
    lies_by_input = any(each.weight.in_stride > each.weight.out_stride for each in spec.projections)
    tile_inputs = BLOCK if spec.format else 32 if lies_by_input else 64
    bits = spec.format.storage.bits if spec.format else 8 * spec.operands[spec.down.weight.operand].dtype.itemsize
    tile_bytes = vectors * instructions.lanes * tile_inputs * bits // 8
    return CpuSchedule(instructions, arithmetic, vectors, tile_inputs, rows, 1 + max(2, 4096 // tile_bytes))


def _arithmetic(spec: BlockSpec, instructions: InstructionSet) -> Arithmetic:
    if not spec.format:
        dtypes = {spec.dtype, *(spec.operands[each.weight.operand].dtype for each in spec.projections)}
        return "bf16" if instructions.has_bf16 and dtypes == {torch.bfloat16} else "fp32"
    storage = spec.format.storage
    if not (spec.rounds_on_cpu and spec.dtype.itemsize == 2 and instructions.dot):
        return "fp32"
    if storage.dtype == torch.int8:  # without VNNI, x86 adds two products of bytes in 16 bits, which can overflow
        return "shorts" if instructions.dot == "avx2" else "bytes"
    if storage.dtype == torch.float8_e4m3fn:  # its reader shifts each 16 bits by their own count, which AVX2 cannot
        return "shorts" if instructions.lanes == 16 else "fp32"
    if storage.per_word != 4:
        return "fp32"
    return "bytes" if small_integers(storage) else "shorts" if instructions.family == "x86" else "fp32"


def code_values(storage: WeightFormat) -> tuple[float, ...]:
    """Return the value of each code of a 4-bit format."""
    return storage.table or tuple(storage.least + code for code in range(16))


def small_integers(storage: WeightFormat) -> int:
    """Return the factor, 1 or 2, that turns a 4-bit format's values into integers from -16 to 16, or else 0."""
    values = code_values(storage)
    return next((n for n in (1, 2) if all((n * each) % 1 == 0 and abs(n * each) <= 16 for each in values)), 0)


def inputs_with_one_scale(spec: BlockSpec) -> int:
    """Return the length of the runs in a tile's `BLOCK` inputs within which a quantised weight's scale is the same."""
    assert spec.format
    return math.gcd(spec.format.group, BLOCK)
