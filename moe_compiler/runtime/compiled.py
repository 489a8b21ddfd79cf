"""Defines `CompiledExperts`, which parses a block's spec once for each device, and picks the back end that runs it.

Ops and plans carry a spec as JSON, since a graph can hold only constants. `compiled_experts` turns that text into this
object at the op's edge, and the code below takes the object.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..lowering.ir.block import BlockSpec
from ..lowering.ir.low_rank import Terms
from ..lowering.ir.matmuls import Matmul, down_matmul, fills_operands, segments, up_matmul, with_copies
from ..lowering.schedule.choose import check_unchunked
from ..lowering.schedule.cpu import has_reader, repays_compiling
from ..lowering.schedule.program import Needs
from .cpu_runner import CpuRunner
from .launch import Launcher
from .loader import has_kernels, interpreting
from .offload.runner import Offloaded
from .portable import Portable
from .runner import Runner, Tensors, UpResult

Item = TypeVar("Item")


@functools.lru_cache(maxsize=1024)
def compiled_experts(spec: str, device: torch.device) -> CompiledExperts:
    """Return the cached `CompiledExperts` for a spec's JSON text and a device."""
    return CompiledExperts(spec, device)


class CompiledExperts:
    """Holds one spec's experts on one device: the parsed spec, its two stages, and the back end that runs them.

    It holds no weights, so all layers of one shape share it.
    """

    def __init__(self, text: str, device: torch.device) -> None:
        self.text, self.spec, self.device = text, BlockSpec.parse(text), device
        self.up, self.down = Stage(self.spec, up_matmul(self.spec)), Stage(self.spec, down_matmul(self.spec))
        self._with_terms: dict[tuple[Terms, Terms], CompiledExperts] = {}

    @functools.cached_property
    def runner(self) -> Runner:
        """The back end: Triton kernels if they can run on this device, else C++ on a CPU, else PyTorch's own ops."""
        spec = self.spec
        if spec.recomputes:  # recomputation changes neither the kernels nor the tuning results
            return compiled_experts(replace(spec, recomputes=False).text, self.device).runner
        if spec.offloaded:
            return Offloaded(compiled_experts(replace(spec, offloaded="").text, self.device))
        if spec.format and spec.format.packing:
            return Portable(spec)
        if has_kernels(spec.dtype, self.device):
            return Launcher(replace(spec, rounds_on_cpu=False), self.device)
        if self.device.type != "cpu":
            return _Fallback(spec, self.device)
        is_compiled = has_reader(spec) and repays_compiling(spec) and not interpreting()
        return CpuRunner(spec) if is_compiled else Portable(spec)

    def training_runner(self, pairs: int) -> Runner:
        """Return the back end for a training call with this many (token, expert) pairs.

        A call with none gets PyTorch's own ops. Raises if there are too many pairs to sort at once.
        """
        check_unchunked(pairs)
        return self.runner if pairs or self.spec.offloaded else Portable(self.spec)

    @functools.cached_property
    def fills_operands(self) -> bool:
        """Whether the projections cover the experts' tensors exactly once, so kernels can write their gradients."""
        return fills_operands(self.spec)

    @functools.cached_property
    def with_copies(self) -> tuple[CompiledExperts, list[int]]:
        """These experts extended by copies of their weights in the tokens' dtype, and the operands that are copied."""
        spec, copied = with_copies(self.spec)
        return compiled_experts(spec.text, self.device), copied

    def with_terms(self, terms: tuple[Terms, Terms]) -> CompiledExperts:
        """Return these experts extended by LoRA terms, which are given for the first layer and for the second."""
        if terms not in self._with_terms:
            self._with_terms[terms] = compiled_experts(self.spec.with_terms(terms).text, self.device)
        return self._with_terms[terms]


class Stage:
    """Describes one of the experts' two layers, `up` or `down`: its matmul, and where its tensors lie among all."""

    def __init__(self, spec: BlockSpec, matmul: Matmul) -> None:
        self.matmul, self.segments = matmul, len(segments(matmul))
        everything = spec.group(range(spec.tensor_count))
        self.places = [place for operand in matmul.operands for place in everything[operand]]
        # For each operand, its part of the list that `select` returns.
        groups = spec.group(range(len(self.places)), matmul.operands)
        self.slices = {operand: slice(group[0], group[-1] + 1) for operand, group in groups.items()}
        views = (*(projection.weight for _, projection in matmul.projections), *matmul.factors)
        self.matrices = {view.operand for view in views}  # the operands other than biases and scales

    def select(self, items: Sequence[Item]) -> list[Item]:
        """Return this layer's items from a list that has one for each of the experts' tensors."""
        return list(map(items.__getitem__, self.places))

    def needs(self, rows: bool, routing: bool, flags: Sequence[bool]) -> Needs:
        """Return the gradients that this layer's backward must compute, given a flag for each of its tensors."""
        return Needs(rows, routing, tuple(operand for operand, part in self.slices.items() if any(flags[part])))

    def to_bits(self, needs: Needs) -> int:
        """Encode `needs` as the bit mask that the backward ops take.

        From the lowest bit: the layer's input, the routing weights, and each of its operands.
        """
        flags = needs.rows, needs.routing, *(operand in needs.operands for operand in self.slices)
        return sum(1 << bit for bit, flag in enumerate(flags) if flag)

    def from_bits(self, bits: int) -> Needs:
        """Decode a backward op's bit mask, which `to_bits` made."""
        operands = tuple(operand for bit, operand in enumerate(self.slices, 2) if bits >> bit & 1)
        return Needs(bool(bits & 1), bool(bits & 2), operands)


class _Fallback(Portable):
    """Runs PyTorch's own ops on an accelerator that has no kernels. Each call raises while strict mode is on."""

    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        super().__init__(spec)
        self._device = device

    def infer(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        has_kernels(self.spec.dtype, self._device)
        return super().infer(x, ids, weights, tensors, out)

    def up(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors) -> UpResult:
        has_kernels(self.spec.dtype, self._device)
        return super().up(x, ids, weights, tensors)
