"""Describes a block's experts for a report, in the same terms for a block spec and for a generic expert graph."""

from __future__ import annotations

import math
from typing import NamedTuple

from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.groups import AnySpec, members_of
from moe_compiler.lowering.ir.operands import dtype_name


class Summary(NamedTuple):
    """Holds the sizes, dtype, activation and weight format of a block's experts."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    dtype: str
    activation: str
    format: str | None  # if the weights are quantised
    bytes: int  # of all the experts' weights, with their scales and biases

    @staticmethod
    def of(spec: AnySpec) -> Summary:
        operands = (each.stacked(member.experts) for member in members_of(spec) for each in member.operands)
        return Summary(
            experts=spec.experts,
            top_k=spec.top_k,
            hidden=spec.hidden,
            inner=spec.inner,
            dtype=dtype_name(spec.dtype),
            activation=pointwise.describe(spec.activation),
            format=spec.format.label if isinstance(spec, BlockSpec) and spec.format else None,
            bytes=sum(math.prod(each.shape) * each.dtype.itemsize for each in operands),
        )
