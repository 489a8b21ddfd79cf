"""Reads the int4 weights in programs that earlier releases exported on x86, which are in the layout of torch's matmul.

That layout takes the outputs in blocks, and lists a block's codes input by input, two outputs in each byte. With AVX2
or AVX-512, a whole block pairs its first half with its second. Any other pairs neighbours.
"""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from ..lowering.ir.formats import INT4
from . import rounding


def in_documented_layout(words: Tensor, packing: str) -> Tensor:
    """Convert one matrix, `[entries, outputs, words]`, from the layout for the instruction set `packing`."""
    _warn_once()
    size, blocks = 64 if packing == "AVX512" else 32, []
    for block in words.transpose(0, 1).flatten(1).view(torch.uint8).split(size):
        pairs = block.reshape(-1, len(block) // 2).T
        pairs_halves = len(block) == size and packing in ("AVX2", "AVX512")
        blocks.append(torch.stack([pairs & 15, pairs >> 4], 0 if pairs_halves else 1).flatten(0, 1))
    return rounding.pack(torch.cat(blocks), INT4)


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "moe-compiler converts these int4 experts on each call: an earlier release laid them out for one kind of CPU. "
        "Export the model again.",
        stacklevel=2,
    )
