"""The routing plan: sort the (token, expert) pairs by expert, on the device.

Pair `p` is slot `p % top_k` of token `p // top_k`. The plan is
    order[row]      the pair in each sorted row
    position[pair]  its inverse, with -1 for a pair that has no expert
    tiles           the number of row tiles, then (expert, first row, end of the expert's rows) for each
"""

from __future__ import annotations

from moe_compiler.codegen.source import Source
from moe_compiler.lowering.schedule import Grouped, power_of_two
from moe_compiler.lowering.spec import BlockSpec


def emit_plan(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    with source.kernel("load_experts", ["ids", "pair", "pairs"], f"Ids as int32, with {spec.experts} for no expert."):
        source.add(f"""
            chosen = tl.load(ids + pair, mask=pair < pairs, other=0).to(tl.int64)
            routed = (pair < pairs) & (chosen >= 0) & (chosen < {spec.experts})
            return tl.where(routed, chosen, {spec.experts}).to(tl.int32)
        """)
    _emit_tile_list(source, spec, schedule)
    (_emit_counting_sort if schedule.sort_chunk else _emit_scan)(source, spec, schedule)


def launch_plan(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    rows, pdl, plan = schedule.up.rows, schedule.dependent_launch, ["order", "position", "tiles", "pairs"]
    source.add(f"""
        max_row_tiles = pairs // {rows} + min(pairs, {spec.experts})  # spare programs return at once
        order = x.new_empty(pairs, dtype=torch.int32)
        position = x.new_empty(pairs, dtype=torch.int32)
        tiles = x.new_empty(1 + 3 * max_row_tiles, dtype=torch.int32)
    """)
    if not schedule.sort_chunk:
        source.launch("plan", f"({spec.experts},)", ["ids", *plan], pdl, num_warps=_scan_warps(spec, schedule))
        return
    source.add(f"""
        chunks = triton.cdiv(pairs, {schedule.sort_chunk})
        counts = x.new_empty((chunks, {_bins(spec)}), dtype=torch.int32)
    """)
    source.launch("count", "(chunks,)", ["ids", "counts", "pairs"], pdl, num_warps=8)
    source.launch("plan", "(chunks,)", ["ids", "counts", *plan], pdl, num_warps=8)


def _bins(spec: BlockSpec) -> int:
    return max(power_of_two(spec.experts), 64)  # a histogram has a bin for each thread of a warp at least


def _scan_block(spec: BlockSpec, schedule: Grouped) -> int:
    return max(power_of_two(schedule.max_tokens * spec.top_k), 256)


def _scan_warps(spec: BlockSpec, schedule: Grouped) -> int:
    return 4 if _scan_block(spec, schedule) <= 512 else 8


def _histogram(spec: BlockSpec) -> str:
    return f"tl.histogram(chosen, {_bins(spec)}, mask=chosen < {spec.experts})"


def _emit_tile_list(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    rows = schedule.up.rows
    with source.kernel("list_tiles", ["tiles", "expert", "sizes"], "List one expert's tiles; return its first row."):
        source.add(f"""
            bins = tl.arange(0, {_bins(spec)})
            first_row = tl.sum(tl.where(bins < expert, sizes, 0))
            end = first_row + tl.sum(tl.where(bins == expert, sizes, 0))
            first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(sizes, {rows}), 0))
            tile_count = tl.cdiv(end - first_row, {rows})
            for start in range(0, tile_count, 256):
                tile = start + tl.arange(0, 256)
                entry = tiles + 1 + 3 * (first_tile + tile)
                tl.store(entry, expert, mask=tile < tile_count)
                tl.store(entry + 1, first_row + tile * {rows}, mask=tile < tile_count)
                tl.store(entry + 2, end, mask=tile < tile_count)
            if expert == {spec.experts - 1}:
                tl.store(tiles, first_tile + tile_count)
            return first_row
        """)


def _emit_scan(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    parameters = ["ids", "order", "position", "tiles", "pairs"]
    with source.kernel("plan", parameters, "Each program reads all ids and places one expert's pairs."):
        source.follow_previous_kernel(schedule.dependent_launch)
        source.add(f"""
            expert = tl.program_id(0)
            pair = tl.arange(0, {_scan_block(spec, schedule)})
            chosen = load_experts(ids, pair, pairs)
            first_row = list_tiles(tiles, expert, {_histogram(spec)})
            mine = chosen == expert
            row = first_row + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(order + row, pair, mask=mine)
            tl.store(position + pair, row, mask=mine)
            if expert == 0:
                tl.store(position + pair, -1, mask=(chosen == {spec.experts}) & (pair < pairs))
        """)


def _emit_counting_sort(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    size, bins = schedule.sort_chunk, _bins(spec)
    step = max(8192 // bins, 1)
    with source.kernel("count", ["ids", "counts", "pairs"], "Count each expert's pairs in one chunk."):
        source.follow_previous_kernel(schedule.dependent_launch)
        source.add(f"""
            chunk = tl.program_id(0)
            chosen = load_experts(ids, chunk * {size} + tl.arange(0, {size}), pairs)
            tl.store(counts + chunk * {bins} + tl.arange(0, {bins}), {_histogram(spec)})
        """)
    parameters = ["ids", "counts", "order", "position", "tiles", "pairs"]
    with source.kernel("plan", parameters, "Sort one chunk's pairs, and place them after those of earlier chunks."):
        source.follow_previous_kernel(schedule.dependent_launch)
        source.add(f"""
            chunk, chunks = tl.program_id(0), tl.num_programs(0)
            bins = tl.arange(0, {bins})
            sizes = tl.zeros(({bins},), tl.int32)
            earlier = tl.zeros(({bins},), tl.int32)
            for start in range(0, chunks, {step}):
                other = start + tl.arange(0, {step})[:, None]
                counted = tl.load(counts + other * {bins} + bins[None, :], mask=other < chunks, other=0)
                sizes += tl.sum(counted, 0)
                earlier += tl.sum(tl.where(other < chunk, counted, 0), 0)
            here = tl.load(counts + chunk * {bins} + bins)
            shift = (tl.cumsum(sizes, 0) - sizes) + earlier - (tl.cumsum(here, 0) - here)

            rank = tl.arange(0, {size})
            keys = tl.sort(load_experts(ids, chunk * {size} + rank, pairs) * {size} + rank)
            chosen, pair = keys // {size}, chunk * {size} + keys % {size}
            routed = chosen < {spec.experts}
            row = rank + tl.gather(shift, tl.where(routed, chosen, 0), 0)
            tl.store(order + row, pair, mask=routed)
            tl.store(position + pair, tl.where(routed, row, -1), mask=pair < pairs)
            for expert in range(chunk, {spec.experts}, chunks):
                list_tiles(tiles, expert, sizes)
        """)
