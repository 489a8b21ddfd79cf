"""Describes a block whose experts are not all alike, as several groups of experts that are.

Each group runs as a fused op of its own, to which the other groups' ids name no expert. The results are added.
"""

from __future__ import annotations

from dataclasses import dataclass

import sympy
import torch

from moe_compiler.lowering.ir import pointwise
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.selection import Ranges

MAX_GROUPS = 16


@dataclass(frozen=True)
class Groups:
    """Holds the spec or the generic expert graph of each group of experts, and the ids that name its experts.

    A property that `BlockSpec` also has means the same here.
    """

    members: tuple[BlockSpec | Chain, ...]
    ids: tuple[Ranges, ...]
    shared: tuple[()] = ()

    @property
    def experts(self) -> int:
        return sum(each.experts for each in self.members)

    @property
    def top_k(self) -> int:
        return self.members[0].top_k

    @property
    def hidden(self) -> int:
        return self.members[0].hidden

    @property
    def inner(self) -> int:
        """The largest inner size of any group."""
        return max(each.inner for each in self.members)

    @property
    def out_features(self) -> int:
        return self.members[0].out_features

    @property
    def dtype(self) -> torch.dtype:
        return self.members[0].dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return self.members[0].out_dtype

    @property
    def activation(self) -> sympy.Expr:
        """A symbol whose name lists the groups' distinct activations, for reports."""
        return sympy.Symbol(" | ".join(dict.fromkeys(pointwise.describe(each.activation) for each in self.members)))

    @property
    def text(self) -> str:
        """A key that tells such blocks apart. It is never stored, since a graph holds each group's own spec."""
        return repr(self)


AnySpec = BlockSpec | Chain | Groups


def members_of(spec: AnySpec) -> tuple[BlockSpec | Chain, ...]:
    """Return the spec of each group of a block's experts. If all experts are alike, that is `spec` alone."""
    return spec.members if isinstance(spec, Groups) else (spec,)


def tensor_slices(spec: AnySpec) -> list[slice]:
    """Return, for each group of a block's experts, where its tensors lie in the flat list of all the block's."""
    slices, start = [], 0
    for member in members_of(spec):
        count = sum(member.experts if operand.per_expert else 1 for operand in member.operands)
        slices.append(slice(start, start := start + count))
    return slices
