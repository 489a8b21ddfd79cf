"""Print the addresses of weights, biases and scales, which kernels read in place.

If each expert has a tensor of its own, a kernel gets expert 0's, and a table `{name}_offsets` that leads to the others.
"""

from __future__ import annotations

from collections.abc import Iterable

from moe_compiler.codegen.parts.source import as_int64, grouped, over, plus, times
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import Format, WeightFormat
from moe_compiler.lowering.ir.matmuls import Matmul
from moe_compiler.lowering.ir.operands import InTurns, Projection, View
from moe_compiler.lowering.ir.sizes import needs_int64, overhangs


def weight_parameters(spec: Experts, views: Iterable[View]) -> list[str]:
    """Return the names of the kernel parameters for the tensors that hold the given weights, biases or scales.

    They include a shared expert's counterparts, and the address offset tables of per-expert tensors.
    """
    return spec.parameters([each.operand for view in views for each in (view, spec.shared_expert_view(view)) if each])


def stack_index(spec: Experts, view: View) -> str:
    """Return the Triton expression for `expert`'s index in the stacked tensor that holds `view`."""
    operand = spec.operands[view.operand]
    return f"expert % {int(operand.shape[0])}" if isinstance(operand, InTurns) else "expert"


def expert_start(spec: Experts, view: View, aligned: bool) -> str:
    """Return the Triton expression for a pointer to `expert`'s part of the weights, biases or scales in `view`."""
    name, shared_view = spec.names[view.operand], spec.shared_expert_view(view)
    if spec.operands[view.operand].per_expert:
        # Aligned offsets are stored in 16-byte units: multiplying them here tells Triton that vector loads are safe.
        index = f"expert % {spec.experts}" if shared_view else "expert"
        step = times(f"tl.load({name}_offsets + {index})", spec.operands[view.operand].offset_unit(aligned))
    else:
        step = times(f"{grouped(stack_index(spec, view))}.to(tl.int64)", view.expert_stride)
    start = plus(name, step, view.offset)
    return (
        f"tl.where(expert < {spec.experts}, {start}, {plus(spec.names[shared_view.operand], shared_view.offset)})"
        if shared_view
        else start
    )


def spans_int32(view: View, matmul: Matmul, gap: int = 0) -> bool:
    """Tell whether an offset inside one expert's matrix can overflow int32.

    The extent is doubled, to allow for blocks that overhang the matrix.
    """
    return needs_int64(2 * (matmul.width * view.out_stride + matmul.size_k * view.in_stride) + gap)


def matrix_offsets(view: View, matmul: Matmul, column: str, k: str) -> str:
    """Return the expression for the offsets of output features `column` and K indices `k` in one expert's matrix."""
    is_int64 = spans_int32(view, matmul)
    return plus(times(as_int64(column, is_int64), view.out_stride), times(as_int64(k, is_int64), view.in_stride))


def k_offset(view: View, matmul: Matmul, start: str = "start") -> str:
    """Return the expression for the offset of the block of weights that starts at K index `start`."""
    return times(f"tl.cast({start}, tl.int64)" if spans_int32(view, matmul) else start, view.in_stride)


def load_bias(spec: Experts, bias: View, matmul: Matmul, aligned: bool, column: str) -> str:
    """Return the expression that loads `expert`'s bias for the output features `column`, in fp32."""
    offset = times(as_int64(column, spans_int32(bias, matmul)), bias.out_stride)
    return f"tl.load({plus(expert_start(spec, bias, aligned), offset)}).to(tl.float32)"


def scale_row(storage: WeightFormat, output: str, first_row: int = 0) -> str:
    """Return the expression for the row of scales that serves a projection's output feature `output`."""
    feature = plus(output, first_row)
    return over(feature, storage.scale_rows) if storage.scale_rows > 1 else grouped(feature)


def scale_address(start: str, view: View, row: str = "", group: str = "") -> str:
    """Return the expression for the address of the scale or zero point in a `scale_row` and a group along K.

    `start` points to the expert's scales. A loop may leave out `row` or `group`, and add it with a second call.
    """
    return plus(start, row and times(row, view.out_stride), group and times(group, view.in_stride))


def load_scales(
    spec: Experts, projection: Projection, matmul: Matmul, aligned: bool, columns: int, group: str, reach: int = 0
) -> str:
    """Return the expression that loads the fp32 scales of `columns` output features, from `first_column` on.

    Its value is a scalar if those features share one scale, and a row vector otherwise. It includes any global scales.
    `group` is the expression for the scale group along K, or empty if there is only one. `reach` is the width of the
    whole tile, if these features are only a part of it.
    """
    assert spec.format and projection.scales
    place = (projection, matmul, aligned, columns)
    loaded, axes = _load_for_columns(spec, projection.scales, *place, group, reach)
    scales = as_scale(spec.format, loaded)
    if projection.global_scales:
        scales = f"({scales} * {_load_for_columns(spec, projection.global_scales, *place, '', reach)[0]})"
    return scales + axes


def load_zeros(spec: Experts, projection: Projection, matmul: Matmul, aligned: bool, columns: int, group: str) -> str:
    """Return the expression that loads the zero points of `columns` output features from `first_column` on, in fp32."""
    assert projection.zeros
    loaded, axes = _load_for_columns(spec, projection.zeros, projection, matmul, aligned, columns, group)
    return f"{loaded}.to(tl.float32){axes}"


def as_scale(form: Format, loaded: str) -> str:
    """Return the expression that converts a loaded scale to fp32."""
    return f"scale_of({loaded})" if form.storage.scale_code else f"{loaded}.to(tl.float32)"


def _load_for_columns(
    spec: Experts,
    view: View,
    projection: Projection,
    matmul: Matmul,
    aligned: bool,
    columns: int,
    group: str,
    reach: int = 0,
) -> tuple[str, str]:
    """Return the load of a tile's scales or zero points, and the subscript that makes it a row ("" for a scalar)."""
    assert spec.format
    rows = spec.format.storage.scale_rows
    is_shared = rows % columns == 0 and projection.first_row % columns == 0
    column = "first_column" if is_shared else f"first_column + tl.arange(0, {columns})"
    if overhangs(matmul.width, reach or columns) and not is_shared:
        column = f"({column}) % {matmul.width}"
    row = scale_row(spec.format.storage, column, projection.first_row)
    address = scale_address(expert_start(spec, view, aligned), view, row, group)
    return f"tl.load({address})", "" if is_shared else "[None, :]"
