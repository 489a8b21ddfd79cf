"""Changes the spec of a call on quantised experts, so that its activations are not rounded to 8 bits."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..lowering.ir.block import BlockSpec
from ..runtime.torch_state import constant_when_compiling


@constant_when_compiling
def with_float_tokens(spec: str) -> str:
    """Return a spec's JSON with 8-bit activations turned off, as they are in calls with gradients or LoRA."""
    return _cached(spec)


@functools.lru_cache(maxsize=1024)
def _cached(spec: str) -> str:
    block = BlockSpec.parse(spec)
    if not (block.format and (block.format.quantizes_tokens or block.rounds_on_cpu)):
        return spec
    return replace(block, format=replace(block.format, quantizes_tokens=False), rounds_on_cpu=False).text
