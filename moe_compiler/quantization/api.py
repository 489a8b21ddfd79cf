"""The public function `quantize`, for a model's experts or for one stack of weights."""

from __future__ import annotations

import warnings
from functools import partial
from typing import overload

from torch import Tensor, nn

from ..analysis.replaceable import names_of
from ..api import ExampleInputs, replaceable_blocks
from ..lowering import zero3
from ..lowering.ir.formats import Format
from ..lowering.paths import resolve
from ..lowering.plan.block import Plan
from ..moving import Move, move_into_stores
from ..report import Report
from ..runtime import rounding
from ..stores import Replacement, Store, store_of
from . import convert
from .store import QuantizedWeights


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

    def is_done(store: Store | None) -> bool:
        return isinstance(store, QuantizedWeights) and store.form == form

    findings = replaceable_blocks(model, example_inputs, "quantise", is_done, keeps_adapters=True)
    moves = [
        Move(each.path, each.module, partial(_quantized, each.module, plan, form))
        for each, plan in findings.planned()
        if store_of(each.module) is None
    ]
    findings.decline(move_into_stores(model, moves, may_decline=True))
    findings.formats |= {each.path: form for each in findings if is_done(store_of(each.module))}
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler did not quantise every block: {report}", stacklevel=2)
    return report


def _quantized(block: nn.Module, plan: Plan, form: Format) -> Replacement:
    """Quantise a block's expert weights, and return their container."""
    with zero3.gathered(weights := [resolve(block, path) for path in plan.tensors]):
        values = convert.quantized(plan.block_spec, weights, form)
    return convert.replacement(plan.block_spec, names_of(block, plan), form, values)
