"""Defines the tiles of the main loops that dequantise weights in registers, with A and B swapped."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.schedule.loops.tile import SCALE_BYTES, SweepTile, Tile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.target import TMA_ALIGNMENT, Target

# How the PTX that decodes two weights at a time scales them:
# - "16_bit": in the tokens' dtype.
# - "split": likewise, but a format's large constant factor goes half into the scale and half into the result.
# - "fp32": in fp32, for scales that 16 bits may not hold.
Scaling = Literal["16_bit", "split", "fp32"]


class WeightLoads(NamedTuple):
    """Says how a dequantising loop loads its weights and their scales, and applies those."""

    words_at_once: int = 1  # stored words in one element of a block. With two, PTX decodes them together
    prefetches_scales: bool = False  # with inline PTX, and not through Triton's pipeline
    scaling: Scaling = "16_bit"
    scales_in_block: int = 0  # if set, an output has only this many scales in `BLOCK` features, and each is loaded once


@dataclass(frozen=True)
class SwapAbTile(Tile):
    """The base of the tiles whose weights are dequantised in registers, once for all of the tile's rows."""

    swap_ab = True

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        if not (form := spec.format) or self.programs:
            return False
        if form.storage.is_packed:
            has_loop = self.block_k == BLOCK
        else:
            is_in_one_group = self.block_k <= (form.group or self.block_k)
            has_loop = target.dequantizes_8_bits and is_in_one_group and not form.quantizes_tokens
        # A sweep is bound by its stores, so its activations stay in 16 bits even if the other matmul's do not.
        suits_activations = self.reads_8_bits == form.quantizes_tokens or isinstance(self, SweepTile)
        return has_loop and suits_activations and super().is_legal(spec, matmul, target)

    def tma_can_read(self, spec: Experts, matmul: Matmul) -> bool:
        assert spec.format
        view, storage = matmul.panels[0].view, spec.format.storage
        steps = [view.expert_stride, view.out_stride, *([view.in_stride] if storage.is_packed else [])]
        is_aligned = all(step and step * storage.dtype.itemsize % TMA_ALIGNMENT == 0 for step in steps)
        return is_aligned and (storage.is_packed or view.in_stride == 1) and not spec.has_shared

    def weight_loads(self, spec: Experts, matmul: Matmul, settings: Settings) -> WeightLoads:
        """Choose how the loop loads weights and scales.

        Where PTX can decode two words together, they are loaded together too. Otherwise Triton would pass them through
        shared memory to pair them up.
        """
        assert spec.format
        storage, first = spec.format.storage, matmul.projections[0][1]
        view = first.weight
        along_k = view.in_stride if storage.is_packed else matmul.size_k
        are_even = math.gcd(view.expert_stride, view.out_stride, along_k) % 2 == 0
        lie_in_pairs = settings.aligned and are_even and (storage.is_packed or view.in_stride == 1)
        if not (lie_in_pairs and storage.decodes_pairs and settings.inline_ptx and spec.dtype.itemsize == 2):
            return WeightLoads()
        # If a block has fewer scales than the program has threads, Triton 3.6 fetches each scale 16 times over.
        are_few = len(matmul.projections) * self.block_n < 32 * self.warps
        are_fp32 = first.scales is not None and spec.operands[first.scales.operand].dtype == torch.float32
        prefetches = spec.format.scales_in_fp32 and are_fp32 and are_few
        shared = self._scales_in_block(spec, matmul, len(matmul.projections) * self.block_n)
        return WeightLoads(2, prefetches, self._scaling(spec, matmul, settings), shared)

    def _scales_in_block(self, spec: Experts, matmul: Matmul, entries: int) -> int:
        """Return the number of scales in `BLOCK` packed features, if there are fewer than runs, and otherwise 0.

        A block of weights has `entries` of them. Triton prefetches only a load of at least four bytes for each thread.
        """
        form, first = spec.format, matmul.projections[0][1]
        assert form and first.scales
        if not (form.storage.is_packed and form.group) or first.zeros:
            return 0
        count = BLOCK // math.gcd(form.group, BLOCK)
        fills_threads = entries * count * spec.operands[first.scales.operand].dtype.itemsize >= 4 * 32 * self.warps
        return count if count < form.storage.per_word and fills_threads else 0

    def _scaling(self, spec: Experts, matmul: Matmul, settings: Settings) -> Scaling:
        """Choose how PTX scales the weights: in the quickest way that is right for the scales that it may be given."""
        form, first = spec.format, matmul.projections[0][1]
        assert form and first.scales
        if not (form.group or matmul.summed):  # the epilogue applies the scales
            return "16_bit"
        if form.scales_in_fp32:
            return "fp32"
        if spec.dtype == torch.bfloat16:  # which has fp32's range
            return "split" if settings.checked_scales else "16_bit"
        if first.global_scales and matmul.summed:  # the backward multiplies them into the scales
            return "fp32"
        is_exact = spec.operands[first.scales.operand].dtype == torch.float16 or form.storage.scale_code == "e4m3"
        return "16_bit" if is_exact or settings.checked_scales else "fp32"

    def _conversion_bytes(self, spec: Experts, matmul: Matmul) -> int:
        # Unless its words come in pairs, a dequantised block passes through shared memory. That matters only for the
        # largest tiles.
        has_pairs = self.tma_weights and spec.format and spec.format.storage.per_word in (1, 4)
        stays_in_registers = has_pairs or self.warps < 8 or self.reads_8_bits
        return SCALE_BYTES if stays_in_registers else super()._conversion_bytes(spec, matmul)


@dataclass(frozen=True)
class DequantizeTile(SwapAbTile):
    """A tile whose loop dequantises a block, multiplies, and waits for the product."""

    loop: str = field(default="dequantize", init=False)


@dataclass(frozen=True)
class DequantizeAheadTile(SwapAbTile):
    """A tile whose loop issues the next loads while the last matmul still runs, which only Hopper allows."""

    loop: str = field(default="dequantize_ahead", init=False)

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        return target.tensor_cores == "wgmma" and super().is_legal(spec, matmul, target)


@dataclass(frozen=True)
class DequantizeSweepTile(SweepTile, SwapAbTile):
    """A tile that keeps its rows for many columns, and dequantises the weights of each block of columns in turn."""

    loop: str = field(default="dequantize_sweep", init=False)


@dataclass(frozen=True)
class DequantizeToFp8Tile(SwapAbTile):
    """A tile whose loop converts 4-bit weights to e4m3, for e4m3 activations that have one scale for each row."""

    loop: str = field(default="dequantize_to_fp8", init=False)
    reads_8_bits = True

    def weight_loads(self, spec: Experts, matmul: Matmul, settings: Settings) -> WeightLoads:
        return WeightLoads(words_at_once=4)


@dataclass(frozen=True)
class DequantizeTransposedTile(SwapAbTile):
    """A tile of a backward matmul on packed weights, whose loop dequantises a block's transpose, multiplies and waits.

    Its columns are the features that the words pack, so `block_n` is a multiple of `BLOCK`, and `block_k` is free.
    The tuner does not try it, since training is not tuned.
    """

    loop: str = field(default="dequantize_transposed", init=False)

    def weight_loads(self, spec: Experts, matmul: Matmul, settings: Settings) -> WeightLoads:
        assert spec.format
        if not (spec.format.storage.decodes_pairs and settings.inline_ptx):
            return WeightLoads()
        shared = self._scales_in_block(spec, matmul, self.block_n // BLOCK * self.block_k)
        return WeightLoads(2, False, self._scaling(spec, matmul, settings), shared)


@dataclass(frozen=True)
class DequantizeTransposedAheadTile(DequantizeTransposedTile):
    """A tile of a backward matmul whose loop issues the next loads while the last matmul still runs, on Hopper."""

    loop: str = field(default="dequantize_transposed_ahead", init=False)
