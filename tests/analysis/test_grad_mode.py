"""Loops that switch gradients off or on for some of their statements, or that detach their sum."""

import warnings
from contextlib import nullcontext

import pytest
import torch

import moe_compiler
from tests.support.helpers import assert_close_gradients, assert_fused_and_same, no_fallback, rewritten
from tests.support.idle import Steered, assert_same_gradients, tokens_for


class Loop(Steered):
    def mix(self, x, weights, ids):
        out = self.start(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            self.add(out, index, expert, x[token], token, weights[token, slot, None])
        return self.finish(out)

    def start(self, x):
        return torch.zeros_like(x)

    def add(self, out, index, expert, rows, token, weight):
        out.index_add_(0, token, expert(rows) * weight)

    def finish(self, out):
        return out


class NoGradients(Loop):
    def add(self, *arguments):
        with torch.no_grad():
            super().add(*arguments)


class NoGradientsForTheSum(Loop):
    def add(self, out, index, expert, rows, token, weight):
        result = expert(rows) * weight
        with torch.no_grad():
            out.index_add_(0, token, result)


class LastExpertIsFrozen(Loop):
    def add(self, out, index, *others):
        with torch.set_grad_enabled(torch.is_grad_enabled() and index < self.count - 1):
            super().add(out, index, *others)


class LastExpertUnderNoGrad(Loop):
    def add(self, out, index, *others):
        if index < self.count - 1:
            return super().add(out, index, *others)
        with torch.no_grad():
            return super().add(out, index, *others)


class ScalesInPlace(Loop):
    def finish(self, out):
        with torch.no_grad():
            return out.mul_(2)


class TouchesAnIdleExpert(NoGradients):
    def add(self, out, index, expert, rows, token, weight):
        if len(token):
            super().add(out, index, expert, rows, token, weight)
        else:
            with nullcontext() if index == 2 else torch.no_grad():
                out[0, 0] += 0 * expert[0].weight.sum()


class StartsFromTheTokens(NoGradients):
    def start(self, x):
        return x.clone()


class StartsFromASharedExpert(NoGradients):
    def __init__(self):
        super().__init__()
        self.shared = self.make_expert()

    def start(self, x):
        return self.shared(x)


class DetachesItsSum(Loop):
    def mix(self, x, weights, ids):
        out = self.start(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out = out.detach() if self.detaches(index) else out
            out.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return out

    def detaches(self, index):
        return True


class DetachesItsSumOnce(DetachesItsSum):
    def detaches(self, index):
        return index == 2


class DetachesItsSumOfTheTokens(DetachesItsSum):
    def start(self, x):
        return x * 2


class SumsThroughData(Loop):
    def start(self, x):
        return x * 2

    def add(self, out, *arguments):
        super().add(out.data, *arguments)


class SumsThroughDataOnce(Loop):
    def add(self, out, index, *others):
        super().add(out.data if index == 0 else out, index, *others)


class AddsOutOfPlace(Loop):
    def mix(self, x, weights, ids):
        out = x.clone()
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            with torch.no_grad():
                out = out.index_add(0, token, expert(x[token]) * weights[token, slot, None])
        return out


@pytest.mark.parametrize("kind", [NoGradients, NoGradientsForTheSum, AddsOutOfPlace])
def test_a_sum_without_gradients_runs_fused(kind):
    module, original = rewritten(kind())
    x = tokens_for(0, 1).requires_grad_()
    assert_fused_and_same(module, original, x.detach())
    with no_fallback():
        assert not module(x).requires_grad and not original(x).requires_grad


@pytest.mark.parametrize(
    "kind",
    [
        LastExpertIsFrozen,
        LastExpertUnderNoGrad,
        ScalesInPlace,
        TouchesAnIdleExpert,
        StartsFromTheTokens,
        StartsFromASharedExpert,
        DetachesItsSum,
        DetachesItsSumOnce,
        DetachesItsSumOfTheTokens,
        SumsThroughData,
        SumsThroughDataOnce,
    ],
)
def test_a_sum_that_is_partly_cut_off_keeps_its_gradients(kind):
    blocks, found, x = rewritten(kind()), [], tokens_for(0, 3)
    for block in blocks:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "moe-compiler runs the original")
            found.append({"out": (out := block(leaf := x.clone().requires_grad_())).detach()})
        out.sum().backward()
        found[-1] |= {} if leaf.grad is None else {"x": leaf.grad}
    assert_close_gradients(*found)
    assert_same_gradients(*blocks)


class SwitchesOnForAnIdleExpert(Loop):
    def add(self, out, index, expert, rows, token, weight):
        if len(token):
            super().add(out, index, expert, rows, token, weight)
        else:
            with torch.enable_grad() if index == 2 else nullcontext():
                out[0, 0] += 0 * expert[0].weight.sum()


class SwitchesOnForOneToken(Loop):
    def add(self, out, *arguments):
        if len(out) > 1:
            super().add(out, *arguments)
        else:
            with torch.enable_grad():
                super().add(out, *arguments)


@pytest.mark.parametrize("kind", [SwitchesOnForAnIdleExpert, SwitchesOnForOneToken])
def test_gradients_that_a_rare_branch_switches_on_are_kept(kind):
    moe_compiler.rewrite(module := kind())
    with torch.no_grad():
        assert module(tokens_for(0, 1)[:1]).requires_grad


class ClearsItsTokensAfterwards(Loop):
    def forward(self, x):
        out = super().forward(x := x * 2)
        x.data[:2] = 0
        return out


class ClearsItsWeightsAfterwards(Loop):
    def forward(self, x):
        weights, ids = self.route(x)
        out = self.mix(x, weights := weights.softmax(-1), ids)
        weights.data.zero_()
        return out


@pytest.mark.parametrize("kind", [ClearsItsTokensAfterwards, ClearsItsWeightsAfterwards])
def test_a_later_write_through_data_leaves_the_experts_gradients_alone(kind):
    blocks = module, original = rewritten(kind())
    assert_fused_and_same(module, original, x := tokens_for(0, 3))
    with pytest.warns(UserWarning, match="through a detached view"):
        module(x).sum().backward()
    original(x).sum().backward()
    assert_same_gradients(*blocks)
