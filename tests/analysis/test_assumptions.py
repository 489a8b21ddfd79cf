"""What the analysis takes to be known of ids, gates and sizes must be true, or the block would fuse wrongly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from moe_compiler.analysis import planner
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    gradients,
    rewritten,
)
from tests.support.idle import Steered

pytestmark = pytest.mark.filterwarnings("ignore:moe-compiler runs the original")
HIDDEN, INNER, EXPERTS = 8, 20, 4


@pytest.fixture(autouse=True)
def without_the_numerical_check(monkeypatch):
    """It would hide a false assumption here, and yet is skipped for any block with dropout."""
    monkeypatch.setattr(planner, "crosscheck", lambda *_: None)


class Block(nn.Module):
    """`choose(block, rows)` gives the ids. It runs after the sum is made, so it is among the fused statements."""

    def __init__(self, choose=None, experts=EXPERTS):
        super().__init__()
        self.choose, self.router = choose, nn.Linear(HIDDEN, experts)
        self.up = nn.Parameter(torch.randn(experts, HIDDEN, INNER) / 3)
        self.down = nn.Parameter(torch.randn(experts, INNER, HIDDEN) / 4)

    def expert(self, index, rows):
        return (rows @ self.up[index]).relu() @ self.down[index]

    def forward(self, rows):
        total = torch.zeros_like(rows)
        ids = self.choose(self, rows)
        for index in range(len(self.up)):
            is_chosen = (ids == index).any(-1)
            total[is_chosen] += self.expert(index, rows[is_chosen])
        return total


def assert_unchanged(module, example, *args):
    """Whether or not the block fuses, it must give its original's result."""
    original = copy.deepcopy(module)
    moe_compiler.rewrite(module, example)
    assert_same(module, original, *args)


def test_the_ids_of_two_heads_may_be_equal():
    def choose(block, rows):
        return torch.stack([block.router(rows), block.router(-rows.flip(1))], 1).argmax(-1)

    assert_unchanged(Block(choose), (torch.randn(9, HIDDEN),), torch.randn(60, HIDDEN))


def test_sorted_ids_are_no_indices_of_their_slots():
    class Sorts(Block):
        def forward(self, rows):
            total, scores = torch.zeros_like(rows), self.router(rows).softmax(-1)
            ids = scores.topk(2).indices.sort(-1).values
            weights = scores.gather(1, ids)
            for index in range(EXPERTS):
                token, slot = torch.where(ids == index)
                total.index_add_(0, token, self.expert(index, rows[token]) * weights[token, slot, None])
            return total

    assert_fused_and_same(*rewritten(Sorts(), (torch.randn(9, HIDDEN),)), torch.randn(60, HIDDEN))


def test_the_range_of_a_remainder_may_grow_with_the_tokens():
    class Hashes(Block):
        def forward(self, rows, keys):
            total, ids = torch.zeros_like(rows), keys % (rows.shape[0] // 6 + 1)
            scores = self.router(rows)
            for index in range(EXPERTS):
                token, _ = torch.where(ids == index)
                total.index_add_(0, token, self.expert(index, rows[token]) * scores[token, index, None])
            return total

    rows, keys = torch.randn(60, HIDDEN), torch.arange(60)[:, None]
    assert_unchanged(Hashes(), (rows[:9], keys[:9]), rows, keys)


def test_masked_ids_of_two_heads_do_not_excuse_an_undefined_sum():
    class Overwrites(Block):
        def forward(self, rows):
            weights, ids = torch.stack([self.router(rows), self.router(-rows)], 1).softmax(-1).max(-1)
            ids, total = ids.masked_fill(weights < 0.2, -1), torch.zeros_like(rows)
            for index in range(EXPERTS):
                token, slot = torch.where(ids == index)
                total[token] += self.expert(index, rows[token]) * weights[token, slot, None]
            return total

    (declined,) = moe_compiler.explain(Overwrites(), (torch.randn(9, HIDDEN),)).declined
    assert "undefined" in declined.reason


def test_a_list_of_tokens_may_name_one_twice():
    class Twice(Block):
        def forward(self, rows):
            scores = self.router(rows).softmax(-1)
            lists, total = scores.topk(1, dim=0).indices.expand(2, -1).contiguous(), torch.zeros_like(rows)
            for index in range(EXPERTS):
                token = lists[:, index]
                total.index_add_(0, token, self.expert(index, rows[token]) * scores[token, index, None])
            return total

    assert_unchanged(Twice(), (torch.randn(9, HIDDEN),), torch.randn(20, HIDDEN))


def test_a_rule_for_two_experts_that_a_sequence_has_both_chosen():
    class Skips(Block):
        def forward(self, x, ids):
            total, is_kept = torch.zeros_like(x), ~((ids == 1).any(-1) & (ids == 7).any(-1))
            for index in range(len(self.up)):
                sequence, _ = torch.where((ids == index) & is_kept[:, None])
                total.index_add_(0, sequence, self.expert(index, x[sequence]))
            return total

    x = torch.randn(3, 5, HIDDEN)
    assert_unchanged(Skips(experts=12), (x, torch.tensor([[0, 1]] * 3)), x, torch.tensor([[7, 1]] * 3))


@pytest.mark.parametrize(
    "rule", [lambda flags: flags.sum(1) != 8, lambda flags: ~(flags[:, 2] & flags[:, 9] & ~flags[:, 4])]
)
def test_a_rule_for_some_sets_of_flags(rule):
    class Skips(Block):
        def forward(self, rows, flags):
            total, is_kept = torch.zeros_like(rows), self.choose(flags)
            for index in range(len(self.up)):
                is_chosen = flags[:, index] & is_kept
                total[is_chosen] += self.expert(index, rows[is_chosen])
            return total

    rows, flags = torch.randn(90, HIDDEN), torch.rand(90, 12) < 0.6
    assert_unchanged(Skips(rule, experts=12), (rows, flags), rows, flags)


def test_a_special_case_for_a_balanced_load():
    class Balances(Block):
        def forward(self, rows, ids):
            total, counts = torch.zeros_like(rows), ids.flatten().bincount(minlength=6)
            is_balanced = bool(counts.max() == counts.min())
            for index in range(6):
                token, _ = torch.where(ids == index)
                total.index_add_(0, token, self.expert(0 if is_balanced else index, rows[token]))
            return total

    given = torch.randn(3, HIDDEN), torch.arange(6).view(3, 2)
    assert_unchanged(Balances(experts=6), given, *given)


class Skipping(Block):
    """`choose(x)` says whether to leave the third expert out."""

    def forward(self, x):
        ids, total = self.router(x).argmax(-1), torch.zeros_like(x)
        for index in range(EXPERTS):
            if not (index == 2 and self.choose(x)):
                total[ids == index] += self.expert(index, x[ids == index])
        return total


def test_python_may_multiply_two_sizes_that_probes_have_each_had():
    module = Skipping(lambda x: len(range(x.shape[0])) * len(range(x.shape[1])) > 20000)
    assert_unchanged(module, (torch.randn(2, 9, HIDDEN),), torch.randn(30, 700, HIDDEN))


def test_a_size_may_be_tested_against_a_product_of_the_models_own():
    module = Skipping(lambda x: x.shape[0] / HIDDEN == INNER)
    assert_unchanged(module, (torch.randn(9, HIDDEN),), torch.randn(HIDDEN * INNER, HIDDEN))


class Gumbel(Block):
    def forward(self, rows):
        gates = F.gumbel_softmax(self.router(rows), hard=True)
        total = torch.zeros_like(rows)
        for index in range(EXPERTS):
            total = self.choose(self, index, rows, gates[:, index], total)
        return total


def on_its_own_tokens(block, index, rows, gate, total):
    total[gate.bool()] += block.expert(index, rows[gate.bool()]) * gate[gate.bool(), None]
    return total


def on_all_tokens_unless_idle(block, index, rows, gate, total):
    return total + block.expert(index, rows) * gate[:, None] if gate.any() else total


@pytest.mark.parametrize("add_expert", [on_its_own_tokens, on_all_tokens_unless_idle])
def test_straight_through_gates_fuse_and_keep_the_gradients_of_their_zeros(add_expert):
    module, original = rewritten(Gumbel(add_expert), (rows := torch.randn(30, HIDDEN),))
    assert_fused_and_same(module, original, rows)
    assert_close_gradients(gradients(module, rows), gradients(original, rows))


def test_a_sum_may_be_added_to_a_tensor_whose_features_cannot_be_viewed_as_rows():
    class Adds(Block):
        def forward(self, x, total):
            weights, ids = self.router(x.flatten(1)).softmax(-1).topk(2)
            for index in range(EXPERTS):
                token, slot = torch.where(ids == index)
                result = self.expert(index, x[token].flatten(1)) * weights[token, slot, None]
                total = total.index_add_(0, token, result.unflatten(1, (-1, 2)))
            return total

    x = torch.randn(9, HIDDEN // 2, 2)
    assert_fused_and_same(*rewritten(Adds(), (x, x.clone())), x, torch.randn(9, 2, HIDDEN // 2).mT)


def test_an_error_that_made_up_routing_causes_is_not_blamed_on_the_example():
    def choose(block, rows):
        scores, ids = block.router(rows).softmax(-1).topk(2)
        ids.masked_fill(scores < 0.2, -1).flatten().bincount()
        return ids

    module = Block(choose)
    nn.init.zeros_(module.router.weight), nn.init.zeros_(module.router.bias)
    assert_unchanged(module, (rows := torch.randn(30, HIDDEN),), rows)


class RenumbersItsIds(Steered):
    """`out[tokens] += ...` is only defined while a token's ids differ."""

    def __init__(self, renumber):
        super().__init__()
        self.renumber = renumber

    def mix(self, x, weights, ids):
        ids = self.renumber(ids)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if index == 3:
                self.seen = ids.clone()
            token, slot = torch.where(ids == index)
            out[token] += expert(x[token]) * weights[token, slot, None]
        return out


def test_ids_that_arithmetic_merges_are_no_longer_distinct():
    (declined,) = moe_compiler.explain(RenumbersItsIds(lambda ids: ids // 2)).declined
    assert "chooses twice" in declined.reason


def test_shifted_ids_are_still_distinct():
    assert_trains_fused_and_same(*rewritten(RenumbersItsIds(lambda ids: ids - 1)), torch.randn(30, Steered.hidden))
