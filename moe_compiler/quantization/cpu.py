"""Torch's packed matmuls for CPUs. They are private API, and are used nowhere else."""

from __future__ import annotations

import functools
import math
import platform

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..lowering.spec import BLOCK, WORDS, Format
from . import formats

_FEW_ROWS = 2  # only bf16 is vectorised; in other dtypes, more rows than this are quicker by dequantising
_arm_packs = WeakIdKeyDictionary()


def is_arm() -> bool:
    return torch.backends.kleidiai.is_available()


def packing() -> str:
    """The instruction set whose layout `repack` gives; empty if this CPU reads the stored layout."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return torch.backends.cpu.get_cpu_capability() if is_x86 and not is_arm() else ""


def packed_group(form: Format) -> int:
    return math.gcd(form.group, BLOCK)


def repack(words: Tensor) -> Tensor:
    """One matrix of stored int4 words, in this CPU's layout, under the same shape. Its rows are a multiple of 16."""
    packed = torch._convert_weight_to_int4pack_for_cpu(formats.unpack(words).int(), 1)
    return packed.view(torch.int16).unflatten(1, (-1, WORDS)).transpose(0, 1)


def unpack(packed: Tensor) -> Tensor:
    """The inverse of `repack`."""
    return formats.pack(_nibbles(_bytes(packed))[_places(packed.shape[1], BLOCK * len(packed))])


def _bytes(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1).flatten(1).view(torch.uint8)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten()


@functools.lru_cache(maxsize=2)
def _places(width: int, depth: int) -> Tensor:
    """Where each weight lies among the packed nibbles. Torch does not say, so pack each hex digit of the index."""
    index = torch.arange(width * depth, dtype=torch.int32, device="cpu")
    sources = torch.zeros_like(index)
    for shift in range(0, (width * depth).bit_length(), 4):
        digits = (index >> shift & 15).view(width, depth)
        sources |= _nibbles(torch._convert_weight_to_int4pack_for_cpu(digits, 1)).int() << shift
    return torch.empty_like(index).index_put_((sources,), index).view(width, depth)


def linear(rows: Tensor, values: Tensor, scales: Tensor, form: Format, owner: Tensor) -> Tensor | None:
    """None if there is no packed matmul for these, or it would be slow. `values` is a view of `owner`."""
    is_quick = rows.dtype == torch.bfloat16 or (len(rows) <= _FEW_ROWS and rows.dtype != torch.float64)
    if not rows.is_cpu or form.name == "fp8_block":
        return None
    if form.name == "int8":
        if not (is_quick and values.is_contiguous() and values.shape[1] % 64 == 0):
            return None
        product = torch._weight_int8pack_mm(rows.contiguous(), values, rows.new_full((len(values),), 2**-7))
        return (product * (scales.T * 2**7)).to(rows.dtype)  # the matmul would round the scales to 16 bits
    width, depth = values.shape[1], BLOCK * len(values)
    rows = rows.contiguous() if rows.shape[1] == depth else F.pad(rows, (0, depth - rows.shape[1]))
    if form.packing and is_quick:
        with_zeros = scales.as_strided((scales.shape[1], width, 2), (2 * width, 2, 1))
        return torch._weight_int4pack_mm_for_cpu(rows, _bytes(values), form.group, with_zeros.to(rows.dtype))
    if is_arm() and not form.packing and rows.dtype != torch.float64 and depth % (form.group or depth) == 0:
        sizes = (form.group or depth, depth, width)
        return torch.ops.aten._dyn_quant_matmul_4bit(rows.float(), _arm_pack(values, scales, owner, *sizes), *sizes).to(
            rows.dtype
        )
    return None


def _arm_pack(values: Tensor, scales: Tensor, owner: Tensor, group: int, depth: int, width: int) -> Tensor:
    """Kept beside the stored values: nothing gets those back out of it."""
    version, place = 0 if owner.is_inference() else owner._version, (values.data_ptr(), scales.data_ptr())
    if _arm_packs.get(owner, (None,))[0] != version:
        _arm_packs[owner] = version, {}
    packs = _arm_packs[owner][1]
    if place not in packs:
        nibbles, dtype = formats.unpack(values).to(torch.uint8), torch.float32 if group == depth else torch.bfloat16
        pairs, scales = nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales.to(dtype).contiguous()
        packs[place] = torch.ops.aten._dyn_quant_pack_4bit_weight(pairs, scales, None, group, depth, width)
    return packs[place]
