"""Address the weights where they lie. Operand `n` is the argument `wn`; `wn_offsets` locates per-expert tensors."""

from __future__ import annotations

from collections.abc import Iterable

from moe_compiler.codegen.source import plus, times, wide
from moe_compiler.lowering.panels import Matmul, needs_int64
from moe_compiler.lowering.spec import BlockSpec, View


def weight_parameters(spec: BlockSpec, operands: Iterable[int]) -> list[str]:
    names = []
    for index in sorted(set(operands)):
        names += [f"w{index}", f"w{index}_offsets"] if spec.operands[index].per_expert else [f"w{index}"]
    return names


def bias_operands(matmul: Matmul) -> list[int]:
    return [projection.bias.operand for _, projection in matmul.projections if projection.bias]


def weight_operands(matmul: Matmul) -> list[int]:
    return [projection.weight.operand for _, projection in matmul.projections]


def expert_start(spec: BlockSpec, view: View, aligned: bool) -> str:
    """A pointer to the first element of the view for `expert`."""
    operand, name = spec.operands[view.operand], f"w{view.operand}"
    if not operand.per_expert:
        return plus(name, times("expert.to(tl.int64)", view.expert_stride), view.offset)
    # Offsets are stored in 16-byte units where they can be: the product tells Triton that wide loads are safe.
    unit = offset_unit(spec, view.operand, aligned)
    return plus(name, times(f"tl.load({name}_offsets + expert)", unit), view.offset)


def offset_unit(spec: BlockSpec, operand: int, aligned: bool) -> int:
    """How many elements one step in a table of per-expert offsets stands for."""
    return 16 // spec.operands[operand].dtype.itemsize if aligned else 1


def spans_int32(view: View, matmul: Matmul, gap: int = 0) -> bool:
    """Can an offset inside one expert's matrix pass 2^31? The factor covers blocks that overhang."""
    return needs_int64(2 * (matmul.width * view.out_stride + matmul.depth * view.in_stride) + gap)


def matrix_offsets(view: View, matmul: Matmul, column: str, k: str) -> str:
    is_wide = spans_int32(view, matmul)
    return plus(times(wide(column, is_wide), view.out_stride), times(wide(k, is_wide), view.in_stride))


def depth_step(view: View, matmul: Matmul) -> str:
    """The offset of the block that starts at depth `start`."""
    return times("tl.cast(start, tl.int64)" if spans_int32(view, matmul) else "start", view.in_stride)


def load_bias(spec: BlockSpec, bias: View, matmul: Matmul, aligned: bool, column: str) -> str:
    offset = times(wide(column, spans_int32(bias, matmul)), bias.out_stride)
    return f"tl.load({plus(expert_start(spec, bias, aligned), offset)}).to(tl.float32)"
