"""Address the weights where they lie. For per-expert tensors, a table `{name}_offsets` leads from the first."""

from __future__ import annotations

from collections.abc import Iterable

from moe_compiler.codegen.parts.source import grouped, over, plus, times, wide
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import Format
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.ir.operands import Projection, View
from moe_compiler.lowering.ir.sizes import needs_int64, overhangs


def weight_parameters(spec: Experts, views: Iterable[View]) -> list[str]:
    return spec.parameters([each.operand for view in views for each in (view, spec.shared_expert_view(view)) if each])


def expert_start(spec: Experts, view: View, aligned: bool) -> str:
    """A pointer to the first element of the view for `expert`."""
    name, shared_view = spec.names[view.operand], spec.shared_expert_view(view)
    if spec.operands[view.operand].per_expert:
        # Offsets are stored in 16-byte units where they can be: the product tells Triton that wide loads are safe.
        index = f"expert % {spec.experts}" if shared_view else "expert"
        step = times(f"tl.load({name}_offsets + {index})", spec.operands[view.operand].offset_unit(aligned))
    else:
        step = times("expert.to(tl.int64)", view.expert_stride)
    start = plus(name, step, view.offset)
    return (
        f"tl.where(expert < {spec.experts}, {start}, {plus(spec.names[shared_view.operand], shared_view.offset)})"
        if shared_view
        else start
    )


def spans_int32(view: View, matmul: Matmul, gap: int = 0) -> bool:
    """Can an offset inside one expert's matrix pass 2^31? The factor covers blocks that overhang."""
    return needs_int64(2 * (matmul.width * view.out_stride + matmul.depth * view.in_stride) + gap)


def matrix_offsets(view: View, matmul: Matmul, column: str, k: str) -> str:
    is_wide = spans_int32(view, matmul)
    return plus(times(wide(column, is_wide), view.out_stride), times(wide(k, is_wide), view.in_stride))


def depth_step(view: View, matmul: Matmul, start: str = "start") -> str:
    """The offset of the block that starts at depth `start`."""
    return times(f"tl.cast({start}, tl.int64)" if spans_int32(view, matmul) else start, view.in_stride)


def load_bias(spec: Experts, bias: View, matmul: Matmul, aligned: bool, column: str) -> str:
    offset = times(wide(column, spans_int32(bias, matmul)), bias.out_stride)
    return f"tl.load({plus(expert_start(spec, bias, aligned), offset)}).to(tl.float32)"


def load_scales(spec: Experts, projection: Projection, matmul: Matmul, aligned: bool, columns: int, group: str) -> str:
    """Load the scales of the columns from `first_column` on: a number if they share one, or else a row."""
    assert spec.format and projection.scales
    place = (projection, matmul, aligned, columns)
    loaded, axes = _load_for_columns(spec, projection.scales, *place, group)
    scales = as_scale(spec.format, loaded)
    if projection.global_scales:
        scales = f"({scales} * {_load_for_columns(spec, projection.global_scales, *place, '')[0]})"
    return scales + axes


def load_zeros(spec: Experts, projection: Projection, matmul: Matmul, aligned: bool, columns: int, group: str) -> str:
    assert projection.zeros
    loaded, axes = _load_for_columns(spec, projection.zeros, projection, matmul, aligned, columns, group)
    return f"{loaded}.to(tl.float32){axes}"


def as_scale(form: Format, loaded: str) -> str:
    """A stored scale, in fp32."""
    return f"scale_of({loaded})" if form.storage.scale_code else f"{loaded}.to(tl.float32)"


def _load_for_columns(
    spec: Experts, view: View, projection: Projection, matmul: Matmul, aligned: bool, columns: int, group: str
) -> tuple[str, str]:
    """The load, and the subscript that makes it a row."""
    assert spec.format
    rows = spec.format.storage.scale_rows
    is_shared = rows % columns == 0 and projection.first_row % columns == 0
    column = "first_column" if is_shared else f"first_column + tl.arange(0, {columns})"
    if overhangs(matmul.width, columns) and not is_shared:
        column = f"({column}) % {matmul.width}"
    row = over(plus(column, projection.first_row), rows)
    row = row if rows > 1 else grouped(row)
    address = plus(
        expert_start(spec, view, aligned), times(row, view.out_stride), group and times(group, view.in_stride)
    )
    return f"tl.load({address})", "" if is_shared else "[None, :]"
