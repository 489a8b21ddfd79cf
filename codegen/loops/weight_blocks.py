"""Print the loads of quantised weights and their scales, in blocks of `[outputs, K]`.

Gate and up share one block. They alternate every 8 outputs, which leaves both results for a column in the same thread.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from moe_compiler.codegen.parts.constants import Constant, multiple
from moe_compiler.codegen.parts.source import Source, as_int64, load, over, plus, pointing_to, times, triton_type
from moe_compiler.codegen.parts.weights import (
    expert_start,
    k_offset,
    scale_address,
    scale_row,
    spans_int32,
    weight_parameters,
)
from moe_compiler.lowering.ir.formats import BLOCK, WeightFormat
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule.steps import GroupedMatmul

_RUN = 8  # consecutive rows of a block that come from one projection, gate or up
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


@dataclass(frozen=True)
class WeightBlocks:
    """Prints the addresses and the loads of one tile's quantised weights, scales and zero points.

    The surrounding kernel must define `expert` and `first_column`.
    """

    step: GroupedMatmul
    storage: WeightFormat
    aligned: bool
    words_at_once: int = 1  # stored words that are loaded as one element of a block

    def __post_init__(self) -> None:
        first, width = self.first.weight, self.step.matmul.width
        for index, (_, each) in enumerate(self.step.matmul.projections):
            if each.weight != replace(first, offset=index * width * first.out_stride):
                raise ValueError("quantised gate and up must lie in one tensor, one after the other")

    @property
    def first(self) -> Projection:
        return self.step.matmul.projections[0][1]

    @property
    def outputs(self) -> int:
        """The number of output features in one loaded block of weights: the tile's width, doubled for gate with up."""
        return multiple(self._copies, self.step.tile.block_n)

    @property
    def across(self) -> int:
        """The number of elements along K in a block of weights."""
        return Constant(self.step.tile.block_k // self.storage.per_word // self.words_at_once, "BLOCK_WORDS")

    def arguments(self) -> dict[str, str]:
        """Return the kernel's parameters for the weights, as pointers or as a TMA descriptor, with their values."""
        if self.step.tile.tma_weights:
            return {f"{self.step.matmul.name}_blocks": self._descriptor()}
        return {name: name for name in weight_parameters(self.step.spec, [self.first.weight])}

    def emit_addresses(self, source: Source) -> None:
        """Print the kernel lines that set `output`, the output feature of each row in a block of quantised weights.

        Without TMA, they also set `block_at`, the pointers to the first such block along K.
        """
        matmul, view = self.step.matmul, self._view
        column = f"place // {2 * _RUN} * {_RUN} + place % {_RUN}" if self._copies == 2 else "place"
        column = f"first_column + {column}"
        column = f"({column}) % {matmul.width}" if overhangs(matmul.width, self.step.tile.block_n) else column
        source.add(f"place = tl.arange(0, {self.outputs})[:, None]")
        source.add(f"output = {plus(column, self._copies == 2 and f'place // {_RUN} % 2 * {matmul.width}')}")
        if self.step.tile.tma_weights:
            return
        start, is_int64 = self._start(self.first.weight), spans_int32(view, matmul, matmul.width * view.out_stride)
        start = pointing_to(self._dtype, start) if self.words_at_once > 1 else start
        across = "k" if self.storage.is_packed else times(as_int64("k", is_int64), view.in_stride)
        source.add(f"k = tl.arange(0, {self.across})[None, :]")
        source.add(f"block_at = {plus(start, times(as_int64('output', is_int64), view.out_stride), across)}")

    def block(self) -> str:
        """Return the expression that loads the block of weights at K index `start`."""
        matmul, tile, is_packed = self.step.matmul, self.step.tile, self.storage.is_packed
        start = over("start", tile.block_k if is_packed else self.words_at_once)
        if not tile.tma_weights:
            is_ragged = not is_packed and overhangs(matmul.size_k, tile.block_k)
            k_mask = is_ragged and f"{start} + k < {matmul.size_k // self.words_at_once}"
            return load(plus("block_at", k_offset(self._view, matmul, start)), k_mask)
        place = f"{start}, 0, first_column, 0" if is_packed else f"0, first_column, {start}"
        block = f"{matmul.name}_blocks.load([expert, {place}])"
        if self._copies == 2:
            block += f".reshape(2, {tile.block_n} // {_RUN}, {_RUN}, {self.across}).permute(1, 0, 2, 3)"
        return f"{block}.reshape({self.outputs}, {self.across})"

    def for_outputs(self, view: View, group: str = "") -> str:
        """Return the expression that loads a scale or a zero point for each output feature of a block.

        `group` is the expression for the scale group. If it varies with the code position, so does the result.
        """
        dtype = self.step.spec.operands[view.operand].dtype
        # Triton does not prefetch a load of under four bytes per thread. So load each byte within its whole int32.
        is_too_short = self.outputs * self.storage.per_word < 4 * 32 * self.step.tile.warps
        in_fours = self._are_multiples(4, view.expert_stride, view.in_stride, self.step.matmul.width)
        if group and dtype.itemsize == 1 and is_too_short and in_fours and view.out_stride == 1:
            start = pointing_to(torch.int32, scale_address(self._start(view), view, group=group))
            return f"(tl.load({start} + (output >> 2)) >> place % 4 * 8).to({triton_type(dtype)})"
        return load(self.address_for_outputs(view, group))

    def address_for_outputs(self, view: View, group: str) -> str:
        """Return the expression for the address of each output feature's scale or zero point in a scale group."""
        return scale_address(self._start(view), view, scale_row(self.storage, "output"), group)

    def emit_results(self, source: Source, total: str) -> None:
        """Define each projection's `[ROWS, columns]` result from `total`, which is transposed: `[outputs, ROWS]`."""
        names, columns = self.step.matmul.results, self.step.tile.block_n
        if self._copies == 1:
            return source.add(f"{names[0]} = {total}.T")
        source.add(f"""
            both = {total}.reshape({columns} // {_RUN}, 2, {_RUN}, ROWS).permute(3, 0, 2, 1)
            {", ".join(names)} = both.reshape(ROWS, {columns}, 2).split()
        """)

    @property
    def _copies(self) -> int:
        return len(self.step.matmul.projections)

    @property
    def _dtype(self) -> torch.dtype:
        return _INTEGERS[self.words_at_once * self.storage.dtype.itemsize]

    @property
    def _view(self) -> View:
        """The first projection's weight layout, with offset 0 and strides in loaded elements of one or two words."""
        view, unit = self.first.weight, self.words_at_once
        in_stride = view.in_stride // unit if self.storage.is_packed else view.in_stride
        return View(view.operand, 0, view.expert_stride // unit, view.out_stride // unit, in_stride)

    def _are_multiples(self, unit: int, *steps: int) -> bool:
        return self.aligned and math.gcd(*steps) % unit == 0

    def _start(self, view: View) -> str:
        return expert_start(self.step.spec, view, self.aligned)

    def _descriptor(self) -> str:
        spec, matmul, view = self.step.spec, self.step.matmul, self._view
        # (size, stride, block) of each axis
        outputs = [(self._copies, matmul.width * view.out_stride, self._copies)]
        outputs.append((matmul.width, view.out_stride, self.step.tile.block_n))
        if self.storage.is_packed:
            axes = [(math.ceil(matmul.size_k / BLOCK), view.in_stride, 1), *outputs, (self.across, 1, self.across)]
        else:
            axes = [*outputs, (matmul.size_k // self.words_at_once, 1, self.across)]
        shape, strides, block = map(list, zip((spec.experts, view.expert_stride, 1), *axes, strict=True))
        base = spec.names[view.operand] + (f".view({self._dtype})" if self.words_at_once > 1 else "")
        return f"TensorDescriptor({base}, {shape}, {strides}, {block})"
