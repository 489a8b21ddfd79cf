"""Defines the custom ops under `permute`, `grouped_gemm` and `unpermute`. Each one's gradient is made of the others.

A row is a routed token: one (token, expert) pair, in the order that groups the pairs by expert. A row map is `[tokens,
top_k]`, and gives each pair's row, or -1.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering.ir.block import Routing
from ..lowering.ir.operands import Operand
from ..lowering.schedule import row_programs as programs
from ..lowering.schedule.choose import unchunked_bucket
from ..lowering.schedule.program import Program
from ..lowering.schedule.target import TMA_ALIGNMENT
from ..runtime.loader import for_tma, has_kernels, kernels_of, uses_tf32
from ..runtime.portable import sort_pairs, without_autocast
from .cuda_graphs import keep_fallback_out_of_graphs


def _launch(schedule: Callable[..., Program], options: tuple[Hashable, ...], *tensors: Tensor) -> Any:
    return kernels_of("moe_rows", tensors[0].device)(schedule, options, *tensors)


def _by_token(schedule: Callable[..., Program], x: Tensor, row_map: Tensor, flags: Any, *tensors: Tensor | None) -> Any:
    """Launch a permute, unpermute or row-dot kernel, specialised for top-k and the width of `x`, and return its result.

    `schedule` builds the kernel's program. The tensors are made contiguous, and any None among them is left out.
    """
    given = (tensor.contiguous() for tensor in tensors if tensor is not None)
    return _launch(schedule, (row_map.shape[1], x.shape[1], *flags), *given)


def _max_rows(weight: Tensor, rows: int) -> int:
    """Return the upper end of the size bucket for which a grouped matmul of this many rows is scheduled."""
    return unchunked_bucket(Routing(len(weight), 1), rows, sum(weight.shape[1:]) * weight.element_size())


def _runs_kernels(*tensors: Tensor) -> bool:
    first = tensors[0]
    return all(map(Tensor.numel, tensors)) and has_kernels(first.dtype, first.device)


def _slots(row_map: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the token, top-k slot and value of each entry of `row_map` that lies in `[0, rows)`, as three vectors.

    `row_map` is `[tokens, top_k]`, and gives each (token, expert) pair's row once the pairs are sorted by expert.
    """
    token, slot = torch.where((row_map >= 0) & (row_map < rows))
    return token, slot, row_map[token, slot].long()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def padded_rows(pairs: int, experts: int, multiple: int) -> int:
    """Return the most rows that `pairs` (token, expert) pairs can need, with each expert's padded to a multiple."""
    return (pairs + experts * (multiple - 1)) // multiple * multiple


@torch.library.custom_op("moe_compiler::sort", mutates_args=())
def sort(ids: Tensor, experts: int, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the (token, expert) pairs by expert, stably, and pad each expert's rows to a multiple.

    Return the row map, the `experts + 1` offsets of the experts' rows, and the flat index of the pair in each row, or
    -1.
    """
    order = ids.new_full((padded_rows(ids.numel(), experts, multiple),), -1, dtype=torch.int32)
    if _runs_kernels(ids):
        routing = Routing(experts, ids.shape[1])
        options = (routing, unchunked_bucket(routing, len(ids)), multiple)
        row_map, offsets = _launch(programs.sort_program, options, ids.contiguous(), order)
        return row_map.view(ids.shape), offsets, order
    pairs, counts = sort_pairs(ids, experts)
    offsets = F.pad((-(-counts // multiple) * multiple).cumsum(0), (1, 0))
    rows = torch.arange(len(pairs), device=ids.device) + (offsets[:-1] - counts.cumsum(0) + counts).repeat_interleave(
        counts
    )
    row_map = order.new_full((ids.numel(),), -1).index_copy_(0, pairs, rows.int())
    return row_map.view(ids.shape), offsets.int(), order.index_copy_(0, rows, pairs.int())


@sort.register_fake
def _sort_shapes(ids: Tensor, experts: int, multiple: int) -> tuple[Tensor, ...]:
    shapes = (ids.shape, (experts + 1,), (padded_rows(ids.numel(), experts, multiple),))
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@torch.library.custom_op("moe_compiler::spread", mutates_args=())
def spread(x: Tensor, row_map: Tensor, weights: Tensor | None, rows: int, order: Tensor | None) -> Tensor:
    """Return `[rows, hidden]` with token `t` copied to each row `row_map[t, k]`, times `weights[t, k]` if given.

    Unused rows are zero. With `order`, each row's pair or -1, the kernel clears just those, instead of the whole result
    first.
    """
    bits = x.view(torch.uint8) if x.dtype.itemsize == 1 else x
    uses_kernels = rows > 0 and _runs_kernels(bits, row_map)
    y = (bits.new_empty if uses_kernels and order is not None else bits.new_zeros)((rows, x.shape[1]))
    if uses_kernels:
        options = (weights is not None, order is not None)
        _by_token(programs.spread_program, x, row_map, options, bits, row_map, y, weights, order)
    else:
        token, slot, row = _slots(row_map, rows)
        y[row] = bits[token] if weights is None else (_wide(x[token]) * weights[token, slot, None]).to(x.dtype)
    return y.view(x.dtype)


@torch.library.custom_op("moe_compiler::combine", mutates_args=())
def combine(y: Tensor, row_map: Tensor, weights: Tensor | None) -> Tensor:
    """Return, for each token `t`, the sum over slots `k` of `y[row_map[t, k]]`, times `weights[t, k]` if given."""
    if _runs_kernels(y, row_map):
        out = y.new_empty((len(row_map), y.shape[1]))
        _by_token(programs.combine_program, y, row_map, (weights is not None,), y, row_map, out, weights)
        return out
    total = _wide(y.new_zeros((len(row_map), y.shape[1])))
    for slot in range(row_map.shape[1]):  # one slot at a time, so that the sum's order is fixed on any device
        token, _, row = _slots(row_map[:, slot : slot + 1], len(y))
        total.index_add_(
            0, token, _wide(y[row]) * (1 if weights is None else weights[token, slot, None].to(total.dtype))
        )
    return total.to(y.dtype)


@torch.library.custom_op("moe_compiler::row_dots", mutates_args=())
def row_dots(x: Tensor, y: Tensor, row_map: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the `[tokens, top_k]` dot products of `x[t]` with `y[row_map[t, k]]`, or zero if there is no such row."""
    if _runs_kernels(x, y, row_map):
        like, known = x.new_empty(row_map.shape, dtype=dtype), torch.where(row_map < len(y), row_map, -1)
        return _by_token(programs.row_dots_program, x, row_map, (), x, y, known, like)
    token, slot, row = _slots(row_map, len(y))
    dots = (_wide(x[token]) * y[row]).sum(1).to(dtype)
    return dots.new_zeros(row_map.shape).index_put_((token, slot), dots)


def _groups(offsets: Tensor, rows: int) -> list[tuple[int, slice]]:
    """Return (expert, slice of rows) for each expert that has rows. This reads the offsets on the host."""
    ends = offsets[1:].clamp(0, rows).cummax(0).values.tolist()
    return [
        (expert, slice(*span)) for expert, span in enumerate(zip([0, *ends], ends, strict=False)) if span[0] < span[1]
    ]


@torch.library.custom_op("moe_compiler::grouped_gemm", mutates_args=())
@without_autocast
def grouped_gemm(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each expert's rows by the transpose of its matrix in `weight`. Any later rows give zeros."""
    if _runs_kernels(rows, weight):
        y, aligned = rows.new_empty((len(rows), weight.shape[1])), weight.data_ptr() % TMA_ALIGNMENT == 0
        options = (Operand.of(weight), _max_rows(weight, len(rows)), aligned, uses_tf32(weight.dtype))
        _launch(programs.grouped_gemm_program, options, for_tma(rows), offsets.contiguous(), y, weight)
        return y
    y = rows.new_zeros((len(rows), weight.shape[1]))
    for expert, part in _groups(offsets, len(rows)):
        y[part] = F.linear(rows[part], weight[expert])
    return y


@torch.library.custom_op("moe_compiler::grouped_outer", mutates_args=())
@without_autocast
def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Return `left.T @ right` over each expert's rows, stacked by expert. This is a grouped GEMM's weight gradient."""
    shape = (len(offsets) - 1, left.shape[1], right.shape[1])
    if _runs_kernels(left, right):
        total = left.new_empty(shape)
        shapes = (Operand.of(total), _max_rows(total, len(left)), uses_tf32(total.dtype))
        _launch(programs.grouped_outer_program, shapes, for_tma(left), for_tma(right), offsets.contiguous(), total)
        return total
    total = left.new_zeros(shape)
    for expert, part in _groups(offsets, len(left)):
        total[expert] = left[part].T @ right[part]
    return total


spread.register_fake(lambda x, row_map, weights, rows, order: x.new_empty((rows, x.shape[1])))
combine.register_fake(lambda y, row_map, weights: y.new_empty((row_map.shape[0], y.shape[1])))
row_dots.register_fake(lambda x, y, row_map, dtype: x.new_empty(row_map.shape, dtype=dtype))
grouped_gemm.register_fake(lambda rows, weight, offsets: rows.new_empty((rows.shape[0], weight.shape[1])))
grouped_outer.register_fake(
    lambda left, right, ends: left.new_empty((ends.shape[0] - 1, left.shape[1], right.shape[1]))
)
keep_fallback_out_of_graphs("sort", "ids")
keep_fallback_out_of_graphs("spread", "x", "row_map")
keep_fallback_out_of_graphs("combine", "y", "row_map")
keep_fallback_out_of_graphs("row_dots", "x", "y", "row_map")
keep_fallback_out_of_graphs("grouped_gemm", "rows", "weight")
keep_fallback_out_of_graphs("grouped_outer", "left", "right")


def _differentiate(op: Any, *formulas: Callable[..., Tensor] | None, weights_at: int | None = None) -> None:
    """Register an op's backward from one formula for each argument, or None where there is no gradient.

    A formula takes the result's gradient, the first argument's row count, and then the op's arguments, with None for
    those that are no tensors. If `weights_at` is given, the first argument is saved only if the argument at that index
    needs a gradient.
    """

    def save(ctx: Any, inputs: Any, output: Tensor) -> None:
        is_needless = weights_at is not None and not getattr(inputs[weights_at], "requires_grad", False)
        ctx.rows, inputs = inputs[0].shape[0], (None if is_needless else inputs[0], *inputs[1:])
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, zip(formulas, ctx.needs_input_grad, strict=False)
        return tuple(formula(gradient, ctx.rows, *saved) if formula and needs else None for formula, needs in needed)

    op.register_autograd(backward, setup_context=save)


_differentiate(
    spread,
    lambda d, _, x, row_map, weights, *rest: combine(d, row_map, weights),
    None,
    lambda d, _, x, row_map, weights, *rest: row_dots(x, d, row_map, weights.dtype),
    None,
    None,
    weights_at=2,
)
_differentiate(
    combine,
    lambda d, rows, y, row_map, weights: spread(d, row_map, weights, rows, None),
    None,
    lambda d, _, y, row_map, weights: row_dots(d, y, row_map, weights.dtype),
    weights_at=2,
)
_differentiate(
    row_dots,
    lambda d, _, x, y, row_map, dtype: combine(y, row_map, d),
    lambda d, _, x, y, row_map, dtype: spread(x, row_map, d, y.shape[0], None),
    None,
    None,
)
_differentiate(
    grouped_gemm,
    lambda d, _, rows, weight, offsets: grouped_gemm(d, weight.mT, offsets),
    lambda d, _, rows, weight, offsets: grouped_outer(d, rows, offsets),
    None,
)
_differentiate(
    grouped_outer,
    lambda d, _, left, right, offsets: grouped_gemm(right, d, offsets),
    lambda d, _, left, right, offsets: grouped_gemm(left, d.mT, offsets),
    None,
)
