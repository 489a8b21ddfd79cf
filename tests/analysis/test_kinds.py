"""Dropped pairs, other ways to choose, and other experts."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import moe_compiler
from moe_compiler.analysis import crosscheck, planner
from tests.corpus import dropping, kinds, routed
from tests.corpus.dropping import Dropping
from tests.support.helpers import (
    assert_close_gradients,
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    fused_calls,
    gradients,
    no_fallback,
    rewritten,
)

pytestmark = pytest.mark.filterwarnings("ignore:moe-compiler copies")


def with_example(block):
    module = block()
    return rewritten(module, module.example())


@pytest.mark.parametrize("block", [each for each in kinds.KINDS if each is not kinds.DropoutInExperts])
def test_kind_fuses_and_trains(block):
    module, original = with_example(block)
    tolerance = 2e-3 if block is kinds.HalfPrecisionResults else 1e-4  # a result may round to the next float16
    for sizes, shift in [((1, 1), 0), ((3, 50), 0), ((2, 40), 3)]:  # the shift crowds a few experts
        x, *rest = module.example(*sizes)
        assert_fused_and_same(module, original, x + shift, *rest, tolerance=tolerance)
    assert_trains_fused_and_same(module, original, x + shift, *rest, tolerance=tolerance)


def inputs():
    """On both sides of each capacity, and with all tokens near one another, so that they choose alike."""
    yield from (torch.randn(*sizes, dropping.HIDDEN) for sizes in [(1, 1), (2, 7), (3, 41)])
    for sizes in [(1, 12), (1, 13), (1, 14), (2, 150)]:
        yield 3 * torch.randn(dropping.HIDDEN) + 0.3 * torch.randn(*sizes, dropping.HIDDEN)


@pytest.mark.parametrize("seed", range(len(dropping.SPELLINGS)))
def test_composition_drops_the_same_pairs(seed):
    spelling = dropping.SPELLINGS[seed]
    expert = list(dropping.EXPERT_KINDS)[seed % len(dropping.EXPERT_KINDS)]
    module, original = rewritten(Dropping(seed, spelling, expert))
    for x in inputs():
        assert_fused_and_same(module, original, x, tolerance=1e-4)
    assert_trains_fused_and_same(module, original, x)


@pytest.mark.parametrize(("mutation", "spelling"), dropping.MUTATIONS)
def test_mutation_keeps_its_result(mutation, spelling):
    module = Dropping(dropping.MUTATIONS.index((mutation, spelling)), spelling, mutation=mutation).eval()
    original, report = copy.deepcopy(module), moe_compiler.rewrite(module)
    for x in inputs():
        assert_same(module, original, x, tolerance=1e-4)
    assert_close_gradients(gradients(module, x), gradients(original, x))
    assert bool(report.fused) == (mutation in ("one_more", "one_less", "renormalised")), report
    assert all(each.source and "analysis failed" not in each.reason for each in report.declined)


class LargestTensor(TorchDispatchMode):
    """Also refuses each op whose shape depends on values, since it would wait for a device."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.dynamic_output_shape not in op.tags, op
        result = op(*args, **(kwargs or {}))
        self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


def test_one_hot_tensors_are_never_made():
    module, _ = rewritten(Dropping(0, dropping.one_hot_tensors, mutation="renormalised").eval())
    with torch.no_grad(), no_fallback(), LargestTensor() as largest:
        module(torch.randn(2, 1000, dropping.HIDDEN))
    assert largest.size <= 2000 * 3 * dropping.HIDDEN


class Dropped(kinds._Block):
    """With experts that give ones, but for dropout."""

    def __init__(self, place):
        super().__init__()
        self.place = place

    def route(self, rows):
        weights, ids = super().route(rows)
        return weights / weights, ids

    def run_expert(self, index, rows):
        def at(place, values):
            return F.dropout(values, 0.25, self.training, inplace=place == "inner") if place == self.place else values

        expert = self.experts[index]
        return at("output", expert.down(at("inner", 2 * expert.up(at("input", rows)).abs())))


@pytest.mark.parametrize("place", ["input", "inner", "output"])
def test_dropout_has_the_right_distribution_and_repeats(place):
    module = Dropped(place)
    for expert in module.experts:
        for layer in (expert.up, expert.down):
            nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    module, original = rewritten(module)
    x = torch.full((1, 2000, kinds.HIDDEN), 0.5)

    def seeded(function, seed):
        torch.manual_seed(seed)
        out = function(leaf := x.clone().requires_grad_())
        return out.detach(), torch.autograd.grad(out.square().sum(), leaf)[0]

    with no_fallback():
        first, again, other = seeded(module, 0), seeded(module, 0), seeded(module, 1)
        recomputed = seeded(lambda rows: checkpoint(module, rows, use_reentrant=False), 0)
        assert fused_calls(module, x)
    torch.testing.assert_close([again, recomputed], [first, first], rtol=0, atol=0)
    assert not torch.equal(first[0], other[0])
    # Each of a token's two experts keeps a feature on its own, three times in four.
    kept = first[0] * 0.75
    torch.testing.assert_close(kept, kept.round())
    shares = kept.round().long().flatten().bincount() / kept.numel()
    torch.testing.assert_close(shares, torch.tensor([1, 6, 9]) / 16, atol=0.01, rtol=0)
    assert_fused_and_same(module.eval(), original.eval(), x)


@pytest.mark.filterwarnings("ignore:moe-compiler runs the original")
@pytest.mark.parametrize("slope", [lambda x: (x > 0) * 2 * x.clamp(max=50), lambda x: 2.01 * x.relu()])
def test_a_backward_that_is_not_the_derivative_is_kept(slope):
    class Wrong(kinds._SquaredRelu):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope(ctx.saved_tensors[0])

    class Block(kinds._Block):
        def run_expert(self, index, rows):
            return self.experts[index].down(Wrong.apply(self.experts[index].up(rows)))

    (module, original), x = rewritten(Block()), 100 * torch.randn(2, 9, kinds.HIDDEN)
    assert_fused_and_same(module, original, x)
    assert_close_gradients(gradients(module, x), gradients(original, x))


def test_compiles_as_one_graph_exports_and_pickles():
    blocks = (kinds.DropsOverflow(), kinds.ExpertsChooseTokens(), kinds.OneLayerExperts())
    (module, original), x = rewritten(nn.Sequential(*blocks)), 1 + torch.randn(3, 20, kinds.HIDDEN)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    got, want = (list(gradients(each, x).values()) for each in (compiled, original))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
    for each in (torch.export.load(io.BytesIO(file.getvalue())).module(), pickle.loads(pickle.dumps(module))):
        assert_fused_and_same(each, original, x + 1)


def test_dropped_pairs_can_be_quantised_and_a_chain_says_why_not():
    original = nn.Sequential(kinds.DropsOverflow(), kinds.OneExpertIsIdentity(), kinds.OneLayerExperts()).eval()
    model, x = copy.deepcopy(original), 2 + torch.randn(2, 30, kinds.HIDDEN)
    with pytest.warns(UserWarning, match="did not quantise every block"):
        report = moe_compiler.quantize(model, "int8")
    assert [each.path for each in report.fused] == ["0", "1"] and "not two matmuls" in report.declined[0].reason
    for ours, theirs in zip(model, original, strict=True):
        assert_same(ours, theirs, x, tolerance=3e-2)


def test_convolutions_can_be_quantised():
    module, x = kinds.ConvolutionExperts().eval(), torch.randn(2, 30, kinds.HIDDEN)
    original = copy.deepcopy(module)
    assert moe_compiler.quantize(module, "int8").fused
    assert_same(module, original, x, tolerance=3e-2)


def test_a_convolution_across_tokens_is_left_alone():
    module = kinds.ConvolutionExperts()
    for expert in module.experts:
        expert[0] = nn.Conv1d(kinds.HIDDEN, kinds.INNER, 3, padding=1)
    assert not moe_compiler.explain(module).fused


@pytest.mark.parametrize("keeps", [True, False])
def test_a_made_up_mask_leaves_tokens_in(keeps):
    class Block(kinds._Block):
        def run(self, x, is_kept):
            weights, ids = self.route(rows := x.flatten(0, 1))
            ids = ids.masked_fill(~is_kept.view(-1, 1), -1)
            return self.mix(rows, weights, ids) if is_kept.any() else rows

    Block.forward = (lambda s, x, x_mask: s.run(x, x_mask)) if keeps else lambda s, x, pad_mask: s.run(x, ~pad_mask)
    assert moe_compiler.explain(Block()).fused


def test_a_look_alike_is_reported():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 8)])

        def forward(self, x):
            return sum(expert(x) for expert in self.experts)

    (declined,) = moe_compiler.explain(Mixture()).declined
    assert "how it chooses among its experts" in declined.reason and "sum(expert(x)" in declined.source


def test_a_failed_crosscheck_is_the_reason_given(monkeypatch):
    """The statements that are tried next have known rows, on which idle experts' writes must leave the sum as zeros."""
    monkeypatch.setattr(crosscheck, "_tolerance", lambda: -1)
    assert "the fused result differs" in str(moe_compiler.rewrite(kinds.ConvolutionExperts()))


class TwoThresholds(kinds._Block):
    """The first test lets a NaN pass, and the second drops it. For any other weight, the second is idle."""

    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where((ids == index) & ~(weights <= 0.2) & (weights > 0.1))
            total.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return total

    forward = mix


def test_a_nan_weight_is_dropped_if_one_of_two_thresholds_drops_it():
    x, weights, ids = torch.randn(30, kinds.HIDDEN), *torch.rand(30, kinds.EXPERTS).topk(2)
    original = copy.deepcopy(module := TwoThresholds())
    moe_compiler.rewrite(module, (x, weights, ids))
    weights[::3, 0] = torch.nan
    assert_same(module, original, x, weights, ids)


class SmallCapacity(kinds._Block):
    """Keeps no pair at all of a few tokens, which hides what it does with unusual ids and weights."""

    def __init__(self, rule):
        super().__init__()
        self.rule = rule

    def forward(self, x, weights, ids):
        total, ids = torch.zeros_like(x), ids % kinds.EXPERTS if self.rule == "wraps" else ids
        for index, expert in enumerate(self.experts):
            is_chosen = (ids == index) | ((ids == -1) & (self.rule == "takes -1") & (index == 0))
            token, slot = (each[: len(x) // 24] for each in torch.where(is_chosen))
            result = expert(x[token]) * weights[token, slot, None]
            if self.rule == "counts once":
                total[token] += result
            else:
                total.index_add_(0, token, result)
        return total


@pytest.mark.parametrize("rule", ["none", "wraps", "takes -1", "counts once"])
def test_a_small_capacity_hides_no_rule_for_unusual_ids(rule, monkeypatch):
    monkeypatch.setattr(planner, "crosscheck", lambda *_: None)  # it sees only what random routings happen to show
    x, weights, ids = torch.randn(300, kinds.HIDDEN), *torch.rand(300, kinds.EXPERTS).topk(2)
    original = copy.deepcopy(module := SmallCapacity(rule))
    report = moe_compiler.rewrite(module, (x, weights, ids))
    assert report.fused or rule != "none"
    ids[:4] = torch.tensor([[-1, 2], [1, 1], [kinds.EXPERTS - 1, 3], [kinds.EXPERTS, 2]])
    assert_same(module, original, x, weights, ids)


class ZeroExpertAndSmallCapacity(routed.ScalesAFirstZeroExpertInPlace):
    """One id has no matmuls, so the last id lies beyond the number of experts that a trace shows."""

    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = (each[: len(rows) // 8] for each in torch.where(ids == index))
            result = torch.zeros_like(rows[token]) if index == self.zero else expert(rows[token])
            total.index_add_(0, token, result * weights[token, slot, None])
        return total


def test_a_small_capacity_hides_no_expert():
    assert_fused_and_same(*rewritten(ZeroExpertAndSmallCapacity()), torch.randn(3, 40, kinds.HIDDEN))
