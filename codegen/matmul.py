"""The two grouped matmuls. `up` gathers its rows from the tokens; both write theirs in sorted order."""

from __future__ import annotations

from moe_compiler.codegen.epilogue import emit_epilogue, weighs_rows
from moe_compiler.codegen.source import Source, load, mask, plus, times, triton_type, wide
from moe_compiler.codegen.weights import (
    bias_operands,
    depth_step,
    expert_start,
    matrix_offsets,
    spans_int32,
    weight_operands,
    weight_parameters,
)
from moe_compiler.lowering.panels import Matmul, Panel, needs_int64, overhangs
from moe_compiler.lowering.schedule import Grouped, Tile, ceil_div
from moe_compiler.lowering.spec import BlockSpec


class GroupedMatmul:
    """Prints the kernel and the launch of one matmul."""

    def __init__(self, source: Source, spec: BlockSpec, schedule: Grouped, matmul: Matmul) -> None:
        self.source, self.spec, self.schedule, self.matmul = source, spec, schedule, matmul
        self.gathers = matmul.name == "up"
        self.tile: Tile = schedule.up if self.gathers else schedule.down
        self.input, self.output = ("x", "h") if self.gathers else ("h", "y")
        self.column_tiles = ceil_div(matmul.width, self.tile.columns)
        self.max_rows = schedule.max_tokens * spec.top_k + self.tile.rows
        self.heights = {"": self.tile.rows} | ({"_tail": self.tile.tail_rows} if self.tile.tail_rows else {})

    def emit(self) -> None:
        name, tile, source = self.matmul.name, self.tile, self.source
        parameters = [*self._row_arguments(""), *self._shared_arguments(), "expert", "first", "end", "first_column"]
        doc = f"Sorted rows [first, first + ROWS) of one expert, by {tile.columns} columns of `{self.output}`."
        with source.kernel(f"{name}_tile", [*parameters, "ROWS: tl.constexpr"], doc):
            self._emit_addresses()
            self._emit_loop()
            self._emit_store()

        doc = f"Row tiles run in groups of {tile.group}, which share weights in L2."
        with source.kernel(f"{name}_matmul", self._arguments(), doc):
            source.follow_previous_kernel(self.schedule.dependent_launch)
            source.add("row_tiles = tl.load(tiles)")
            count = times("row_tiles", self.column_tiles)
            if tile.programs:
                flatten = "" if tile.tail_rows else ", flatten=True"
                header = f"for tile in tl.range(tl.program_id(0), {count}, {tile.programs}{flatten}):"
            else:
                source.add("tile = tl.program_id(0)")
                header = f"if tile < {count}:"
            with source.block(header):
                self._emit_dispatch()

    def launch(self) -> None:
        tile, source = self.tile, self.source
        source.add(f"{self.output} = x.new_empty((pairs, {self.matmul.width}))")
        for suffix, rows in self.heights.items():
            reader, writer = self._row_arguments(suffix)
            if tile.tma_rows:
                source.add(f"{reader} = TensorDescriptor.from_tensor({self.input}, [{rows}, {tile.depth}])")
            if tile.tma_store:
                source.add(f"{writer} = create_ragged_descriptor({self.output}, [{rows}, {tile.columns}])")
        for panel in self.matmul.panels if tile.tma_weights else ():
            source.add(f"{panel.name}_blocks = {self._weight_descriptor(panel)}")
        grid = f"({tile.programs or times('max_row_tiles', self.column_tiles)},)"
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        source.launch(f"{self.matmul.name}_matmul", grid, self._arguments(), self.schedule.dependent_launch, **options)

    def _row_arguments(self, suffix: str) -> list[str]:
        return [
            f"{self.input}_reader{suffix}" if self.tile.tma_rows else self.input,
            f"{self.output}_writer{suffix}" if self.tile.tma_store else self.output,
        ]

    def _shared_arguments(self) -> list[str]:
        tma, matmul = self.tile.tma_weights, self.matmul
        descriptors = [f"{panel.name}_blocks" for panel in matmul.panels if tma]
        pointers = weight_parameters(self.spec, bias_operands(matmul) + ([] if tma else weight_operands(matmul)))
        return descriptors + pointers + ["order"] * self.gathers + ["weights"] * weighs_rows(self.spec, matmul)

    def _arguments(self) -> list[str]:
        rows = dict.fromkeys(name for suffix in self.heights for name in self._row_arguments(suffix))
        return [*rows, *self._shared_arguments(), "tiles"]

    def _emit_dispatch(self) -> None:
        tile, source, group_size = self.tile, self.source, self.tile.group * self.column_tiles
        source.add(f"""
            group_start = tile // {group_size} * {tile.group}
            group_rows = tl.minimum(row_tiles - group_start, {tile.group})
            entry = tiles + 1 + 3 * (group_start + tile % {group_size} % group_rows)
            expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
            first_column = tile % {group_size} // group_rows * {tile.columns}
        """)

        def run(suffix: str) -> None:
            arguments = ", ".join([*self._row_arguments(suffix), *self._shared_arguments()])
            source.add(
                f"{self.matmul.name}_tile({arguments}, expert, first, end, first_column, {self.heights[suffix]})"
            )

        if not tile.tail_rows:
            return run("")
        with source.block(f"if end - first <= {tile.tail_rows}:"):
            run("_tail")
        with source.block("else:"):
            run("")

    def _emit_addresses(self) -> None:
        source, tile, matmul = self.source, self.tile, self.matmul
        if not (tile.tma_rows and tile.tma_store):
            source.add("row = first + tl.arange(0, ROWS)")
        if bias_operands(matmul) or not (tile.tma_weights and tile.tma_store):
            source.add(f"column = first_column + tl.arange(0, {tile.columns})")
        if not (tile.tma_rows and tile.tma_weights):
            source.add(f"k = tl.arange(0, {tile.depth})")
        if not tile.tma_rows:
            source.add("# Spare rows repeat the last one, which needs no mask; they are not stored.")
            if self.gathers:
                source.add("pair = tl.load(order + tl.minimum(row, end - 1))")
            index = f"(pair // {self.spec.top_k})" if self.gathers else "tl.minimum(row, end - 1)"
            count = self.schedule.max_tokens if self.gathers else self.max_rows
            start = times(wide(index, needs_int64(count * matmul.depth + tile.depth)) + "[:, None]", matmul.depth)
            source.add(f"{self.input}_at = {self.input} + {start} + k[None, :]")
        for panel in matmul.panels:
            if not tile.tma_weights:
                source.add(f"{panel.name}_at = {self._weight_pointers(panel)}")
            source.add(f"{panel.name} = tl.zeros((ROWS, {self._panel_columns(panel)}), tl.float32)")

    def _panel_columns(self, panel: Panel) -> int:
        return self.tile.columns * len(panel.names)

    def _weight_pointers(self, panel: Panel) -> str:
        columns, width, half = self.tile.columns, self.matmul.width, ""
        if panel.pairing == "single":
            column = "column"
        elif panel.pairing == "interleaved":
            column, width = f"(2 * first_column + tl.arange(0, {2 * columns}))", 2 * width
        else:
            self.source.add(f"both = tl.arange(0, {2 * columns})")
            column = f"(first_column + both % {columns})"
            is_wide = spans_int32(panel.view, self.matmul, panel.gap)
            half = times(wide(f"(both // {columns})", is_wide) + "[None, :]", panel.gap)
        if overhangs(self.matmul.width, columns):
            column = f"({column} % {width})"  # unlike a minimum, a remainder keeps loads contiguous
        offsets = matrix_offsets(panel.view, self.matmul, f"{column}[None, :]", "k[:, None]")
        return plus(expert_start(self.spec, panel.view, self.schedule.aligned), half, offsets)

    def _weight_descriptor(self, panel: Panel) -> str:
        view, matmul, tile = panel.view, self.matmul, self.tile
        pair = 2 if panel.pairing == "interleaved" else 1
        # (size, stride, block) of each axis
        axes = [(matmul.width * pair, view.out_stride, tile.columns * pair), (matmul.depth, view.in_stride, tile.depth)]
        if not panel.depth_is_contiguous:
            axes.reverse()
        if panel.pairing == "halves":
            axes.insert(0, (2, panel.gap, 2))
        shape, strides, block = map(list, zip((self.spec.experts, view.expert_stride, 1), *axes, strict=True))
        base = f"w{view.operand}"
        if view.offset:
            base = f"{base}.as_strided((1,), (1,), {base}.storage_offset() + {view.offset})"
        return f"TensorDescriptor({base}, {shape}, {strides}, {block})"

    def _load_weights(self, panel: Panel, k_mask: bool) -> str:
        depth, columns = self.tile.depth, self._panel_columns(panel)
        if not self.tile.tma_weights:
            address = plus(f"{panel.name}_at", depth_step(panel.view, self.matmul))
            block = load(address, k_mask and "in_depth[:, None]")
            converts = self.spec.operands[panel.view.operand].dtype != self.spec.dtype
            return f"{block}.to({triton_type(self.spec.dtype)})" if converts else block
        column = "2 * first_column" if panel.pairing == "interleaved" else "first_column"
        if not panel.depth_is_contiguous:
            return f"{panel.name}_blocks.load([expert, start, {column}]).reshape({depth}, {columns})"
        half = "0, " if panel.pairing == "halves" else ""
        return f"{panel.name}_blocks.load([expert, {half}{column}, start]).reshape({columns}, {depth}).T"

    def _emit_loop(self) -> None:
        source, tile, depth = self.source, self.tile, self.matmul.depth
        k_mask = overhangs(depth, tile.depth) and not (tile.tma_rows and tile.tma_weights)
        precision = ""
        if self.spec.dtype.itemsize == 4:
            precision = f', input_precision="{"tf32" if self.schedule.tf32 else "ieee"}"'
        with source.block(f"for start in range(0, {depth}, {tile.depth}):"):
            if k_mask:
                source.add(f"in_depth = start + k < {depth}")
            if tile.tma_rows:
                source.add(f"rows = {self.input}_reader.load([first, start])")
            else:
                source.add(f"rows = {load(f'{self.input}_at + start', k_mask and 'in_depth[None, :]')}")
            for panel in self.matmul.panels:
                source.add(f"{panel.name} = tl.dot(rows, {self._load_weights(panel, k_mask)}, {panel.name}{precision})")

    def _emit_store(self) -> None:
        source, tile, matmul = self.source, self.tile, self.matmul
        for panel in matmul.panels:
            if panel.pairing == "interleaved":
                source.add(f"{', '.join(panel.names)} = {panel.name}.reshape(ROWS, {tile.columns}, 2).split()")
            elif panel.pairing == "halves":
                halves = f"{panel.name}.reshape(ROWS, 2, {tile.columns}).permute(0, 2, 1).split()"
                source.add(f"{', '.join(panel.names)} = {halves}")
        if weighs_rows(self.spec, matmul):
            source.add("weight = tl.load(weights + pair).to(tl.float32)[:, None]")
        ragged = overhangs(matmul.width, tile.columns)
        column = f"(column % {matmul.width})" if ragged else "column"
        result = emit_epilogue(source, self.spec, matmul, self.schedule.aligned, column, "[None, :]")
        source.add(f"result = {result}.to({triton_type(self.spec.dtype)})")
        if tile.tma_store:
            source.add(f"""
                # These coordinates make the copy engine drop the rows past `end`.
                outer, middle, inner = to_ragged_indices(first, end - first, 0)
                result = result.reshape(1, 1, ROWS, {tile.columns})
                {self.output}_writer.store([outer, middle, inner, first_column], result)
            """)
            return
        start = times(wide("row", needs_int64((self.max_rows + 1) * matmul.width)) + "[:, None]", matmul.width)
        masked = mask("(row < end)[:, None]", ragged and f"(column < {matmul.width})[None, :]")
        source.add(f"tl.store({self.output} + {start} + column[None, :], result{masked})")
