"""Print the kernels that sort the (token, expert) pairs by expert on the device, into the tensors of `SortedPairs`."""

from __future__ import annotations

from typing import TypeVar

from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.epilogue import emit_expert_of
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.source import Source
from moe_compiler.lowering.ir.pairs import SortedPairs
from moe_compiler.lowering.schedule import steps

TilesStep = TypeVar("TilesStep", bound=steps.ListTiles, covariant=True)


class _ListsTiles(Printer[TilesStep]):
    @property
    def _bins(self) -> int:
        return Constant(self.step.bins, "BINS")

    def _padded(self, sizes: str) -> str:
        """Return the expression for the rows that experts with `sizes` tokens take up, including any padding."""
        return sizes

    def emit_tile_list(self, source: Source) -> None:
        """Define the Triton function `list_tiles`, which records where one expert's rows lie once sorted by expert.

        It writes the expert's first row to `starts` and returns it, and writes an entry to `tiles` for each row tile.
        """
        rows, doc = Constant(self.step.tile_rows, "BLOCK_M"), "List one expert's tiles, and return its first row."
        with source.kernel("list_tiles", ["starts", "tiles", "expert", "sizes"], doc):
            source.add(f"""
                bins = tl.arange(0, {self._bins})
                first_row = tl.sum(tl.where(bins < expert, {self._padded("sizes")}, 0))
                size = tl.sum(tl.where(bins == expert, sizes, 0))
                first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(sizes, {rows}), 0))
                tile_count = tl.cdiv(size, {rows})
                field = tl.arange(0, 256) % 4
                entries = tl.where(field == 0, expert, tl.where(field == 3, first_tile, first_row + (field - 1) * size))
                for start in range(0, 4 * tile_count, 256):
                    place = start + tl.arange(0, 256)
                    tl.store(tiles + 4 * (1 + first_tile) + place, entries, mask=place < 4 * tile_count)
                tl.store(starts + expert, first_row)
                if expert == {self.step.routing.all_experts - 1}:
                    tl.store(starts + expert + 1, first_row + {self._padded("size")})
                    tl.store(tiles, first_tile + tile_count)
                return first_row
            """)


class ListTilesPrinter(_ListsTiles[steps.ListTiles]):
    """Prints the kernel that lists the matmul tiles for rows that are already sorted, from each expert's offset."""

    def arguments(self) -> dict[str, str]:
        return by_name("offsets", "starts", "tiles", "pairs")

    def emit(self, source: Source) -> None:
        self.emit_tile_list(source)
        doc = "List the tiles of rows that are sorted already. Whatever the offsets hold, no tile leaves the rows."
        with source.kernel("larger", ["a", "b"], "Return the larger value, for a running maximum."):
            source.add("return tl.maximum(a, b)")
        with self.kernel(source, doc):
            source.add(f"""
                bins = tl.arange(0, {self._bins})
                is_expert = bins < {self.step.routing.experts}
                ends = tl.load(offsets + bins + 1, mask=is_expert, other=0)
                firsts = tl.load(offsets + bins, mask=is_expert & (bins > 0), other=0)
                ends = tl.associative_scan(tl.minimum(tl.maximum(ends, 0), pairs).to(tl.int32), 0, larger)
                firsts = tl.associative_scan(tl.minimum(tl.maximum(firsts, 0), pairs).to(tl.int32), 0, larger)
                list_tiles(starts, tiles, tl.program_id(0), tl.where(is_expert, ends - firsts, 0))
            """)


class SelectTilesPrinter(Printer[steps.SelectTiles]):
    """Prints the kernel that lists the matmul tiles of a range of experts, given the list for all experts."""

    def arguments(self) -> dict[str, str]:
        return by_name("tiles", "some_tiles", "first_expert") | {"end_expert": f"first_expert + {self.step.at_once}"}

    def emit(self, source: Source) -> None:
        block, name = Constant(self.step.block, "BLOCK_TILES"), self.step.launch.kernel
        if source.defines(name):
            return
        with self.kernel(source, "Copy the entries of some experts' tiles, and number those tiles from 0."):
            source.add(f"""
                count, skipped, end = tl.load(tiles), 0, 0
                for start in range(0, count, {block}):
                    tile = start + tl.arange(0, {block})
                    expert = tl.load(tiles + 4 + 4 * tile, mask=tile < count, other=end_expert)
                    skipped += tl.sum((expert < first_expert).to(tl.int32))
                    end += tl.sum((expert < end_expert).to(tl.int32))
                for start in range(4 * skipped, 4 * end, 4 * {block}):
                    place = start + tl.arange(0, 4 * {block})
                    values = tl.load(tiles + 4 + place, mask=place < 4 * end)
                    values = tl.where(place % 4 == 3, values - skipped, values)
                    tl.store(some_tiles + 4 + place - 4 * skipped, values, mask=place < 4 * end)
                tl.store(some_tiles, end - skipped)
            """)


class SortPrinter(_ListsTiles[steps.Sort]):
    """Prints the kernels that sort the (token, expert) pairs by expert, and list the grouped matmuls' tiles."""

    def arguments(self) -> dict[str, str]:
        return by_name("ids", bool(self.step.chunk) and "counts", *SortedPairs._fields, "pairs")

    def emit(self, source: Source) -> None:
        emit_expert_of(source, self.step.routing)
        self.emit_tile_list(source)
        (self._emit_counting_sort if self.step.chunk else self._emit_scan)(source)

    def launch(self, source: Source) -> None:
        if self.step.chunk:
            source.launch(self.step.launches[0], ["ids", "counts", "pairs"], self.settings.dependent_launch)
        super().launch(source)

    @property
    def _histogram(self) -> str:
        return f"tl.histogram(chosen, {self._bins}, mask=chosen < {self.step.routing.all_experts})"

    def _padded(self, sizes: str) -> str:
        multiple = self.step.multiple
        return sizes if multiple <= 1 else f"tl.cdiv({sizes}, {multiple}) * {multiple}"

    def _emit_scan(self, source: Source) -> None:
        """Define the sort for few tokens: one kernel, in which each expert's thread block scans all the ids."""
        with self.kernel(source, "Read all ids, and place one expert's pairs."):
            source.add(f"""
                expert = tl.program_id(0)
                pair = tl.arange(0, {Constant(self.step.scanned, "BLOCK_PAIRS")})
                chosen = expert_of(ids, pair, pair < pairs)
                first_row = list_tiles(starts, tiles, expert, {self._histogram})
                mine = chosen == expert
                row = first_row + tl.cumsum(mine.to(tl.int32), 0) - 1
                tl.store(order + row, pair, mask=mine)
                tl.store(position + pair, row, mask=mine)
                if expert == 0:
                    tl.store(position + pair, -1, mask=(chosen == {self.step.routing.all_experts}) & (pair < pairs))
            """)

    def _emit_counting_sort(self, source: Source) -> None:
        """Define the sort for many tokens: one kernel counts each chunk's ids, and a second places its pairs."""
        size, bins, experts = Constant(self.step.chunk, "BLOCK_PAIRS"), self._bins, self.step.routing.all_experts
        step = Constant(max(8192 // bins, 1), "BLOCK_CHUNKS")
        with source.kernel(
            self.step.launches[0].kernel, ["ids", "counts", "pairs"], "Count each expert's pairs in one chunk."
        ):
            source.follow_previous_kernel(self.settings.dependent_launch)
            source.add(f"""
                chunk = tl.program_id(0)
                pair = chunk * {size} + tl.arange(0, {size})
                chosen = expert_of(ids, pair, pair < pairs)
                tl.store(counts + chunk * {bins} + tl.arange(0, {bins}), {self._histogram})
            """)
        doc = "List one expert's tiles. Sort one chunk's pairs, and place them after those of earlier chunks."
        with self.kernel(source, doc):
            source.add(f"""
                chunk, chunks = tl.program_id(0), tl.cdiv(pairs, {size})
                bins = tl.arange(0, {bins})
                sizes = tl.zeros(({bins},), tl.int32)
                earlier = tl.zeros(({bins},), tl.int32)
                for start in range(0, chunks, {step}):
                    other = start + tl.arange(0, {step})[:, None]
                    counted = tl.load(counts + other * {bins} + bins[None, :], mask=other < chunks, other=0)
                    sizes += tl.sum(counted, 0)
                    earlier += tl.sum(tl.where(other < chunk, counted, 0), 0)
                if chunk < {experts}:
                    list_tiles(starts, tiles, chunk, sizes)
                if chunk >= chunks:
                    return

                here, room = tl.load(counts + chunk * {bins} + bins), {self._padded("sizes")}
                shift = (tl.cumsum(room, 0) - room) + earlier - (tl.cumsum(here, 0) - here)

                rank = tl.arange(0, {size})
                keys = tl.sort(expert_of(ids, chunk * {size} + rank, chunk * {size} + rank < pairs) * {size} + rank)
                chosen, pair = keys // {size}, chunk * {size} + keys % {size}
                routed = chosen < {experts}
                row = rank + tl.gather(shift, tl.where(routed, chosen, 0), 0)
                tl.store(order + row, pair, mask=routed)
                tl.store(position + pair, tl.where(routed, row, -1), mask=pair < pairs)
            """)
