"""Print the main loops of the backward matmuls on packed weights, which dequantise the weights' transpose in registers.

As in the forward, the weights are the left operand. But here K runs over a layer's output features, and the tile's
columns are the input features that the words pack. Every scale varies along K, so each is applied inside the loop.
"""

from __future__ import annotations

from moe_compiler.codegen.loops.dequantize import emit_after_last_matmul, emit_times
from moe_compiler.codegen.loops.loop import MainLoop, Surroundings
from moe_compiler.codegen.loops.transposed_blocks import TransposedBlocks
from moe_compiler.codegen.loops.unpack import UnpackTransposed
from moe_compiler.codegen.parts.products import emit_dequantize
from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule.loops.dequantize import DequantizeTransposedTile
from moe_compiler.lowering.schedule.program import Settings
from moe_compiler.lowering.schedule.steps import GroupedMatmul

# A tensor core gives a thread rows `r` and `r + 8` of each 16, and gives the next 16 to the next warp. So the order of
# the left operand's rows decides which weights share a thread. An order permutes the six axes of a tile's features:
# entry, high and low part of the code's position, and then the word's index as sixteens, eights and ones.
_SHARING_WORDS = (1, 0, 3, 4, 2, 5)  # a thread decodes several codes of each word that it loads
_SHARING_SCALES = (3, 0, 1, 2, 4, 5)  # a thread uses each scale for several words, which suits byte scales and zeros


class DequantizeTransposedLoop(MainLoop):
    """Prints the loop that dequantises a block's transpose, multiplies, and waits for the product."""

    awaits = True

    def __init__(self, step: GroupedMatmul, settings: Settings, around: Surroundings) -> None:
        super().__init__(step, settings, around)
        assert step.spec.format and isinstance(step.tile, DequantizeTransposedTile)
        self.form, storage = step.spec.format, step.spec.format.storage
        loads = step.tile.weight_loads(step.spec, step.matmul, settings)
        self._unpack = UnpackTransposed.of(self.form, step.spec.dtype, loads, settings)
        self._blocks = TransposedBlocks(step, self.form, settings, loads.scales_in_block or storage.per_word)
        self._axes = (self._blocks.entries, storage.per_word // 2, 2, storage.words // 16, 2, 8)
        self._order = _SHARING_SCALES if storage.scale_code or storage.has_zeros else _SHARING_WORDS

    @property
    def adds_low_rank(self) -> bool:
        """Whether the accumulator starts from LoRA's product. It cannot if dropout must mask that first."""
        return self.around.low_rank is not None and not self.around.low_rank.factors.masks_outputs

    def arguments(self) -> dict[str, str]:
        return self._blocks.arguments()

    def emit_helpers(self, source: Source) -> None:
        self._blocks.emit_helpers(source)
        if not self._unpack.pair:
            emit_dequantize(source, self.spec, self.settings)
        self._unpack.emit(source)
        doc = "Return a block with its features in the order that suits the tensor cores' threads."
        with source.kernel("reordered", ["block", "COLUMNS: tl.constexpr"], doc):
            source.add(f"""
                block = block.reshape({_listed(*self._axes)}, COLUMNS).permute({_listed(*self._order, 6)})
                return block.reshape({self.tile.block_n}, COLUMNS)
            """)

    def emit_loop(self, source: Source) -> None:
        tile, width = self.tile, self.matmul.width
        self._blocks.emit_indices(source)
        source.add(f"total = tl.zeros(({tile.block_n}, ROWS), tl.float32)")
        if self.around.low_rank and self.adds_low_rank:
            column = f"first_column + tl.arange(0, {tile.block_n})"
            source.add(f"column = ({column}) % {width}" if overhangs(width, tile.block_n) else f"column = {column}")
            self.around.low_rank.emit_swapped(source, "column[:, None]", is_reordered=True)
            emit_times(source, 1 / self._unpack.shortfall)
        with source.block(self.header):
            self._blocks.emit_loads(source)
            source.add(f"rows = {self.rows.load(source, 'start')}")
            self._emit_awaited_product(source)
        emit_times(source, self._unpack.shortfall)
        axes, inverse = (self._axes[axis] for axis in self._order), map(self._order.index, range(6))
        source.add(f"""
            in_order = total.reshape({_listed(*axes)}, ROWS).permute({_listed(6, *inverse)})
            {self.matmul.name} = in_order.reshape(ROWS, {tile.block_n})
        """)

    def _emit_product(self, source: Source) -> None:
        source.add(f"values = reordered({self._unpack.call}, {self.tile.block_k})")
        source.add("total = tl.dot(values, rows.T, total)")

    def _emit_awaited_product(self, source: Source) -> None:
        self._emit_product(source)
        source.add("total = awaited(total)  # or the next iteration would overwrite its left factor")


class DequantizeTransposedAheadLoop(DequantizeTransposedLoop):
    """Prints the loop that waits for a product only after it has issued the next iteration's loads."""

    awaits = False

    def emit_helpers(self, source: Source) -> None:
        emit_after_last_matmul(source, self.settings)
        super().emit_helpers(source)

    def _emit_awaited_product(self, source: Source) -> None:
        source.add("block = after_last_matmul(block, start)")
        self._emit_product(source)


def _listed(*numbers: int) -> str:
    return ", ".join(f"{each}" for each in numbers)
