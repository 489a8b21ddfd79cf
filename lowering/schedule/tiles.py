"""Chooses the tile that each Triton program computes of a matmul, by rules and with no search. See docs/kernels.md."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from moe_compiler.lowering.ir.block import BlockSpec, Experts
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.ir.low_rank import has_dropout
from moe_compiler.lowering.ir.matmuls import Matmul, down_matmul
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.schedule.loops.dequantize import (
    DequantizeAheadTile,
    DequantizeSweepTile,
    DequantizeTile,
    DequantizeToFp8Tile,
    DequantizeTransposedAheadTile,
    DequantizeTransposedTile,
)
from moe_compiler.lowering.schedule.loops.eight_bit import (
    EightBitHalvesTile,
    EightBitSpecializedTile,
    EightBitSweepTile,
    EightBitTile,
)
from moe_compiler.lowering.schedule.loops.plain import PlainTile, PlainUnrolledTile
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.target import TMA_ALIGNMENT, Target

LANES = 8  # quantised entries that a thread of a matrix-vector kernel loads at once: as many as of its input
FEW_ROWS = 2  # routed tokens for each expert, on average; up to here, nearly all experts get at most 8
# Routed tokens for each expert; with more, it pays to convert weights once, and to use persistent programs.
MANY_ROWS = 192
LONG_ROWS = 768  # routed tokens for each expert; the last bucket starts here
_STAYS_IN_L2 = 2**23  # the most weights in one expert's layer that are taken to stay in L2


@dataclass(frozen=True)
class Strip:
    """One Triton program's share of a matrix-vector product: `block_n` outputs, `block_k` inputs at a time."""

    block_n: int
    block_k: int
    warps: int
    by_pair: bool = False  # for the second matmul: a program takes one pair, and a third kernel sums each token's


def strip_for(matmul: Matmul, slots: int) -> Strip:
    """Choose the block sizes and warp count of a matrix-vector kernel on unquantised weights.

    `slots` is the number of a token's experts that one thread block sums over.
    """
    if not matmul.panels[0].k_is_contiguous:  # contiguous loads must be 128 bytes long, which leaves few strips
        strip = Strip(32, 128, 4) if matmul.is_first else Strip(64, 256, 8, by_pair=True)
    elif matmul.is_first:
        strip = Strip(1, 1024, warps=4)
    elif matmul.size_k > 4096:
        strip = Strip(1, 1024 // power_of_two(slots), warps=4)
    else:
        strip = Strip(4, min(256, 2048 // power_of_two(slots)), warps=8 if slots > 4 else 4)
    return replace(strip, block_k=min(strip.block_k, power_of_two(matmul.size_k)))


def quantized_strip(form: Format, matmul: Matmul, pairs: int) -> Strip:
    """Choose the block sizes of a matrix-vector kernel on quantised weights.

    `pairs` is the number of (token, expert) pairs of one token. A program of the second matmul takes them all.
    """
    storage, slots = form.storage, 1 if matmul.is_first else pairs
    if matmul.is_first:  # `loads` counts each thread's loads for one column in one iteration
        columns, warps, loads = (4, 4, 1) if storage.scale_rows > 1 else (2, 4, 2)
        columns = 4 if storage.has_zeros else columns  # columns share the input sums that zero points multiply
    else:
        columns, warps, loads = 4 if storage.is_packed else 8, 8, 1
    for_each_warp = 32 * loads * LANES * storage.per_word
    block_k = max(min(warps * for_each_warp // power_of_two(slots), power_of_two(matmul.size_k)), BLOCK)
    if storage.is_packed and matmul.is_first and matmul.width * pairs >= 8192:
        block_k = min(block_k, 1024)  # with so many programs, one warp each is enough, and it sums without a barrier
    while (
        storage.is_packed and not matmul.is_first and block_k > 1024 and -matmul.size_k % block_k > matmul.size_k // 4
    ):
        block_k //= 2  # unpacking bounds these kernels, and the padding is unpacked too
    return Strip(columns, block_k, warps=min(max(block_k * power_of_two(slots) // for_each_warp, 1), 16))


def tile_rows(rows_per_expert: float) -> int:
    """Return the tile height (M) for an average number of routed tokens for each expert."""
    return 16 if rows_per_expert <= 8 else 32 if rows_per_expert <= 24 else 64 if rows_per_expert <= 48 else 128


def forward_tile(matmul: Matmul, target: Target, rows_per_expert: float) -> Tile:
    """Choose the preferred tile for a grouped matmul on unquantised weights, before `fitted` cuts it down."""
    branches, gathers = len(matmul.results), matmul.is_first
    if rows_per_expert <= 8:  # bound by weight bytes: the larger K is, the narrower and deeper the tile
        if matmul.size_k <= 512:
            return PlainTile(16, 128 // branches, 128, warps=4, stages=3)
        if not (matmul.panels[0].k_is_contiguous or matmul.panels[0].pairing == "interleaved"):
            # Transposed weights lie along the columns, and memory is slow to deliver spans of under 128 bytes.
            return PlainTile(16, 64, 128, warps=4, stages=3 if branches > 1 else 4, tma_weights=True)
        if matmul.size_k % 256 == 0 and (gathers or matmul.size_k > 4096):
            return PlainTile(16, 32, 256, warps=4, stages=3)
        return PlainTile(16, 64 // branches, 128, warps=4, stages=4, tma_weights=True)
    if rows_per_expert <= 24:
        return PlainTile(32, 128 // branches, 128, warps=4, stages=3)
    if rows_per_expert <= 48:
        block_k, stages = (64, 4) if matmul.size_k % 128 == 64 else (128, 3)
        return PlainTile(64, 128 // branches, block_k, warps=4, stages=stages, tail_rows=16, tma_weights=True)
    if target.tensor_cores == "mma":  # the operands take registers too, so the accumulator must be smaller
        return PlainTile(128, 128 // branches, 64, warps=8, stages=3, tma_weights=True)
    tma_rows = not gathers or _repays_a_sorted_copy(matmul, rows_per_expert)
    tile = PlainTile(128, 256 // branches, 64, 8, 4, tail_rows=64, tma_weights=True, tma_rows=tma_rows, tma_store=True)
    persistent = replace(tile, stages=3, tail_rows=0, programs=target.multiprocessors)
    # Triton overlaps a tile with the next only if each iteration has one matmul. LoRA's would stall every tile.
    can_persist = len(matmul.panels) == 1 and not matmul.low_rank
    if can_persist and rows_per_expert > MANY_ROWS:
        # Persistent programs hide their stores, and keep in step: L2 answers their requests for one block together.
        group = 16 if matmul.size_k * matmul.width * branches > 4 * _STAYS_IN_L2 else 8
        return replace(persistent, stages=4, epilogue_subtiles=1 if gathers or matmul.width <= 128 else 2, group=group)
    if gathers:
        return persistent if can_persist and rows_per_expert > 96 else replace(tile, group=16)
    if rows_per_expert <= 96:
        return replace(tile, block_n=128, stages=3)
    # With so few rows a short last tile pays, unless the loop is too short to hide its own store.
    return replace(
        persistent if can_persist and matmul.size_k <= 512 else tile, group=1 if matmul.size_k <= 4096 else 8
    )


def _stays_in_l2(matmul: Matmul) -> bool:
    return matmul.size_k * matmul.width * len(matmul.projections) <= _STAYS_IN_L2


def _repays_a_sorted_copy(matmul: Matmul, rows_per_expert: float) -> bool:
    """Tell whether to copy the tokens into sorted order for TMA, and not gather them in the first matmul.

    Gathering costs about 6% of the matmul, whereas the copy costs the same at any N.
    """
    return rows_per_expert > MANY_ROWS and matmul.width * len(matmul.results) > 4096


def quantized_tile(
    spec: BlockSpec, matmul: Matmul, target: Target, rows_per_expert: float, in_8_bits: bool, aligned: bool
) -> Tile:
    """Choose the preferred tile for a grouped matmul on quantised weights, before `fitted` cuts it down."""
    assert spec.format
    if spec.format.storage.is_packed or (target.dequantizes_8_bits and rows_per_expert > 24 and not in_8_bits):
        return _dequantizing_tile(spec, matmul, target, rows_per_expert, in_8_bits)
    if in_8_bits:
        return _8_bit_tile(spec, matmul, target, rows_per_expert, aligned)
    short = _tile_for_few_rows(spec.format, matmul, target) if rows_per_expert <= 8 else None
    return short or PlainTile(min(tile_rows(rows_per_expert), 64), 64, BLOCK, warps=4, stages=3)


def _tile_for_few_rows(form: Format, matmul: Matmul, target: Target) -> Tile | None:
    """Choose a tile that is bound by the bytes of its 8-bit weights, or return None if any will do.

    Memory delivers long spans of bytes best, so the tile is narrow, and 256 deep where K allows.
    """
    columns, is_hopper = 64 // len(matmul.results), target.tensor_cores == "wgmma"
    in_long_spans = matmul.size_k % (2 * BLOCK) == 0
    if not form.storage.needs_whole_blocks:
        return PlainTile(16, columns, 2 * BLOCK, warps=4, stages=3) if in_long_spans else None
    if is_hopper and _is_short(matmul):
        return DequantizeSweepTile(16, 64, BLOCK, warps=4, stages=3, tma_weights=True)
    if not matmul.is_first and matmul.size_k <= 6 * BLOCK:  # a narrower tile would read too few bytes
        return PlainTile(16, 128, BLOCK, warps=4, stages=3)
    if matmul.size_k <= 512:
        return None
    if is_hopper and in_long_spans and not matmul.low_rank:
        # TMA saves a short loop from working out addresses. With a fence before each matmul, it measures slower.
        tma_weights = matmul.size_k <= 2048 and not target.fences_matmuls
        return PlainUnrolledTile(16, columns, BLOCK, warps=4, stages=3, tma_weights=tma_weights)
    return PlainTile(16, columns, BLOCK, warps=4, stages=4 if is_hopper else 5, tma_weights=is_hopper)


def _8_bit_tile(spec: BlockSpec, matmul: Matmul, target: Target, rows_per_expert: float, aligned: bool) -> Tile:
    """Choose a tile whose activations and weights are both in 8 bits.

    An iteration takes one block of scales, and the first matmul's columns are one group of the second's.
    """
    is_down, is_hopper = not matmul.is_first, target.tensor_cores == "wgmma"
    group = 1 if _stays_in_l2(matmul) else 8 if is_down and is_hopper else 16
    if target.tensor_cores == "mma":  # the operands take registers too, so a thread's share must be smaller
        return EightBitTile(64, BLOCK, BLOCK, 8, 4, group=group)
    if rows_per_expert <= 48:
        return EightBitTile(64, BLOCK, BLOCK, 4 * len(matmul.results), 4, tma_weights=True)
    tile = EightBitTile(128, BLOCK, BLOCK, 8, 4, tma_weights=is_hopper, group=group)
    specialized = tile.with_loop(EightBitSpecializedTile, warps=4)
    # With a shorter K, the tensor cores would idle through too many epilogues.
    if target.specializes_warps and aligned and specialized.tma_can_read(spec, matmul) and matmul.size_k > 512:
        # Persistent programs hide each tile's start. In long tiles they drift apart, and stop sharing weights in L2.
        programs, subtiles = target.multiprocessors if matmul.size_k < 4096 else 0, 2 if is_down else 1
        return replace(specialized, block_n=subtiles * BLOCK, epilogue_subtiles=subtiles, programs=programs)
    if not (is_down and is_hopper):
        return tile if is_down else replace(tile, tail_rows=64)
    tile = replace(tile, tma_rows=True, tma_store=True)
    if _repays_a_sweep(spec, matmul, target, rows_per_expert):
        return tile.with_loop(EightBitSweepTile, block_n=64, warps=4, stages=3, sweep=32)
    if matmul.size_k <= 512:
        return replace(tile, block_n=64, warps=4, stages=3, programs=2 * target.multiprocessors, group=8)
    return tile.with_loop(EightBitHalvesTile, warps=4, stages=3)


def _dequantizing_tile(
    spec: BlockSpec, matmul: Matmul, target: Target, rows_per_expert: float, in_8_bits: bool
) -> Tile:
    """Choose a tile with A and B swapped, whose weights are dequantised in registers.

    Each weight is dequantised once for all of the tile's rows, so tall tiles pay.
    """
    assert spec.format
    branches, rows = len(matmul.results), tile_rows(rows_per_expert)
    block_k = BLOCK if spec.format.storage.is_packed else 64
    loop = DequantizeToFp8Tile if in_8_bits else DequantizeTile
    tile: Tile = loop(min(rows, 64), 128 // branches, block_k, warps=4, stages=3)
    if target.is_nvidia and target.tensor_cores == "mma":
        height = min(rows, 32) if rows < 128 else 64  # more programs fit, which outweighs unpacking some weights twice
        tile = replace(tile, block_m=height, stages=4 if rows == 16 else 3, tail_rows=height // 2)
        if height == 64 and spec.format.storage.table and not spec.format.storage.scale_code:
            return replace(tile, warps=8)  # looking codes up takes registers too
        if rows > 16:
            return tile
        if _is_short(matmul):
            return tile.with_loop(DequantizeSweepTile, stages=3)
        return replace(tile, block_n=64 // branches, warps=2)  # so that several programs fit in a small shared memory
    if target.tensor_cores != "wgmma":
        return tile
    has_byte_scales = spec.format.storage.scale_code or spec.format.storage.has_zeros  # which narrow tiles read slowly
    if rows_per_expert <= FEW_ROWS and not (_is_short(matmul) or has_byte_scales):
        tile = replace(tile, tail_rows=8)
        return replace(tile, tma_weights=True) if matmul.is_first else replace(tile, block_n=64, stages=4)
    if rows_per_expert <= FEW_ROWS and not target.fences_matmuls:
        return tile.with_loop(DequantizeSweepTile if _is_short(matmul) else loop, tail_rows=8)
    if rows_per_expert <= FEW_ROWS and not _is_short(matmul):
        return replace(tile, tail_rows=8, stages=4, tma_weights=True)
    if _is_short(matmul):
        tile = tile.with_loop(DequantizeSweepTile, tma_weights=True, group=1)
        if rows < 128:
            return tile
        return tile.with_loop(DequantizeSweepTile, block_m=128, block_n=64, tail_rows=64, tma_store=True, sweep=32)
    tile = tile.with_loop(loop if in_8_bits else DequantizeAheadTile, tail_rows=tile.block_m // 2, tma_weights=True)
    if rows == 16:
        return replace(tile, stages=4, tail_rows=0)
    if rows < 128:
        return tile
    tma_rows = not matmul.is_first or _repays_a_sorted_copy(matmul, rows_per_expert)
    tile = replace(tile, block_m=128, tail_rows=64, tma_rows=tma_rows)
    if in_8_bits:  # two such programs fit on a multiprocessor, and each hides the other's start and store
        return tile
    # LoRA's product needs registers of its own if it comes after the loop.
    adds_lora_late = any(spec.terms) and (spec.format.scales_outputs or any(map(has_dropout, spec.terms)))
    if rows_per_expert > MANY_ROWS and not (adds_lora_late or _is_short(down_matmul(spec))):
        return replace(tile, block_m=256, warps=8, stages=6)
    return replace(tile, block_n=256 // branches, warps=8, stages=4)


def _is_short(matmul: Matmul) -> bool:
    """Tell whether a second matmul's K loop is too short to hide its prologue and its store.

    A program should then load its rows once, and reuse them for many columns.
    """
    return not matmul.is_first and matmul.size_k <= 2 * BLOCK and not matmul.low_rank


def _repays_a_sweep(spec: Experts, matmul: Matmul, target: Target, rows_per_expert: float) -> bool:
    """Tell whether an 8-bit matmul's programs should load their rows once, and reuse them for many column tiles.

    Two such programs must fit on a multiprocessor, and there must be enough work for many of them.
    """
    results = spec.experts * min(rows_per_expert, LONG_ROWS) * matmul.width
    return matmul.size_k <= 2 * BLOCK and results >= 2**22 * target.multiprocessors


def training_up_tile(spec: BlockSpec, tile: Tile, target: Target, rows_per_expert: float) -> Tile:
    """Adapt the first matmul's tile for inference to training, where it stores the pre-activations too."""
    tile = replace(tile, tma_rows=False)
    if tile.programs:  # a persistent program has no room for that
        tile = replace(tile, programs=0, stages=4, tail_rows=64, group=16, tma_store=False)
    if _has_long_epilogues(spec, target, rows_per_expert):
        tile = replace(tile, block_n=min(tile.block_n, 128), stages=3)
    return tile


def _has_long_epilogues(spec: BlockSpec, target: Target, rows_per_expert: float) -> bool:
    """Tell whether, in training, the activation takes about as long as the matmul before it, as in a ViT's MLP.

    Two smaller programs should then share a multiprocessor, so that one multiplies during the other's epilogue.
    """
    is_plain = spec.dtype.itemsize == 2 and not (spec.gate or spec.format or any(spec.terms))
    is_short = max(spec.hidden, spec.out_features) <= 1024
    return is_plain and is_short and target.tensor_cores == "wgmma" and rows_per_expert > MANY_ROWS


def inner_gradient_tile(spec: BlockSpec, matmul: Matmul, target: Target, rows_per_expert: float) -> Tile:
    """Choose the tile sizes of the kernel that backpropagates through the down projection and the activation.

    This tile's `epilogue_subtiles` lie along M: they go through the activation's backward one after another.
    """
    tile = forward_tile(matmul, target, rows_per_expert)
    if tile.block_m == 128 and target.tensor_cores != "mma":
        tile = replace(tile, block_n=256, stages=4, tail_rows=64, programs=0, group=16)
    if _has_long_epilogues(spec, target, rows_per_expert):
        tile = replace(tile, block_n=128, stages=3)
    return with_activation_subtiles(tile)


def with_activation_subtiles(tile: Tile) -> Tile:
    """Return a tile adapted to the kernel that backpropagates through the activation, which gathers its rows."""
    subtiles = max(tile.block_m * tile.block_n // (512 * tile.warps), 1)
    return replace(tile, tma_rows=False, tma_store=False, epilogue_subtiles=subtiles)


def transposed_tile(target: Target, rows: int) -> Tile:
    """Choose the preferred tile, `rows` high, for a backward matmul on packed weights."""
    tile: Tile = DequantizeTransposedTile(rows, BLOCK, 64, warps=4, stages=4)
    if target.is_nvidia and rows > 16:
        tile = replace(tile, tail_rows=min(rows // 2, 64))
    if target.tensor_cores != "wgmma":
        return tile
    tile = tile.with_loop(DequantizeTransposedAheadTile, tma_weights=True, tma_rows=rows > 64, tma_store=rows > 64)
    return tile if rows <= 128 else replace(tile, block_k=BLOCK, warps=8, stages=3)


def weight_gradient_tile(spec: Experts, target: Target, rows_per_expert: float) -> Tile:
    """Choose the preferred tile for the weights' gradients. `WeightGradient.fitted` fits it to each matrix."""
    if spec.dtype == torch.float32 or rows_per_expert <= 48:
        return PlainTile(64, 256 // spec.dtype.itemsize, 16 if rows_per_expert <= 8 else 32, warps=4, stages=3)
    if target.tensor_cores == "mma" or target.shared_memory < 230_000:
        return PlainTile(128, 128, 32, warps=4, stages=3, epilogue_subtiles=2)
    # After a short loop, the epilogue's second subtile would wait for TMA to store the first.
    is_long = rows_per_expert > LONG_ROWS
    return PlainTile(128, 256, 64, 8, 4, tma_rows=True, tma_store=is_long, epilogue_subtiles=2 if is_long else 4)


def bias_gradient_rows(rows_per_expert: float) -> int:
    """Return how many rows a program of a bias's gradient loads at once: many, since it waits for each load."""
    return 512 if rows_per_expert > LONG_ROWS else 256


def rank_block(rank: int) -> int:
    """Return the block size along LoRA's rank in the product with lora_B: 32 if that divides the rank, and else 16."""
    return 16 if rank % 32 else 32


def lora_tile(spec: Experts, rows: int, matmul: Matmul) -> Tile:
    """Choose the tile for the product with lora_A.

    That kernel only streams its rows, so several programs should fit on a multiprocessor. The tile is `rows` high,
    or half of that for the tallest.
    """
    rows = min(rows, 128)
    block_k = min((128 if rows == 128 else 256) // spec.dtype.itemsize, max(16, power_of_two(matmul.size_k)))
    return PlainTile(
        rows, min(64, power_of_two(matmul.width)), block_k, warps=4, stages=3 + (matmul.width <= 32), group=1
    )


def factor_gradient_tile(spec: Experts, rows_per_expert: float) -> Tile:
    """Choose the preferred tile for the gradients of lora_A and lora_B."""
    return PlainTile(256 // spec.dtype.itemsize, 64, 32 if rows_per_expert <= 48 else 64, warps=4, stages=3)


def fitted(spec: Experts, matmul: Matmul, tile: Tile, target: Target, aligned: bool) -> Tile:
    """Return a grouped matmul's preferred tile, cut down to what the dtype, weight layout, sizes and GPU allow.

    Raise `ValueError` if not even the smallest tile fits in shared memory.
    """
    if spec.dtype == torch.float32:  # twice the bytes, and without TF32 no tensor cores
        block_k, is_packed = BLOCK if spec.format else 32, bool(spec.format and spec.format.storage.is_packed)
        rows = min(tile.block_m, 32 if spec.format else 64)  # with that K, more rows would not fit the registers
        columns = min(tile.block_n, 32 if is_packed else 64 // len(matmul.results))
        loop = DequantizeTile if is_packed else PlainTile
        tile = loop(rows, columns, block_k, 4, min(tile.stages, 3), epilogue_subtiles=tile.epilogue_subtiles)
    if matmul.low_rank and matmul.low_rank.masks_outputs:  # a masked product needs an accumulator of its own
        tile = replace(tile, block_n=min(tile.block_n, 128))
    if tile.block_m <= 64 and _stays_in_l2(matmul):
        tile = replace(tile, group=1)  # a tile's position is then quicker to compute, which shows in short tiles
    tma = target.tma and spec.dtype.itemsize == 2
    tile = replace(
        tile,
        block_n=tile.block_n if spec.format else min(tile.block_n, max(16, power_of_two(matmul.width))),
        block_k=tile.block_k if spec.format else max(16, min(tile.block_k, power_of_two(matmul.size_k))),
        tma_weights=tile.tma_weights and tma and aligned and tile.tma_can_read(spec, matmul),
        tma_rows=tile.tma_rows and tma and matmul.size_k * 2 % TMA_ALIGNMENT == 0,
        tma_store=tile.tma_store and tma and matmul.width * 2 % TMA_ALIGNMENT == 0,
    ).settled()
    while tile.shared_memory(spec, matmul) > target.shared_memory:
        tile = _shrunk(tile, spec.format)
    return tile


def _shrunk(tile: Tile, form: Format | None) -> Tile:
    """Return a matmul tile shrunk by one step to save shared memory, or raise `ValueError` if it cannot shrink.

    Pipeline stages go first, down to 3 (2 if quantised); then K is halved, then N, and then the remaining stages go.
    Quantised weights fix the size along K, or in the backward along N. Quantised activations fix both.
    """
    if tile.stages > (2 if form else 3):
        return replace(tile, stages=tile.stages - 1)
    is_transposed = isinstance(tile, DequantizeTransposedTile)
    if tile.block_k > 32 and (is_transposed or not form):
        return replace(tile, block_k=tile.block_k // 2)
    if tile.block_n > 16 and not (is_transposed or (form and form.quantizes_tokens)):
        return replace(tile, block_n=tile.block_n // 2)
    if tile.stages > 1:
        return replace(tile, stages=tile.stages - 1)
    raise ValueError("the GPU has too little shared memory for the smallest tile")
