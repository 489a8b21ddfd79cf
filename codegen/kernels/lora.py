"""Print LoRA's first product, down to the rank: by lora_A in the forward pass, and by lora_B in the backward."""

from __future__ import annotations

from moe_compiler.codegen.kernels.matmul import MatmulPrinter
from moe_compiler.codegen.loops.loop import MainLoop
from moe_compiler.codegen.loops.plain import PlainLoop
from moe_compiler.codegen.parts.activation import literal
from moe_compiler.codegen.parts.dropout import emit_dropout, masked_terms, seed_parameter
from moe_compiler.codegen.parts.panels import PanelReader
from moe_compiler.codegen.parts.products import emit_awaited_dot
from moe_compiler.codegen.parts.rows import RowBlock
from moe_compiler.codegen.parts.source import Source, triton_type
from moe_compiler.lowering.schedule import steps
from moe_compiler.lowering.schedule.program import Settings


class _DropoutLoop(PlainLoop):
    """Prints a loop with a product for each adapter: of the rows after its dropout, and its own ranks of lora_A."""

    awaits = True
    step: steps.LoraMatmul

    def emit_helpers(self, source: Source) -> None:
        emit_dropout(source)

    def emit_products(self, source: Source, rows: RowBlock, totals: dict[PanelReader, str]) -> None:
        (reader,), rank = totals, f"(first_column + tl.arange(0, {self.tile.block_n}))[None, :]"
        with source.block(self.header):
            source.add(f"rows = {rows.load(source, 'start')}\nfactor = {reader.load()}")
            for dropped, own in masked_terms(self.spec, self.step.factors, "start", rank):
                emit_awaited_dot(source, dropped.format("rows"), own.format("factor"), self.spec.dtype, self.settings)


class LoraMatmulPrinter(MatmulPrinter[steps.LoraMatmul]):
    """Multiply each expert's rows by one of LoRA's factors, down to its rank."""

    def __init__(self, step: steps.LoraMatmul, settings: Settings) -> None:
        super().__init__(step, settings)
        self.reads_tokens, self._factors = step.rows.is_gathered, step.factors
        self.inputs = [(self.gathered_rows if self.reads_tokens else self.sorted_rows)(step.rows.name)]
        self.others = [self.result_rows("lora_rows")]
        self.tensors = (step.factors.masks_inputs and seed_parameter(step.spec, step.factors),)
        self._rank = f"(first_column + tl.arange(0, {self.subtile_n}))[None, :]"

    @property
    def loop_class(self) -> type[MainLoop]:
        return _DropoutLoop if self._factors.masks_inputs else super().loop_class

    def finish(self, source: Source) -> None:
        terms, places = self._factors.terms, self._factors.places
        if any(term.factor != 1 for term in terms):
            source.add(f"scale = {literal(terms[0].factor)}")
            for before, term, own in zip(terms, terms[1:], places[1:], strict=False):
                if term.factor != before.factor:
                    source.add(f"scale = tl.where({self._rank} < {own.start}, scale, {literal(term.factor)})")
            source.add("total *= scale")
        self.others[0].store(source, "first_column", f"total.to({triton_type(self.spec.dtype)})")
