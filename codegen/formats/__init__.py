"""Readers that print the Triton code for decoding each quantised weight format."""

from __future__ import annotations

from moe_compiler.codegen.formats.e2m1 import E2M1Reader
from moe_compiler.codegen.formats.fp8 import Fp8Reader
from moe_compiler.codegen.formats.int4 import Int4Reader
from moe_compiler.codegen.formats.int8 import Int8Reader
from moe_compiler.codegen.formats.reader import FormatReader
from moe_compiler.codegen.formats.table import TableReader
from moe_compiler.lowering.ir import formats
from moe_compiler.lowering.ir.formats import Format, WeightFormat

READERS: dict[WeightFormat, type[FormatReader]] = {
    **dict.fromkeys((formats.FP8_BLOCK, formats.FP8_CHANNEL, formats.FP8_GROUP), Fp8Reader),
    **dict.fromkeys((formats.INT4, formats.INT4_ASYMMETRIC), Int4Reader),
    **dict.fromkeys((formats.MXFP4, formats.NVFP4), E2M1Reader),
    formats.INT8: Int8Reader,
    formats.NF4: TableReader,
}


def reader_of(form: Format) -> FormatReader:
    """Return the reader that prints the code for decoding this weight format. Raise ValueError if there is none."""
    if form.storage not in READERS:
        raise ValueError(f"the kernels have no reader for {form.name} weights")
    return READERS[form.storage](form.storage)
