"""Defines `Offloaded`, the back end that brings experts from host memory and then runs the usual kernels on them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...lowering.ir.block import BlockSpec
from ...lowering.ir.operands import InSlots
from ...lowering.ir.pairs import SortedPairs
from ...lowering.schedule import block_programs, dense
from ...lowering.schedule.choose import Grouped
from ...lowering.schedule.program import Needs, Program
from ...lowering.schedule.target import TMA_ALIGNMENT, Target
from ..launch import Launcher
from ..runner import ForwardResult, Runner, Tensors, UpResult
from .layer import HostLayer, layer_of
from .layout import Layout

if TYPE_CHECKING:
    from ..compiled import CompiledExperts


class Offloaded:
    """A `Runner` whose `tensors` have a layer's key in place of each weight, and then any of LoRA or a shared expert.

    `Runner` documents its methods. Each streams the whole layer, except `infer` for a few tokens.
    """

    def __init__(self, resident: CompiledExperts) -> None:
        """Create the back end for experts that `resident` would run if they were on its device."""
        spec, device = resident.spec, resident.device
        self._resident, self._gpu = resident, device.index if device.type == "cuda" else -1
        weights = replace(spec, operands=spec.routed_operands, shared=(), terms=((), ()), factors_at=0)
        self._count, self._from_slots = weights.tensor_count, None
        if isinstance(launcher := resident.runner, Launcher):
            self._from_slots = _SlotLauncher(launcher.spec, Layout.of(weights), device)

    def infer(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        layer, others = layer_of(tensors[0]), tensors[self._count :]
        with layer.cache.lock, torch.cuda.device(self._gpu):
            if not (pool := layer.cache.pool_of(layer)).serves(ids.numel()):
                with layer.cache.streaming(layer) as own:
                    return self._infer_from_copy(layer, x, ids, weights, [*own, *others], out)
            with pool.holding(layer, ids) as table:
                if self._from_slots is None:
                    own = layer.layout.tensors(pool.gathered(table))
                    return self._infer_from_copy(layer, x, ids, weights, [*own, *others], out)
                arguments = [each for stack in pool.stacks for each in (stack, table)]
                return self._from_slots.infer(x, ids, weights, [*arguments, *others], out, [*layer.tensors, *others])

    def _infer_from_copy(
        self, layer: HostLayer, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None
    ) -> Tensor:
        if not isinstance(runner := self._resident.runner, Launcher):
            return runner.infer(x, ids, weights, tensors, out)
        return runner.infer(x, ids, weights, tensors, out, [*layer.tensors, *tensors[self._count :]])

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> ForwardResult:
        with self._streamed(tensors, weights, range(len(tensors))) as (runner, own):
            return runner.forward(x, ids, weights, own)

    def up(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> UpResult:
        with self._streamed(tensors, weights, self._resident.up.places) as (runner, own):
            return runner.up(x, ids, weights, own)

    def down(self, h: Tensor, weights: Tensor, pairs: SortedPairs, tensors: Tensors) -> Tensor:
        with self._streamed(tensors, weights, self._resident.down.places) as (runner, own):
            return runner.down(h, weights, pairs, own)

    def down_backward(
        self,
        d_out: Tensor,
        pre: Tensor,
        ids: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        with self._streamed(tensors, weights, self._resident.down.places) as (runner, own):
            return runner.down_backward(d_out, pre, ids, weights, pairs, own, needs, lora)

    def up_backward(
        self,
        d_pre: Tensor,
        x: Tensor,
        weights: Tensor,
        pairs: SortedPairs,
        tensors: Tensors,
        needs: Needs,
        lora: Tensor | None = None,
    ) -> list[Tensor]:
        with self._streamed(tensors, weights, self._resident.up.places) as (runner, own):
            return runner.up_backward(d_pre, x, weights, pairs, own, needs, lora)

    @contextmanager
    def _streamed(self, tensors: Tensors, weights: Tensor, places: Sequence[int]) -> Iterator[tuple[Runner, Tensors]]:
        """Yield the back end for a training call, and `tensors` with each key replaced by that weight on the device.

        `places` gives each tensor's index among all of the experts' tensors.
        """
        layer = layer_of(tensors[0])
        with torch.cuda.device(self._gpu), layer.cache.streaming(layer) as own:
            pairs = zip(places, tensors, strict=True)
            on_device = [own[place] if place < self._count else tensor for place, tensor in pairs]
            yield self._resident.training_runner(weights.numel()), on_device


class _SlotLauncher(Launcher):
    """Runs the inference kernels on experts in the slots of a cache. It is given the kernels' own arguments.

    The ids stay the block's own, and a table leads to each expert's slot, as one does to the tensors of a list of
    experts. So the sort, the tiles and LoRA's factors are those of the resident block, and so are the result's bits.
    """

    def __init__(self, spec: BlockSpec, layout: Layout, device: torch.device) -> None:
        super().__init__(spec, device)
        in_slots = [
            InSlots(each.shape, each.strides, each.dtype, per_expert=True, slot_size=part.size // each.dtype.itemsize)
            for each, part in zip(layout.operands, layout.parts, strict=True)
        ]
        self._in_slots = replace(spec, operands=(*in_slots, *spec.operands[len(in_slots) :]))

    def operands(self, tensors: Tensors, indices: tuple[int, ...] | None = None) -> tuple[bool, Tensors]:
        return math.gcd(*map(Tensor.data_ptr, tensors)) % TMA_ALIGNMENT == 0, tensors

    def _forward_program(self, target: Target, bucket: int, aligned: bool, tf32: bool) -> Program:
        schedule = self._schedule(target, bucket, aligned, tf32)
        if isinstance(schedule, Grouped):  # a TMA descriptor cannot follow the table
            up, down = (replace(tile, tma_weights=False) for tile in (schedule.up, schedule.down))
            schedule = replace(schedule, up=up, down=down)
        return block_programs.forward_program(self._in_slots, schedule)

    def _dense_program(self, target: Target, *options: bool) -> Program:
        return dense.inference_program(self._in_slots, target, *options)
