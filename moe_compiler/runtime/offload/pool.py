"""Defines `SlotPool`, the device memory in which all layers of one layout cache their experts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...lowering.ir.sizes import power_of_two
from ..loader import interpreting, target_of
from ..torch_state import is_capturing
from .layer import HostLayer
from .layout import Layout
from .streams import InTurn, synchronize

# An expert's score is multiplied by this at each call of its layer, and grows by 1 if it is chosen. At 0.5 the cache
# evicts the least recently used expert, and at 1 the least frequently used. docs/performance.md compares them.
DECAY = 0.97
MAX_PAIRS_FOR_EACH_EXPERT = 2  # a larger call needs nearly all of a layer, and would only flush the cache
_BLOCK = 16384  # bytes that a program copies at a time
_PROGRAMS_OVER_THE_LINK, _PROGRAMS_ON_THE_DEVICE = 32, 256  # for each operand; from 16 on, more gain nothing on PCIe
_FIRST_LIST = 2  # the row of a call's scratch tensor at which its lists of copies start


class SlotPool:
    """Holds a number of slots, each with room for one expert, and the tables that say which expert is where.

    Those tables live on the device, and only the kernels in `kernels.py` read them.
    """

    def __init__(self, layout: Layout, layers: int, slots: int, device: torch.device) -> None:
        self.layout, self.layers, self.slots, self.device = layout, layers, slots, device
        self._parts, size = layout.in_slots(slots)
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        pairs = zip(self._parts, layout.operands, strict=True)
        # For each operand, a flat tensor with the first slot's entries first.
        self.stacks = [self.memory[part.start :][: slots * part.size].view(each.dtype) for part, each in pairs]
        self._in_slots, self._in_layers = layout.table(self._parts, device), layout.table(layout.parts, device)

        def table(count: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(count, dtype=dtype, device=device)

        numbers = layers * layout.experts
        self._slot_of, self._scores = table(numbers, torch.int32), table(numbers, torch.float32)
        self._owner, self._slot_scores = table(slots, torch.int32), table(slots, torch.float32)
        self._readers, self._gate = table(slots, torch.int32), table(1, torch.int64)
        self._state = self._slot_of, self._scores, self._owner, self._slot_scores, self._readers, self._gate
        self.counts = table(2 * layers, torch.int64).view(layers, 2)  # each layer's hits and misses
        self._is_nvidia = device.type == "cuda" and target_of(device).is_nvidia and not interpreting()
        self._dependent_launch = self._is_nvidia and target_of(device).dependent_launch
        self._constants = layout.experts, power_of_two(max(layout.experts, 2)), self._dependent_launch
        self.tensors = self.memory, self._in_slots, self._in_layers, *self._state  # all that `copy_layer` uses
        self._unit, self._kernels, self._in_turn = layout.unit, dict[Any, Any](), InTurn(device)
        self._most_for_a_graph = 0  # the slots that a call in a captured graph may claim
        self.clear()

    def clear(self) -> None:
        """Empty all slots, once the device has finished its work."""
        synchronize(self.device)
        for table, value in [(self._owner, -1), (self._slot_scores, -1), (self._readers, 0), (self._gate, 0)]:
            table.fill_(value)
        synchronize(self.device)

    def serves(self, pairs: int) -> bool:
        """Tell whether a call with this many (token, expert) pairs runs from the cache, and not from a whole layer."""
        experts = self.layout.experts
        return 0 < pairs <= MAX_PAIRS_FOR_EACH_EXPERT * experts and self._has_room(min(pairs, experts))

    def _has_room(self, reserved: int) -> bool:
        """Tell whether the present call may claim this many slots.

        An eager call must leave room for any captured graph. Otherwise a replay might wait on the device for that
        call's release, which the host has yet to launch, and may not be able to launch behind the waiting kernel.
        """
        return reserved + (0 if is_capturing(self.memory) else self._most_for_a_graph) <= self.slots

    @contextmanager
    def holding(self, layer: HostLayer, ids: Tensor) -> Iterator[Tensor]:
        """Keep the experts that `ids` names in the cache for a `with` block, and yield a table of each one's slot."""
        experts, block_slots = self.layout.experts, power_of_two(max(self.slots, 2))
        sizes = power_of_two(MAX_PAIRS_FOR_EACH_EXPERT * experts), block_slots, self.slots
        with self._claiming(layer, reserved=min(ids.numel(), experts), lists=1) as scratch:
            call = ids.contiguous(), ids.numel(), layer.index, scratch, *self._state, self.counts, DECAY, *sizes
            self._launch("claim_chosen", (1,), min(max(block_slots // 2048, 4), 16), *call, *self._constants)
            self._fetch(layer, self.memory, scratch, 0, by_host=layer.is_pageable)
            yield scratch

    def copy_layer(self, layer: HostLayer, buffer: Tensor) -> None:
        """Copy all of a layer's experts into a buffer: from the cache where it has them, or else from the host.

        Outside a capture, the host waits for the current stream, and then gives those copies to the copy engine. That
        is quicker than a kernel, and leaves all multiprocessors to the model, which runs on another stream.
        """
        if not self._has_room(reserved := min(self.layout.experts, self.slots)):
            buffer[: self.layout.size].copy_(layer.memory.bytes, non_blocking=True)
            return
        with self._claiming(layer, reserved, lists=3) as scratch:
            call = layer.index, scratch, *self._state, self.layers, self.slots
            self._launch("claim_layer", (1,), 4, *call, *self._constants)
            self._copy(self.memory, buffer, scratch, 0, _PROGRAMS_ON_THE_DEVICE)
            self._fetch(layer, buffer, scratch, 1, by_host=layer.is_pageable or not is_capturing(buffer))
            self._copy(buffer, self.memory, scratch, 2, _PROGRAMS_ON_THE_DEVICE)

    def gathered(self, table: Tensor) -> Tensor:
        """Return a layer's bytes, made of the slots that `table` gives, for a back end that cannot read slots."""
        layer, slots = self.memory.new_empty(self.layout.size), table[: self.layout.experts]
        for source, target in zip(self._parts, self.layout.parts, strict=True):
            chosen = slots if target.stride else table[self.layout.experts + 1 :][: len(slots)].max()[None]
            target.rows(layer, len(chosen)).copy_(source.rows(self.memory, self.slots)[chosen])
        return layer

    @contextmanager
    def _claiming(self, layer: HostLayer, reserved: int, lists: int) -> Iterator[Tensor]:
        """Yield a call's scratch tensor, and afterwards release the slots that a claim has noted in it.

        After any exception, Ctrl-C included, it is unknown which kernels were launched, so the pool is emptied.
        """
        scratch = self._gate.new_empty((_FIRST_LIST + lists) * (self.layout.experts + 1))
        if is_capturing(scratch):
            self._most_for_a_graph = max(self._most_for_a_graph, reserved)
        try:
            with self._in_turn():  # or a claim might wait on the device for a release that is yet to be launched
                yield scratch
                call = reserved, layer.index, scratch, self._owner, self._readers, self._gate
                self._launch("release", (1,), 4, *call, *self._constants)
        except BaseException:
            if not is_capturing(scratch):
                self.clear()
            raise

    def _fetch(self, layer: HostLayer, target: Tensor, scratch: Tensor, number: int, by_host: bool) -> None:
        """Carry out a list of copies from host memory: by a kernel, or by the host, which must wait to read it."""
        if not by_host:
            return self._copy(layer.memory.bytes, target, scratch, number, _PROGRAMS_OVER_THE_LINK)
        if is_capturing(target):
            raise RuntimeError("these experts lie in pageable memory, which a CUDA graph cannot read")
        count, *entries = scratch.view(-1, self.layout.experts + 1)[_FIRST_LIST + number].tolist()
        experts, runs = self.layout.experts, _runs(entries[:count])
        target_parts, places = (self._parts, self.slots) if target is self.memory else (self.layout.parts, experts)
        for on_host, on_device in zip(self.layout.parts, target_parts, strict=True):
            sources, targets = on_host.rows(layer.memory.bytes, experts), on_device.rows(target, places)
            for source, place, length in runs:
                targets[place : place + length].copy_(sources[source : source + length], non_blocking=True)
        return None

    def _copy(self, source: Tensor, target: Tensor, scratch: Tensor, number: int, programs: int) -> None:
        """Launch the kernel for one of the lists of copies in `scratch`."""
        tables = [self._in_slots if each is self.memory else self._in_layers for each in (source, target)]
        first, grid = (_FIRST_LIST + number) * (self.layout.experts + 1), (programs, len(self._parts))
        call = source, tables[0], target, tables[1], scratch, first, self._unit, _BLOCK, self._dependent_launch
        self._launch("copy_experts", grid if self.device.type == "cuda" else (1, grid[1]), 8, *call)

    def _launch(self, name: str, grid: tuple[int, ...], warps: int, *arguments: Any) -> None:
        """Launch one of the kernels. Its constants are the same in all calls, and only the ids' dtype may change."""
        key = name, getattr(arguments[0], "dtype", None)
        if (kernel := self._kernels.get(key)) is None:
            from . import kernels  # this imports Triton

            kernel = getattr(kernels, name)
            if self._is_nvidia:
                from ..quick_launch import QuickLaunch, stream_of

                kernel = QuickLaunch(kernel, stream_of(self.device.index))
            self._kernels[key] = kernel
        options = {"launch_pdl": True} if self._dependent_launch else {}
        kernel[grid](*arguments, num_warps=warps, sanitize_overflow=False, **options)


def _runs(copies: list[int]) -> list[list[int]]:
    """Join the entries of a list of copies whose sources and targets follow on, as [source, target, length]."""
    runs: list[list[int]] = []
    for source, target in (divmod(entry, 2**32) for entry in copies):
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([source, target, 1])
    return runs
