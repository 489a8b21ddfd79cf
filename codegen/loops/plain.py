"""Print the main loop that multiplies activations by weights, and its base, which the 8-bit loops share."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property

from moe_compiler.codegen.loops.loop import MainLoop, split_columns
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.products import dequantized, emit_dequantize, group_scales
from moe_compiler.codegen.parts.rows import RowBlock
from moe_compiler.codegen.parts.source import Source


class PanelLoop(MainLoop):
    """Prints a loop with the activations as its left operand, and an accumulator for each panel of weights."""

    @cached_property
    def readers(self) -> list[PanelReader]:
        """The printers of each panel's loads."""
        spec, matmul = self.spec, self.matmul
        return [PanelReader(spec, matmul, panel, self.tile, self.settings.aligned) for panel in matmul.panels]

    @property
    def adds_low_rank(self) -> bool:
        return self.around.low_rank is not None and not self.spec.format  # the weights' scales must not apply to it

    def arguments(self) -> dict[str, str]:
        return {name: value for reader in self.readers for name, value in reader.arguments().items()}

    @abstractmethod
    def emit_products(self, source: Source, rows: RowBlock, totals: dict[PanelReader, str]) -> None:
        """Print the `for` loop that adds the products of `rows` and each panel to the accumulator named in `totals`."""

    def emit_loop(self, source: Source) -> None:
        matmul, tile = self.matmul, self.tile
        totals = {reader: matmul.name if matmul.summed else reader.panel.name for reader in self.readers}
        self.readers[0].emit_k_indices(source)
        for reader in self.readers:
            reader.emit_addresses(source)
        for total, columns in {total: reader.columns for reader, total in totals.items()}.items():
            source.add(f"{total} = tl.zeros((ROWS, {columns}), tl.float32)")
        if self.around.low_rank and self.adds_low_rank:  # after the loop, LoRA would slow the first matmul by a fifth
            self.around.low_rank.emit(source, tile.block_n)
        # Two matmuls into one accumulator would wait for each other in one loop.
        loops = [{reader: total} for reader, total in totals.items()] if matmul.summed else [totals]
        for rows, products in zip(self.around.inputs, loops, strict=True):
            self.emit_products(source, rows, products)
        for panel in matmul.panels:
            if panel.pairing == "interleaved":
                source.add(f"{', '.join(panel.names)} = {panel.name}.reshape(ROWS, {tile.block_n}, 2).split()")
            elif panel.pairing == "apart":
                source.add(f"{', '.join(panel.names)} = {split_columns(panel.name, 'ROWS', tile.block_n)}")


class PlainLoop(PanelLoop):
    """Prints the loop that multiplies in the activations' dtype. It converts 8-bit weights, and scales the product."""

    def emit_helpers(self, source: Source) -> None:
        emit_dequantize(source, self.spec, self.settings)

    def emit_products(self, source: Source, rows: RowBlock, totals: dict[PanelReader, str]) -> None:
        spec, settings, precision = self.spec, self.settings, tf32.precision(self.spec.dtype, self.settings)
        with source.block(self.header):
            for reader in totals if spec.format else ():
                source.add(f"{reader.panel.name}_block = {reader.load()}")
            source.add(f"rows = {tf32.rounded(rows.load(source, 'start'), spec.dtype, settings)}")
            for reader, total in totals.items():
                weights = dequantized(
                    reader, f"{reader.panel.name}_block" if spec.format else reader.load(), "0", "start"
                )
                weights = tf32.rounded(weights, spec.operands[reader.panel.view.operand].dtype, settings)
                if scales := group_scales(source, reader, "start"):
                    source.add(f"product = tl.dot(rows, {weights}{precision})\n{total} += product * {scales}")
                    continue
                source.add(f"{total} = tl.dot(rows, {weights}, {total}{precision})")
                if settings.tf32:
                    source.add(f"{total} = awaited({total})  # or the next iteration would overwrite its left factor")
