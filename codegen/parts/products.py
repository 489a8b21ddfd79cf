"""Print what matmuls and matrix-vector kernels share: dequantising weights, quantising tokens, awaiting products."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from moe_compiler.codegen.formats import READERS, reader_of
from moe_compiler.codegen.formats.reader import Dequantization
from moe_compiler.codegen.parts import tf32
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.source import Source, over, plus, triton_type
from moe_compiler.codegen.parts.weights import load_scales, load_zeros
from moe_compiler.lowering.ir.block import Experts
from moe_compiler.lowering.ir.formats import BLOCK, Format
from moe_compiler.lowering.schedule.program import Settings


@contextlib.contextmanager
def each_run(source: Source, spec: Experts) -> Iterator[tuple[str, str]]:
    """Print a loop over the weights that are packed in one stored word, around the lines added inside the `with`.

    Each position in the words holds consecutive features of the block at K index `start`. Yield the expressions for the
    position and for its first feature. A format that is not packed gets no loop.
    """
    if (count := len(runs_of(spec))) == 1:
        yield "0", "start"
        return
    with source.block(f"for run in tl.static_range({count}):  # a word has a code for each run of features"):
        yield "run", f"start + run * {BLOCK // count}"


def runs_of(spec: Experts) -> range:
    """Return `range(n)`, where `n` is the number of quantised weights in one stored word, or 1 if they are not packed.

    Each of these positions holds a span of consecutive input features of a block.
    """
    return range(spec.format.storage.per_word if spec.format else 1)


def _splits_runs(spec: Experts) -> bool:
    """Tell whether packed weights that are decoded together, one from each word of a K block, span two scale groups."""
    return spec.format is not None and 2 * spec.format.group == spec.format.storage.words


def group_scales(source: Source, reader: PanelReader, start: str) -> str:
    """Return the expression for the scales of the quantised weights decoded together from K index `start` on.

    Print any loads that it needs first. Return an empty string if the weights have no scales that vary along K.
    """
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


def dequantized(reader: PanelReader, block: str, run: str, start: str) -> str:
    """Return the expression that converts a block of weights to the tokens' dtype, less any zero point but unscaled.

    For a packed format, `run` is the code position to decode. `start` is the K index of the first decoded feature.
    """
    spec = reader.spec
    if form := spec.format:
        values, projection = reader_of(form).dequantized(block, run), dict(reader.matmul.projections)[reader.panel.name]
        if not projection.zeros:
            return values
        group = over(start, form.group) if form.group else ""
        zeros = load_zeros(spec, projection, reader.matmul, reader.aligned, reader.columns, group)
        return f"({values} - {zeros}.to({triton_type(spec.dtype)}))"
    is_stored_so = spec.operands[reader.panel.view.operand].dtype == spec.dtype
    return block if is_stored_so else f"{block}.to({triton_type(spec.dtype)})"


def emit_awaited_dot(source: Source, left: str, right: str, dtype: torch.dtype, settings: Settings) -> None:
    """Print `total += left @ right`, followed by a wait for the result.

    The wait is for a left operand that is computed in registers, which the next product would otherwise overwrite.
    """
    left, right = (tf32.rounded(factor, dtype, settings) for factor in (left, right))
    source.add(f"total = awaited(tl.dot({left}, {right}, total{tf32.precision(dtype, settings)}))")


def emit_dot_helpers(source: Source, settings: Settings, awaits: bool = False) -> None:
    """Define the helpers that a loop of `tl.dot` calls, as far as it needs them: `to_tf32` and `awaited`.

    An operand that is rounded to TF32 lies in registers, so TF32 loops need `awaited` even without `awaits`.
    """
    if settings.tf32 and not source.defines("to_tf32"):
        tf32.emit_to_tf32(source)
    if (settings.tf32 or awaits) and not source.defines("awaited"):
        nothing = 'tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, False, 1)'
        with source.kernel("awaited", ["total"], "Return `total`, once the matmul that computes it is done."):
            if settings.inline_ptx:
                source.add("# The PTX is empty, but the compiler must have the value ready for it.")
            source.add(f"return {nothing if settings.inline_ptx else 'total'}")


def dequantization(spec: Experts, form: Format, settings: Settings, in_matvec: bool) -> Dequantization:
    """Return the options for printing the Triton function that decodes quantised weights to floats.

    They are its result dtype, whether a matrix-vector kernel calls it, and whether it may use native fp8 and PTX.
    """
    dtype = reader_of(form).matvec_dtype(spec.dtype) if in_matvec else spec.dtype
    return Dequantization(dtype, in_matvec, settings.native_fp8, settings.inline_ptx)


def emit_dequantize(source: Source, spec: Experts, settings: Settings, in_matvec: bool = False) -> None:
    """Define `dequantize` and `scale_of`, which decode weights and their scales, if the weights are quantised."""
    if spec.format and not source.defines("dequantize"):
        reader_of(spec.format).emit_dequantize(source, dequantization(spec, spec.format, settings, in_matvec))
        emit_scale_of(source, spec.format)


def emit_scale_of(source: Source, form: Format, converts_fp8: bool = False) -> None:
    """Define `scale_of(byte)`, if the format stores its scales as bytes and the file lacks the function.

    `converts_fp8` selects the GPU's own e4m3 conversion, which saves instructions in a matmul but slows a matrix-vector
    kernel.
    """
    if not source.defines("scale_of"):
        reader_of(form).emit_scale_of(source, converts_fp8)


def emit_quantize(source: Source, form: Format, settings: Settings) -> None:
    """Define `quantize(values)`, which rounds each row of a block to 8 bits and also returns the rows' scales."""
    if source.defines("quantize"):
        return
    doc, tokens = "Return each row in 8 bits, and its scale.", form.token_storage
    with source.kernel("quantize", ["values"], doc):
        source.add(f"scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / {float(tokens.largest)}")
        if form.power_of_two:
            source.add(
                "scale = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)"
            )
        source.add("scaled = values * (1.0 / scale)[:, None]")
        READERS[tokens](tokens).emit_round(source, settings.rounds_fp8_by_ptx)


def before_padding(column: str, width: int, count: str) -> str:
    """Return the condition `column < width`, which masks the padding of values that are about to be quantised.

    A mask that the compiler could fold to a constant is made to depend on `count`, which may be any run-time integer
    that is not negative. With a constant mask, the padding would be converted once and used several times, and ptxas
    12.8 gives all but one use of a pair of e4m3 values an undefined register.
    """
    opaque_zero = f" - tl.minimum({count}, 0)" if width < BLOCK else ""
    return f"({column} < {int(width)}{opaque_zero})"
