"""Print the Triton function with which every grouped matmul finds its tile."""

from __future__ import annotations

from moe_compiler.codegen.parts.source import Source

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
