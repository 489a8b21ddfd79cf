"""Lists the schedules that the tuner may try, and checks which of them the code generator can print."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.formats import BLOCK
from moe_compiler.lowering.ir.matmuls import Matmul, down_matmul, up_matmul
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.schedule.choose import Decode, Schedule, as_read
from moe_compiler.lowering.schedule.target import Target
from moe_compiler.lowering.schedule.tiles import Tile, fitted

_MAX_ACCUMULATOR = 128  # fp32 values for each thread


def _powers(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << exponent for exponent in range(least.bit_length() - 1, most.bit_length()))


def _choices(schedule: Schedule, target: Target) -> dict[str, tuple[Any, ...]]:
    """Return the allowed values of each tunable kernel parameter, such as block sizes, stages and warps, by name.

    The parameters likeliest to gain speed come first.
    """
    if isinstance(schedule, Decode):
        sizes = {"columns": _powers(1, 128), "depth": _powers(1, 16384), "warps": _powers(1, 16)}
        return sizes | {"by_pair": (False, True)}
    return {
        "columns": _powers(16, 256),
        "depth": _powers(16, 512),
        "stages": (1, 2, 3, 4, 5, 6),
        "programs": tuple(target.multiprocessors * count for count in (0, 1, 2, 4)),
        "rows": _powers(16, 256),
        "tail_rows": (0, 8, 16, 32, 64),
        "warps": (2, 4, 8),
        "group": (1, 8, 16, 32),
        **dict.fromkeys(("tma_weights", "tma_rows", "tma_store", "swapped", "ahead", "halves"), (False, True)),
        "pieces": (1, 2),
        "sweep": (1, 4, 8, 16, 32),
        "registers": (0,),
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
            each.columns * each.depth * copies <= 32 * each.warps * _MAX_ACCUMULATOR * (4 if spec.format else 1)
            and (each.depth >= BLOCK or not spec.format)
            for each, copies in strips
        )
    read, first = as_read(spec, schedule.densifies, schedule.in_8_bits), schedule.up
    if first.rows != schedule.down.rows or first.halves or first.sweep > 1:
        return False
    return all(
        tile.tail_rows < tile.rows
        and tile.rows * tile.columns * len(matmul.results) <= 32 * tile.warps * _MAX_ACCUMULATOR
        and tile.columns >= 16 * tile.pieces
        and (tile.sweep == 1 or (matmul.depth <= 512 and not (tile.halves or tile.programs or matmul.low_rank)))
        and (_can_widen if tile.swapped else _can_multiply)(read, target, matmul, tile)
        and tile == fitted(read, matmul, tile, target, schedule.aligned)
        for tile, matmul in ((first, up_matmul(read)), (schedule.down, down_matmul(read)))
    )


def _can_widen(spec: BlockSpec, target: Target, matmul: Matmul, tile: Tile) -> bool:
    """Tell whether there is a main loop for a tile with A and B swapped, which dequantises weights in registers.

    Only Hopper's loop can load ahead of its wait for a matmul, and only Hopper's has PTX for the 8-bit formats.
    """
    if not spec.format or tile.halves or tile.programs:
        return False
    storage, is_hopper = spec.format.storage, target.tensor_cores == "wgmma"
    has_loop = (is_hopper or not tile.ahead) if storage.is_packed else is_hopper and not spec.format.quantizes_tokens
    return has_loop and (tile.depth == BLOCK if storage.is_packed else tile.depth <= (spec.format.group or tile.depth))


def _can_multiply(spec: BlockSpec, target: Target, matmul: Matmul, tile: Tile) -> bool:
    """Tell whether the code generator can print `activations @ weights` for this tile and weight format.

    This covers only tiles that keep the activations as the left operand, which rules out packed weights.
    """
    in_8_bits = spec.format is not None and spec.format.quantizes_tokens
    if tile.ahead or tile.rows > 128 or (spec.format and spec.format.storage.is_packed):
        return False
    if (tile.halves or tile.sweep > 1) and not in_8_bits:
        return False
    if tile.halves and (tile.rows, tile.tail_rows, tile.pieces) != (128, 0, 1):
        return False
    if in_8_bits and matmul.is_first and (tile.columns, tile.pieces) != (BLOCK, 1):
        return False
    if not spec.format or not (spec.format.storage.needs_whole_blocks or spec.format.quantizes_tokens):
        return True
    return tile.depth == BLOCK and tile.columns <= BLOCK


def neighbours(spec: BlockSpec, target: Target, schedule: Schedule) -> Iterator[Schedule]:
    """Yield the tuner's next candidates: each valid schedule with one tile parameter moved to an adjacent value.

    The tile height changes for both matmuls together. A new height or number of thread blocks also resets `tail_rows`.
    """
    for name, values in _choices(schedule, target).items():
        for sides in [("up", "down")] if name == "rows" else [("up",), ("down",)]:
            index = values.index(getattr(getattr(schedule, sides[0]), name))
            for value in (*values[index + 1 : index + 2], *values[max(index - 1, 0) : index]):
                changes = {name: value} | ({"tail_rows": 0} if name in ("rows", "programs") else {})
                candidate = replace(schedule, **{side: replace(getattr(schedule, side), **changes) for side in sides})
                try:
                    if is_legal(spec, target, candidate):
                        yield candidate
                except ValueError:  # it fits in no shared memory
                    continue
