"""Check whether the fast kernels for 4-bit weights can represent a block's scales.

The grouped matmuls convert each scale to the tokens' 16-bit dtype, and scale two weights in one instruction. That is
wrong for a scale that does not survive the conversion. Such blocks get the kernels for unaligned weights, which scale
each weight in fp32. The kernels for decoding, for training and for LoRA are right for any scale.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.matmuls import Matmul, down_matmul, segments, up_matmul
from ..lowering.ir.sizes import ceil_div
from . import rounding
from .matrices import Matrices
from .torch_state import version_of

# In bf16, the kernels multiply an MXFP4 or NF4 scale by up to 2^63. With fp8 activations, they sum relative to a row's
# largest scale in fp32. Both are exact for scales from 1 / _SCALE_LIMIT to _SCALE_LIMIT.
_SCALE_LIMIT = 2.0**48
_FP16_PRECISION, _FP16_LEAST_ERROR = 2.0**-11, 2.0**-25  # what rounding a weight to fp16 may cost in any case

# The checks' results, keyed by the storage of the scales, since callers may make a new view of it for each call.
_verdicts: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, bool]]] = weakref.WeakKeyDictionary()


def forget() -> None:
    """Clear the cached results of the scale checks, so that all scales are checked again.

    This is needed after writing to tensors that were made in inference mode, which have no version counter.
    """
    _verdicts.clear()


class ScaleCheck:
    """Checks whether the scales of one spec's 4-bit weights are in the range that the fast kernels can handle.

    A check synchronises with the device, so its result is cached until the weights or the scales change.
    """

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self._spec, self._device, self._at_risk = spec, device, list[tuple[Matmul, int, int]]()
        places = spec.group(range(spec.tensor_count))
        for matmul in (up_matmul(spec), down_matmul(spec)):
            projection = matmul.projections[0][1]
            if projection.scales and _may_not_fit(spec, spec.operands[projection.scales.operand].dtype):
                self._at_risk.append(
                    (matmul, places[projection.weight.operand][0], places[projection.scales.operand][0])
                )

    def fits(self, tensors: Sequence[Tensor], in_fp8: Container[str]) -> bool:
        """Tell whether these quantised weights' scales are in range for the fast kernels, which do not scale in fp32.

        The answer is cached until the tensors change. `in_fp8` names the matmuls that run in fp8. While a CUDA graph is
        captured, unchecked scales give False.
        """
        for matmul, values_at, scales_at in self._at_risk:
            values, scales = tensors[values_at], tensors[scales_at]
            if (known := _verdicts.get(storage := scales.untyped_storage())) is None:
                known = _verdicts[storage] = {}
            is_fp8 = matmul.name in in_fp8
            key = self, scales_at, scales.storage_offset(), is_fp8
            state = version_of(scales), version_of(values), id(values.untyped_storage()), values.storage_offset()
            if (entry := known.get(key)) is None or entry[0] != state:
                if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return False  # the check would synchronise, which graph capture forbids
                verdict = scales.is_meta or _scales_fit(self._spec, matmul, tensors, is_fp8, self._device)
                entry = known[key] = state, verdict
            if not entry[1]:
                return False
        return True


def _may_not_fit(spec: BlockSpec, stored: torch.dtype) -> bool:
    """Tell whether packed weights' scales of dtype `stored` could be out of range for kernels that scale in 16 bits."""
    form = spec.format
    if not (form and form.storage.is_packed and form.group and spec.dtype.itemsize == 2):
        return False
    if form.storage.scale_code:
        return form.storage.scale_code == "e8m0"
    return bool(form.storage.table) if spec.dtype == torch.bfloat16 else stored != torch.float16


@torch.no_grad()
def _scales_fit(spec: BlockSpec, matmul: Matmul, tensors: Sequence[Tensor], is_fp8: bool, device: torch.device) -> bool:
    """Read one matmul's quantisation scales, and tell whether kernels that scale in 16 bits or fp8 can represent them.

    A scale that is too small is accepted if its weights are all zero.
    """
    form, matrices, (segment,) = spec.format, Matrices(spec, tensors), segments(matmul)
    assert form
    scales = rounding.scale_values(matrices.quantized(matmul, segment)[1].to(device), form.storage).float().abs()
    if is_fp8 or spec.dtype == torch.bfloat16:
        too_large, too_small = scales > _SCALE_LIMIT, scales < 1 / _SCALE_LIMIT
    else:
        errors = (scales.half().float() - scales).abs()
        too_large = ~errors.isfinite()
        too_small = (errors > _FP16_PRECISION * scales) & (errors * -form.storage.least > _FP16_LEAST_ERROR)
    if too_large.any():  # even in a group of zeros, which would give NaN
        return False
    # A scale that is too small does no harm to a group of zeros, and padding has many of those.
    too_small = too_small[..., : ceil_div(matmul.size_k, form.group)]
    for expert in too_small.flatten(1).any(1).nonzero().flatten().tolist():
        group_of_input = torch.arange(matmul.size_k, device=scales.device) // form.group
        if (too_small[expert][:, group_of_input] & (matrices.dense(matmul, segment, expert) != 0).to(device)).any():
            return False
    return True
