"""Print the main loops of a matmul whose operands are both in 8 bits.

Each iteration's product is scaled before it is added to the accumulator, and the tensor cores idle during that scaling.
Large tiles fill the gap in one of two ways: see `EightBitLateLoop` and `EightBitHalvesLoop`.
"""

from __future__ import annotations

from dataclasses import replace

from moe_compiler.codegen.loops.loop import SweepLoop
from moe_compiler.codegen.loops.plain import PanelLoop
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.rows import RowBlock, emit_row_indices
from moe_compiler.codegen.parts.source import Source, as_int64, load, times
from moe_compiler.codegen.parts.weights import expert_start, scale_address, scale_row
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.sizes import needs_int64
from moe_compiler.lowering.schedule.program import Settings

_AT_ONCE = 32  # values of a product that one wait covers; Triton pads them if a thread has fewer


def emit_finished(source: Source, settings: Settings) -> None:
    """Define `finished(product)`, which waits for the asynchronous `wgmma` that computes the product."""
    if source.defines("finished"):
        return
    doc = "Wait for a product. Triton omits this wait if the loop has waited for another one."
    wait = f'"wgmma.wait_group.sync.aligned 0;", IN_PLACE, [product], product.dtype, False, {_AT_ONCE}'
    with source.kernel("finished", ["product"], doc):
        if settings.inline_ptx:
            source.add(f"""
                # Each value is both an input and an output of the wait, so nothing can read it earlier.
                IN_PLACE: tl.constexpr = (
                    "{"=r," * _AT_ONCE}"
                    "{",".join(map(str, range(_AT_ONCE)))}"
                )
            """)
        source.add(f"return tl.inline_asm_elementwise({wait})" if settings.inline_ptx else "return product")


class EightBitLoop(PanelLoop):
    """Prints the loop that multiplies, and then scales the product. Each accumulator is named after its panel."""

    def emit_helpers(self, source: Source) -> None:
        """Define nothing, since the tensor cores take both operands as they are stored."""

    def emit_products(self, source: Source, rows: RowBlock, totals: dict[PanelReader, str]) -> None:
        with source.block(self.header):
            self._emit_loads(source)
            for reader in self.readers:
                self._emit_product(source, reader, reader.panel.name)

    def _emit_loads(self, source: Source) -> None:
        """Print all of an iteration's loads together. With nothing between them, the copies share one barrier."""
        for reader in self.readers:
            source.add(f"{reader.panel.name}_block = {reader.fetch()}")
        self._emit_rows(source)

    def _emit_rows(self, source: Source, prefix: str = "", half: str = "") -> None:
        """Print the loads of `{prefix}rows` and their scales. `half` is the prefix of the rows' indices."""
        groups = Constant(self.rows.width // BLOCK, "K_GROUPS")
        row = "token" if self.around.reads_tokens else f"{half}row"
        index = as_int64(row, needs_int64((self.rows.max_rows + 1) * groups))
        address = f"{self.rows.name}_scales + {times(index, groups)} + start // {self.tile.block_k}"
        source.add(f"{prefix}rows = {replace(self.rows, prefix=half).load(source, 'start')}")
        source.add(f"{prefix}row_scales = {load(address, f'{half}row < end')}")

    def _emit_product(self, source: Source, reader: PanelReader, total: str, prefix: str = "") -> None:
        product = f"tl.dot({prefix}rows, {reader.oriented(f'{reader.panel.name}_block')}).to(tl.float32)"
        source.add(f"{total}_product = {product}")
        scales = self._emit_scales(source, reader, total, f"{prefix}row_scales")
        source.add(f"{total} += {total}_product * {self._factor(reader, scales)}")

    def _emit_scales(
        self, source: Source, reader: PanelReader, total: str, row_scales: str, column: str = "first_column"
    ) -> list[str]:
        """Print the lines that compute the scales of the product for the accumulator `total`. Return their names."""
        scales = self._scales(reader, row_scales, column)
        if scales == [row_scales]:
            return scales
        source.add("\n".join(f"{total}_scales{n} = {value}" for n, value in enumerate(scales)))
        return [f"{total}_scales{n}" for n in range(len(scales))]

    @staticmethod
    def _scales(reader: PanelReader, row_scales: str, column: str = "first_column") -> list[str]:
        """Return the expressions that dequantise an 8-bit `tl.dot`: the tokens' scales, times any weight block scale.

        There are two expressions if the product's columns straddle two blocks of weights, and otherwise one. They start
        at `column`, which may lie past the matrix unless it is the tile's first.
        """
        projection = dict(reader.matmul.projections)[reader.panel.name]
        if not (projection.scales and reader.spec.format and reader.spec.format.group):
            return [row_scales]
        view, block = projection.scales, scale_row(reader.spec.format.storage, column, projection.first_row)
        start = scale_address(
            expert_start(reader.spec, view, reader.aligned), view, group=f"start // {reader.tile.block_k}"
        )
        last = (projection.first_row + reader.matmul.width - 1) // BLOCK
        block = block if column == "first_column" else f"tl.minimum({block}, {last})"
        blocks = [block, f"tl.minimum({block} + 1, {last})"] if projection.first_row % BLOCK else [block]
        return [f"{row_scales} * tl.load({scale_address(start, view, at)}).to(tl.float32)" for at in blocks]

    @staticmethod
    def _factor(reader: PanelReader, scales: list[str]) -> str:
        """Return the expression that broadcasts per-row dequantisation scales over the columns of an 8-bit `tl.dot`.

        If the tile straddles two blocks of weights, `scales` has an entry for each, and each column takes its own.
        """
        if len(scales) == 1:
            return f"{scales[0]}[:, None]"
        split = -dict(reader.matmul.projections)[reader.panel.name].first_row % BLOCK
        return f"tl.where(tl.arange(0, {BLOCK})[None, :] < {split}, {scales[0]}[:, None], {scales[1]}[:, None])"


class EightBitLateLoop(EightBitLoop):
    """Prints a loop that delays the scaling of each iteration's last product.

    The scaling stands under an `if`, and Triton issues the next loads before an `if`. So the product runs while they
    are issued.
    """

    def emit_helpers(self, source: Source) -> None:
        emit_finished(source, self.settings)

    def emit_products(self, source: Source, rows: RowBlock, totals: dict[PanelReader, str]) -> None:
        *others, last = self.readers
        scales = {f"scales{n}": value for n, value in enumerate(self._scales(last, "row_scales"))}
        factor, is_int8 = (
            self._factor(last, list(scales)),
            last.spec.format and not last.spec.format.storage.dtype.is_floating_point,
        )
        source.add(f"product = tl.zeros((ROWS, {last.columns}), {'tl.int32' if is_int8 else 'tl.float32'})")
        for name in scales:
            source.add(f"{name} = tl.zeros((ROWS,), tl.float32)")
        with source.block(self.header):
            self._emit_loads(source)
            for reader in others:
                self._emit_product(source, reader, reader.panel.name)
            for name, value in scales.items():
                source.add(f"{name} = {value}")
            source.add(f"product = tl.dot(rows, {last.oriented(f'{last.panel.name}_block')})")
            with source.block(f"if start + {self.tile.block_k} < {last.matmul.size_k}:"):
                source.add(f"{last.panel.name} += finished(product).to(tl.float32) * {factor}")
        source.add(f"{last.panel.name} += product.to(tl.float32) * {factor}")


class EightBitHalvesLoop(EightBitLoop):
    """Prints a loop that multiplies the tile's rows in two halves, one after the other.

    This takes half the warps, so two thread blocks fit on a multiprocessor, and one scales as the other multiplies.
    """

    awaits = True
    turns = 2

    def emit_products(self, source: Source, rows: RowBlock, totals: dict[PanelReader, str]) -> None:
        (reader,), name = self.readers, self.readers[0].panel.name
        emit_row_indices(source, [rows], first="first + ROWS", prefix="lower_")
        source.add(f"lower = tl.zeros((ROWS, {reader.columns}), tl.float32)")
        with source.block(self.header):
            source.add(f"{name}_block = {reader.fetch()}")
            for half in ("", "lower_"):
                self._emit_rows(source, half, half)
            self._emit_product(source, reader, name)
            source.add(f"{name} = awaited({name})  # or both products would need registers at once")
            with source.block("if end - first > ROWS:"):
                self._emit_product(source, reader, "lower", "lower_")

    def emit_epilogue(self, source: Source) -> None:
        self.around.finish(source)
        source.add("# Now the lower half.")
        emit_row_indices(source, self.around.others, first="first + ROWS")
        source.add(f"{self.matmul.name} = lower")
        self.around.finish(source)


class EightBitSweepLoop(SweepLoop, EightBitLoop):
    """Prints a tile that keeps its 8-bit activations and their scales for many blocks of columns."""

    def emit_kept_rows(self, source: Source) -> None:
        for prefix, start in self._iterations.items():
            source.add(f"start = {start}")
            self._emit_rows(source, prefix)

    def emit_loop(self, source: Source) -> None:
        source.add("first_column = column")
        (reader,), name = self.readers, self.readers[0].panel.name
        reader.emit_k_indices(source)
        reader.emit_addresses(source)
        for prefix, start in self._iterations.items():
            source.add(f"start = {start}\n{prefix}block = {reader.fetch()}")
        source.add(f"{name} = tl.zeros((ROWS, {reader.columns}), tl.float32)")
        for prefix, start in self._iterations.items():
            source.add(f"start = {start}\n{name}_block = {prefix}block")
            self._emit_product(source, reader, name, prefix)

    @property
    def _iterations(self) -> dict[str, int]:
        return {f"part{start // BLOCK}_": start for start in range(0, self.rows.width, BLOCK)}
