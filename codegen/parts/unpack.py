"""Turn a whole block of stored words into weights, in the order of their features."""

from __future__ import annotations

import torch

from moe_compiler.codegen.formats import reader_of
from moe_compiler.codegen.formats.reader import PAIR_TYPES, emit_ptx, times_ptx, twice
from moe_compiler.codegen.parts.source import Source, times, triton_type
from moe_compiler.lowering.ir.formats import Format


def emit_unpack(source: Source, form: Format, dtype: torch.dtype, in_pairs: bool) -> None:
    """`in_pairs`: each element of a block holds two words, for the reader's PTX. Otherwise `widen` reads them."""
    name, storage = "unpack_pairs" if in_pairs else "unpack", form.storage
    if source.defines(name):
        return
    doc = "The weights in a block. Any zero points and scales have the axes output, run and word."
    with source.kernel(name, ["block", *factors_of(form)], doc):
        # With a reshape in place of these subscripts, Triton would pass the weights through shared memory.
        source.add("words = block[:, None, :]")
        source.add(f"shift = {storage.bits} * tl.arange(0, {storage.per_word})[None, :, None]")
        in_ptx = factors_of(form) if in_pairs and storage.is_packed else []
        left = [each for each in factors_of(form) if each not in in_ptx]
        if in_pairs:  # a byte's scale may be too small for fp16, so it is applied in fp32
            _emit_pairs(source, form, torch.float16 if left else dtype, in_ptx)
        else:
            source.add(f"values = widen({'(words >> shift).to(block.dtype), 0' if storage.is_packed else 'words'})")
        if "zeros" in left:
            source.add("values -= zeros")
        if "scales" in left:
            source.add(f"values *= scales{'[:, :, :, None]' * in_pairs}")
        features = times("block.shape[1]", storage.per_word * (1 + in_pairs))
        source.add(f"return values.to({triton_type(dtype)}).reshape(block.shape[0], {features})")


def factors_of(form: Format) -> list[str]:
    return ["zeros"] * form.storage.has_zeros + ["scales"] * bool(form.group)


def _emit_pairs(source: Source, form: Format, dtype: torch.dtype, factors: list[str]) -> None:
    """Apply 16-bit factors in the same piece of PTX. Outside it, Triton would pair the values otherwise."""
    is_packed, kind = form.storage.is_packed, triton_type(dtype)
    less_zero = f"mov.b32 b, {twice(-1, dtype)}; fma.rn.{PAIR_TYPES[dtype]} values, a, b, values;"
    lines = [f"{'mov.b32' if is_packed else 'cvt.u32.u16'} words, $2; mov.b32 shift, $3;"]
    lines += reader_of(form).pair_ptx(dtype)
    for place, name in enumerate(factors, start=4):
        lines.append(f"mov.b32 a, {{${place}, ${place}}}; {less_zero if name == 'zeros' else times_ptx('a', dtype)}")
    emit_ptx(source, [*lines, "mov.b32 {$0, $1}, values;"])
    constraints = f"=h,=h,{'r' if is_packed else 'h'},r{',h' * len(factors)}"
    arguments = ", ".join(["words", "shift", *factors])
    source.add(f"""
        even, odd = tl.inline_asm_elementwise(CODE, "{constraints}", [{arguments}], ({kind}, {kind}), True, 1)
        values = tl.join(even, odd)
    """)
