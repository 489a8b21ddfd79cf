import pytest
import torch
from torch import nn

import moe_compiler
from tests.corpus import idioms
from tests.support.helpers import assert_fused_and_same, assert_trains_fused_and_same, rewritten
from tests.support.idle import Steered

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("block", [*idioms.FUSABLE, *idioms.CAPACITIES])
def test_idiom_fuses_and_is_right_at_other_sizes(block):
    module, original = rewritten(block().to(DEVICE).eval())
    for batch, length in [(1, 1), (4, 1), (2, 37), (3, 300)]:
        assert_fused_and_same(module, original, torch.randn(batch, length, 32, device=DEVICE))
    assert_fused_and_same(module, original, 30 * torch.randn(2, 9, 32, device=DEVICE))
    assert_fused_and_same(module, original, torch.randn(1, 1, 32, device=DEVICE).repeat(1, 700, 1))
    assert_trains_fused_and_same(module, original, torch.randn(2, 9, 32, device=DEVICE))


@pytest.mark.parametrize("block", [idioms.SortSplit, idioms.SortNumpyOffsets])
def test_sorted_rows_of_top_1_are_told_from_the_tokens(block):
    module, original = rewritten(block(top_k=1).eval())
    for length in (1, 37):
        assert_fused_and_same(module, original, torch.randn(2, length, 32))
    assert_trains_fused_and_same(module, original, torch.randn(2, 9, 32))


@pytest.mark.parametrize(
    "block", [idioms.SkipEmpty, idioms.LoopOverUnique, idioms.SlotThenExpert, idioms.SortSplit, idioms.SortNumpyOffsets]
)
def test_an_example_may_send_every_token_to_one_expert(block):
    experts = type("Experts", (block,), {"forward": block.mix})(top_k=1).eval()
    module, original = rewritten(experts, (torch.randn(1, 32), torch.tensor([[2]]), torch.rand(1, 1)))
    assert_fused_and_same(module, original, torch.randn(37, 32), torch.randint(8, (37, 1)), torch.rand(37, 1))


REASONS = {
    idioms.Overwrites: ("a token loses an expert's result", "out[token] = "),
    idioms.MixesTokens: ("mixes values of different tokens", "rows.mean(0)"),
}


def test_an_odd_expert_keeps_its_own_activation():
    module, original = rewritten(idioms.OneOddExpert().eval())
    assert_fused_and_same(module, original, 3 * torch.randn(2, 50, 32))


@pytest.mark.parametrize("block", idioms.LOOK_ALIKES)
def test_look_alike_is_declined_with_its_reason_and_line(block):
    module = block().to(DEVICE).eval()
    before = dict(vars(module))
    report = moe_compiler.rewrite(module)
    (declined,), (reason, line) = report.declined, REASONS[block]
    assert not report.fused and reason in declined.reason
    assert "idioms.py" in declined.source and line in declined.source
    assert type(module) is block and vars(module) == before


@pytest.mark.parametrize("block", [idioms.LoopOverHit, idioms.GatherWeights, idioms.DenseMasked, idioms.WeightOnInput])
@pytest.mark.parametrize(
    ("hidden", "inner", "experts", "top_k"), [(8, 8, 8, 8), (16, 16, 16, 1), (21, 42, 2, 2), (7, 3, 3, 2)]
)
def test_sizes_that_coincide(block, hidden, inner, experts, top_k):
    module, original = rewritten(block(hidden, inner, experts, top_k).eval())
    for batch, length in [(1, 1), (1, hidden), (experts, 5)]:
        assert_fused_and_same(module, original, torch.randn(batch, length, hidden))


class Heads(Steered):
    def __init__(self, inner, outputs):
        self.inner, self.outputs = inner, outputs
        super().__init__()

    def make_expert(self):
        return nn.Sequential(nn.Linear(self.hidden, self.inner), nn.ReLU(), nn.Linear(self.inner, self.outputs))

    def forward(self, x):
        (weights, ids), out = self.route(x), x.new_zeros(len(x), self.outputs)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out = self.add_expert(out, expert, x, token, weights[token, slot, None])
        return out


@pytest.mark.parametrize(("inner", "outputs"), [(24, 1), (1, 8)])
def test_a_layer_with_one_feature_is_named_as_the_reason(inner, outputs):
    (declined,) = moe_compiler.explain(Heads(inner, outputs)).declined
    assert "only one output feature" in declined.reason


def test_two_output_features_are_enough():
    assert_fused_and_same(*rewritten(Heads(24, 2)), torch.randn(9, Heads.hidden))
