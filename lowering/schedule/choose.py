"""Chooses kernels and tiles for a block's spec, a GPU and a range of token counts (a bucket)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from moe_compiler.lowering.ir.block import BlockSpec, Experts, Routing
from moe_compiler.lowering.ir.matmuls import (
    down_matmul,
    through_copies,
    transposed,
    up_matmul,
    with_dequantized_weights,
)
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.schedule import tiles
from moe_compiler.lowering.schedule.loops.dequantize import DequantizeToFp8Tile
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.target import Target
from moe_compiler.lowering.schedule.tiles import Strip

MAX_PAIRS = 2**19  # (token, expert) pairs in one pass; more tokens are taken in chunks, which bounds scratch memory
MAX_SCRATCH = 2**31  # scratch bytes in one pass, unless an expert would then get under MIN_CHUNK_ROWS tokens
MIN_CHUNK_ROWS = 1024
MAX_UNCHUNKED_PAIRS = 2**24  # the limit for calls that cannot be chunked: training, and `permute`
SCAN_PAIRS = 2048  # up to here one launch sorts the pairs; above, a counting sort in two launches does
SORT_CHUNK = 1024  # pairs for each program of that sort
COMBINE_COLUMNS = 1024  # of one token, for each program of `Spread` and `Combine`
# Up to this many routed tokens for each expert, a training step would wait for the host to build TMA descriptors of its
# activations.
HOST_BOUND_ROWS = 96
MAX_ROW_IN_8_BITS = 2**15  # features that one program quantises with one scale
# With more routed tokens for each expert, converting the weights once beats converting them in every tile.
COPY_ROWS = tiles.MANY_ROWS


@dataclass(frozen=True)
class Decode:
    """The schedule for a few tokens, which uses two matrix-vector kernels and no sort.

    Each (token, expert) pair reads its expert's weights by itself.
    """

    max_tokens: int
    up: Strip
    down: Strip
    dependent_launch: bool
    aligned: bool
    native_fp8: bool = False
    inline_ptx: bool = False
    columns_first: bool = False


@dataclass(frozen=True)
class Grouped:
    """The schedule that sorts (token, expert) pairs by expert, runs two grouped matmuls, and combines the results."""

    max_tokens: int
    sort_chunk: int  # pairs for each program of the counting sort; 0 scans instead
    up: Tile
    down: Tile
    combine_columns: int
    tf32: bool
    dependent_launch: bool
    aligned: bool
    dequantizes_once: bool = (
        False  # the matmuls read a temporary dequantised or cast copy of the weights: see `with_dequantized_weights`
    )
    in_8_bits: bool = False  # the tokens and the activations are quantised too
    native_fp8: bool = False
    inline_ptx: bool = False
    rounds_fp8_by_ptx: bool = False
    checked_scales: bool = False

    def matmuls_dequantized_to_fp8(self) -> list[str]:
        """Return the names of the matmuls, of "up" and "down", whose loop converts 4-bit weights to e4m3."""
        return [name for name, tile in [("up", self.up), ("down", self.down)] if isinstance(tile, DequantizeToFp8Tile)]


@dataclass(frozen=True)
class Training:
    """The schedule of a training step: the forward's, and the tiles of the backward's matmuls.

    All tiles but `weight_gradient` have the same number of rows, since their kernels share one list of row tiles.
    """

    forward: Grouped
    inner_gradient: Tile
    token_gradient: Tile
    weight_gradient: Tile
    bias_gradient_rows: int
    overlaps_gradients: bool  # by dependent launch, whether or not the other kernels use it


Schedule = Decode | Grouped


def token_buckets(spec: BlockSpec) -> list[int]:
    """Return the largest token count of each bucket, which is a range of token counts that share their kernels.

    The last count is also the size of the chunks that a larger call is split into.
    """
    buckets = _buckets(spec, (spec.inner + spec.out_features) * spec.dtype.itemsize)
    # Packed weights load so quickly that a tile's unused rows cost time, so very few tokens get a bucket of their own.
    if spec.format and spec.format.storage.is_packed:
        few = tiles.FEW_ROWS * spec.experts * spec.sparsity // spec.top_k
        return sorted({*buckets, min(max(few, buckets[0]), buckets[-1])})
    return buckets


def _buckets(spec: Routing, pair_bytes: int) -> list[int]:
    experts = spec.experts * spec.sparsity
    decode = max(1, experts // (8 * spec.top_k))  # few pairs share an expert
    by_rows = [rows * experts // spec.top_k for rows in (8, 24, 48, 96, COPY_ROWS, tiles.LONG_ROWS)]
    pairs = max(MAX_SCRATCH // pair_bytes, MIN_CHUNK_ROWS * experts)
    chunk = min(MAX_PAIRS // power_of_two(spec.slots), pairs // spec.slots)
    return sorted({min(max(limit, 1), chunk) for limit in [decode, *by_rows, SCAN_PAIRS // spec.slots, chunk]})


def choose_forward(
    spec: BlockSpec, target: Target, tokens: int, *, aligned: bool = True, tf32: bool = False
) -> Schedule:
    """Choose the schedule for inference on `tokens` tokens: `Decode` or `Grouped`, with its tiles.

    `aligned` says that every weight tensor starts on a 16-byte boundary.
    """
    buckets = token_buckets(spec)
    max_tokens = next((limit for limit in buckets if tokens <= limit), buckets[-1])
    if max_tokens > buckets[0] or any(spec.terms):
        return grouped(spec, target, max_tokens, aligned, tf32)
    up, down = up_matmul(spec), down_matmul(spec)
    if spec.format:
        strips = (
            tiles.quantized_strip(spec.format, up, spec.slots),
            tiles.quantized_strip(spec.format, down, spec.slots),
        )
    else:
        strips = tiles.strip_for(up, 1), tiles.strip_for(down, spec.slots)
    return Decode(
        max_tokens, *strips, target.dependent_launch, aligned, target.fp8, target.is_nvidia, target.spreads_backwards
    )


def unchunked_bucket(spec: Routing, tokens: int, pair_bytes: int = 1) -> int:
    """Return the largest token count of the bucket that holds `tokens`, for a call that cannot be cut into chunks."""
    check_unchunked(tokens * spec.top_k)
    return next(
        limit for limit in [*_buckets(spec, pair_bytes)[1:-1], MAX_UNCHUNKED_PAIRS // spec.top_k] if tokens <= limit
    )


def check_unchunked(pairs: int) -> None:
    """Raise `ValueError` if a call that cannot be cut into chunks has too many (token, expert) pairs."""
    if pairs > MAX_UNCHUNKED_PAIRS:
        raise ValueError(f"expected at most {MAX_UNCHUNKED_PAIRS:,} (token, expert) pairs in one call, got {pairs:,}")


def choose_training(
    spec: BlockSpec, target: Target, tokens: int, *, aligned: bool = True, tf32: bool = False
) -> Training:
    """Choose the tiles of the forward and the backward for a training step on `tokens` tokens."""
    max_tokens = unchunked_bucket(spec, tokens, (spec.inner + spec.out_features) * spec.dtype.itemsize)
    forward, rows = grouped(spec, target, max_tokens, aligned, tf32, trains=True), spec.rows_per_expert(max_tokens)
    read = as_read(spec, forward.dequantizes_once, forward.in_8_bits)
    inner, outer = transposed(down_matmul(read), "back"), transposed(up_matmul(read), "tokens")
    up, down = tiles.training_up_tile(read, forward.up, target, rows), forward.down
    if read.format:  # the weights stay packed
        back = tiles.transposed_tile(target, up.block_m)
        through_activation = tiles.with_activation_subtiles(back)
        up = tiles.fitted(read, up_matmul(read), replace(up, tma_store=back.tma_store), target, aligned)
        down = tiles.fitted(read, down_matmul(read), replace(down, tma_store=back.tma_store), target, aligned)
    else:
        back = tiles.forward_tile(outer, target, rows)
        through_activation = tiles.inner_gradient_tile(read, inner, target, rows)
    back = tiles.fitted(read, outer, back, target, aligned)
    if rows <= HOST_BOUND_ROWS:
        up, down, back = (replace(each, tma_rows=False, tma_store=False) for each in (up, down, back))
    return Training(
        replace(forward, up=up, down=down),
        tiles.fitted(read, inner, through_activation, target, aligned),
        back,
        tiles.weight_gradient_tile(spec, target, rows),
        tiles.bias_gradient_rows(rows),
        target.dependent_launch,
    )


def repays_kept_copies(spec: BlockSpec, tokens: int) -> bool:
    """Tell whether a training step should cast its weights once, and keep the copies for the backward.

    Only stacked weights qualify, since a tensor for each expert would take too many launches.
    """
    operands = [spec.operands[each.weight.operand] for each in spec.projections]
    are_stacks_to_convert = all(each.dtype != spec.dtype and not each.per_expert for each in operands)
    return are_stacks_to_convert and not (spec.format or any(spec.terms)) and spec.rows_per_expert(tokens) > COPY_ROWS


def grouped(
    spec: BlockSpec, target: Target, max_tokens: int, aligned: bool, tf32: bool, trains: bool = False
) -> Grouped:
    """Choose the `Grouped` schedule for up to `max_tokens` tokens: its tiles, and how it converts the weights."""
    rows, form = spec.rows_per_expert(max_tokens), spec.format
    in_8_bits = _8_bits_pay(spec, target, rows, aligned) and not (trains or any(spec.terms))
    converts = any(spec.operands[each.weight.operand].dtype != spec.dtype for each in through_copies(spec).projections)
    repays_a_copy = bool(trains and form) or rows > _most_rows_without_a_copy(spec, target)
    dequantizes_once = converts and not (in_8_bits or spec.shared or _stays_packed(spec)) and repays_a_copy
    read, chosen = as_read(spec, dequantizes_once, in_8_bits), []
    for matmul in (up_matmul(read), down_matmul(read)):
        if read.format:
            tile = tiles.quantized_tile(read, matmul, target, rows, in_8_bits, aligned)
        else:
            tile = tiles.forward_tile(matmul, target, rows)
        chosen.append(tiles.fitted(read, matmul, tile, target, aligned))
    options = settings(spec, target, max_tokens, aligned, tf32)._replace(checked_scales=not (trains or any(spec.terms)))
    return Grouped(
        sort_chunk=sort_chunk(spec, max_tokens),
        up=chosen[0],
        down=chosen[1],
        combine_columns=min(COMBINE_COLUMNS, power_of_two(spec.out_features)),
        dequantizes_once=dequantizes_once,
        in_8_bits=in_8_bits,
        **options._asdict(),
    )


def _stays_packed(spec: BlockSpec) -> bool:
    """Tell whether the matmuls read packed weights as they are, forward and backward, for any number of tokens."""
    return bool(spec.format and spec.format.storage.is_packed) and spec.dtype.itemsize == 2


def _most_rows_without_a_copy(spec: BlockSpec, target: Target) -> float:
    """Return the most routed tokens for each expert at which weights are converted in each tile, not into a copy.

    Hopper dequantises most formats so quickly in each tile that a copy never pays.
    """
    if not (spec.format and target.tensor_cores == "wgmma" and spec.dtype.itemsize == 2):
        return COPY_ROWS
    return tiles.LONG_ROWS if spec.format.scales_in_fp32 else math.inf


def _8_bits_pay(spec: BlockSpec, target: Target, rows_per_expert: float, aligned: bool) -> bool:
    """Tell whether quantising the activations to 8 bits is allowed, possible and faster, for this GPU and load."""
    if not (spec.format and spec.format.quantizes_tokens and spec.dtype.itemsize == 2):
        return False
    if not spec.format.storage.is_packed:
        return (target.fp8 or not spec.format.storage.dtype.is_floating_point) and rows_per_expert > 8
    views = [each.weight for each in spec.projections]
    in_fours = aligned and not any(math.gcd(each.expert_stride, each.in_stride, each.out_stride) % 4 for each in views)
    fits = max(spec.hidden, spec.inner) <= MAX_ROW_IN_8_BITS
    return target.tensor_cores == "wgmma" and in_fours and fits and rows_per_expert > 24


def settings(spec: Experts, target: Target, max_tokens: int, aligned: bool, tf32: bool) -> Settings:
    """Return the options that all kernels of a grouped-matmul program share, such as TF32, fp8 and dependent launch.

    Dependent launch is off when experts get many tokens, since it would slow the long persistent kernels.
    """
    overlaps = target.dependent_launch and spec.rows_per_expert(max_tokens) <= COPY_ROWS
    tf32 = tf32 and target.tf32 and spec.dtype == torch.float32
    is_ada = target.name == "sm_89"
    return Settings(max_tokens, overlaps, aligned, tf32, target.fp8, target.is_nvidia, rounds_fp8_by_ptx=is_ada)


def sort_chunk(routing: Routing, max_tokens: int) -> int:
    """Return how many (token, expert) pairs each thread block takes in the counting sort by expert.

    Return 0 if there are so few pairs that one kernel, in which each expert scans them all, will do.
    """
    pairs = max_tokens * routing.slots
    if pairs <= SCAN_PAIRS:
        return 0
    return SORT_CHUNK // 4 if pairs <= 2 * SCAN_PAIRS else SORT_CHUNK  # a few long chunks would leave the GPU idle


def as_read(spec: BlockSpec, dequantizes_once: bool, in_8_bits: bool) -> BlockSpec:
    """Return a block's spec changed to describe the weights that its matmuls really read, such as cast copies.

    With `dequantizes_once`, those are copies. Otherwise `in_8_bits` sets whether the activations are quantised too.
    """
    if dequantizes_once:
        return with_dequantized_weights(spec)
    return replace(through_copies(spec), format=spec.format and replace(spec.format, quantizes_tokens=in_8_bits))
