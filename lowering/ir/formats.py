"""Describes each format of quantised weights as a record of its properties. docs/quantisation.md has the layouts.

Other code tests a format's properties, and never its name. docs/codegen.md says how to add a format.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from moe_compiler.lowering.ir.sizes import ceil_div

BLOCK = 128  # the features in one iteration over quantised weights: a packed entry, an 8-bit group, an fp8 block


@dataclass(frozen=True)
class WeightFormat:
    """Describes how a format stores weights. A weight is the value of its code, less any zero point, times its scale.

    Codes that are narrower than `dtype` are packed: `BLOCK` features make an entry of `words` words, and word `w` holds
    features `w`, `w + words` and so on, from its low bits up. A matrix is then `[entries, outputs, words]`.
    """

    name: str
    number: int  # stands for the format in state dicts, so it never changes
    dtype: torch.dtype  # of a stored word
    least: float  # the range of values that weights are rounded to
    largest: float
    per_word: int = 1  # codes in each stored word
    table: tuple[float, ...] = ()  # the value of each packed code; without one, code `c` is `least + c`
    scale_rows: int = 1  # output features that share a scale
    group: int = 0  # input features that share a scale, by default; 0 is all of them
    group_step: int = 0  # if set, the group may be any multiple of this
    scale_axes: tuple[Literal["rows", "groups"], ...] = ("rows", "groups")  # of one matrix's stored scales
    has_16_bit_scales: bool = False  # in a 16-bit model; otherwise they are fp32
    fits_scales: bool = False  # the quantiser refits each scale by least squares
    allows_power_of_two: bool = False  # `quantize` may round all scales to powers of two
    activations: tuple[str, ...] = ("float",)  # the kinds of activations that `quantize` offers, the default first
    scale_code: Literal["", "e8m0", "e4m3"] = ""  # if set, each scale is one byte of that kind
    has_zeros: bool = False  # an int8 zero point beside each scale
    has_global_scales: bool = False  # one more factor for each output feature, in fp32
    decodes_pairs: bool = False  # its reader has PTX that decodes two weights at a time
    can_round: bool = True  # `quantize` can produce the format; otherwise it comes only from checkpoints

    @property
    def is_packed(self) -> bool:
        return self.per_word > 1

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize // self.per_word

    @property
    def words(self) -> int:
        """The number of stored words that hold 128 (`BLOCK`) quantised weights."""
        return BLOCK // self.per_word

    @property
    def needs_whole_blocks(self) -> bool:
        """Whether a K loop must take `BLOCK` features in each iteration, to line up with the packing or the scales."""
        return self.is_packed or self.group > 0


FP8_BLOCK = WeightFormat(
    "fp8_block", 0, torch.float8_e4m3fn, -448, 448,
    scale_rows=BLOCK, group=BLOCK, allows_power_of_two=True, activations=("fp8", "float"), decodes_pairs=True,
)  # fmt: skip
INT8 = WeightFormat(
    "int8", 1, torch.int8, -127, 127,
    scale_axes=("rows",), activations=("float", "int8"), decodes_pairs=True,
)  # fmt: skip
INT4 = WeightFormat(
    "int4", 2, torch.int16, -8, 7, per_word=4, decodes_pairs=True,
    group=32, group_step=32, scale_axes=("groups", "rows"), has_16_bit_scales=True, fits_scales=True,
)  # fmt: skip
_E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_NORMAL_QUANTILES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
MXFP4 = WeightFormat(
    "mxfp4", 3, torch.int16, -6, 6, per_word=4, decodes_pairs=True,
    table=_E2M1, group=32, scale_axes=("groups", "rows"), activations=("float", "fp8"), scale_code="e8m0",
)  # fmt: skip
NF4 = WeightFormat(
    "nf4", 4, torch.int16, -1, 1, per_word=4, decodes_pairs=True,
    table=_NORMAL_QUANTILES, group=64, group_step=32, scale_axes=("groups", "rows"),
)  # fmt: skip
INT4_ASYMMETRIC = replace(INT4, name="int4_asymmetric", number=5, has_zeros=True, can_round=False)
NVFP4 = replace(
    MXFP4, name="nvfp4", number=6,
    group=16, activations=("float",), scale_code="e4m3", has_global_scales=True, can_round=False,
)  # fmt: skip
FP8_CHANNEL = WeightFormat(
    "fp8_channel", 7, torch.float8_e4m3fn, -448, 448,
    scale_axes=("rows",), activations=("fp8", "float"), decodes_pairs=True, can_round=False,
)  # fmt: skip
FP8_GROUP = WeightFormat(
    "fp8_group", 8, torch.float8_e4m3fn, -448, 448,
    group=BLOCK, scale_axes=("groups", "rows"), decodes_pairs=True, can_round=False,
)  # fmt: skip
FORMATS = {
    each.name: each for each in (FP8_BLOCK, INT8, INT4, MXFP4, NF4, INT4_ASYMMETRIC, NVFP4, FP8_CHANNEL, FP8_GROUP)
}


def format_stored_as(dtype: torch.dtype | None) -> WeightFormat | None:
    """Return the format to assume for a bare tensor of this dtype: the first that is stored in it, or None."""
    matches = [each for each in FORMATS.values() if each.dtype == dtype]
    return matches[0] if matches else None


@dataclass(frozen=True)
class Format:
    """A weight format with the options that a block chose. All fields but the last are part of a spec's JSON."""

    name: str
    group: int  # input features that share a scale; 0 is all of them
    quantizes_tokens: bool = False  # round the tokens to 8 bits too, where the GPU and the token count make that pay
    power_of_two: bool = False  # the tokens' scales are powers of two
    packing: str = ""  # set only in programs that earlier releases exported: see `runtime/old_exports.py`
    # The user asked for `activations="float"`, so not even a CPU may round them.
    keeps_float_tokens: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.name not in FORMATS:
            raise ValueError(f"unknown format {self.name!r}")
        step = self.storage.group_step
        if (self.group < 0 or self.group % step) if step else self.group != self.storage.group:
            raise ValueError(f"{self.name} has no groups of {self.group}")

    @property
    def storage(self) -> WeightFormat:
        return FORMATS[self.name]

    @property
    def token_storage(self) -> WeightFormat:
        """The 8-bit format that activations are quantised to: e4m3 if the weights are packed, and otherwise theirs."""
        return FP8_BLOCK if self.storage.is_packed else self.storage

    @property
    def scales_in_fp32(self) -> bool:
        """Whether each weight must be scaled in fp32. The group scale of an 8-bit code may be too small for 16 bits."""
        return self.group > 0 and not self.storage.is_packed

    @property
    def scales_outputs(self) -> bool:
        """Whether a forward matmul's result is scaled by output feature, after its loop."""
        return not self.group or self.storage.has_global_scales

    @property
    def label(self) -> str:
        return f"{self.name}, groups of {self.group}" if self.storage.group_step and self.group else self.name

    def padded(self, size_k: int) -> int:
        """Return how many input features are stored for a matrix that has `size_k` of them, counting padding."""
        return ceil_div(size_k, BLOCK) * BLOCK if self.storage.is_packed else size_k

    def groups(self, size_k: int) -> int:
        """Return the number of scale groups along K, for a matrix with `size_k` input features."""
        return ceil_div(self.padded(size_k), self.group) if self.group else 1


def in_whole_groups(width: int) -> int:
    """Return the padded width of 8-bit activations with `width` features: the next multiple of `BLOCK`.

    The padding is zeros, so that each group is one cache line and needs no mask.
    """
    return ceil_div(width, BLOCK) * BLOCK if width % BLOCK else width  # which keeps a `Size`'s name
