"""Turns off the rounding of tokens to 8 bits in the spec of a call."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..lowering.ir.block import BlockSpec
from ..runtime.torch_state import constant_when_compiling


@constant_when_compiling
def with_float_tokens(spec: str) -> str:
    """Return the JSON of a spec that computes as calls with gradients or LoRA do: without 8-bit activations."""
    return _cached(spec)


@functools.lru_cache(maxsize=1024)
def _cached(spec: str) -> str:
    block = BlockSpec.parse(spec)
    if not (block.format and block.format.quantizes_tokens):
        return spec
    return replace(block, format=replace(block.format, quantizes_tokens=False)).text
