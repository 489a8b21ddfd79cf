"""Provides `permute`, `grouped_gemm` and `unpermute`: the steps of an MoE layer, for users who build their own."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import ID_DTYPES, check_count, check_tensor
from .lowering.ir.block import MAX_EXPERTS, MAX_TOP_K
from .lowering.ir.operands import FLOAT_DTYPES
from .lowering.schedule.choose import check_unchunked
from .ops import rows as row_ops

MAX_PADDING = 1024
_BYTE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)


class Permuted(NamedTuple):
    """The result of `permute`: the routed tokens grouped by expert, and the tables that locate them."""

    rows: Tensor  # [R, H]; zeros where there is no token
    row_map: Tensor  # [T, K] int32: the row of each slot, or -1
    offsets: Tensor  # [E + 1] int32: expert e has rows offsets[e] to offsets[e + 1], its padding included
    weights: Tensor | None  # [R]
    scales: Tensor | None  # [R, G]


def permute(
    x: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    *,
    topk_weights: Tensor | None = None,
    scales: Tensor | None = None,
    pad_to: int = 1,
) -> Permuted:
    """Copy each token to one row for each of its experts. Rows are grouped by expert, in the order of the tokens.

    Args:
        x: `[T, H]` tokens, in a floating dtype or in 8 bits.
        topk_ids: `[T, K]` integers. An id outside `[0, num_experts)`, such as -1, gets no row.
        topk_weights: `[T, K]` routing weights, to be permuted with the tokens.
        scales: `[T, G]` scales, such as those of fp8 tokens, to be permuted with the tokens.
        pad_to: each expert's rows are padded with zeros to a multiple of this.

    The result has as many rows as any routing could need, so that the host never waits for the device.
    """
    check_tensor("x", x, ("T", "H"), FLOAT_DTYPES + _BYTE_DTYPES)
    check_tensor("topk_ids", topk_ids, (x.shape[0], "K"), ID_DTYPES, x)
    check_count("topk_ids", topk_ids.shape[1], MAX_TOP_K, "experts for each token")
    check_count("num_experts", num_experts, MAX_EXPERTS, "experts")
    check_count("pad_to", pad_to, MAX_PADDING, "rows")
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, topk_ids.shape, FLOAT_DTYPES, x)
    if scales is not None:
        check_tensor("scales", scales, (x.shape[0], "G"), (*FLOAT_DTYPES, torch.uint8, torch.int32), x)
    check_unchunked(count := row_ops.padded_rows(topk_ids.numel(), num_experts, pad_to))

    row_map, offsets, order = row_ops.sort(topk_ids, num_experts, pad_to)
    if topk_weights is not None:  # an unused row has order -1, which selects the zero padded in front
        topk_weights = torch.nn.functional.pad(topk_weights.flatten(), (1, 0)).index_select(0, order + 1)
    if scales is not None:
        scales = row_ops.spread(scales, row_map, None, count, order)
    return Permuted(row_ops.spread(x, row_map, None, count, order), row_map, offsets, topk_weights, scales)


def grouped_gemm(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Compute `rows[offsets[e] : offsets[e + 1]] @ weight[e].T` for each expert `e`. Any later rows give zeros.

    Args:
        rows: `[R, H]`.
        weight: `[E, N, H]`, with any strides.
        offsets: `[E + 1]` integers that rise from 0, as `permute` returns them.
    """
    check_tensor("rows", rows, ("R", "H"), FLOAT_DTYPES)
    if isinstance(weight, Tensor) and torch.is_autocast_enabled(rows.device.type) and rows.dtype != torch.float64:
        rows, weight = (tensor.to(torch.get_autocast_dtype(rows.device.type)) for tensor in (rows, weight))
    check_tensor("weight", weight, ("E", "N", rows.shape[1]), [rows.dtype], rows)
    check_count("weight", weight.shape[0], MAX_EXPERTS, "experts")
    check_tensor("offsets", offsets, (weight.shape[0] + 1,), (torch.int32, torch.int64), rows)
    check_unchunked(rows.shape[0])
    return row_ops.grouped_gemm(rows, weight, offsets)


def unpermute(rows: Tensor, row_map: Tensor, topk_weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows, accumulating in fp32 in the order of its top-k slots. Returns `[T, H]`.

    Args:
        rows: `[R, H]`.
        row_map: `[T, K]`, as `permute` returns it. No row may appear twice. An entry outside `[0, R)` adds exactly
            zero.
        topk_weights: `[T, K]` factors for the rows.
    """
    check_tensor("rows", rows, ("R", "H"), FLOAT_DTYPES)
    check_tensor("row_map", row_map, ("T", "K"), (torch.int32, torch.int64), rows)
    check_count("row_map", row_map.shape[1], MAX_TOP_K, "rows for each token")
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, row_map.shape, FLOAT_DTYPES, rows)
    check_unchunked(rows.shape[0])
    check_unchunked(row_map.numel())
    return row_ops.combine(rows, row_map, topk_weights)
