"""Converts a block's int4 codes and scales between their documented layout and that of torch's int4 CPU matmul.

Repacked codes are `[experts, outputs, entries, words]`, and repacked scales have a zero point beside each. Both are
contiguous, as FSDP requires.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..runtime import packed_cpu, rounding
from .as_bytes import MATRICES, SCALES, is_sharded, on_shards

NAMES = MATRICES + SCALES


def packed(name: str, tensor: Tensor, spec: BlockSpec, form: Format) -> Tensor:
    """Repack the codes or scales `name` for this CPU. Raises `ValueError` unless they have their documented shape."""
    depth, width = _sizes(name, spec, form)
    sizes = (depth // BLOCK, width, form.storage.words) if name in MATRICES else (form.groups(depth), width)
    if tensor.shape[1:] != sizes:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and the model's is {[spec.experts, *sizes]}")
    group = packed_cpu.packed_group(form)

    def scales(part: Tensor) -> Tensor:
        part = part.repeat_interleave(rounding.group_within(form, depth) // group, 1)[:, : depth // group]
        return torch.stack([part, torch.zeros_like(part)], -1)

    def codes(part: Tensor) -> Tensor:
        return _transposed_by_expert(lambda matrix: packed_cpu.repack(matrix.cpu()).transpose(0, 1), part)

    return _on_experts(codes if name in MATRICES else scales, tensor)


def unpacked(name: str, tensor: Tensor, spec: BlockSpec, form: Format) -> Tensor:
    """Return the repacked codes or scales `name` in their documented layout, undoing `packed`."""
    step = (form.group or _sizes(name, spec, form)[0]) // packed_cpu.packed_group(form)

    def codes(part: Tensor) -> Tensor:
        return _transposed_by_expert(lambda matrix: packed_cpu.unpack(matrix.transpose(0, 1)), part)

    return _on_experts(codes if name in MATRICES else lambda part: part[:, ::step, :, 0].contiguous(), tensor)


def _sizes(name: str, spec: BlockSpec, form: Format) -> tuple[int, int]:
    """Return the padded number of inputs, and the number of outputs, of the matrix that `name` belongs to."""
    if name.startswith("w13"):
        return form.padded(spec.hidden), len(spec.branches) * spec.inner
    return form.padded(spec.inner), spec.out_features


def _transposed_by_expert(convert: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """Convert each expert's codes by a function that swaps their first two axes."""
    result = stack.new_empty(stack.transpose(1, 2).shape)
    for expert, matrix in enumerate(() if stack.is_meta else stack):
        result[expert] = convert(matrix)
    return result


def _on_experts(convert: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    if is_sharded(tensor) and not all(each.is_replicate() or each.is_shard(0) for each in tensor.placements):
        raise ValueError("int4 weights that are laid out for the CPU can be sharded only by expert")
    return on_shards(convert, tensor)
