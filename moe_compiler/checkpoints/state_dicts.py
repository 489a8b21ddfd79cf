"""Reads fp8 experts that `load_state_dict` is given under a block's original keys, with the checkpoints' reader.

A state dict comes with no config, and its model's format is settled. So whatever would not fit `fp8_block` unchanged
raises `ValueError`, even where `from_pretrained` would choose another format for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..lowering.ir import formats
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..lowering.ir.matmuls import segments, up_matmul
from ..lowering.ir.operands import Operand
from ..quantization.coded import matmuls_of
from ..stores import STORE
from .experts import PackedExperts, axes_of, rows_of_block
from .readers import E4M3, EightBits, Reader, were_quantised_together
from .schemes import Scheme

SCALES = "_scale_inv"  # how DeepSeek-V3's checkpoints, SGLang and transformers name a weight's block scales
_LAYOUT = "fp8 weights must be [outputs, inputs], with no block of scales across two matrices"
_APART = f"gate and up that were quantised apart need a multiple of {BLOCK} rows each"


def read_fp8(spec: BlockSpec, keys: Sequence[str], entries: Mapping[str, Tensor], form: Format) -> dict[str, Tensor]:
    """Return a block's e4m3 weights and block scales, unrounded and by their names in a weight container.

    `keys` has the key in `entries` of each of the spec's tensors. Biases are not read.
    """
    if form.storage != formats.FP8_BLOCK:
        raise ValueError(f"the weights are in 8 bits already, and the model is {form.name}")
    scheme, operands = Scheme("fp8", form, blocks=((BLOCK, BLOCK),)), list(spec.operands)
    readers: dict[str, Reader] = {}
    # Gate and up share a tensor and each ends in a short block, so its scales depend on how they were quantised.
    is_joint = len(segments(up_matmul(spec))) < len(spec.branches) and spec.inner % BLOCK != 0
    for index in sorted({each.weight.operand for each in spec.projections}):
        stack = () if operands[index].per_expert else (spec.experts,)
        for key in spec.group(keys)[index]:
            if entries[key].dtype != E4M3:
                raise ValueError("fp8 weights must all be e4m3")
            try:
                EightBits(entries, key, scheme)  # checks the scales against the weight as it was given
            except ValueError as error:
                hint = f" ({_APART})" if is_joint and index == spec.up.weight.operand else ""
                raise ValueError(f"{error}{hint}") from None
            matrices = _as_matrices(entries, key, stack)
            readers[key] = EightBits(matrices, key, scheme)
            operands[index] = Operand.of(matrices[key], not stack)
    spec = replace(spec, operands=tuple(operands))
    _check_layout(spec, keys)
    packed = PackedExperts(spec, rows_of_block(spec, keys, readers))
    if packed.form.storage != form.storage:
        raise ValueError(f"fp8 weights must have the gate's rows together, and {_APART}")
    result = packed.read(entries[next(iter(readers))].device)
    is_ambiguous = is_joint and spec.inner % BLOCK > BLOCK // 2  # both ways give scales of one shape
    if is_ambiguous and not result["w13"].is_meta and not were_quantised_together(result["w13"]):
        raise ValueError(
            f"gate and up have {spec.inner} rows each, and seem to have been quantised apart, which needs a multiple "
            f"of {BLOCK}. If their blocks do run across both, load them under the keys of `{STORE}`"
        )
    return result


def _as_matrices(entries: Mapping[str, Tensor], key: str, stack: tuple[int, ...]) -> dict[str, Tensor]:
    """Return a weight and its scales by key, reshaped to `[*stack, rows, columns]`, as from `[experts * N, K]`."""
    values, scales = entries[key], entries[key + SCALES]
    if values.shape[:-2] != stack:
        rows, rest = divmod(values.shape[:-1].numel(), torch.Size(stack).numel())
        keeps_blocks = rows == values.shape[-2] or not (rows % BLOCK or values.shape[-2] % BLOCK)
        if rest or not keeps_blocks or not values.is_contiguous():
            raise ValueError(_LAYOUT)
        values, scales = (each.reshape(*stack, -1, each.shape[-1]) for each in (values, scales))
    return {key: values, key + SCALES: scales}


def _check_layout(spec: BlockSpec, keys: Sequence[str]) -> None:
    """Raise `ValueError` unless each weight's matrices are `[outputs, inputs]`, and in the order of the experts."""
    for _, matmul in matmuls_of(spec):
        for view in (projection.weight for _, projection in matmul.projections):
            operand, key = spec.operands[view.operand], spec.group(keys)[view.operand][0]
            is_in_order = operand.per_expert or spec.experts == 1 or view.expert_stride == operand.strides[0]
            if axes_of(spec, matmul, view, key).is_transposed or not is_in_order:
                raise ValueError(_LAYOUT)
