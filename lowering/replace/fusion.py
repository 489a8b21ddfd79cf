"""What takes a region's place."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moe_compiler.lowering.capture.trace import Place
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.selection import Comparison, Queue, Ranges
from moe_compiler.lowering.paths import Path
from moe_compiler.lowering.replace.strides import Strides

TensorFunction = Callable[..., torch.Tensor]


class RowOps(NamedTuple):
    """What a chain's steps call."""

    sort: Callable[..., tuple[torch.Tensor, ...]]
    spread: TensorFunction
    weight: TensorFunction
    vector: TensorFunction
    linear: TensorFunction
    combine: TensorFunction
    run: TensorFunction  # calls the function that takes all steps


@dataclass(frozen=True)
class Ops:
    """What the fused nodes call."""

    experts: TensorFunction  # (x, ids, weights, tensors, spec text)
    route: Callable[..., list[torch.Tensor]] | None = None
    within_capacity: TensorFunction | None = None
    rows: RowOps | None = None  # without them, experts must be two-layer MLPs
    routed: Callable[..., list[torch.Tensor]] | None = None  # `route` and then `experts`, in one call
    recomputing_spec: Callable[[str], str] | None = None  # without it, pre-activations are always kept
    skip_idle: TensorFunction | None = None


@dataclass(frozen=True)
class Limit:
    """An expert has `max(source + offset, least)` places."""

    queue: Queue
    source: Place | int  # a number that the code computes from sizes, or a constant
    offset: int = 0
    least: int = 0


@dataclass(frozen=True)
class Drops:
    """Which of the chosen pairs do not run. A pair that fails a test takes up no place, unless the test `is_late`."""

    weight_test: Comparison | None = None
    mask_test: Comparison | None = None
    limit: Limit | None = None
    passes_token: bool = False  # a dropped pair hands its token on, as an identity expert does
    is_late: bool = False  # the weights are tested after the places are given out


@dataclass(frozen=True)
class Skipping:
    """Says which tensors get no gradient, as opposed to zeros, while experts are idle."""

    drops: Drops  # an expert is idle if these rules leave it no pair. The loop may drop more after its test
    starts: tuple[int, ...]  # for each skipped operand with a tensor for each expert, its first place among all tensors
    adapted: tuple[int, ...]  # the operands whose LoRA factors are skipped
    # What else is skipped if all experts are idle:
    shared: tuple[int, ...] = ()  # the places of tensors that serve all experts
    tokens: bool = False
    weights: bool = False
    other: bool = False  # the further rows that a chain reads


@dataclass(frozen=True)
class Fusion:
    ops: Ops
    spec: BlockSpec | Chain
    tensors: tuple[Path, ...]
    choices: int  # how many ids there are
    computing: Ranges  # the ids of the spec's experts
    identities: Ranges  # and of those that hand their tokens on. The rest add nothing
    ids_in_range: bool
    adds_base: bool
    drops: Drops = field(default_factory=Drops)
    ids_wrap: bool = False  # negative ids count from the end
    drops_repeats: bool = False  # an expert that a token chooses twice counts once, in its last slot
    strides: Strides = field(default_factory=Strides)  # of the result
    sequences_from: str = ""  # the edge whose first axis counts sequences, if one does
    skipping: Skipping | None = None
    recomputes: bool = False  # the backward computes the pre-activations again
    # For each view of the result, which tensor's token axes it has. The first probe decides: at one token, all fit.
    token_axes: dict[Hashable, int | None] = field(default_factory=dict)
