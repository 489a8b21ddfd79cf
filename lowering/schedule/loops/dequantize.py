"""Defines the tiles of the main loops that dequantise weights in registers, with A and B swapped."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.schedule.loops.tile import SCALE_BYTES, SweepTile, Tile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.target import TMA_ALIGNMENT, Target


class WeightLoads(NamedTuple):
    """Says how a dequantising loop loads its weights and their scales."""

    words_at_once: int = 1  # stored words in one element of a block. With two, PTX decodes them together
    prefetches_scales: bool = False  # with inline PTX, and not through Triton's pipeline


@dataclass(frozen=True)
class SwapAbTile(Tile):
    """The base of the tiles whose weights are dequantised in registers, once for all of the tile's rows."""

    swap_ab = True

    def is_legal(self, spec: Experts, matmul: Matmul, target: Target) -> bool:
        if not (form := spec.format) or self.programs:
            return False
        if form.storage.is_packed:
            has_loop = self.block_k == BLOCK
        else:  # only Hopper has the PTX for 8-bit formats
            is_in_one_group = self.block_k <= (form.group or self.block_k)
            has_loop = target.tensor_cores == "wgmma" and is_in_one_group and not form.quantizes_tokens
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
        return WeightLoads(2, spec.format.scales_in_fp32 and are_fp32 and are_few)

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
