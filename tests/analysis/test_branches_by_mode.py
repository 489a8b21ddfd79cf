"""Blocks that run their experts in other code when they train, or when they decode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_compiler
from tests.corpus.kinds import EXPERTS, HIDDEN, INNER, TOP_K, _Block
from tests.support.helpers import (
    assert_fused_and_same,
    assert_same,
    assert_trains_fused_and_same,
    no_fallback,
    rewritten,
)


class PredictsCountsInEval(_Block):
    """Trains as a top-k block. In eval mode, each expert takes as many tokens as pass its threshold."""

    def __init__(self):
        super().__init__()
        self.register_buffer("thresholds", torch.full((EXPERTS,), 1 / EXPERTS))

    def forward(self, x):
        if self.training:
            return super().forward(x)
        rows = x.reshape(-1, HIDDEN)
        scores, total = self.router(rows).softmax(-1), torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            weight, token = scores[:, index].topk(torch.where(scores[:, index] > self.thresholds[index], 1, 0).sum())
            total[token] += expert(rows[token]) * weight[:, None]
        return total.view(x.shape)


def test_a_block_that_is_declined_in_eval_mode_still_trains_fused():
    original, x = copy.deepcopy(module := PredictsCountsInEval().eval()), torch.randn(3, 7, HIDDEN)
    report = moe_compiler.rewrite(module)
    assert report.fused[0].training_only and not report.fused[0].eval_only and "(training only)" in str(report)
    with pytest.warns(UserWarning, match="runs the original") as caught:
        assert_same(module, original, x)
    assert "raised" not in str(caught[0].message)
    assert_trains_fused_and_same(module.train(), original.train(), x)


def test_such_a_block_is_not_quantised():
    with pytest.raises(ValueError, match="nothing to quantise"):
        moe_compiler.quantize(PredictsCountsInEval().eval(), "int8")


class GathersWeightsToDecode(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, INNER, HIDDEN) * 0.2)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INNER) * 0.2)

    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        weights, ids = self.router(rows).softmax(-1).topk(TOP_K)
        if x.shape[1] == 1:
            h = F.gelu(torch.einsum("tkih,th->tki", self.up[ids], rows))
            total = (torch.einsum("tkhi,tki->tkh", self.down[ids], h) * weights[..., None]).sum(1)
        else:
            total = torch.zeros_like(rows)
            for index in range(EXPERTS):
                token, slot = torch.where(ids == index)
                result = F.gelu(rows[token] @ self.up[index].T) @ self.down[index].T
                total.index_add_(0, token, result * weights[token, slot, None])
        return total.view(x.shape)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_branch_for_decoding_is_fused_once_a_call_has_taken_it(batch):
    module, original = rewritten(GathersWeightsToDecode())
    with pytest.warns(UserWarning, match="fused from the next call on"):
        assert_same(module, original, torch.randn(batch, 1, HIDDEN))
    for shape in [(1, 1), (5, 1), (2, 9)]:
        assert_fused_and_same(module, original, x := torch.randn(*shape, HIDDEN))
        assert_trains_fused_and_same(module, original, x)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_branch_for_decoding_is_fused(dynamic):
    (module, original), ops = rewritten(GathersWeightsToDecode()), []

    def backend(graph, _):
        ops.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=dynamic)
    with no_fallback():
        for shape in [(2, 9), (3, 1), (1, 1), (1, 4)]:
            assert_same(compiled, original, torch.randn(*shape, HIDDEN))
    assert any("moe_compiler" in op for op in ops) and not any("einsum" in op for op in ops)


class TakesTheLargestResult(_Block):
    """For the shapes that `is_special` picks, it runs all experts, in a way that cannot be fused."""

    def __init__(self, is_special):
        super().__init__()
        self.is_special = is_special

    def forward(self, x):
        if self.is_special(*x.shape[:2]):
            return torch.stack([expert(x) for expert in self.experts]).amax(0)
        rows = x.reshape(-1, HIDDEN)
        (weights, ids), total = self.router(rows).softmax(-1).topk(TOP_K), torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return total.view(x.shape)


@pytest.mark.parametrize(
    ("is_special", "special", "dynamic"),
    [
        (lambda batch, length: length == 1, (1, 1), None),
        (lambda batch, length: length == 1, (3, 1), True),
        (lambda batch, length: length > 5000, (1, 5001), False),
    ],
    ids=["decoding", "decoding in any batch", "long sequences"],
)
def test_a_compiled_branch_that_cannot_fuse_warns_when_it_is_taken(is_special, special, dynamic):
    module, original = rewritten(TakesTheLargestResult(is_special))
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=dynamic)
    with no_fallback():
        for shape in [(1, 3), (2, 9)]:
            assert_same(compiled, original, torch.randn(*shape, HIDDEN))
    with pytest.warns(UserWarning, match="runs the original TakesTheLargestResult.forward"):
        assert_same(compiled, original, torch.randn(*special, HIDDEN))
