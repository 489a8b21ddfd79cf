"""One iteration of a matmul's plain loop, and the values of quantised weights. `eight_bit` and `widening` have more."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from moe_compiler.codegen.formats import READERS, reader_of
from moe_compiler.codegen.formats.reader import Widening
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.rows import Rows
from moe_compiler.codegen.parts.source import Source, over, plus, triton_type
from moe_compiler.codegen.parts.weights import load_scales, load_zeros
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.schedule.program import Settings


def emit_iteration(source: Source, settings: Settings, rows: Rows, totals: dict[PanelReader, str]) -> None:
    """Add the product at depth `start` to each reader's total."""
    spec = next(iter(totals)).spec
    precision = tf32.precision(spec.dtype, settings)
    for reader in totals if spec.format else ():
        source.add(f"{reader.panel.name}_block = {reader.load()}")
    source.add(f"rows = {tf32.rounded(rows.load('start'), spec.dtype, settings)}")
    for reader, total in totals.items():
        weights = widened(reader, f"{reader.panel.name}_block" if spec.format else reader.load(), "0", "start")
        weights = tf32.rounded(weights, spec.operands[reader.panel.view.operand].dtype, settings)
        if scales := group_scales(source, reader, "start"):
            source.add(f"product = tl.dot(rows, {weights}{precision})\n{total} += product * {scales}")
        else:
            source.add(f"{total} = tl.dot(rows, {weights}, {total}{precision})")
            if settings.tf32:
                source.add(f"{total} = awaited({total})  # or the next iteration would overwrite its left factor")


@contextlib.contextmanager
def each_run(source: Source, spec: Experts) -> Iterator[tuple[str, str]]:
    """Open a loop over the runs of the block at depth `start`, if it has several. Yields the run and its depth."""
    if (count := len(runs_of(spec))) == 1:
        yield "0", "start"
        return
    with source.block(f"for run in tl.static_range({count}):  # a word has a code for each run of features"):
        yield "run", f"start + run * {BLOCK // count}"


def runs_of(spec: Experts) -> range:
    """The runs of features in a block: each code of a packed word belongs to another."""
    return range(spec.format.storage.per_word if spec.format else 1)


def _splits_runs(spec: Experts) -> bool:
    """Has each half of a run a scale of its own?"""
    return spec.format is not None and 2 * spec.format.group == spec.format.storage.words


def group_scales(source: Source, reader: PanelReader, start: str) -> str:
    """Load the scales of the run at depth `start`. Empty if none change along the depth."""
    form = reader.spec.format
    if not form or not form.group:
        return ""
    projection = dict(reader.matmul.projections)[reader.panel.name]
    place, group = (reader.spec, projection, reader.matmul, reader.aligned, reader.columns), over(start, form.group)
    if not _splits_runs(reader.spec):
        return load_scales(*place, group)
    source.add(f"early_scales = {load_scales(*place, group)}")
    source.add(f"late_scales = {load_scales(*place, over(plus(start, form.group), form.group))}")
    return f"tl.where(k[:, None] < {form.group}, early_scales, late_scales)"


def widened(reader: PanelReader, block: str, run: str, start: str) -> str:
    """The values of the block's run at depth `start`, before any scale, in the tokens' dtype."""
    spec = reader.spec
    if form := spec.format:
        values, projection = reader_of(form).widened(block, run), dict(reader.matmul.projections)[reader.panel.name]
        if not projection.zeros:
            return values
        group = over(start, form.group) if form.group else ""
        zeros = load_zeros(spec, projection, reader.matmul, reader.aligned, reader.columns, group)
        return f"({values} - {zeros}.to({triton_type(spec.dtype)}))"
    is_stored_so = spec.operands[reader.panel.view.operand].dtype == spec.dtype
    return block if is_stored_so else f"{block}.to({triton_type(spec.dtype)})"


def emit_awaited_dot(source: Source, left: str, right: str, dtype: torch.dtype, settings: Settings) -> None:
    """Add to `total` a product whose left factor is computed in registers, which the next one would overwrite."""
    left, right = (tf32.rounded(factor, dtype, settings) for factor in (left, right))
    source.add(f"total = awaited(tl.dot({left}, {right}, total{tf32.precision(dtype, settings)}))")


def emit_dot_helpers(source: Source, settings: Settings, awaits: bool = False) -> None:
    """Define what a loop of `tl.dot` calls. A factor that is rounded to TF32 lies in registers, so it is awaited."""
    if settings.tf32 and not source.defines("to_tf32"):
        tf32.emit_to_tf32(source)
    if (settings.tf32 or awaits) and not source.defines("awaited"):
        nothing = 'tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, False, 1)'
        with source.kernel("awaited", ["total"], "Does nothing, but the compiler must have the value ready for it."):
            source.add(f"return {nothing if settings.inline_ptx else 'total'}")


def widening(spec: Experts, form: Format, settings: Settings, in_matvec: bool) -> Widening:
    dtype = reader_of(form).matvec_dtype(spec.dtype) if in_matvec else spec.dtype
    return Widening(dtype, in_matvec, settings.native_fp8, settings.inline_ptx)


def emit_widen(source: Source, spec: Experts, settings: Settings, in_matvec: bool = False) -> None:
    """Define `widen` and what else it takes to read the weights, if they have a format."""
    if spec.format and not source.defines("widen"):
        reader_of(spec.format).emit_widen(source, widening(spec, spec.format, settings, in_matvec))
        emit_scale_of(source, spec.format)


def emit_scale_of(source: Source, form: Format, converts_fp8: bool = False) -> None:
    """The card's own conversion saves a matmul instructions, and slows a matrix-vector kernel."""
    if not source.defines("scale_of"):
        reader_of(form).emit_scale_of(source, converts_fp8)


def emit_quantize(source: Source, form: Format) -> None:
    if source.defines("quantize"):
        return
    doc, tokens = "Each row in 8 bits, and its scale.", form.token_storage
    with source.kernel("quantize", ["values"], doc):
        source.add(f"scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / {float(tokens.largest)}")
        if form.power_of_two:
            source.add(
                "scale = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)"
            )
        source.add("scaled = values * (1.0 / scale)[:, None]")
        READERS[tokens](tokens).emit_round(source)


def before_padding(column: str, width: int, count: str) -> str:
    """The mask of values that are to be quantised. `count` is any run-time integer that is not negative.

    It hides a mask that would be constant. The padding would then be converted once and used several times, and
    ptxas 12.8 gives all but one use of a pair of e4m3 values an undefined register.
    """
    return f"({column} < {int(width)}{f' - tl.minimum({count}, 0)' * (width < BLOCK)})"
