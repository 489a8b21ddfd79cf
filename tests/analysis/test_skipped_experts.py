"""A loop's test for an idle expert may count other pairs than those that the loop keeps."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from tests.support.helpers import no_fallback, rewritten
from tests.support.idle import Steered, assert_same_gradients


def within(pairs, capacity):
    return pairs.flatten().cumsum(0).view_as(pairs) <= capacity


RULES = {  # each says which of an expert's `pairs` are left
    "mask": lambda pairs, weights, flags, capacity: flags[:, None] != 0,
    "mask_of_ones": lambda pairs, weights, flags, capacity: flags[:, None] == 1,
    "any_flag": lambda pairs, weights, flags, capacity: (flags != 0).any(),
    "threshold": lambda pairs, weights, flags, capacity: weights > 0.3,
    "lower_threshold": lambda pairs, weights, flags, capacity: weights > 0.2,
    "higher_threshold": lambda pairs, weights, flags, capacity: weights > 0.4,
    "any_slot": lambda pairs, weights, flags, capacity: (weights > 0.3).any(1, keepdim=True),
    "last_slot": lambda pairs, weights, flags, capacity: weights[:, 1:] > 0.3,
    "either": lambda pairs, weights, flags, capacity: (weights > 0.3) | (flags[:, None] != 0),
    "capacity": lambda pairs, weights, flags, capacity: within(pairs, capacity),
    "larger_capacity": lambda pairs, weights, flags, capacity: within(pairs, capacity + 1),
}
STORAGE = pytest.mark.parametrize("is_stacked", [False, True], ids=["modules", "stacked"])
EXAMPLE = torch.zeros(12, Steered.hidden), torch.ones(12, dtype=torch.long)


class Skips(Steered):
    """Keeps the pairs that pass the rules `kept`, in their order, and skips an expert if none passes `tested`."""

    def __init__(self, kept, tested, is_stacked=False):
        super().__init__()
        self.kept, self.tested, self.is_stacked = kept.split(), tested.split(), is_stacked
        if is_stacked:
            self.up, self.down = (nn.Parameter(torch.stack([each[n].weight for each in self.experts])) for n in (0, 2))
            del self.experts

    def run(self, index, x):
        if self.is_stacked:
            return F.linear(F.linear(x, self.up[index]).relu(), self.down[index])
        return self.experts[index](x)

    def forward(self, x, flags):
        (weights, ids), out, capacity = self.route(x), torch.zeros_like(x), len(x) // 4
        for index in range(self.count):
            tested = kept = ids == index
            for name in self.tested:
                tested = tested & RULES[name](tested, weights, flags, capacity)
            for name in self.kept:
                kept = kept & RULES[name](kept, weights, flags, capacity)
            if tested.any():
                token, slot = torch.where(kept)
                out = out.index_add(0, token, self.run(index, x[token]) * weights[token, slot, None])
        return x + out


def assert_same_steps(blocks):
    """Compare steps on so few tokens that experts lose all their pairs in each way. The smallest have no capacity."""
    for tokens, scale, _ in itertools.product((1, 3, 4, 8), (0.1, 0.5, 3), range(4)):
        x, flags, results = torch.randn(tokens, Steered.hidden) * scale, torch.randint(3, (tokens,)), []
        for block in blocks:
            block.zero_grad()
            results.append(block(x.clone().requires_grad_(), flags))
            results[-1].square().sum().backward()
        torch.testing.assert_close(*results)
        assert_same_gradients(*blocks)


@STORAGE
@pytest.mark.parametrize(
    ("kept", "tested"),
    [
        ("capacity", ""),
        ("capacity threshold", ""),
        ("capacity threshold", "threshold"),
        ("capacity threshold", "threshold capacity"),
        ("mask capacity threshold", "mask"),
        ("mask capacity threshold", "threshold"),
        ("threshold", "lower_threshold"),
        ("mask_of_ones", "mask"),
    ],
)
def test_a_looser_test_leaves_the_same_gradients_out(kept, tested, is_stacked):
    blocks = rewritten(Skips(kept, tested, is_stacked), EXAMPLE)
    with no_fallback():
        assert_same_steps(blocks)


@pytest.mark.parametrize(
    ("kept", "tested", "is_stacked"),
    [
        ("mask", "any_flag", False),
        ("threshold", "any_slot", False),
        ("mask threshold", "either", True),
        ("capacity threshold", "larger_capacity threshold", True),
    ],
)
def test_a_looser_test_that_no_rule_describes_trains_as_it_was(kept, tested, is_stacked):
    blocks = rewritten(Skips(kept, tested, is_stacked), EXAMPLE)
    with pytest.warns(UserWarning, match="gets a gradient or None by another rule"):
        assert_same_steps(blocks)


@pytest.mark.parametrize(
    ("kept", "tested", "reason"),
    [
        ("mask", "mask_of_ones", "a token loses an expert's result"),
        ("threshold", "last_slot", "a token loses an expert's result"),
        ("capacity threshold", "higher_threshold", "it skips every expert"),
        ("mask capacity threshold", "capacity threshold", "a token loses an expert's result"),
        ("mask capacity threshold", "capacity lower_threshold", "a token loses an expert's result"),
    ],
)
def test_a_test_that_skips_kept_pairs_is_declined(kept, tested, reason):
    (declined,) = moe_compiler.explain(Skips(kept, tested), EXAMPLE).declined
    assert reason in declined.reason
