"""Mends an example call whose masks drop every token, so that a trace of it shows the experts.

A batch of padding is such a call, and one that was made up may be.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from ..lowering import budget
from ..lowering.capture import capture_past_checks, isolated
from ..lowering.decline import Decline, Unexamined, declining
from ..lowering.detect.dataflow import Dataflow
from ..lowering.detect.families import expert_projections
from ..lowering.example import Example
from ..lowering.plan.block import distinctive


def with_tokens_kept(module: nn.Module, example: Example) -> Example:
    """Return the example call, or a copy with inverted masks if only that copy runs any experts.

    Nothing says whether a mask flags tokens or padding, so each is inverted alone, and then all together.
    """
    masks = [index for index in range(len(example.values)) if _is_uniform_mask(example, index)]
    if not masks or _runs_experts(module, example):
        return example
    choices = [[index] for index in masks] + ([masks] if len(masks) > 1 else [])
    calls = (_inverted(example, indices) for indices in choices)
    return next((call for call in calls if _runs_experts(module, call)), example)


def _is_uniform_mask(example: Example, index: int) -> bool:
    """Tell whether an argument may be a mask that is the same for all tokens.

    Flags and integers must be all zeros or all ones. A floating argument counts if it has no axis of features: a trace
    fills it with positive values, which an additive attention mask takes for padding.
    """
    value = example.values[index]
    if not isinstance(value, torch.Tensor) or not example.growth[index] or index == example.main_index:
        return False
    if value.is_floating_point():
        return all(factor == 1 for factor, _ in example.factors(index))
    return bool((value == 0).all() or (value == 1).all())


def _inverted(example: Example, indices: list[int]) -> Example:
    values = list(example.values)
    for index in indices:
        mask = values[index]
        zeros = torch.zeros_like(mask, device="cpu")
        values[index] = zeros if mask.is_floating_point() or mask.any() else torch.ones_like(zeros)
    return replace(example, values=tuple(values))


def _runs_experts(module: nn.Module, example: Example) -> bool:
    with suppress(Decline), budget.one_block(), declining(Unexamined), isolated(example), torch.no_grad():
        trace = capture_past_checks(module, distinctive(module, example))
        return bool(expert_projections(module, Dataflow(trace)))
    return False
