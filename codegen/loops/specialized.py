"""Print an 8-bit matmul with specialised warps, in Gluon, which is Triton's lower-level language.

A producer warpgroup fills a ring of buffers in shared memory, and two consumer warpgroups each multiply half of a
tile's rows. They share no barrier but the ring's, so one scales its product while the other uses the tensor cores, and
the producer loads the next tile during the epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from moe_compiler.codegen.loops.eight_bit import EightBitLoop
from moe_compiler.codegen.parts.constants import Constant
from moe_compiler.codegen.parts.locate import each_tile
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.source import Source, as_int64, python_tuple, times
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.sizes import needs_int64

_THREADS = 128  # of a warpgroup
_CONSUMER_REGISTERS = 232  # which leaves 40 for the producer
_RING = "row_ring, scale_ring, weight_rings, filled, emptied"

_SHARED_DEFINITIONS = """
    # Triton 3.6 has only the second name of each, and 3.9 only the first.
    load_by_tma = getattr(tma, "async_load", tma.async_copy_global_to_shared)
    load_by_pointer = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
    # How a warpgroup's threads share a product, and a block of rows that they load.
    PRODUCT = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
    LOADED = tl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
"""


class _Product(NamedTuple):
    """Describes one accumulator of a consumer, which is 128 columns wide."""

    name: str
    reader: PanelReader
    column: str  # the expression for its first column


class SpecializedLoop(EightBitLoop):
    """Prints the three warpgroups' functions, and the body of the kernel that starts them."""

    awaits = True

    def arguments(self) -> dict[str, str]:
        arguments = super().arguments().items()
        return {name: value.replace("TensorDescriptor(", "gluon_descriptor(") for name, value in arguments}

    @cached_property
    def readers(self) -> list[PanelReader]:
        narrow = replace(self.tile, block_n=BLOCK) if self.tile.block_n > BLOCK else self.tile
        return [PanelReader(self.spec, self.matmul, each, narrow, self.settings.aligned) for each in self.matmul.panels]

    @cached_property
    def _products(self) -> list[_Product]:
        if self.tile.block_n == BLOCK:
            return [_Product(reader.panel.name, reader, "first_column") for reader in self.readers]
        (reader,) = self.readers
        return [_Product("left", reader, "first_column"), _Product("right", reader, f"first_column + {BLOCK}")]

    @property
    def _stages(self) -> int:
        return Constant(self.tile.stages, "STAGES")

    @property
    def _groups(self) -> int:
        return Constant(self.rows.width // BLOCK, "K_GROUPS")

    def emit_helpers(self, source: Source) -> None:
        if source.defines("gluon_descriptor"):
            return
        source.gap()
        source.add(_SHARED_DEFINITIONS)
        doc = "Return a TMA descriptor of 8-bit weights."
        with source.function("gluon_descriptor", ["base", "shape", "strides", "block"], doc):
            source.add("layout = gl.NVMMASharedLayout(128, 8, rank=len(block))")
            source.add("return GluonDescriptor(base, shape, strides, block, layout)")

    def emit_warpgroups(self, source: Source, parameters: list[str]) -> None:
        """Define the producer's and the consumers' functions, which take the kernel's `parameters` and the ring."""
        name, unpacking = self.matmul.name, f"{python_tuple([*parameters, _RING])} = shared"
        with source.kernel(f"{name}_producer", ["shared"], "Load every tile's operands.", in_gluon=True):
            source.add(f"{unpacking}\nstep = 0")
            with each_tile(source, self.step):
                self._emit_tile_loads(source)
        doc = "Compute the upper or the lower half of every tile."
        with source.kernel(f"{name}_consumer", ["shared", "HALF: tl.constexpr"], doc, in_gluon=True):
            source.add(f"""
                {unpacking}
                ROWS: tl.constexpr = {self.tile.block_m} // 2
                VECTOR: tl.constexpr = 128 // {self.around.others[0].pointer}.dtype.element_ty.primitive_bitwidth
                STORED: tl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0])
                step = 0
            """)
            with each_tile(source, self.step):
                source.add("first += HALF * ROWS")
                with source.block("if first < end:"):
                    self._emit_half_tile(source)
                    source.add("tl.debug_barrier()  # or ptxas may take all of this function for divergent code")
                with source.block("else:"), source.block(f"for group in range({self._groups}):"):
                    self._emit_wait_until_filled(source)
                    source.add("mbarrier.arrive(emptied.index(stage))")
                source.add(f"step += {self._groups}")

    def emit_start(self, source: Source, parameters: list[str]) -> None:
        """Print the kernel's body, which allocates the ring and starts the three warpgroups."""
        stages, height, name = self._stages, self.tile.block_m, self.matmul.name
        rows = f"{self.rows.name}.dtype.element_ty, [{stages}, {height}, {self.tile.block_k}]"
        weights = [
            f"gl.allocate_shared_memory({blocks}.dtype, [{stages}] + {blocks}.block_shape, {blocks}.layout)"
            for blocks in (f"{each.reader.panel.name}_blocks" for each in self._products)
        ]
        scales = f"tl.float32, [{stages}, {height}]"
        consumers = f"({name}_consumer, (shared, 0)), ({name}_consumer, (shared, 1))"
        source.add(f"""
            row_ring = gl.allocate_shared_memory({rows}, gl.NVMMASharedLayout(128, 8))
            scale_ring = gl.allocate_shared_memory({scales}, gl.SwizzledSharedLayout(1, 1, 1, [0]))
            weight_rings = {python_tuple(weights)}
            filled = gl.allocate_shared_memory(tl.int64, [{stages}, 1], mbarrier.MBarrierLayout())
            emptied = gl.allocate_shared_memory(tl.int64, [{stages}, 1], mbarrier.MBarrierLayout())
            for stage in gl.static_range({stages}):
                mbarrier.init(filled.index(stage), count={_THREADS} + 1)  # each thread's copies, and TMA's
                mbarrier.init(emptied.index(stage), count=2)
            fence_async_shared()
            shared = {python_tuple([*parameters, _RING])}
            gl.warp_specialize([({name}_producer, (shared,)), {consumers}], [4, 4], {[_CONSUMER_REGISTERS] * 2})
        """)

    def _emit_tile_loads(self, source: Source) -> None:
        """Print the producer's loop along K. Rows past the expert's last are filled with zeros."""
        rows, height = self.rows, self.tile.block_m
        for prefix, layout in (
            ("", "gl.SliceLayout(1, LOADED)"),
            ("scale_", "gl.BlockedLayout([1], [32], [4], [0])"),
        ):
            source.add(f"{prefix}row = first + gl.arange(0, {height}, {layout})")
            if self.around.reads_tokens:
                pair = f"tl.load(order + {prefix}row, mask={prefix}row < end, other=0)"
                source.add(f"{prefix}token = {pair} // {self.spec.slots}")
        index = as_int64(f"scale_{rows.index}", needs_int64((rows.max_rows + 1) * self._groups))
        with source.block(f"for group in range({self._groups}):"):
            source.add(f"""
                start, stage = group * {self.tile.block_k}, step % {self._stages}
                mbarrier.wait(emptied.index(stage), (step // {self._stages} + 1) % 2)
                mbarrier.expect(filled.index(stage), {len(self._products)} * {BLOCK} * {self.tile.block_k})
            """)
            for place, (_, reader, column) in enumerate(self._products):
                block = f"{reader.panel.name}_blocks, {reader.coordinates(column)}"
                source.add(f"load_by_tma({block}, filled.index(stage), weight_rings[{place}].index(stage))")
            address, is_row, _ = replace(rows, saves_registers=True).address(source, "start")
            scales = f"{rows.name}_scales + {times(index, self._groups)} + group"
            source.add(f"""
                load_by_pointer(row_ring.index(stage), {address}, {is_row})
                load_by_pointer(scale_ring.index(stage), {scales}, scale_row < end)
                async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
                step += 1
            """)

    def _emit_wait_until_filled(self, source: Source) -> None:
        source.add(f"""
            stage = (step + group) % {self._stages}
            mbarrier.wait(filled.index(stage), (step + group) // {self._stages} % 2)
        """)

    def _emit_half_tile(self, source: Source) -> None:
        """Print a consumer's loop along K, and its epilogue."""
        assert self.spec.format
        dtype = "tl.float32" if self.spec.format.storage.dtype.is_floating_point else "tl.int32"
        for each in self._products:
            source.add(f"{each.name} = gl.zeros((ROWS, {BLOCK}), tl.float32, PRODUCT)")
        source.add(f"product = gl.zeros((ROWS, {BLOCK}), {dtype}, PRODUCT)")
        with source.block(f"for group in range({self._groups}):"):
            self._emit_wait_until_filled(source)
            source.add(f"""
                fence_async_shared()  # the rows were not written by TMA
                start, rows = group * {self.tile.block_k}, row_ring.index(stage).slice(HALF * ROWS, ROWS)
                row_scales = scale_ring.index(stage).slice(HALF * ROWS, ROWS).load(gl.SliceLayout(1, PRODUCT))
            """)
            for place, each in enumerate(self._products):
                self._emit_scaled_product(source, each, place)
        source.add("row = first + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCT))")
        if self.around.reads_tokens:
            source.add("pair = tl.load(order + row, mask=row < end, other=0)")
        if self.tile.block_n == BLOCK:
            return self.around.finish(source)
        with source.block("for subtile in gl.static_range(2):"):
            source.add(f"{self.matmul.name} = (left, right)[subtile]")
            self.around.finish(source)
            source.add(f"first_column += {BLOCK}")

    def _emit_scaled_product(self, source: Source, product: _Product, place: int) -> None:
        """Print one matmul of an iteration and its scaling. The last one frees the stage."""
        name, reader, column = product
        block = f"weight_rings[{place}].index(stage).reshape(({BLOCK}, {self.tile.block_k})).permute((1, 0))"
        source.add(f"running = warpgroup_mma(rows, {block}, product, use_acc=False, is_async=True)")
        scales = self._emit_scales(source, reader, name, "row_scales", column)
        source.add("product = warpgroup_mma_wait(0, deps=[running])")
        if place == len(self._products) - 1:
            source.add("mbarrier.arrive(emptied.index(stage))")
        source.add(f"{name} += product.to(tl.float32) * {self._factor(reader, scales)}")
        if place < len(self._products) - 1:
            source.add(f"{name} = awaited({name})  # or both products would need registers at once")
