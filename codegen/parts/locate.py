"""Print the code with which every grouped matmul finds its tiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from moe_compiler.codegen.parts.constants import Constant, multiple
from moe_compiler.codegen.parts.source import Source, over, times
from moe_compiler.lowering.schedule.steps import GroupedMatmul

_BODY = """
    entry = tiles + 4 + tile // N_TILES * 4
    expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    place = tile - tl.load(entry + 3) * N_TILES  # among the expert's own tiles
    if GROUP_M == 1:
        first += place // N_TILES * BLOCK_M
        first_column = place % N_TILES * BLOCK_N
    else:
        # Row tiles run in even groups of at most GROUP_M, which share the weights in L2.
        row_tiles = tl.cdiv(end - first, BLOCK_M)
        group_size = tl.cdiv(row_tiles, tl.cdiv(row_tiles, GROUP_M))
        group_start = place // N_TILES // group_size * group_size
        group_size = tl.minimum(group_size, row_tiles - group_start)
        place -= group_start * N_TILES
        first += (group_start + place % group_size) * BLOCK_M
        first_column = place // group_size * BLOCK_N
    return expert, first, end, first_column
"""


def emit_locate_tile(source: Source) -> None:
    """Define `locate_tile`, which reads the sort's list of row tiles. Each of those has `N_TILES` output tiles."""
    if source.defines("locate_tile"):
        return
    constants = [f"{name}: tl.constexpr" for name in ("BLOCK_M", "BLOCK_N", "N_TILES", "GROUP_M")]
    doc = "Return a tile's expert, its first row, the end of that expert's rows, and its first column."
    with source.kernel("locate_tile", ["tiles", "tile", *constants], doc):
        source.add(_BODY)


@contextmanager
def each_tile(source: Source, step: GroupedMatmul) -> Iterator[None]:
    """Run the lines that are added inside the `with` for a program's tile, or for each of a persistent program's.

    They can use `expert`, `first`, `end` and `first_column`.
    """
    tile, across, parts = step.tile, Constant(step.column_tiles, "N_TILES"), Constant(step.parts, "PARTS")
    count = times(f"tl.load(tiles) * {across}", parts)
    bounds = f"tl.program_id(0), {count}, {Constant(tile.programs, 'NUM_PROGRAMS')}"
    if not tile.programs:
        source.add("tile = tl.program_id(0)")
        header = f"if tile < {count}:"
    elif source.in_gluon:
        header = f"for tile in range({bounds}):"
    else:
        header = f"for tile in tl.range({bounds}{'' if tile.tail_rows else ', flatten=True'}):"
    with source.block(header):
        span = tile.block_n if tile.span == tile.block_n else Constant(tile.span, "SWEEP_N")
        sizes = f"{multiple(step.parts, tile.block_m)}, {span}, {across}, {Constant(tile.group, 'GROUP_M')}"
        source.add(f"expert, first, end, first_column = locate_tile(tiles, {over('tile', parts)}, {sizes})")
        if parts > 1:
            source.add(f"first += tile % {parts} * {tile.block_m}\nif first >= end:\n    return")
        yield
