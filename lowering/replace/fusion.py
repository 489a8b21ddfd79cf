"""This module describes what replaces a traced expert loop (region): the ops, the spec and the routing rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moe_compiler.lowering.capture.trace import Place
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.groups import AnySpec, Groups, members_of, tensor_slices
from moe_compiler.lowering.ir.selection import Comparison, Queue, Ranges, Repeat
from moe_compiler.lowering.paths import Path
from moe_compiler.lowering.replace.strides import Strides

TensorFunction = Callable[..., torch.Tensor]


class RowOps(NamedTuple):
    """This class holds the functions that the steps of a generic expert graph (chain) call."""

    sort: Callable[..., tuple[torch.Tensor, ...]]
    spread: TensorFunction
    weight: TensorFunction
    vector: TensorFunction
    linear: TensorFunction
    combine: TensorFunction
    run: TensorFunction  # calls the function that takes all steps


@dataclass(frozen=True)
class Ops:
    """This class holds the functions that a plan's fused nodes call."""

    experts: TensorFunction  # (x, ids, weights, tensors, spec text)
    route: Callable[..., list[torch.Tensor]] | None = None
    within_capacity: TensorFunction | None = None
    rows: RowOps | None = None  # without them, experts must be two-layer MLPs that are alike
    routed: Callable[..., list[torch.Tensor]] | None = None  # `route` and then `experts`, in one call
    recomputing_spec: Callable[[str], str] | None = None  # without it, pre-activations are always kept
    skip_idle: TensorFunction | None = None
    recomputing_if_sparse: Callable[..., str] | None = None  # (module, ids, number of experts, spec text)
    one_choice: TensorFunction | None = None  # `experts` and then `skip_idle`, for ids that all tokens share


@dataclass(frozen=True)
class Limit:
    """A limit is a capacity: each expert takes at most `max(source + offset, least)` routed tokens."""

    queue: Queue
    source: Place | int  # a number that the code computes from sizes, or a constant
    offset: int = 0
    least: int = 0


@dataclass(frozen=True)
class Drops:
    """This class holds the rules by which a block drops some of the chosen (token, expert) pairs.

    A pair that fails a test uses none of its expert's capacity, unless it is the weight test and that `is_late`.
    """

    weight_test: Comparison | None = None
    mask_test: Comparison | None = None
    limit: Limit | None = None
    passes_token: bool = False  # a dropped pair adds its token unchanged, as an identity expert does
    is_late: bool = False  # the weights are tested after the capacity limit is applied


@dataclass(frozen=True)
class Skipping:
    """This class says which tensors get no gradient, as opposed to zeros, while experts are idle."""

    drops: Drops  # an expert is idle if these rules leave it no pair. The loop may drop more after its test
    starts: tuple[int, ...]  # for each skipped per-expert operand, the index of its first tensor in `Group.tensors`
    adapted: tuple[int, ...]  # the operands whose LoRA factors are skipped; stacked ones only if all experts are idle
    # What else is skipped if all experts are idle:
    shared: tuple[int, ...] = ()  # the indices of tensors that serve all experts
    tokens: bool = False
    weights: bool = False
    others: tuple[bool, ...] = ()  # for each further per-token input that a chain reads
    kept_busy: tuple[int, ...] = ()  # the experts that then run all the same, to no effect, and so get zeros


class Group(NamedTuple):
    """A group holds experts that are alike, and that one fused op runs. Most blocks have only one."""

    spec: BlockSpec | Chain
    ids: Ranges
    tensors: tuple[Path, ...]
    part: slice  # of `Fusion.tensors`


@dataclass(frozen=True)
class Fusion:
    """A fusion holds what verification found out about an expert loop, from which its fused graph is built."""

    ops: Ops
    spec: AnySpec
    tensors: tuple[Path, ...]
    choices: int  # how many ids there are
    computing: Ranges  # the ids of the spec's experts
    identities: Ranges  # the ids of experts that return their token unchanged. All other ids add nothing
    ids_in_range: bool
    adds_base: bool
    drops: Drops = field(default_factory=Drops)
    ids_wrap: bool = False  # negative ids count from the end
    kept_repeat: Repeat | None = None  # if set, an expert that a token chooses twice counts only in that slot
    strides: Strides = field(default_factory=Strides)  # of the result
    sequences_from: str = ""  # the edge whose first axis counts sequences, if one does
    skipping: tuple[Skipping | None, ...] = ()  # for each group, or empty if none skips anything
    recomputes: bool = False  # the backward computes the pre-activations again
    counts_ids: bool = False  # it does so only if a call's ids leave many slots without an expert
    # For each view of the result, which tensor's token axes it has. The first probe decides: at one token, all fit.
    token_axes: dict[Hashable, int | None] = field(default_factory=dict)

    @property
    def groups(self) -> list[Group]:
        ids = self.spec.ids if isinstance(self.spec, Groups) else (self.computing,)
        parts = zip(members_of(self.spec), ids, tensor_slices(self.spec), strict=True)
        return [Group(spec, ranges, self.tensors[part], part) for spec, ranges, part in parts]
