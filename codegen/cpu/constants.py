"""Prints the constants and type names that the fixed parts of a C++ file refer to."""

from __future__ import annotations

import math
import struct

import torch

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import WeightFormat
from moe_compiler.lowering.schedule.cpu import (
    ROUNDED_GROUP,
    CpuSchedule,
    code_values,
    inputs_with_one_scale,
    small_integers,
)

TYPES = {
    torch.float32: "float",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.float8_e4m3fn: "E4M3",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.int16: "uint16_t",  # packed words, which have no sign
}
_FLOAT_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity in fp32


def literal(value: float) -> str:
    """Return C++ source for the nearest fp32 number, which may be infinite or NaN."""
    if math.isnan(value):
        return '__builtin_nanf("")'
    if abs(value) >= _FLOAT_OVERFLOW:
        return "-__builtin_inff()" if value < 0 else "__builtin_inff()"
    rounded = struct.pack("f", value)
    (nearest,) = struct.unpack("f", rounded)
    shortest = (float(f"{nearest:.{digits}g}") for digits in range(1, 10))
    return next(f"{each!r}f" for each in shortest if abs(each) < _FLOAT_OVERFLOW and struct.pack("f", each) == rounded)


def block_sizes(spec: BlockSpec) -> str:
    """Return the definitions of a block's sizes."""
    return (
        f"constexpr int HIDDEN = {spec.hidden:d}, INNER = {spec.inner:d}, OUT_FEATURES = {spec.out_features:d};\n"
        f"constexpr int EXPERTS = {spec.experts:d}, TOP_K = {spec.top_k:d};\n"
        f"constexpr int ALL_EXPERTS = {spec.all_experts:d}, SLOTS = {spec.slots:d};  // with any shared expert\n"
        f"constexpr float SCALE = {literal(spec.scale)};  // of each token's sum\n"
    )


def tiles(schedule: CpuSchedule) -> str:
    """Return the definitions of the vectors' length and of the tiles."""
    lanes = schedule.instructions.lanes
    calls = [f"f({lane})" for lane in range(lanes)]
    each_lane = ", \\\n                     ".join(", ".join(calls[first : first + 8]) for first in range(0, lanes, 8))
    text = (
        f"constexpr int LANES = {lanes};\n#define EACH_LANE(f) {each_lane}\n\n"
        "// A tile of weights has VECTORS vectors of outputs and TILE_INPUTS inputs. It takes TILE_ROWS rows at once.\n"
        f"constexpr int VECTORS = {schedule.vectors}, TILE_INPUTS = {schedule.tile_inputs}, "
        f"TILE_ROWS = {schedule.tile_rows};\n"
        "constexpr int TILE_OUTPUTS = VECTORS * LANES;\n"
        f"constexpr int STRIP = {schedule.strip}, STRIP_ROWS = {schedule.strip_rows}, FEW_ROWS = {schedule.few_rows};\n"
        f"constexpr int TILES_AHEAD = {schedule.tiles_ahead};  // of prefetching\n"
    )
    if schedule.rounds and schedule.instructions.dot == "vnni":
        prefix = "" if lanes == 16 else "%{vex%} "
        text += f'#define VNNI_PREFIX "{prefix}"  // chooses between the encodings of AVX-512 and of AVX\n'
    return text


def types(spec: BlockSpec, schedule: CpuSchedule) -> str:
    """Return the names of the tensors' types, and the description of any quantised format."""
    lines = [
        "typedef const void* const* Tensors;  // the addresses of the experts' tensors",
        f"typedef {TYPES[spec.dtype]} Token;",
        f"typedef {TYPES[spec.out_dtype]} Output;",
    ]
    if spec.format:
        storage, scaled = spec.format.storage, inputs_with_one_scale(spec)
        lines += [
            "",
            f"// The weights are {storage.name}: a code's value, less any zero point, times a scale.",
            f"typedef {TYPES[storage.dtype]} Word;",
            f"constexpr int SCALED = {scaled};  // a tile's inputs have one scale for each so many",
            f"constexpr bool HAS_ZEROS = {str(storage.has_zeros).lower()};",
        ]
        if schedule.rounds:
            lines += [f"constexpr int SUMMED = {min(scaled, ROUNDED_GROUP)};", *_integer_codes(storage, schedule)]
        elif storage.is_packed:
            values = list(map(literal, code_values(storage)))
            lines += ["constexpr float CODE_VALUES[16] = {", *_rows(values[:8], values[8:]), "};"]
    return "\n".join(lines) + "\n"


def _integer_codes(storage: WeightFormat, schedule: CpuSchedule) -> list[str]:
    """Return the definitions with which codes become integers: a value is `(integer - BIAS) * UNIT`."""
    if not storage.is_packed:
        is_unsigned = schedule.instructions.dot == "vnni" and schedule.arithmetic == "bytes"
        return [f"constexpr int BIAS = {128 if is_unsigned else 0};"]
    values, in_bytes = code_values(storage), schedule.arithmetic == "bytes"
    factor = small_integers(storage) if in_bytes else (2**15 - 1) / max(map(abs, values))
    bias = round(-factor * min(values)) if in_bytes else 0
    integers = [round(factor * each) + bias for each in values]
    planes = [[str(each >> 8 * byte & 255) for each in integers] for byte in range(1 if in_bytes else 2)]
    return [
        "// A code's value is (integer - BIAS) * UNIT. CODE_BYTES has each byte of the integers, the lowest first.",
        f"constexpr int BIAS = {bias + 8 if storage.has_zeros else bias};",
        f"constexpr float UNIT = {literal(1 / factor)};",
        f"constexpr bool IS_LINEAR = {str(integers == list(range(16))).lower()};  // each integer is its code",
        "constexpr uint8_t CODE_BYTES[][16] = {",
        *(f"    {{{', '.join(plane)}}}," for plane in planes),
        "};",
    ]


def _rows(*rows: list[str]) -> list[str]:
    return [f"    {', '.join(row)}," for row in rows]
