"""Print a router's kernel, which runs one warp for each token.

Blocks are padded to powers of two, and the padding may hold any value.
"""

from __future__ import annotations

import math

import torch

from moe_compiler.codegen.parts.activation import emit_helpers, print_for_triton
from moe_compiler.codegen.parts.printer import Printer, by_name
from moe_compiler.codegen.parts.source import Source, plus, times, triton_type
from moe_compiler.lowering.ir.router import RowOp, Shape
from moe_compiler.lowering.ir.sizes import power_of_two
from moe_compiler.lowering.schedule.steps import Route

_HELPERS = '''
@triton.jit
def top(values, SIZE: tl.constexpr, COUNT: tl.constexpr, SLOTS: tl.constexpr):
    """The places of each group's largest values. NaN ranks first, as in torch; of equals, the earliest."""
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


@triton.jit
def gather(values, places):
    """A place in the padding may be anything, and must stay inside the block."""
    return tl.gather(values, places.to(tl.int32) & (values.shape[1] - 1), 1)


@triton.jit
def scatter(under, places, values, COUNT: tl.constexpr):
    """The last write wins."""
    slot, place = tl.arange(0, places.shape[1])[None, None, :], tl.arange(0, under.shape[1])[None, :, None]
    writer = tl.max(tl.where((places[:, None, :] == place) & (slot < COUNT), slot, -1), 2)
    return tl.where(writer >= 0, gather(values, writer), under)
'''

_SCATTER_ADD = '''
@triton.jit
def scatter_add(places, values, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """The gradient of a gather."""
    slot, place = tl.arange(0, places.shape[1])[None, None, :], tl.arange(0, SIZE)[None, :, None]
    return tl.sum(tl.where((places[:, None, :] == place) & (slot < COUNT), values[:, None, :], 0.0), 2)
'''


class RoutePrinter(Printer[Route]):
    """Prints the kernel that evaluates a router's graph, with one fp32 variable for each of its ops."""

    def arguments(self) -> dict[str, str]:
        return by_name(*self.step.inputs, *self.step.outputs)

    def emit(self, source: Source) -> None:
        ops = self.step.router.ops
        emit_helpers(source, [op.detail for op in ops if op.kind == "formula"])
        source.gap()
        source.add(_HELPERS)
        if any(op.kind == "scatter_add" for op in ops):
            source.gap()
            source.add(_SCATTER_ADD)
        with self.kernel(source, "Each value is rounded as the model's own op rounds it."):
            source.add("token = tl.program_id(0).to(tl.int64)")
            for index, op in enumerate(ops):
                if op.kind != "unused":
                    source.add(f"v{index} = {_rounded(_value(source, op, ops), op)}")
            for index, (result, *_) in enumerate(self.step.router.outputs):
                shape = ops[result].shape
                address = plus(f"output{index}", times("token", math.prod(shape)), _flat(shape))
                source.add(f"tl.store({address}, v{result}, mask={_inside(shape)})")


def _padded(shape: Shape) -> Shape:
    return power_of_two(shape[0]), power_of_two(shape[1])


def _axes(shape: Shape) -> tuple[str, str]:
    groups, size = _padded(shape)
    return f"tl.arange(0, {groups})[:, None]", f"tl.arange(0, {size})[None, :]"


def _flat(shape: Shape) -> str:
    """Return the expression for the row-major offset of each element of a block in its unpadded shape."""
    return plus(times(_axes(shape)[0], shape[1]), _axes(shape)[1])


def _inside(shape: Shape) -> str:
    """Return the mask that is true for a block's real elements, and false for its padding."""
    return " & ".join(f"({axis} < {size})" for axis, size in zip(_axes(shape), shape, strict=True))


def _rounded(value: str, op: RowOp) -> str:
    """Return the expression that rounds an fp32 value to the op's dtype, as PyTorch would, and back to fp32.

    Integers, and the results of ops that only move data, are returned as they are.
    """
    if op.kind in ("input", "take", "top", "gather", "scatter") or op.dtype == torch.float32:
        return value
    if op.dtype == torch.bool:
        return f"({value} != 0).to(tl.float32)"
    return f"({value}).to({triton_type(op.dtype)}).to(tl.float32)" if op.dtype.is_floating_point else value


def _value(source: Source, op: RowOp, ops: tuple[RowOp, ...]) -> str:
    """Return the expression for a router op's result before rounding, and print any statements that it needs first."""
    shape, names = op.shape, [f"v{operand}" for operand in op.operands]
    if op.kind == "input":
        address = plus(f"input{op.detail[0]}", times("token", math.prod(shape) * op.detail[1]), _flat(shape))
        return f"tl.load({address}, mask={_inside(shape)}, other=0.0).to(tl.float32)"
    if op.kind == "formula":
        value = print_for_triton(op.detail)
        is_whole = any(ops[operand].shape == shape for operand in op.operands) and op.detail.free_symbols
        return f"({value})" if is_whole else f"({value} + tl.zeros({_padded(shape)}, tl.float32))"
    if op.kind == "range":
        return f"({plus(op.detail[0], times(_axes(shape)[1], op.detail[1]))} + tl.zeros({_padded(shape)}, tl.float32))"
    first = ops[op.operands[0]].shape
    is_real = f"{_axes(first)[1]} < {first[1]}"
    if op.kind == "take":
        offset, *strides = op.detail
        source.add(f"flat = {offset} + {' + '.join(f'{a} * {s}' for a, s in zip(_axes(shape), strides, strict=True))}")
        places = (
            f"(flat // {first[1]} * {_padded(first)[1]} + flat % {first[1]}).reshape(1, {math.prod(_padded(shape))})"
        )
        return f"gather({names[0]}.reshape(1, {math.prod(_padded(first))}), {places}).reshape{_padded(shape)}"
    if op.kind == "softmax":
        source.add(f"""
            terms = tl.where({is_real}, {names[0]}, float("-inf"))
            terms = tl.exp(terms - tl.max(terms, 1)[:, None])
        """)
        return "tl.div_rn(terms, tl.sum(terms, 1)[:, None])"
    return {
        "sum": f"tl.sum(tl.where({is_real}, {names[0]}, 0.0), 1)[:, None]",
        "top": f"top({names[0]}, {first[1]}, {shape[1]}, {_padded(shape)[1]})",
        "gather": f"gather({', '.join(names)})",
        "scatter": f"scatter({', '.join(names)}, {ops[op.operands[-1]].shape[1]})",
        "scatter_add": f"scatter_add({', '.join(names)}, {_padded(shape)[1]}, {first[1]})",
    }[op.kind]
