"""Defines the program steps that launch kernels. Each holds its final tile, and works out its own launch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import torch

from moe_compiler.lowering.ir.block import BlockSpec, Experts, Routing
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.low_rank import LowRank
from moe_compiler.lowering.ir.matmuls import Matmul, segments, up_matmul
from moe_compiler.lowering.ir.names import numbered, router_names
from moe_compiler.lowering.ir.operands import View
from moe_compiler.lowering.ir.pairs import MIN_TILE_ROWS, tiles_size
from moe_compiler.lowering.ir.router import RouterGraph
from moe_compiler.lowering.ir.sizes import ceil_div, power_of_two
from moe_compiler.lowering.schedule.loops.plain import PlainTile
from moe_compiler.lowering.schedule.loops.tile import Tile
from moe_compiler.lowering.schedule.program import Allocate, Count, KernelStep, Launch, Let, RowTiles, Step
from moe_compiler.lowering.schedule.target import TMA_ALIGNMENT
from moe_compiler.lowering.schedule.tiles import Strip

_GRADIENT_PROGRAMS = 2048  # enough programs that the last wave, and an overloaded expert, cost little
_WIDEST_WARP = 64  # threads, on AMD's GPUs


@dataclass(frozen=True)
class ListTiles(KernelStep):
    """Fills `starts` and `tiles` from the experts' `offsets`, for rows that are already sorted by expert."""

    routing: Routing
    tile_rows: int

    @property
    def bins(self) -> int:
        return max(power_of_two(self.routing.all_experts), 64)  # a histogram needs a bin for each thread of a warp

    def buffers(self, like: str) -> list[Step]:
        """Return the steps that allocate what the kernel writes, on the device of the tensor `like`."""
        experts = self.routing.all_experts
        entries = f"pairs // {MIN_TILE_ROWS} + {tiles_size(0, experts) // 4}"
        return [
            Allocate("starts", like, (experts + 1,), torch.int32),
            Allocate("tiles", like, (f"4 * ({entries})",), torch.int32),
        ]

    @property
    def launch(self) -> Launch:
        return Launch("tiles_from_offsets", (self.routing.experts,))


@dataclass(frozen=True)
class Sort(ListTiles):
    """Sorts the (token, expert) pairs in `ids` by expert, into the tensors of `SortedPairs`."""

    max_tokens: int
    chunk: int  # pairs for each program of a counting sort; with 0, each program scans all pairs for one expert
    multiple: int = 0  # if set, each expert's first row is a multiple of it, and the caller has allocated `order`

    @property
    def scanned(self) -> int:
        """The size of the block of (token, expert) pairs that each program scans, if there is no counting sort."""
        return max(power_of_two(self.max_tokens * self.routing.slots), 256)

    def buffers(self, like: str) -> list[Step]:
        tables = ["position"] if self.multiple else ["order", "position"]
        steps = [*(Allocate(name, like, ("pairs",), torch.int32) for name in tables), *super().buffers(like)]
        if self.chunk:
            steps.append(Let("chunks", f"triton.cdiv(pairs, {self.chunk})"))
            steps.append(Allocate("counts", like, ("chunks", self.bins), torch.int32))
        return steps

    @property
    def launch(self) -> Launch:
        if self.chunk:
            return Launch("sort_pairs", (Count(f"max(chunks, {self.routing.all_experts})"),), warps=8)
        return Launch("sort_pairs", (self.routing.all_experts,), warps=4 if self.scanned <= 512 else 8)

    @property
    def launches(self) -> tuple[Launch, ...]:
        return (Launch("count_pairs", (Count("chunks"),), warps=8), self.launch) if self.chunk else (self.launch,)


@dataclass(frozen=True)
class SelectTiles(KernelStep):
    """Copies the entries of `tiles` for `at_once` experts, from `first_expert` on, into the list `some_tiles`."""

    at_once: int
    block: int = 256  # entries that the kernel takes at a time

    @property
    def launch(self) -> Launch:
        return Launch("select_tiles", (1,))


@dataclass(frozen=True)
class Matvec(KernelStep):
    """Computes a matrix-vector product for each (token, expert) pair, which reads its expert's weights by itself."""

    spec: BlockSpec
    matmul: Matmul
    strip: Strip
    # The columns are the first axis of the kernel's blocks. They belong on the axis that Triton spreads threads along
    # last.
    columns_first: bool = False

    @property
    def by_pair(self) -> bool:
        return self.matmul.is_first or self.strip.by_pair

    @property
    def launch(self) -> Launch:
        grid = ceil_div(self.matmul.width, self.strip.block_n), Count("pairs" if self.by_pair else "tokens")
        return Launch(f"{self.matmul.name}_matvec", grid, self.strip.warps)


class UpMatvec(Matvec):
    """Computes the activations `h` from the tokens `x`, by a matrix-vector product for each (token, expert) pair."""


class DownMatvec(Matvec):
    """Computes `out` from the activations `h` by matrix-vector products, summing over each token's experts."""


class PairMatvec(Matvec):
    """Multiplies the activations `h` by the down matrix into `y`, a weighted fp32 row for each (token, expert) pair."""


@dataclass(frozen=True)
class SumPairs(KernelStep):
    """Sums each token's rows of `y`, which `PairMatvec` wrote, into `out`."""

    spec: BlockSpec
    columns: int = 256

    @property
    def launch(self) -> Launch:
        return Launch("sum_pairs", (ceil_div(self.spec.out_features, self.columns), Count("tokens")))


@dataclass(frozen=True)
class GroupedMatmul(KernelStep):
    """Multiplies each expert's routed tokens, in sorted order, by its weights, a tile at a time."""

    spec: Experts
    matmul: Matmul
    tile: Tile
    tiles: str = field(default="tiles", kw_only=True)  # the name of the list of row tiles to compute
    parts: int = field(default=1, kw_only=True)  # each listed tile is as high as this many of `tile`

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.matmul.width, self.tile.span)

    @property
    def launch(self) -> Launch:
        tile = self.tile
        most = RowTiles(tile.block_m * self.parts, self.spec.all_experts, self.column_tiles * self.parts)
        return Launch(f"{self.matmul.name}_matmul", (tile.programs or most,), tile.warps, tile.stages)


@dataclass(frozen=True)
class Up(GroupedMatmul):
    """Computes the activations `h` from the tokens, by the first grouped matmul.

    With TMA, it reads the tokens from `y`, where `Spread` has put them in sorted order.
    """

    spec: BlockSpec
    keeps_pre: bool = False  # also store the pre-activations


class Down(GroupedMatmul):
    """Multiplies the activations `h` by each expert's down matrix, into `y`."""


@dataclass(frozen=True)
class LoraMatmul(GroupedMatmul):
    """Multiplies `rows` by lora_A into `lora_rows`, with each adapter's dropout and scale."""

    rows: Factor
    factors: LowRank


@dataclass(frozen=True)
class InnerGradient(GroupedMatmul):
    """Propagates `d_out` back through the down matrix and the activation, to the pre-activations' gradient `d_pre`."""

    spec: BlockSpec
    rows_at_once: int  # the rows that the epilogue takes through the activation at a time
    stores_d_pre: bool
    stores_h: bool
    partials: int  # the partial sums for each row that `RoutingGradient` completes, or 0

    @property
    def aliases_d_pre(self) -> bool:
        """Whether the backward may keep the activations' gradient in the buffer of the pre-activations' gradient.

        That is safe only if one thread reads each element, and then overwrites it with a value computed from it.
        """
        has_no_spare_threads = self.rows_at_once * self.tile.block_n >= _WIDEST_WARP * self.tile.warps
        is_interleaved = segments(up_matmul(self.spec))[0].pairing == "interleaved"
        return self.stores_d_pre and has_no_spare_threads and not is_interleaved


class TokenGradient(GroupedMatmul):
    """Propagates `d_pre` back through the gate and up matrices into `y`, a row for each (token, expert) pair."""


@dataclass(frozen=True)
class Dequantize(KernelStep):
    """Dequantises or casts the weights of the matmul `stored` to the tokens' dtype, into the operands of `dense`.

    If `at_once` is not all experts, it converts that many, from `first_expert` on.
    """

    spec: BlockSpec
    stored: Matmul
    dense_spec: BlockSpec
    dense: Matmul
    at_once: int
    tile: ClassVar[Tile] = PlainTile(block_m=0, block_n=64, block_k=BLOCK, warps=4, stages=1)

    @property
    def launch(self) -> Launch:
        blocks = ceil_div(self.stored.size_k, self.tile.block_k) * ceil_div(self.stored.width, self.tile.block_n)
        return Launch(f"{self.stored.name}_dequantize", (blocks, self.at_once), self.tile.warps)


@dataclass(frozen=True)
class QuantizeTokens(KernelStep):
    """Quantises the tokens `x` to 8 bits, into `x8` and `x8_scales`, with a scale for each group of features."""

    spec: BlockSpec
    groups: int = 32  # for each program
    overlaps_previous = True

    @property
    def launch(self) -> Launch:
        return Launch("quantize_tokens", (Count("tokens", ceil_div(self.spec.hidden, BLOCK), self.groups),))


@dataclass(frozen=True)
class QuantizeRows(KernelStep):
    """Quantises a matmul's input to fp8, into `{tensor}8` and `{tensor}8_scales`, with one scale for each row."""

    spec: BlockSpec
    matmul: Matmul

    @property
    def overlaps_previous(self) -> bool:
        return self.matmul.is_first

    @property
    def tensor(self) -> str:
        return "x" if self.matmul.is_first else "h"

    @property
    def count(self) -> str:
        return "tokens" if self.matmul.is_first else "pairs"

    @property
    def columns(self) -> int:
        return power_of_two(max(self.matmul.size_k, BLOCK))

    @property
    def rows(self) -> int:
        """The number of activation rows that each thread block quantises to 8 bits: about 4,096 elements' worth."""
        return max(4096 // self.columns, 1)

    @property
    def launch(self) -> Launch:
        return Launch(f"quantize_{self.tensor}", (Count(self.count, per=self.rows),), 4 if self.columns <= 4096 else 8)


@dataclass(frozen=True)
class ScaleRanges(KernelStep):
    """Finds how far the exponents of each output feature's scales spread, for MXFP4 with fp8 activations.

    Each entry of `{matmul.name}_ranges` has the largest exponent in its low 8 bits. The bits above hold the index of
    the band of exponents, counted down from the largest, in which the least one lies.
    """

    spec: BlockSpec
    matmul: Matmul
    columns: int = 512
    overlaps_previous = True

    @property
    def launch(self) -> Launch:
        return Launch(
            f"{self.matmul.name}_scale_ranges", (ceil_div(self.matmul.outputs, self.columns), self.spec.experts)
        )


@dataclass(frozen=True)
class Transpose(KernelStep):
    """Transposes `matrix`, of `rows` by `columns`, into `out`."""

    rows: int
    columns: int
    block: int = 64  # rows and columns for each program

    @property
    def launch(self) -> Launch:
        return Launch("transpose", (ceil_div(self.rows, self.block) * ceil_div(self.columns, self.block),))


@dataclass(frozen=True)
class ByToken(KernelStep):
    """A kernel whose programs each take some columns of one token, and the same columns of all its sorted rows."""

    routing: Routing
    width: int
    max_columns: int
    weighted: bool
    kernel: ClassVar[str]

    @property
    def columns(self) -> int:
        return min(self.max_columns, power_of_two(self.width))

    @property
    def launch(self) -> Launch:
        return Launch(self.kernel, (Count("tokens", ceil_div(self.width, self.columns)),))


@dataclass(frozen=True)
class Combine(ByToken):
    """Sums each token's sorted rows of `y` into `out`, times their routing weights if `weighted`."""

    scale: float = 1.0
    kernel = "combine"


@dataclass(frozen=True)
class Spread(ByToken):
    """Copies each token of `tensor` to its sorted rows of `y`, one for each expert that it chose."""

    tensor: str = "x"
    kernel = "spread"


@dataclass(frozen=True)
class Clear(KernelStep):
    """Zeroes the rows of `y` that belong to no (token, expert) pair. `table` names the tensor that tells which."""

    routing: Routing
    width: int
    table: Literal["order", "starts"]
    rows: int = 16  # for each program

    @property
    def launch(self) -> Launch:
        return Launch("clear", (Count("pairs", per=self.rows),))


@dataclass(frozen=True)
class RoutingGradient(KernelStep):
    """Computes `d_weights`, the routing weights' gradient, as the sum of the terms that its fields turn on."""

    routing: Routing
    width: int
    partials: int = 0  # the sum of this many partial sums, in the pair's sorted row of `partials`
    dots_rows: bool = False  # the token's row of `x` times the pair's row of `y`
    bias_of: BlockSpec | None = None  # the token's row of `d_out` times the expert's last bias in this block
    scale: float = 1.0

    @property
    def pairs(self) -> int:
        """The number of (token, expert) pairs whose routing weight's gradient each thread block computes."""
        return 16 if self.dots_rows or self.bias_of else 128

    @property
    def launch(self) -> Launch:
        return Launch("routing_gradient", (Count("pairs", per=self.pairs),))


@dataclass(frozen=True)
class Factor:
    """One operand of a weight gradient's matmul or of a LoRA product, as a named tensor of rows.

    The tensor has a sorted row for each (token, expert) pair or, if `is_gathered`, a row for each token.
    """

    name: str
    width: int
    is_gathered: bool = False
    part_of: tuple[int, int] | None = None  # its first column in a wider tensor, and that tensor's width
    tma: bool = False
    gradient_stride: int = 0  # from one of its columns to the next, in the gradient


@dataclass(frozen=True, kw_only=True)
class ParameterGradient(KernelStep):
    """Computes a gradient that no later kernel of its program reads, so that several such steps can run together."""

    starts_overlap: bool = False  # the next kernel may start once all of this one's programs have
    overlaps_previous: bool = False  # it reads nothing that the kernels write, back to the one that starts the overlap


@dataclass(frozen=True)
class WeightGradient(ParameterGradient):
    """Computes `left.T @ right` over each expert's routed tokens, and stores it at `view` in the operand's gradient."""

    spec: Experts
    name: str
    view: View
    weighted: bool  # by the routing weights
    left: Factor
    right: Factor
    tile: Tile  # its rows and columns are the gradient's, and its K runs over the expert's routed tokens
    # For lora_A's gradient: the adapters whose dropout masks apply to `left`, each for its own ranks in `right`.
    dropout: LowRank | None = None
    scale: float = 1.0

    @classmethod
    def fitted(
        cls, spec: Experts, name: str, view: View, weighted: bool, outputs: Factor, inputs: Factor, tile: Tile
    ) -> WeightGradient:
        """Build the kernel step for a weight's gradient, with `tile` cut down to what its sizes and layout allow.

        `outputs` is the gradient of the layer's outputs. It is the left operand, unless `inputs` must be gathered.
        """

        def factor(rows: Factor, stride: int) -> Factor:
            tma = tile.tma_rows and not rows.is_gathered and rows.width * spec.dtype.itemsize % TMA_ALIGNMENT == 0
            return replace(rows, tma=tma, gradient_stride=stride)

        left, right = factor(outputs, view.out_stride), factor(inputs, view.in_stride)
        if inputs.is_gathered:  # a gather costs instructions in every iteration, so it takes the tile's short side
            left, right = right, left
        rows = min(tile.block_m, max(16, power_of_two(left.width)))
        columns = min(tile.block_n, max(16, power_of_two(right.width)))
        # Its warps exchange the subtiles through shared memory, which leaves no more room.
        if (rows, columns) == (64, 256):
            tile = replace(tile, tma_store=False, epilogue_subtiles=4)
        (unit, stride), expert_stride = sorted((view.in_stride, view.out_stride)), spec.gradient_stride(view)
        itemsize = spec.operands[view.operand].dtype.itemsize
        is_aligned = unit == 1 and all(n * itemsize % TMA_ALIGNMENT == 0 for n in (stride, expert_stride))
        subtiles = min(tile.epilogue_subtiles * itemsize // 2, columns // 16)
        tma_store = tile.tma_store and is_aligned and expert_stride > 0
        tile = replace(tile, block_m=rows, block_n=columns, tma_store=tma_store, epilogue_subtiles=subtiles)
        return cls(spec, name, view, weighted, left, right, tile)

    @property
    def tiles(self) -> tuple[int, int]:
        """The numbers of tiles down and across one expert's matrix."""
        return ceil_div(self.left.width, self.tile.block_m), ceil_div(self.right.width, self.tile.block_n)

    @property
    def tiles_per_program(self) -> int:
        return min(max(math.prod(self.tiles) * self.spec.experts // _GRADIENT_PROGRAMS, 1), 16)

    @property
    def programs(self) -> int:
        """The number of programs that share one expert's tiles."""
        return ceil_div(math.prod(self.tiles), self.tiles_per_program)

    @property
    def launch(self) -> Launch:
        is_indirect = self.weighted or self.left.is_gathered  # Triton then gives half of the stages to the indices
        grid = self.programs, self.spec.experts
        return Launch(self.name, grid, self.tile.warps, 2 * self.tile.stages - 1 if is_indirect else self.tile.stages)


@dataclass(frozen=True)
class BiasGradient(ParameterGradient):
    """Sums `columns` of `outputs` over each expert's routed tokens, into the bias's gradient at `view`."""

    spec: Experts
    name: str
    view: View
    weighted: bool
    outputs: Factor
    columns: range
    rows: int  # that a program loads at once
    scale: float = 1.0
    block: ClassVar[int] = 32  # a program's columns

    @property
    def launch(self) -> Launch:
        blocks = self.columns[-1] // self.block - self.columns[0] // self.block + 1
        return Launch(self.name, (blocks, self.spec.experts), warps=self.rows // 64)


@dataclass(frozen=True)
class Route(KernelStep):
    """Runs a router, with one warp for each token.

    Multiplies and adds are not fused, so that the kernel rounds as the model's own ops do.
    """

    router: RouterGraph

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the input tensors, in the order of their numbers."""
        named = zip(self.router.ops, self.values, strict=True)
        return tuple(
            name for _, name in sorted((op.detail[0], f"{name}_in") for op, name in named if op.kind == "input")
        )

    @property
    def outputs(self) -> tuple[str, ...]:
        return numbered(f"{self.values[op]}_out" for op, *_ in self.router.outputs)

    @property
    def values(self) -> tuple[str, ...]:
        """The name of each op's result."""
        return router_names(self.router)

    @property
    def launch(self) -> Launch:
        return Launch("route", (Count("tokens"),), warps=1, fuses_multiply_add=False)
