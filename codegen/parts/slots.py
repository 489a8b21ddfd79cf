"""Print the expressions that kernels share where all tokens run through the same experts, one in each `slot`."""

from __future__ import annotations

from collections.abc import Sequence

from moe_compiler.codegen.parts.source import Source, load, plus, times
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.sizes import overhangs
from moe_compiler.lowering.schedule.dense_steps import Linear, linears


def emit_slots_pointer(source: Source, name: str, pointers: Sequence[str]) -> None:
    """Print the lines that set `name` to the one of `pointers` that belongs to `slot`."""
    for slot, pointer in enumerate(pointers):
        source.add(f"{name} = tl.where(slot == {slot}, {pointer}, {name})" if slot else f"{name} = {pointer}")


def branches(spec: BlockSpec) -> list[tuple[str, Linear, str]]:
    """Return, for each argument of the activation: its name, its layer, and where `column` lies in that one's rows."""
    return [
        (name, layer, plus("2 * column", index) if layer.is_interleaved else plus("column", index * spec.inner))
        for layer in linears(spec)[:-1]
        for index, name in enumerate(layer.names)
    ]


def slot_weight(spec: BlockSpec) -> str:
    """Return the expression for the routing weight of `token` in `slot`."""
    return in_fp32(plus("weights", times("token", spec.top_k), "slot"))


def in_fp32(address: str, inside: str = "") -> str:
    return f"{load(address, inside)}.to(tl.float32)"


def existing(width: int, columns: int) -> str:
    """Return the mask of the columns that exist, or an empty string if all do."""
    return f"column < {width}" if overhangs(width, columns) else ""
