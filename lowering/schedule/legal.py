"""Lists the schedules that the tuner may try, and checks which of them the code generator can print."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import down_matmul, up_matmul
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.schedule.choose import Decode, Schedule, as_read
from moe_compiler.lowering.schedule.loops import TILES
from moe_compiler.lowering.schedule.loops.tile import Tile, fits_registers
from moe_compiler.lowering.schedule.target import Target
from moe_compiler.lowering.schedule.tiles import Strip, fitted


def _powers(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << exponent for exponent in range(least.bit_length() - 1, most.bit_length()))


def _choices(schedule: Schedule, target: Target) -> dict[str, tuple[Any, ...]]:
    """Return the allowed values of each tunable kernel parameter, such as block sizes, stages and warps, by name.

    The parameters likeliest to gain speed come first.
    """
    if isinstance(schedule, Decode):
        sizes = {"block_n": _powers(1, 128), "block_k": _powers(1, 16384), "warps": _powers(1, 16)}
        return sizes | {"by_pair": (False, True)}
    return {
        "block_n": _powers(16, 256),
        "block_k": _powers(16, 512),
        "stages": (1, 2, 3, 4, 5, 6),
        "programs": tuple(target.multiprocessors * count for count in (0, 1, 2, 4)),
        "block_m": _powers(16, 256),
        "tail_rows": (0, 8, 16, 32, 64),
        "warps": (2, 4, 8),
        "group": (1, 8, 16, 32),
        **dict.fromkeys(("tma_weights", "tma_rows", "tma_store"), (False, True)),
        "loop": tuple(TILES),
        "epilogue_subtiles": (1, 2),
        "sweep": (4, 8, 16, 32),
    }


def is_legal(spec: BlockSpec, target: Target, schedule: Schedule) -> bool:
    """Tell whether a schedule can be printed and run, for a block's spec and a GPU.

    A schedule that is read from a file becomes code, so each of its values must be a known choice.
    """
    choices = _choices(schedule, target)
    for tile in (schedule.up, schedule.down):
        for name, value in ((field.name, getattr(tile, field.name)) for field in fields(tile)):
            if type(value) is not type(choices[name][0]) or value not in choices[name]:
                return False
    if isinstance(schedule, Decode):
        up, down = schedule.up, schedule.down
        if up.by_pair or (spec.format and down.by_pair):
            return False
        strips = ((up, len(spec.branches)), (down, 1 if down.by_pair else power_of_two(spec.slots)))
        return all(
            fits_registers(each.block_n * each.block_k * copies // (4 if spec.format else 1), each.warps)
            and (each.block_k >= BLOCK or not spec.format)
            for each, copies in strips
        )
    read = as_read(spec, schedule.dequantizes_once, schedule.in_8_bits)
    return schedule.up.block_m == schedule.down.block_m and all(
        tile.is_legal(read, matmul, target) and tile == fitted(read, matmul, tile, target, schedule.aligned)
        for tile, matmul in ((schedule.up, up_matmul(read)), (schedule.down, down_matmul(read)))
    )


def neighbours(spec: BlockSpec, target: Target, schedule: Schedule) -> Iterator[Schedule]:
    """Yield the tuner's next candidates: each valid schedule with another main loop, or one value moved by a step.

    The tile height changes for both matmuls together.
    """
    for name, values in _choices(schedule, target).items():
        for sides in [("up", "down")] if name == "block_m" else [("up",), ("down",)]:
            if not hasattr(tile := getattr(schedule, sides[0]), name):  # an option of another loop
                continue
            index = values.index(getattr(tile, name))
            adjacent = (*values[index + 1 : index + 2], *values[max(index - 1, 0) : index])
            for value in values if name == "loop" else adjacent:
                changes: dict[str, Any] = {side: _changed(getattr(schedule, side), name, value) for side in sides}
                try:
                    if (candidate := replace(schedule, **changes)) != schedule and is_legal(spec, target, candidate):
                        yield candidate
                except ValueError:  # it fits in no shared memory
                    continue


def _changed(tile: Tile | Strip, name: str, value: Any) -> Tile | Strip:
    """Return a tile with one parameter changed. A new height or number of programs also resets `tail_rows`."""
    if isinstance(tile, Strip):
        return replace(tile, **{name: value})
    if name == "loop":
        return tile if value == tile.loop else tile.with_loop(TILES[value])
    changes: dict[str, Any] = {name: value} | ({"tail_rows": 0} if name in ("block_m", "programs") else {})
    return replace(tile, **changes).settled()
