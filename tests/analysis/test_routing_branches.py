"""Loops whose rules for dropping pairs, or for unusual ids, depend on a branch on the routing."""

import copy

import pytest
import torch

import moe_compiler
from tests.support.helpers import assert_same
from tests.support.idle import Steered

CONDITIONS = {
    "first is busy": lambda ids: bool((ids == 0).any()),
    "last is idle": lambda ids: not (ids == 3).any(),
    "all are busy": lambda ids: all(bool((ids == index).any()) for index in range(4)),
}


class Branching(Steered):
    """Applies `rule` to a batch for whose ids `condition` holds, or to every batch if that is None."""

    def __init__(self, rule, condition):
        super().__init__()
        self.rule, self.condition = rule, condition

    def forward(self, x, ids, weights, is_real):
        out, rule = torch.zeros_like(x), (self.condition is None or self.condition(ids)) and self.rule
        for index, expert in enumerate(self.experts):
            is_kept = (ids % self.count if rule == "wraps" else ids) == index
            is_kept = is_kept & is_real[:, None] if rule == "mask" else is_kept
            is_kept = is_kept & (weights > 0.3) if rule == "threshold" else is_kept
            token, slot = torch.where(is_kept)
            if rule == "capacity":
                token, slot = token[:23], slot[:23]
            if rule == "growing capacity":
                token, slot = token[: x.shape[0] // 2 + 7], slot[: x.shape[0] // 2 + 7]
            if self.rule == "chosen capacity":
                token, slot = token[: 23 if rule else None], slot[: 23 if rule else None]
            out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return out


def inputs(pool, tokens, pads=False):
    ids = torch.tensor(pool)[torch.rand(tokens, len(pool)).topk(2).indices]
    if pads:
        ids[::3, 1] = -1
    return torch.randn(tokens, Steered.hidden), ids, torch.rand(tokens, 2), torch.rand(tokens) < 0.6


@pytest.mark.parametrize("condition", [*CONDITIONS, None])
@pytest.mark.parametrize("rule", ["capacity", "growing capacity", "chosen capacity", "threshold", "mask", "wraps"])
def test_a_rule_holds_on_every_branch_on_the_routing(rule, condition):
    torch.manual_seed(0)
    original = copy.deepcopy(module := Branching(rule, CONDITIONS.get(condition)))
    report = moe_compiler.rewrite(module, inputs([0, 1, 2, 3], 20))
    assert report.fused or condition or rule == "wraps"  # that wraps ids above the last expert too
    for pool in ([0, 1, 2, 3], [1, 2], [0, 3], [0, 1], [2, 3]):
        assert_same(module, original, *inputs(pool, 80, pads=rule == "wraps"))
