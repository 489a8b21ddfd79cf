"""Print a router's kernel, which runs one warp for each token.

Blocks are padded to powers of two, and the padding may hold any value.
"""

from __future__ import annotations

import ast
import math

import torch

from moe_compiler.codegen.parts.activation import emit_helpers, print_for_triton
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.source import Source, grouped, load, mask, plus, times, triton_type
from moe_compiler.lowering.ir.router import RouterGraph, RowOp, Shape, symbol
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.schedule.steps import Route

_TOP = '''
@triton.jit
def top(values, SIZE: tl.constexpr, COUNT: tl.constexpr, SLOTS: tl.constexpr):
    """Return the places of each group's largest values. NaN ranks first, as in torch; of equals, the earliest."""
    place, slot = tl.arange(0, values.shape[1])[None, :], tl.arange(0, SLOTS)[None, :]
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(values != values, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF))
    keys = tl.where(place < SIZE, keys, -0x7FFFFFFF)
    chosen = tl.zeros((values.shape[0], SLOTS), tl.int32)
    for rank in range(COUNT):
        best = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], place, SIZE), 1)[:, None]
        chosen = tl.where(slot == rank, best, chosen)
        keys = tl.where(place == best, -0x7FFFFFFF, keys)
    return chosen.to(tl.float32)
'''

_GATHER = '''
@triton.jit
def gather(values, places):
    """Return the values at `places`. A place in the padding may be anything, so it is kept inside the block."""
    return tl.gather(values, places.to(tl.int32) & (values.shape[1] - 1), 1)
'''

_SCATTER = '''
@triton.jit
def scatter(under, places, values, COUNT: tl.constexpr):
    """Write `values` over `under` at `places`. The last write wins."""
    slot, place = tl.arange(0, places.shape[1])[None, None, :], tl.arange(0, under.shape[1])[None, :, None]
    writer = tl.max(tl.where((places[:, None, :] == place) & (slot < COUNT), slot, -1), 2)
    return tl.where(writer >= 0, gather(values, writer), under)
'''

_SCATTER_ADD = '''
@triton.jit
def scatter_add(places, values, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """Sum `values` into their `places`, which is the gradient of a gather."""
    slot, place = tl.arange(0, places.shape[1])[None, None, :], tl.arange(0, SIZE)[None, :, None]
    return tl.sum(tl.where((places[:, None, :] == place) & (slot < COUNT), values[:, None, :], 0.0), 2)
'''

# Each Triton function, with the kinds of op that need it.
_HELPERS = {_TOP: {"top"}, _GATHER: {"gather", "take", "scatter"}, _SCATTER: {"scatter"}, _SCATTER_ADD: {"scatter_add"}}


class RoutePrinter(Printer[Route]):
    """Prints the kernel that evaluates a router's graph, with one fp32 variable for each of its ops."""

    def arguments(self) -> dict[str, str]:
        return by_name(*self.step.inputs, *self.step.outputs)

    def emit(self, source: Source) -> None:
        ops, names = self.step.router.ops, self.step.values
        needed = _needed(self.step.router)
        emit_helpers(source, [ops[index].detail for index in needed if ops[index].kind == "formula"])
        for helper, kinds in _HELPERS.items():
            if any(ops[index].kind in kinds for index in needed):
                source.gap()
                source.add(helper)
        with self.kernel(source, "Route one token. Each value is rounded as the model's own op rounds it."):
            source.add("token = tl.program_id(0).to(tl.int64)")
            for index in needed:
                source.add(f"{names[index]} = {_rounded(_value(source, self.step, ops[index]), ops[index])}")
            for output, (result, *_) in zip(self.step.outputs, self.step.router.outputs, strict=True):
                shape = ops[result].shape
                address = plus(output, times("token", math.prod(shape)), _offsets(shape, shape[1], 1))
                source.add(f"tl.store({address}, {names[result]}{mask(*_inside(shape))})")


def _needed(router: RouterGraph) -> list[int]:
    """Return the indices of the ops that some output depends on, in order."""
    needed = {result for result, *_ in router.outputs}
    for index in reversed(range(len(router.ops))):
        if index in needed:
            needed.update(router.ops[index].operands)
    return sorted(needed)


def _padded(shape: Shape) -> Shape:
    return power_of_two(shape[0]), power_of_two(shape[1])


def _axes(shape: Shape) -> tuple[str, str]:
    groups, size = _padded(shape)
    return f"tl.arange(0, {groups})[:, None]", f"tl.arange(0, {size})[None, :]"


def _offsets(shape: Shape, group_stride: int, stride: int) -> str:
    """Return the expression for a block of offsets with these strides. Even a stride of 0 gives the block its axis."""
    groups, entries = (
        axis if by == 1 else f"{axis} * {by}" for axis, by in zip(_axes(shape), (group_stride, stride), strict=True)
    )
    if shape[0] == 1:
        return entries
    return groups if shape[1] == 1 else f"{groups} + {entries}"


def _inside(shape: Shape) -> list[str]:
    """Return the conditions that are false for a block's padding: one for each axis that has any."""
    return [f"({axis} < {size})" for axis, size in zip(_axes(shape), shape, strict=True) if size != power_of_two(size)]


def _without_padding(values: str, shape: Shape, fill: str) -> str:
    """Return the expression for a block with `fill` in the padding of each group, if there is any."""
    if shape[1] == _padded(shape)[1]:
        return values
    return f"tl.where({_axes(shape)[1]} < {shape[1]}, {values}, {fill})"


def _rounded(value: str, op: RowOp) -> str:
    """Return the expression that rounds an fp32 value to the op's dtype, as PyTorch would, and back to fp32.

    Integers, and the results of ops that only move data, are returned as they are.
    """
    if op.kind in ("input", "take", "top", "gather", "scatter") or op.dtype == torch.float32:
        return value
    if op.dtype == torch.bool:
        return f"({grouped(value)} != 0).to(tl.float32)"
    return f"{_receiver(value)}.to({triton_type(op.dtype)}).to(tl.float32)" if op.dtype.is_floating_point else value


def _receiver(value: str) -> str:
    """Return an expression in brackets if a method could not be called on it as it is."""
    is_primary = isinstance(ast.parse(value, mode="eval").body, (ast.Name, ast.Call, ast.Subscript))
    return value if is_primary else f"({value})"


def _value(source: Source, step: Route, op: RowOp) -> str:
    """Return the expression for a router op's result before rounding, and print any statements that it needs first."""
    ops, values = step.router.ops, step.values
    shape, names, zeros = op.shape, [values[each] for each in op.operands], f"tl.zeros({_padded(op.shape)}, tl.float32)"
    if op.kind == "input":
        number, is_per_token = op.detail
        start = plus(step.inputs[number], times("token", math.prod(shape) * is_per_token))
        return f"{load(plus(start, _offsets(shape, shape[1], 1)), *_inside(shape))}.to(tl.float32)"
    if op.kind == "formula":
        value = print_for_triton(op.detail, {symbol(each): values[each] for each in op.operands})
        is_whole = any(ops[each].shape == shape and op.detail.has(symbol(each)) for each in op.operands)
        return value if is_whole else f"{value} + {zeros}"
    if op.kind == "range":
        return plus(op.detail[0], times(_axes(shape)[1], op.detail[1]), zeros)
    first = ops[op.operands[0]].shape
    if op.kind == "take":
        source.add(f"places = {plus(op.detail[0], _offsets(shape, *op.detail[1:]))}")
        if first[0] > 1 and first[1] != _padded(first)[1]:  # skip each group's padding
            source.add(f"places = places // {first[1]} * {_padded(first)[1]} + places % {first[1]}")
        taken = f"gather({_in_one_group(names[0], first)}, {_in_one_group('places', shape)})"
        return taken if shape[0] == 1 else f"{taken}.reshape{_padded(shape)}"
    if op.kind == "softmax":
        if (terms := _without_padding(names[0], first, 'float("-inf")')) != names[0]:
            source.add(f"terms = {terms}")
            terms = "terms"
        source.add(f"terms = tl.exp({terms} - tl.max({terms}, 1)[:, None])")
        return "tl.div_rn(terms, tl.sum(terms, 1)[:, None])"
    return {
        "sum": f"tl.sum({_without_padding(names[0], first, '0.0')}, 1)[:, None]",
        "top": f"top({names[0]}, SIZE={first[1]}, COUNT={shape[1]}, SLOTS={_padded(shape)[1]})",
        "gather": f"gather({', '.join(names)})",
        "scatter": f"scatter({', '.join(names)}, COUNT={ops[op.operands[-1]].shape[1]})",
        "scatter_add": f"scatter_add({', '.join(names)}, SIZE={_padded(shape)[1]}, COUNT={first[1]})",
    }[op.kind]


def _in_one_group(block: str, shape: Shape) -> str:
    return block if shape[0] == 1 else f"{block}.reshape(1, {math.prod(_padded(shape))})"
