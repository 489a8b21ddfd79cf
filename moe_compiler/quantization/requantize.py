"""Rounds changed weights into the format that their block already has, including those that only checkpoints bring."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir.formats import BLOCK, FP8_BLOCK, FP8_GROUP, Format
from ..lowering.ir.sizes import ceil_div
from ..lowering.ir.stacked import row_axis
from ..runtime import rounding
from .coded import Coded, each_expert

_LARGEST_E4M3 = torch.finfo(torch.float8_e4m3fn).max


def rounded_rows(
    matrix: Tensor, projections: Sequence[range], stored: Mapping[str, Tensor], form: Format
) -> Iterator[tuple[Tensor, Tensor]]:
    """Quantise some rows of an expert's matrix, and yield (a view of a stored tensor, its new values) for each tensor.

    `projections` are adjacent ranges of rows. Rows that share a scale with them are rounded too. `stored` has the
    matrix's present tensors, by the suffix of their names. Raises `ValueError` for a weight that is not finite, or
    would not be once it is rounded.
    """
    step, depth = form.storage.scale_rows, matrix.shape[1]
    for rows in projections if form.storage == FP8_GROUP else [range(projections[0].start, projections[-1].stop)]:
        first, last = rows.start // step, ceil_div(rows.stop, step)
        tensors = _rounded(weights := matrix[first * step : last * step], form, stored["_scale"].dtype)
        (coded,) = each_expert({f"w{suffix}": each[None] for suffix, each in tensors.items()}, "w", form, depth)
        if not (weights.isfinite().all() and coded.weights(form, matrix.dtype).isfinite().all()):
            raise ValueError(f"new expert weights are not all finite, or {form.name} rounds some beyond {matrix.dtype}")
        for suffix, tensor in tensors.items():
            axis = 0 if suffix == "_global_scale" else row_axis(form, is_scale=bool(suffix))
            yield stored[suffix].narrow(axis, first if suffix else first * step, tensor.shape[axis]), tensor


def _rounded(matrix: Tensor, form: Format, scales_dtype: torch.dtype) -> dict[str, Tensor]:
    """Quantise a matrix by rounding to nearest, and return its stored tensors by the suffix of their names."""
    if form.storage.has_zeros:
        return _with_zero_points(matrix.float(), form, scales_dtype).stored(form)
    if form.storage.has_global_scales:
        return _with_global_scale(matrix.float(), form).stored(form)
    if form.storage == FP8_GROUP:  # a checkpoint holds it as blocks within each projection
        values, scales = rounding.quantize(matrix, replace(form, name=FP8_BLOCK.name))
        return Coded(values, scales.repeat_interleave(BLOCK, 0)[: len(matrix)]).stored(form)
    # The matrix's dtype tells `quantize` which dtype to round the scales to.
    values, scales = rounding.quantize(matrix.to(scales_dtype) if form.storage.has_16_bit_scales else matrix, form)
    return {"": values, "_scale": scales}


def _groups(matrix: Tensor, form: Format) -> Tensor:
    """Return a matrix as `[outputs, groups, inputs of a group]`, with zeros to fill the last group."""
    group = rounding.group_within(form, matrix.shape[1])
    return F.pad(matrix, (0, -matrix.shape[1] % group)).unflatten(1, (-1, group))


def _with_zero_points(matrix: Tensor, form: Format, scales_dtype: torch.dtype) -> Coded:
    """Quantise a matrix to codes, scales and zero points. Each group's range, with 0, is spread over all codes."""
    groups, least, largest = _groups(matrix, form), form.storage.least, form.storage.largest
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    smallest = torch.finfo(scales_dtype).smallest_normal * torch.finfo(scales_dtype).eps
    scales = ((high - low) / (largest - least)).clamp(min=smallest).to(scales_dtype)
    zeros = (least - low / scales).round().clamp(least, largest)
    values = ((groups / scales[..., None]).round() + zeros[..., None]).nan_to_num(0).clamp(least, largest)
    return Coded((values - least).flatten(1)[:, : matrix.shape[1]].to(torch.uint8), scales, zeros.to(torch.int8))


def _with_global_scale(matrix: Tensor, form: Format) -> Coded:
    """Give the matrix the one factor with which its largest group's scale is e4m3's largest value, as NVFP4 has it."""
    groups, storage = _groups(matrix, form), form.storage
    largest = groups.abs().amax(2) / storage.largest
    factor = (largest.max() / _LARGEST_E4M3).clamp(min=torch.finfo(torch.float32).tiny)
    scales = rounding.stored_scales((largest / factor).clamp(max=_LARGEST_E4M3), storage)
    steps = (groups / (rounding.scale_values(scales, storage) * factor)[..., None]).nan_to_num(0).flatten(1)
    sizes = steps.new_tensor(storage.table[: len(storage.table) // 2])  # the other codes are their negatives
    codes = torch.bucketize(steps.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2) + len(sizes) * (steps < 0)
    return Coded(codes[:, : matrix.shape[1]].to(torch.uint8), scales, None, factor.expand(len(matrix), 1))
