"""Choose kernels and tiles for a spec, a card and a bucket of token counts. No search: see docs/kernels.md."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from moe_compiler.lowering.panels import Matmul, down_matmul, up_matmul
from moe_compiler.lowering.spec import BlockSpec
from moe_compiler.lowering.target import Target

MAX_PAIRS = 2**19  # (token, expert) pairs in one pass; more tokens are taken in chunks, which bounds scratch memory
SCAN_PAIRS = 2048  # up to here one launch plans the routing; above, a counting sort in two launches does
SORT_CHUNK = 1024  # pairs for each program of that sort
TMA_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class Tile:
    """A program's share of a grouped matmul. `columns` counts output columns: a gated tile reads twice as many."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tail_rows: int = 0  # a shorter tile for what is left of an expert
    programs: int = 0  # so many persistent programs loop over the tiles; 0 is a program for each tile
    tma_weights: bool = False
    tma_rows: bool = False
    tma_store: bool = False
    group: int = 8  # row tiles that run together, to share weights in L2


@dataclass(frozen=True)
class Strip:
    """A program's share of a matrix-vector product."""

    columns: int
    depth: int
    warps: int


@dataclass(frozen=True)
class Decode:
    """Two launches and no sort: each (token, expert) pair reads its expert's weights by itself."""

    max_tokens: int
    up: Strip
    down: Strip
    dependent_launch: bool
    aligned: bool


@dataclass(frozen=True)
class Grouped:
    """Sort the pairs by expert, run two grouped matmuls, and sum each token's rows."""

    max_tokens: int
    sort_chunk: int  # pairs for each program of the counting sort; 0 scans instead
    up: Tile
    down: Tile
    combine_columns: int
    tf32: bool
    dependent_launch: bool
    aligned: bool


Schedule = Decode | Grouped


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def token_buckets(spec: BlockSpec) -> list[int]:
    """The largest token count of each bucket. The last is also the size of a chunk."""
    decode = max(1, spec.experts // (8 * spec.top_k))  # few pairs share an expert
    by_rows = [rows * spec.experts // spec.top_k for rows in (8, 24, 48, 96, 768)]
    chunk = MAX_PAIRS // power_of_two(spec.top_k)
    return sorted({min(max(limit, 1), chunk) for limit in [decode, *by_rows, SCAN_PAIRS // spec.top_k, chunk]})


def choose(spec: BlockSpec, target: Target, tokens: int, *, aligned: bool = True, tf32: bool = False) -> Schedule:
    """`aligned`: every weight tensor starts on a 16-byte boundary."""
    buckets = token_buckets(spec)
    max_tokens = next((limit for limit in buckets if tokens <= limit), buckets[-1])
    up, down = up_matmul(spec), down_matmul(spec)
    if max_tokens == buckets[0]:
        # Transposed weights take few, large programs, which would crowd out the first kernel while they wait for it.
        overlaps = target.dependent_launch and down.panels[0].depth_is_contiguous
        return Decode(max_tokens, _strip(up, 1), _strip(down, spec.top_k), overlaps, aligned)

    pairs = max_tokens * spec.top_k
    tf32 = tf32 and target.tf32 and spec.dtype == torch.float32
    tiles = [_tile(spec, matmul, target, pairs / spec.experts, aligned) for matmul in (up, down)]
    return Grouped(
        max_tokens=max_tokens,
        sort_chunk=0 if pairs <= SCAN_PAIRS else SORT_CHUNK,
        up=tiles[0],
        down=tiles[1],
        combine_columns=min(1024, power_of_two(spec.out_features)),
        tf32=tf32,
        dependent_launch=target.dependent_launch,
        aligned=aligned,
    )


def _strip(matmul: Matmul, slots: int) -> Strip:
    if not matmul.panels[0].depth_is_contiguous:
        strip = (
            Strip(32, 256, 8)
            if matmul.name == "up"
            else Strip(16, 1024 // power_of_two(slots), 16 if slots <= 4 else 8)
        )
    elif matmul.name == "up":
        strip = Strip(1, 1024, warps=4)
    elif matmul.depth > 4096:
        strip = Strip(1, 1024 // power_of_two(slots), warps=4)
    else:
        strip = Strip(4, min(256, 2048 // power_of_two(slots)), warps=8 if slots > 4 else 4)
    return replace(strip, depth=min(strip.depth, power_of_two(matmul.depth)))


def _tile(spec: BlockSpec, matmul: Matmul, target: Target, rows_per_expert: float, aligned: bool) -> Tile:
    tile = _ideal_tile(matmul, target, rows_per_expert)
    if spec.dtype == torch.float32:  # twice the bytes, and without TF32 no tensor cores
        columns = min(tile.columns, 64 // len(matmul.projections))
        tile = Tile(min(tile.rows, 64), columns, depth=32, warps=4, stages=3)
    tma = target.tma and spec.dtype.itemsize == 2
    tile = replace(
        tile,
        columns=min(tile.columns, max(16, power_of_two(matmul.width))),
        depth=min(tile.depth, max(16, power_of_two(matmul.depth))),
        tma_weights=tile.tma_weights and tma and aligned and _tma_can_read(spec, matmul),
        tma_rows=tile.tma_rows and tma and matmul.depth * spec.dtype.itemsize % TMA_ALIGNMENT == 0,
        tma_store=tile.tma_store and tma and matmul.width * spec.dtype.itemsize % TMA_ALIGNMENT == 0,
    )
    while shared_memory(spec, matmul, tile) > target.shared_memory:
        tile = _shrink(tile)
    return tile


def _ideal_tile(matmul: Matmul, target: Target, rows_per_expert: float) -> Tile:
    branches, is_down = len(matmul.projections), matmul.name == "down"
    if rows_per_expert <= 8:  # bound by weight bytes: the longer the depth, the narrower and deeper the tile
        if matmul.depth <= 512:
            return Tile(16, 128 // branches, 128, warps=4, stages=3)
        if matmul.depth % 256 == 0 and (not is_down or matmul.depth > 4096):
            return Tile(16, 32, 256, warps=4, stages=3)
        return Tile(16, 64 // branches, 128, warps=4, stages=4, tma_weights=True)
    if rows_per_expert <= 24:
        return Tile(32, 128 // branches, 128, warps=4, stages=3)
    if rows_per_expert <= 48:
        return Tile(64, 128 // branches, 64, warps=4, stages=4, tma_weights=True)
    if not target.tma:  # mma.sync holds operands in registers too, which leaves room for a smaller accumulator
        return Tile(128, 128 // branches, 64, warps=8, stages=3)
    tile = Tile(128, 256 // branches, 64, 8, 4, tail_rows=64, tma_weights=True, tma_rows=is_down, tma_store=True)
    if is_down and rows_per_expert <= 96:
        return replace(tile, columns=128, stages=3)
    if is_down and matmul.depth <= 1024:  # a short loop hides its store only by overlapping the next tile
        return replace(tile, stages=3, tail_rows=0, programs=target.multiprocessors, group=1)
    return replace(tile, group=16) if matmul.width >= 16 * tile.columns else tile


def _tma_can_read(spec: BlockSpec, matmul: Matmul) -> bool:
    for panel in matmul.panels:
        view, operand = panel.view, spec.operands[panel.view.operand]
        inner, outer = sorted((view.in_stride, view.out_stride))
        steps = (view.offset, view.expert_stride, outer, panel.gap)
        if operand.per_expert or operand.dtype != spec.dtype or inner != 1 or view.expert_stride <= 0:
            return False
        if any(step * operand.dtype.itemsize % TMA_ALIGNMENT for step in steps):
            return False
    return True


def shared_memory(spec: BlockSpec, matmul: Matmul, tile: Tile) -> int:
    """An upper bound in bytes; the tests compare it with what Triton allocates."""
    stored = [spec.operands[projection.weight.operand].dtype for _, projection in matmul.projections]
    pipeline = (
        tile.stages * tile.depth * (tile.rows * spec.dtype.itemsize + tile.columns * sum(d.itemsize for d in stored))
    )
    converted = tile.depth * tile.columns * sum(spec.dtype.itemsize for dtype in stored if dtype != spec.dtype)
    result = tile.rows * tile.columns * spec.dtype.itemsize
    barriers = 1024
    # A persistent program loads its next tile while it stores this one.
    return barriers + (pipeline + converted + result if tile.programs else max(pipeline + converted, result))


def _shrink(tile: Tile) -> Tile:
    if tile.stages > 3:
        return replace(tile, stages=tile.stages - 1)
    if tile.depth > 32:
        return replace(tile, depth=tile.depth // 2)
    if tile.columns > 16:
        return replace(tile, columns=tile.columns // 2)
    raise ValueError("the card has too little shared memory for the smallest tile")
