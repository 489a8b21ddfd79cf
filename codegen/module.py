"""Assemble one self-contained Python file: the kernels, and a `run` function that launches them."""

from __future__ import annotations

from typing import Any

from moe_compiler.codegen.kernels import (
    backward,
    combine,
    conversions,
    dense,
    dense_matmuls,
    forward,
    lora,
    matvec,
    router,
    sort,
    weight_gradient,
)
from moe_compiler.codegen.parts.printer import Printer
from moe_compiler.codegen.parts.source import Source
from moe_compiler.codegen.selfcheck import generate_selfcheck
from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.operands import dtype_name
from moe_compiler.lowering.schedule import dense_steps, steps
from moe_compiler.lowering.schedule.program import Allocate, Call, ForExperts, Free, KernelStep, Let, Program, Step

PRINTERS: dict[type[KernelStep], type[Printer[Any]]] = {
    steps.Sort: sort.SortPrinter,
    steps.ListTiles: sort.ListTilesPrinter,
    steps.SelectTiles: sort.SelectTilesPrinter,
    steps.UpMatvec: matvec.UpMatvecPrinter,
    steps.DownMatvec: matvec.DownMatvecPrinter,
    steps.PairMatvec: matvec.PairMatvecPrinter,
    steps.SumPairs: matvec.SumPairsPrinter,
    steps.Up: forward.UpPrinter,
    steps.Down: forward.DownPrinter,
    steps.LoraMatmul: lora.LoraMatmulPrinter,
    steps.InnerGradient: backward.InnerGradientPrinter,
    steps.TokenGradient: backward.TokenGradientPrinter,
    steps.WeightGradient: weight_gradient.WeightGradientPrinter,
    steps.BiasGradient: weight_gradient.BiasGradientPrinter,
    steps.Dequantize: conversions.DequantizePrinter,
    steps.QuantizeTokens: conversions.QuantizeTokensPrinter,
    steps.QuantizeRows: conversions.QuantizeRowsPrinter,
    steps.ScaleRanges: conversions.ScaleRangesPrinter,
    steps.Transpose: conversions.TransposePrinter,
    steps.Spread: combine.SpreadPrinter,
    steps.Combine: combine.CombinePrinter,
    steps.Clear: combine.ClearPrinter,
    steps.RoutingGradient: combine.RoutingGradientPrinter,
    steps.Route: router.RoutePrinter,
    dense_steps.DenseUp: dense_matmuls.DenseUpPrinter,
    dense_steps.DenseDown: dense_matmuls.DenseDownPrinter,
    dense_steps.DenseInnerGradient: dense_matmuls.DenseInnerGradientPrinter,
    dense_steps.DenseTokenGradient: dense_matmuls.DenseTokenGradientPrinter,
    dense_steps.FinishSums: dense.FinishSumsPrinter,
    dense_steps.Activate: dense.ActivatePrinter,
    dense_steps.SumSlots: dense.SumSlotsPrinter,
    dense_steps.ActivationGradient: dense.ActivationGradientPrinter,
}


def generate(program: Program, check_tokens: int | None = None) -> str:
    """Return the source of a file that defines the program's kernels, and a `run` function that launches them.

    With `check_tokens`, the file of a forward program is also a script, which checks its kernels against plain PyTorch
    on that many random tokens.
    """
    source, spec = Source(), program.spec
    printers = [PRINTERS[type(step)](step, program.settings) for step in program.kernels]
    for printer in printers:
        printer.emit(source)
    source.define_empty()
    with source.function("run", program.parameters, program.doc):
        for step in program.steps:
            if isinstance(step, KernelStep):
                printers.pop(0).launch(source)
            elif isinstance(step, ForExperts):
                with source.block(f"for first_expert in range(0, {step.experts}, {step.at_once}):"):
                    for _ in step.kernels:
                        printers.pop(0).launch(source)
            else:
                _emit_host_step(source, step)
        if program.result:
            source.add(f"return {program.result}")
    ending = generate_selfcheck(spec, check_tokens) if spec and check_tokens else ""
    return source.file(_header(spec) if spec else program.doc, ending)


def _emit_host_step(source: Source, step: Step) -> None:
    """Add the line of `run` for a step that launches no kernel: an assignment, a call, a `del` or an allocation."""
    if isinstance(step, Let):
        source.add(f"{step.name} = {step.value}")
    elif isinstance(step, Call):
        source.add(step.expression)
    elif isinstance(step, Free):
        source.add(f"del {', '.join(step.names)}" + (f"  # {step.why}" if step.why else ""))
    else:
        assert isinstance(step, Allocate)
        source.allocate(step)


def _header(spec: BlockSpec) -> str:
    """Return the generated file's docstring, which lists the block's sizes, activation and weight layouts."""
    operands = ""
    for name, operand in zip(spec.names, spec.operands, strict=True):
        operands += f"{name}: {dtype_name(operand.dtype)} {list(operand.shape)}, strides {list(operand.strides)}"
        operands += f"; expert 0's, and {name}_offsets leads to the others\n" if operand.per_expert else "\n"
    return (
        f"{spec.experts} experts{' and a shared one' if spec.shared else ''}, top {spec.top_k}, "
        f"{spec.hidden} -> {spec.inner} -> {spec.out_features} in {dtype_name(spec.dtype)}.\n\n"
        f"activation: {pointwise.describe(spec.activation)}\n"
        f"routing weight: on the experts' {spec.weight_at} values\n{operands}"
    )
