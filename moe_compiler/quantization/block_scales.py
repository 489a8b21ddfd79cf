"""Reads an fp8 checkpoint's block scales into the layout of `QuantizedWeights`, for `load_state_dict`.

Scales that cannot be read correctly raise `ValueError`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..analysis.stores import STORE
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..lowering.ir.matmuls import Matmul, segments
from ..lowering.ir.operands import FLOAT_DTYPES, Operand, View
from ..lowering.ir.sizes import ceil_div

SUFFIX = "_scale_inv"  # how DeepSeek-V3's checkpoints, SGLang and transformers name a weight's block scales
_LARGEST_E4M3 = 0x7E  # the bits of 448


def fit(form: Format) -> bool:
    """Tell whether a format can hold a checkpoint's e4m3 weights and their 128 x 128 block scales unchanged."""
    return (form.storage.dtype, form.storage.scale_rows, form.group) == (torch.float8_e4m3fn, BLOCK, BLOCK)


def popped(state_dict: dict[str, Any], weight_key: str) -> Tensor | None:
    """Remove a weight's block scales from a state dict and return them in fp32, or return None if it has none.

    A byte `b` is UE8M0, and stands for `2^(b - 127)`.
    """
    if (scales := state_dict.pop(weight_key + SUFFIX, None)) is None:
        return None
    if scales.dtype not in (*FLOAT_DTYPES, torch.uint8, torch.float8_e8m0fnu):
        raise ValueError(f"{weight_key}{SUFFIX} is {scales.dtype}: scales must be floating, or UE8M0 in one byte each")
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def joined(spec: BlockSpec, matmul: Matmul, given: Mapping[int, Sequence[Tensor | None]], values: Tensor) -> Tensor:
    """Return one matmul's block scales, stacked over the experts, with the gate's rows before up's.

    `given` has the checkpoint's scales for each tensor of each of the spec's operands. `values` has the matmul's fp8
    weights, already stacked; they show whether gate and up were quantised together where the shapes do not.
    """
    runs, parts = segments(matmul), []
    if [name for run in runs for name in run.names] != matmul.results or runs[0].pairing == "interleaved":
        raise ValueError("fp8 weights must have the gate's rows together, and before up's")
    if len(runs) > 1 and matmul.width % BLOCK:
        raise ValueError(f"gate and up were quantised apart, so they need a multiple of {BLOCK} rows each")
    for run in runs:
        operand, rows = spec.operands[run.view.operand], len(run.names) * matmul.width
        if not _has_blocks_of_its_own(operand, run.view, spec.experts, rows, matmul.size_k):
            raise ValueError("fp8 weights must be [outputs, inputs], with no block of scales across two matrices")
        shape = (*operand.shape[:-2], *(ceil_div(size, BLOCK) for size in operand.shape[-2:]))
        found = [scales for scales in given[run.view.operand] if scales is not None and scales.shape == shape]
        if len(found) != len(given[run.view.operand]):
            apart = f" Gate and up that were quantised apart need a multiple of {BLOCK} rows each."
            hint = apart if len(run.names) > 1 and matmul.width % BLOCK else ""
            raise ValueError(f"each fp8 weight needs a `{SUFFIX}` of shape {list(shape)} beside it.{hint}")
        parts.append(torch.stack(found).view(spec.experts, -1, shape[-1]))
    is_ambiguous = len(runs[0].names) > 1 and matmul.width % BLOCK > BLOCK // 2  # both ways give one shape
    if is_ambiguous and not values.is_meta and not _were_quantised_together(values):
        raise ValueError(
            f"gate and up have {matmul.width} rows each, and seem to have been quantised apart, which needs a multiple "
            f"of {BLOCK}. If their blocks do run across both, load them under the keys of `{STORE}`"
        )
    return torch.cat(parts, 1)


def _has_blocks_of_its_own(operand: Operand, view: View, experts: int, rows: int, depth: int) -> bool:
    """Tell whether a weight tensor holds just one projection's matrices, with no 128 x 128 scale block across two.

    The matrices must be row-major, and in the order of the experts.
    """
    count = 1 if operand.per_expert else experts
    is_in_order = view == View(view.operand, 0, rows * depth if count > 1 else view.expert_stride, depth, 1)
    if not is_in_order or operand.strides[-2:] != (depth, 1) or operand.shape[-1] != depth:
        return False
    return torch.Size(operand.shape[:-1]).numel() == count * rows and (operand.shape[-2] == rows or rows % BLOCK == 0)


def _were_quantised_together(values: Tensor) -> bool:
    """Tell whether gate and up were quantised as one matrix, judging by their fp8 values.

    A scale takes its block's largest weight to 448. That must hold for blocks laid across both matrices, and fail for
    blocks laid on each by itself.
    """
    return _fill_their_range(values) and not all(map(_fill_their_range, values.chunk(2, 1)))


def _fill_their_range(values: Tensor) -> bool:
    """Tell whether each 128 x 128 block of stacked e4m3 values either reaches 448 in magnitude or is all zeros."""
    for rows in values.view(torch.uint8).split(BLOCK, 1):
        columns = (rows & 0x7F).amax(1)
        peaks = torch.stack([block.amax(1) for block in columns.split(BLOCK, 1)])
        if not ((peaks == _LARGEST_E4M3) | (peaks == 0)).all():
            return False
    return True
