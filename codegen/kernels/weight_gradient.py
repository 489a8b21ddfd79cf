"""Print the kernels for the gradients of weights and biases.

Each expert's gradient is a sum over its routed tokens (rows). An expert with no tokens gets zeros.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from moe_compiler.codegen.loops.loop import emit_split, subtile_n
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.constants import Constant, with_constants
from moe_compiler.codegen.parts.dropout import emit_dropout, masked_terms, seed_parameter
from moe_compiler.codegen.parts.epilogue import routing_weight, scaled
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.products import emit_awaited_dot, emit_dot_helpers
from moe_compiler.codegen.parts.rows import RowBlock, emit_row_indices
from moe_compiler.codegen.parts.source import Source, counted, grouped, mask, over, plus, times, triton_type
from moe_compiler.lowering.ir.block import Item
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings

GradientStep = TypeVar("GradientStep", bound=steps.WeightGradient | steps.BiasGradient)


class _Gradient(Printer[GradientStep]):
    def __init__(self, step: GradientStep, settings: Settings) -> None:
        is_dependent = settings.dependent_launch or step.starts_overlap or step.overlaps_previous
        super().__init__(step, settings._replace(dependent_launch=is_dependent))

    def rows(self, factor: steps.Factor, columns: int) -> RowBlock:
        if factor.is_gathered:
            return RowBlock(factor.name, factor.width, columns, self.settings.max_tokens, index="token")
        max_rows = self.settings.max_tokens * self.step.spec.top_k + 256
        return RowBlock(factor.name, factor.width, columns, max_rows, factor.tma, part_of=factor.part_of)

    @property
    def expert_start(self) -> str:
        """The expression for a pointer to the start of `expert`'s gradient."""
        return plus(
            "gradient",
            times("expert.to(tl.int64)", self.step.spec.gradient_stride(self.step.view)),
            self.step.view.offset,
        )

    def routing_arguments(self, matrices: list[RowBlock]) -> dict[str, str]:
        gathers = self.step.weighted or any(rows.index == "token" for rows in matrices)
        return by_name("starts", gathers and "order", self.step.weighted and "weights")

    def emit_expert(self, source: Source) -> None:
        source.add("expert = tl.program_id(1)\nfirst, end = tl.load(starts + expert), tl.load(starts + expert + 1)")

    def emit_indices(self, source: Source, matrices: list[RowBlock], block_k: int) -> None:
        """Print the lines that set `row`, the next `block_k` of an expert's sorted rows in a weight gradient's sum.

        Where needed, they also load each row's (token, expert) `pair`, its `token` and its routing `weight`.
        """
        emit_row_indices(source, matrices, block_k, "start")
        if "order" in self.routing_arguments(matrices):
            source.add(f"""
                pair = tl.load(order + tl.minimum(row, end - 1))
                token = (pair.to(tl.uint32) // {self.step.spec.slots}).to(tl.int32)
            """)
        if self.step.weighted:
            source.add(f"weight = tl.where(row < end, {routing_weight(self.step.spec)}, 0.0)[:, None]")


class WeightGradientPrinter(_Gradient[steps.WeightGradient]):
    """Prints the kernel that computes each expert's weight gradient, as `left.T @ right` over its routed tokens."""

    def __init__(self, step: steps.WeightGradient, settings: Settings) -> None:
        super().__init__(replace(step, tile=with_constants(step.tile)), settings)

    @property
    def _matrices(self) -> list[RowBlock]:
        sides = self.rows(self.step.left, self.step.tile.block_m), self.rows(self.step.right, self.step.tile.block_n)
        return [replace(rows, clamps_index=rows.index == "token") for rows in sides]

    def _as_stored(self, *pair: Item) -> tuple[Item, ...]:
        """Order two values, for a gradient tile's row and column axes, so that the contiguous axis's comes last."""
        return pair if self.step.right.gradient_stride == 1 else pair[::-1]

    def arguments(self) -> dict[str, str]:
        tile, (left, right), gradient = (
            self.step.tile,
            self._matrices,
            self.step.spec.gradient_of(self.step.view.operand),
        )
        if tile.tma_store:
            shape = [self.step.spec.experts, *self._as_stored(left.width, right.width)]
            strides = [
                self.step.spec.gradient_stride(self.step.view),
                *self._as_stored(self.step.left.gradient_stride, self.step.right.gradient_stride),
            ]
            block = [1, *self._as_stored(tile.block_m, tile.block_n // tile.epilogue_subtiles)]
            gradient = f"TensorDescriptor({gradient}, {shape}, {strides}, {block})"
        arguments = left.arguments({"": tile.block_k}) | right.arguments({"": tile.block_k}) | {"gradient": gradient}
        seed = by_name(seed_parameter(self.step.spec, self.step.dropout)) if self.step.dropout else {}
        return arguments | self.routing_arguments(self._matrices) | seed

    def emit(self, source: Source) -> None:
        tile, (left, right), group = self.step.tile, self._matrices, Constant(self.step.tile.group, "GROUP_N")
        down, across = map(Constant, self.step.tiles, ("M_TILES", "N_TILES"))
        programs = Constant(self.step.programs, "NUM_PROGRAMS")
        emit_dot_helpers(source, self.settings, awaits=bool(self.step.dropout))
        if self.step.dropout:
            emit_dropout(source)
        count = self.step.tiles_per_program
        doc = f"Compute {counted(count, 'tile')} of one expert's matrix. Each loads while the last is stored."
        with self.kernel(source, doc):
            self.emit_expert(source)
            with source.block(f"for tile in tl.range(tl.program_id(0), {down} * {across}, {programs}, flatten=True):"):
                source.add(f"""
                    group_start, place = tile // ({group} * {down}) * {group}, tile % ({group} * {down})
                    group_size = tl.minimum({across} - group_start, {group})
                    top = place // group_size * {tile.block_m}
                    first_column = (group_start + place % group_size) * {tile.block_n}
                    total = tl.zeros(({tile.block_m}, {tile.block_n}), tl.float32)
                """)
                with source.block(f"for start in range(first, end, {tile.block_k}):"):
                    self.emit_indices(source, [left, right], tile.block_k)
                    source.add(f"left = {left.load(source, 'top', rows=tile.block_k)}")
                    source.add(f"right = {right.load(source, 'first_column', rows=tile.block_k)}")
                    # Weight the right operand: the left would stay in registers, which the next iteration overwrites.
                    if self.step.weighted:
                        source.add(f"right = (right * weight).to({triton_type(self.step.spec.dtype)})")
                    self._emit_product(source)
                self._emit_store(source)

    def _emit_product(self, source: Source) -> None:
        if self.step.dropout:
            spec, rank = self.step.spec, f"(first_column + tl.arange(0, {self.step.tile.block_n}))[None, :]"
            for dropped, own in masked_terms(spec, self.step.dropout, "top", rank):
                emit_awaited_dot(source, f"{dropped.format('left')}.T", own.format("right"), spec.dtype, self.settings)
            return
        left, right = (tf32.rounded(factor, self.step.spec.dtype, self.settings) for factor in ("left.T", "right"))
        source.add(f"total = tl.dot({left}, {right}, total{tf32.precision(self.step.spec.dtype, self.settings)})")
        if self.settings.tf32:
            source.add("total = awaited(total)  # or the next iteration would overwrite its left factor")

    def _emit_store(self, source: Source) -> None:
        tile = self.step.tile
        if tile.epilogue_subtiles == 1:
            return self._emit_subtile(source, "total", "first_column")
        emit_split(source, "total", tile.block_m, tile.block_n, tile.epilogue_subtiles)
        with source.block(f"for subtile in tl.static_range({tile.epilogue_subtiles}):"):
            self._emit_subtile(source, "total_subtiles[subtile]", f"first_column + subtile * {subtile_n(tile)}")

    def _emit_subtile(self, source: Source, total: str, first_column: str) -> None:
        """Print the store of the subtile `total`, whose columns start at `first_column`."""
        step, tile, (left, right), columns = self.step, self.step.tile, self._matrices, subtile_n(self.step.tile)
        dtype = triton_type(step.spec.operands[step.view.operand].dtype)
        source.add(f"result = {grouped(scaled(total, step.scale))}.to({dtype})")
        if tile.tma_store:
            place = ", ".join(self._as_stored("top", first_column))
            shape = ", ".join(self._as_stored(f"{tile.block_m}", f"{columns}"))
            result = "result" if step.right.gradient_stride == 1 else "result.T"
            return source.add(f"gradient.store([expert, {place}], {result}.reshape(1, {shape}))")
        masked = mask(
            overhangs(left.width, tile.block_m) and f"(line < {left.width})",
            overhangs(right.width, tile.block_n) and f"(column < {right.width})",
        )
        offsets = times("line.to(tl.int64)", step.left.gradient_stride), times("column", step.right.gradient_stride)
        source.add(f"""
            line = top + tl.arange(0, {tile.block_m})[:, None]
            column = {first_column} + tl.arange(0, {columns})[None, :]
            tl.store({plus(self.expert_start, *offsets)}, result{masked})
        """)


class BiasGradientPrinter(_Gradient[steps.BiasGradient]):
    """Prints the kernel that computes each expert's bias gradient, by summing over its routed tokens."""

    def arguments(self) -> dict[str, str]:
        outputs, gradient = (
            self.rows(self.step.outputs, self.step.block),
            self.step.spec.gradient_of(self.step.view.operand),
        )
        return outputs.arguments({}) | {"gradient": gradient} | self.routing_arguments([outputs])

    def emit(self, source: Source) -> None:
        part, block = self.step.columns, Constant(self.step.block, "BLOCK_N")
        outputs, height = self.rows(self.step.outputs, block), Constant(self.step.rows, "BLOCK_M")
        with self.kernel(source, f"Sum {block} columns over one expert's rows."):
            self.emit_expert(source)
            source.add(f"first_column = {plus(f'tl.program_id(0) * {block}', part.start // block * block)}")
            source.add(f"terms = tl.zeros(({height}, {block}), tl.float32)")
            with source.block(f"for start in range(first, end, {height}):"):
                self.emit_indices(source, [outputs], height)
                terms = f"{outputs.load(source, 'first_column')}.to(tl.float32)"
                source.add(f"terms += {terms} * weight" if self.step.weighted else f"terms += {terms}")
            shift, in_step = f" - {part.start}" if part.start else "", f" & (place % {part.step} == 0)"
            source.add(f"""
                place = first_column + tl.arange(0, {block}){shift}
                is_ours = (place >= 0) & (place < {len(part) * part.step}){in_step if part.step > 1 else ""}
                at = {plus(self.expert_start, times(over("place", part.step), self.step.view.out_stride))}
                tl.store(at, {scaled("tl.sum(terms, 0)", self.step.scale)}, mask=is_ours)
            """)
