"""The unpermute: sum each token's rows in fp32, in the order of its slots."""

from __future__ import annotations

from moe_compiler.codegen.epilogue import scaled
from moe_compiler.codegen.source import Source, load, mask, times, wide
from moe_compiler.lowering.panels import needs_int64, overhangs
from moe_compiler.lowering.schedule import Grouped, ceil_div
from moe_compiler.lowering.spec import BlockSpec


def _arguments(spec: BlockSpec) -> list[str]:
    return ["y", "position", *["weights"] * (spec.weight_at == "output"), "out"]


def emit_combine(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    width, columns = spec.out_features, schedule.combine_columns
    blocks = ceil_div(width, columns)
    in_width = overhangs(width, columns) and f"(column < {width})"
    is_wide = needs_int64(schedule.max_tokens * spec.top_k * width + columns)
    with source.kernel("combine", _arguments(spec), "A slot with no expert adds exactly zero, whatever its weight."):
        source.follow_previous_kernel(schedule.dependent_launch)
        source.add(f"""
            token = tl.program_id(0) // {blocks}
            column = tl.program_id(0) % {blocks} * {columns} + tl.arange(0, {columns})
            total = tl.zeros(({columns},), tl.float32)
        """)
        with source.block(f"for slot in tl.static_range({spec.top_k}):"):
            source.add(f"pair = {times('token', spec.top_k)} + slot\nrow = tl.load(position + pair)")
            source.add(
                f"routed = tl.full(({columns},), row, tl.int32) >= 0"
            )  # Triton 3.9 cannot interpret a scalar mask
            value = load(f"y + {times(wide('row', is_wide), width)} + column", "routed", in_width)
            weight = " * tl.where(row >= 0, tl.load(weights + pair).to(tl.float32), 0.0)"
            source.add(f"total += {value}.to(tl.float32){weight if spec.weight_at == 'output' else ''}")
        address = f"out + {times(wide('token', is_wide), width)} + column"
        source.add(f"tl.store({address}, {scaled(spec, 'total')}{mask(in_width)})")


def launch_combine(source: Source, spec: BlockSpec, schedule: Grouped) -> None:
    grid = f"({times('tokens', ceil_div(spec.out_features, schedule.combine_columns))},)"
    source.launch("combine", grid, _arguments(spec), schedule.dependent_launch, num_warps=4)
