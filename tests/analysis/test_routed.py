"""Top-k blocks that differ from a plain one in a detail of their ids, their router, their loop or their arguments."""

import copy

import pytest
import torch
from torch import nn

import moe_compiler
from tests.corpus import routed
from tests.corpus.kinds import HIDDEN, _Block, _Mlp
from tests.support.helpers import (
    assert_fused_and_same,
    assert_trains_fused_and_same,
    fused_calls,
    no_fallback,
    rewritten,
)


def assert_runs_and_trains_fused(module, original):
    for x in (torch.rand(1, 1, HIDDEN), torch.randn(3, 50, HIDDEN)):
        assert_fused_and_same(module, original, x, tolerance=1e-4)
    assert_trains_fused_and_same(module.train(), original.train(), x)


def reason_for(module, example_inputs=None):
    (declined,) = moe_compiler.explain(module, example_inputs).declined
    return declined.reason


@pytest.mark.parametrize("block", routed.BLOCKS)
def test_block_that_is_rewritten_in_eval_mode_runs_and_trains_fused(block):
    assert_runs_and_trains_fused(*rewritten(block().eval()))


def test_every_pair_may_have_no_weight():
    assert_fused_and_same(*rewritten(routed.SkipsZeroWeightsAndUnsorts()), torch.full((2, 3, HIDDEN), 2.0))


def test_masked_ids_that_leave_rows_unwritten_are_declined():
    class Masked(routed.BlendsByWhere):
        def route(self, rows):
            weights, ids = super().route(rows)
            return weights, ids.masked_fill(rows[:, :1] > 1, -1)

    assert "uninitialised" in reason_for(Masked())


class DropoutOnMaskedIds(_Block):
    route = routed.MasksIdsInPlaceAndAssigns.route

    def make_expert(self, index):
        return nn.Sequential(_Mlp(), nn.Dropout(0.5))


class DropoutOnEachTokenOnce(_Block):
    """A repeated id would get one mask for both its slots, so in training the top-k must be among the statements."""

    def make_expert(self, index):
        return nn.Sequential(_Mlp(), nn.Dropout(0.5))

    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            taken = (ids == index).any(-1)
            total[taken] += expert(rows[taken]) * (weights * (ids == index)).sum(-1, keepdim=True)[taken]
        return total


@pytest.mark.parametrize("block", [DropoutOnMaskedIds, DropoutOnEachTokenOnce])
def test_dropout_trains_fused_after_a_rewrite_in_eval_mode(block):
    module, original = rewritten(block().eval())
    x = -torch.rand(1, 1, HIDDEN).expand(1, 4000, HIDDEN).contiguous()
    with no_fallback():
        got, want = module.train()(x)[0], original.train()(x)[0]
        assert fused_calls(module, x) > 0
    assert (got == 0).double().mean().item() == pytest.approx(0.25, abs=0.01)  # both experts' masks are drawn apart
    torch.testing.assert_close(got.mean(0), want.mean(0), rtol=0, atol=0.1 * want.std(0).max().item())
    assert_fused_and_same(module.eval(), original.eval(), torch.randn(2, 9, HIDDEN))


def test_one_dropout_mask_for_all_experts_of_a_token_is_not_fused():
    class Shared(_Block):
        def mix(self, rows, weights, ids):
            total, dropped = torch.zeros_like(rows), None
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                dropped = nn.functional.dropout(rows[ids[:, 0] >= 0], 0.5) if dropped is None else dropped
                total.index_add_(0, token, expert(dropped[token]) * weights[token, slot, None])
            return total

    assert "share one dropout mask" in reason_for(Shared())


def test_a_check_before_the_loop_still_raises():
    module, _ = rewritten(routed.ChecksItsTokens())
    with pytest.raises(AssertionError):
        module(torch.full((1, 2, HIDDEN), torch.nan))


def test_a_check_inside_the_loop_is_not_fused_away():
    class Checks(_Block):
        def run_expert(self, index, rows):
            result = super().run_expert(index, rows)
            assert (result.abs() >= 0).all()
            return result

    assert not moe_compiler.explain(Checks()).fused


def best_two(scores: torch.Tensor):
    weights, ids = scores.softmax(-1).topk(2)
    return weights, ids


def doubled(rows: torch.Tensor):
    return 2 * rows


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_torchscript_may_route_but_not_be_part_of_an_expert():
    choose, double = map(torch.jit._script.script, (best_two, doubled))

    class Routes(_Block):
        def route(self, rows):
            return choose(self.router(rows))

    class Computes(_Block):
        def run_expert(self, index, rows):
            return double(super().run_expert(index, rows))

    assert_runs_and_trains_fused(*rewritten(Routes()))
    assert "TorchScript" in reason_for(Computes())


@pytest.mark.parametrize("kind", [list, tuple])
def test_an_argument_may_have_an_item_for_each_sequence(kind):
    class Sharpened(_Block):
        def forward(self, x, sharpness):
            logits = self.router(x) * torch.tensor(sharpness).view(len(x), 1, 1)
            return self.mix(x.flatten(0, 1), *logits.flatten(0, 1).softmax(-1).topk(2)).view(x.shape)

    module, original = rewritten(Sharpened(), (torch.randn(2, 9, HIDDEN), kind([3, 5])))
    assert_trains_fused_and_same(module, original, torch.randn(4, 20, HIDDEN), kind([1, 2, 3, 4]))


def test_a_check_that_only_training_makes_is_left_out_of_the_fused_statements():
    class ChecksInTraining(_Block):
        def forward(self, x):
            rows = x.reshape(-1, HIDDEN)
            ranked, ids = self.router(rows).topk(3)
            gates = rows.new_zeros(len(rows), 6).scatter(1, ids[:, :2], ranked[:, :2].softmax(-1))
            load = torch.distributions.Normal(0.0, 1.0).cdf(ranked - rows[:, :1]).sum(0) if self.training else None
            owner, token = gates.t().nonzero().unbind(1)
            groups = rows[token].split((gates > 0).sum(0).tolist())
            results = torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True)])
            return torch.zeros_like(rows).index_add(0, token, results * gates[token, owner, None]), load

    module, original = rewritten(ChecksInTraining().eval())
    assert_runs_and_trains_fused(module, original)
    assert_fused_and_same(module.eval(), original.eval(), torch.randn(2, 5, HIDDEN))
    status = moe_compiler.status(module)[""]
    assert (status.fused, status.unfused) == (7, 0)


def test_an_argmax_finds_the_first_slot_of_a_repeated_id():
    module, original = rewritten(routed.SlotByArgmax())
    module.route = original.route = lambda rows: (rows[:, :2].sigmoid(), (rows[:, 2:4] > 0).long())
    assert_fused_and_same(module, original, torch.randn(2, 20, HIDDEN))


class WeightsByExpert(_Block):
    """Takes its ids as an argument, and looks each slot's weight up by the expert."""

    def forward(self, x, ids):
        weights, total = self.router(x).softmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, _ = torch.where(ids == index)
            total.index_add_(0, token, expert(x[token]) * weights[token, index, None])
        return total


@pytest.mark.parametrize("top_k", [2, 3])
def test_a_repeated_id_counts_each_time_with_its_experts_weight(top_k):
    x, ids = torch.randn(40, HIDDEN), torch.randint(2, (40, top_k))
    module = WeightsByExpert()
    module, original = rewritten(module, (x, torch.rand(40, len(module.experts)).topk(top_k).indices))
    assert_fused_and_same(module, original, x, ids)
    assert_trains_fused_and_same(module, original, x, ids)


MADE_BY_EXEC = """
class Expert(nn.Sequential):
    pass

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.scale = nn.Linear(32, 4), 1.0
        self.experts = nn.ModuleList(Expert(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 32)) for _ in range(4))

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            batch, token, slot = torch.where(ids == index)
            total[batch, token] += self.scale * expert(x[batch, token]) * weights[batch, token, slot, None]
        return total
"""


@pytest.mark.parametrize("names", [{}, {"__name__": "made"}])
def test_a_class_may_be_made_by_exec(names):
    exec(MADE_BY_EXEC, scope := {"torch": torch, "nn": nn, **names})
    module, original = rewritten(scope["Block"]())
    assert_runs_and_trains_fused(module, original)
    module.scale = original.scale = 2.0
    assert_fused_and_same(module, original, torch.randn(2, 5, HIDDEN))


class MaskedExperts(nn.ModuleList):
    def forward(self, rows, ids, weights, mask=None):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self):
            token, slot = torch.where(ids == index if mask is None else (ids == index) & mask.view(-1, 1).bool())
            total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return total


class HandsItsMaskOn(_Block):
    def __init__(self):
        super().__init__()
        self.experts = MaskedExperts(self.experts)

    def forward(self, x, mask=None):
        weights, ids = self.route(rows := x.reshape(-1, HIDDEN))
        return self.experts(rows, ids, weights, mask).view(x.shape)


class UsesItsMask(_Block):
    def forward(self, x, mask=None):
        weights, ids = self.route(rows := x.reshape(-1, HIDDEN))
        return MaskedExperts.forward(self.experts, rows, ids, weights, mask).view(x.shape)


@pytest.mark.parametrize(("block", "dtype"), [(HandsItsMaskOn, torch.long), (UsesItsMask, torch.float32)])
def test_a_call_may_bring_a_mask_that_the_analysis_did_not_see(block, dtype):
    module, original = rewritten(block())
    for shape in ((2, 9), (1, 1), (3, 40)):
        x, mask = torch.randn(*shape, HIDDEN), torch.randint(-1, 3, shape).to(dtype)
        assert_fused_and_same(module, original, x, mask=mask)
    assert_trains_fused_and_same(module, original, x, mask=mask)
    assert_fused_and_same(module, original, x)


class LabelForEachSequence(_Block):
    def example(self, batch, length):
        return torch.randn(batch, length, HIDDEN), torch.arange(batch) % 2

    def forward(self, x, labels):
        logits = self.router(x) * (1.0 + labels).view(len(x), 1, 1)
        return self.mix(x.flatten(0, 1), *logits.flatten(0, 1).softmax(-1).topk(2)).view(x.shape)


class RouterHasItsOwnInput(_Block):
    def example(self, batch, length):
        return tuple(torch.randn(batch, length, HIDDEN) for _ in range(3))

    def forward(self, x, base, context):
        return base + self.mix(x.flatten(0, 1), *self.route(context.flatten(0, 1))).view(x.shape)


@pytest.mark.parametrize("block", [LabelForEachSequence, RouterHasItsOwnInput])
def test_a_block_with_further_inputs_fuses_without_an_example(block):
    original = copy.deepcopy(module := block())
    assert not moe_compiler.rewrite(module).declined
    assert_fused_and_same(module, original, *module.example(2, 9))
    assert_trains_fused_and_same(module, original, *module.example(5, 30))
    moe_compiler.restore(module)
    assert type(module) is block
