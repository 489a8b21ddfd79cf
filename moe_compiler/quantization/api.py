"""The public function `quantize`, for a model's experts or for one stack of weights."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import overload

from torch import Tensor, nn

from ..analysis.stores import names_of, store_of
from ..api import ExampleInputs, prepare_libraries, replaceable_blocks, summarise
from ..lowering.decline import Decline
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import Format
from ..lowering.paths import resolve
from ..lowering.plan.block import Plan
from ..report import Report
from ..runtime import rounding
from . import convert


@overload
def quantize(model: nn.Module, format: str, **options: object) -> Report: ...
@overload
def quantize(model: Tensor, format: str, **options: object) -> tuple[Tensor, Tensor]: ...
def quantize(  # type: ignore[misc]
    model: nn.Module | Tensor,
    format: str,
    *,
    group_size: int | None = None,
    activations: str | None = None,
    power_of_two_scales: bool = False,
    example_inputs: ExampleInputs = None,
) -> Report | tuple[Tensor, Tensor]:
    """Quantise the experts of a model in place, a block at a time, and free their original weights.

    Args:
        model: a module, which is rewritten if it has not been. Or a `[E, outputs, inputs]` tensor, for which the values
            and the scales that `fused_experts` takes are returned.
        format: "fp8_block", "int8", "int4", "mxfp4" or "nf4".
        group_size: for int4 and nf4, the inputs that share a scale: a multiple of 32, or -1 for all.
        activations: "float" keeps the tokens as they are; "fp8" (fp8_block's default) and "int8" quantise them.
        power_of_two_scales: for fp8_block, round all scales up to powers of two (UE8M0).
        example_inputs: as for `rewrite`.

    In the report, `fused` lists the blocks that were quantised, and `declined` those that were not, with a warning.
    """
    form = rounding.make_format(format, group_size, activations, power_of_two_scales)
    if isinstance(model, Tensor):
        return convert.quantized_stack("model", model, form)

    findings = replaceable_blocks(
        model, example_inputs, "quantise", lambda store: getattr(store, "form", None) == form, keeps_adapters=True
    )
    try:
        for index, finding in enumerate(findings):
            if isinstance(finding.outcome, Plan) and store_of(finding.module) is None:
                try:
                    _quantize_block(finding.module, finding.outcome, form)
                except ValueError as error:
                    findings[index] = replace(finding, outcome=Decline(str(error)))
    finally:  # also for the blocks that were quantised before an interruption
        prepare_libraries(model)
    findings.formats |= {finding.path: form for finding in findings if getattr(store_of(finding.module), "form", None)}
    if (report := summarise(findings)).declined:
        warnings.warn(f"moe-compiler did not quantise every block: {report}", stacklevel=2)
    return report


def _quantize_block(block: nn.Module, plan: Plan, form: Format) -> None:
    assert isinstance(plan.spec, BlockSpec)
    tensors = [resolve(block, path) for path in plan.tensors]
    values = convert.quantized(plan.spec, tensors, form)
    convert.attach_quantized(block, plan.spec, names_of(block, plan), form, values)
