"""Print the loads of a panel's weights as they are stored, a block of `[K, columns]` at a time.

A panel is what one accumulator multiplies by: one projection, or gate and up where they lie in one tensor.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from moe_compiler.codegen.parts.constants import multiple
from moe_compiler.codegen.parts.source import Source, as_int64, load, plus, times
from moe_compiler.codegen.parts.weights import (
    expert_start,
    k_offset,
    matrix_offsets,
    spans_int32,
    stack_index,
    weight_parameters,
)
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import Matmul, Panel
from moe_compiler.lowering.ir.operands import InTurns
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.target import TMA_ALIGNMENT

_LOW_BITS = 30  # a TMA descriptor's coordinates are int32, so a per-expert offset is split in two at this bit


@dataclass(frozen=True)
class PanelReader:
    """Prints the addresses and the loads of the weights for one accumulator: one projection, or gate and up together.

    The surrounding kernel must define `expert` and `first_column`.
    """

    spec: Experts
    matmul: Matmul
    panel: Panel
    tile: Tile
    aligned: bool

    @property
    def columns(self) -> int:
        return multiple(len(self.panel.names), self.tile.block_n)

    @property
    def _is_packed(self) -> bool:
        return self.spec.format is not None and self.spec.format.storage.is_packed

    def arguments(self) -> dict[str, str]:
        """Return the kernel's parameters for the weights, as pointers or as a TMA descriptor, with their values."""
        names = weight_parameters(self.spec, [self.panel.view])
        if not self.tile.tma_weights:
            return {name: name for name in names}
        return {f"{self.panel.name}_blocks": self._descriptor()} | {name: name for name in names[1:]}

    def emit_k_indices(self, source: Source) -> None:
        """Print the kernel line that sets `k`, the indices along K within a block of weights, in words if packed.

        TMA loads need no such line. All weight matrices of a matmul share `k`.
        """
        if not self.tile.tma_weights:
            words = self.spec.format.storage.words if self.spec.format else 0
            source.add(f"k = tl.arange(0, {words if self._is_packed else self.tile.block_k})")

    def emit_addresses(self, source: Source) -> None:
        """Print the kernel lines that set the pointers to the first K block of the current expert's weight matrix.

        With TMA, they set the descriptor coordinates of the expert's own tensor instead. Stacked weights need none.
        """
        name, view = self.panel.name, self.panel.view
        if not self.tile.tma_weights:
            source.add(f"{name}_at = {self._pointers(source)}")
        elif self.spec.operands[view.operand].per_expert:
            table = f"{self.spec.names[view.operand]}_offsets"
            source.add(f"""
                offset = tl.load({table} + expert)  # if it is negative, the address wraps around
                {name}_high = (offset >> {_LOW_BITS} & {2**_LOW_BITS - 1}).to(tl.int32)
                {name}_low = (offset & {2**_LOW_BITS - 1}).to(tl.int32)
            """)

    def load(self) -> str:
        """Return the expression that loads the block of weights at K index `start`, as `[K, columns]`."""
        return self.oriented(self.fetch())

    def oriented(self, fetched: str) -> str:
        """Return the expression for a loaded block of weights as `[K, columns]`, transposed if TMA loaded K last."""
        return f"{fetched}.T" if self.tile.tma_weights and self.panel.k_is_contiguous else fetched

    def fetch(self) -> str:
        """Return the expression that loads the block at K index `start`. With TMA, its axes are in storage order."""
        panel, block_k, name = self.panel, self.tile.block_k, self.panel.name
        if self._is_packed:
            return f"tl.load({name}_at + tl.cast(start // {BLOCK}, tl.int64) * {panel.view.in_stride})"
        if not self.tile.tma_weights:
            k_mask = overhangs(self.matmul.size_k, block_k) and f"(start + k < {self.matmul.size_k})[:, None]"
            return load(plus(f"{name}_at", k_offset(panel.view, self.matmul)), k_mask)
        column = "2 * first_column" if panel.pairing == "interleaved" else "first_column"
        shape = f"{self.columns}, {block_k}" if panel.k_is_contiguous else f"{block_k}, {self.columns}"
        return f"{name}_blocks.load({self.coordinates(column)}).reshape({shape})"

    def coordinates(self, column: str) -> str:
        """Return the list of TMA coordinates of `expert`'s block at K index `start`, from a stored column on."""
        panel, name = self.panel, self.panel.name
        is_listed = self.spec.operands[panel.view.operand].per_expert
        expert = f"{name}_high, {name}_low" if is_listed else stack_index(self.spec, panel.view)
        if not panel.k_is_contiguous:
            return f"[{expert}, start, {column}]"
        half = "0, " if panel.pairing == "apart" else ""
        return f"[{expert}, {half}{column}, start]"

    def _pointers(self, source: Source) -> str:
        panel, columns, width, half = self.panel, self.tile.block_n, self.matmul.width, ""
        if panel.pairing == "single":
            column = f"(first_column + tl.arange(0, {columns}))"
        elif panel.pairing == "interleaved":
            column, width = f"(2 * first_column + tl.arange(0, {self.columns}))", 2 * width
        else:
            source.add(f"both = tl.arange(0, {self.columns})")
            column, is_int64 = f"(first_column + both % {columns})", spans_int32(panel.view, self.matmul, panel.gap)
            half = times(as_int64(f"(both // {columns})", is_int64) + "[None, :]", panel.gap)
        if overhangs(self.matmul.width, columns):
            column = f"({column} % {width})"  # unlike a minimum, a remainder keeps loads contiguous
        view = replace(panel.view, in_stride=1) if self._is_packed else panel.view
        offsets = matrix_offsets(view, self.matmul, f"{column}[None, :]", "k[:, None]")
        return plus(expert_start(self.spec, panel.view, self.aligned), half, offsets)

    def _descriptor(self) -> str:
        panel, view, matmul, tile = self.panel, self.panel.view, self.matmul, self.tile
        operand, pair = self.spec.operands[view.operand], 2 if panel.pairing == "interleaved" else 1
        # (size, stride, block) of each axis
        axes = [
            (matmul.width * pair, view.out_stride, tile.block_n * pair),
            (matmul.size_k, view.in_stride, tile.block_k),
        ]
        if not panel.k_is_contiguous:
            axes.reverse()
        if panel.pairing == "apart":
            axes.insert(0, (2, panel.gap, 2))
        unit = TMA_ALIGNMENT // operand.dtype.itemsize
        parts = [(2**_LOW_BITS, unit << _LOW_BITS, 1), (2**_LOW_BITS, unit, 1)]
        count = operand.shape[0] if isinstance(operand, InTurns) else self.spec.experts
        experts = parts if operand.per_expert else [(count, view.expert_stride, 1)]
        shape, strides, block = map(list, zip(*experts, *axes, strict=True))
        base = self.spec.names[view.operand]
        if view.offset:
            base = f"{base}.as_strided((1,), (1,), {base}.storage_offset() + {view.offset})"
        return f"TensorDescriptor({base}, {shape}, {strides}, {block})"
