"""A fused block's result has the original's strides, and relies on no call whose result may have changed."""

import collections

import pytest
import torch
from torch import nn

import moe_compiler
from tests.analysis.test_equivalence import assert_alike
from tests.corpus.kinds import ExpertsChooseTokens
from tests.corpus.plain import HIDDEN, Block, tokens
from tests.support.helpers import assert_fused_and_same, assert_same, rewritten

pytestmark = pytest.mark.filterwarnings("ignore:moe-compiler runs the original")


class Starting(Block):
    def __init__(self, start):
        super().__init__()
        self.start = start

    def forward(self, x):
        weights, ids = self.route(x)
        out = self.start(x)
        for index, expert in enumerate(self.experts):
            row, column, slot = torch.where(ids == index)
            out[row, column] += expert(x[row, column]) * weights[row, column, slot, None]
        return out


@pytest.mark.parametrize(
    "start",
    [
        torch.zeros_like,
        torch.clone,
        lambda x: x.new_zeros(x.shape),
        lambda x: torch.zeros_like(x, memory_format=torch.contiguous_format),
    ],
)
@torch.no_grad()
def test_the_result_has_the_originals_strides(start):
    module, original = rewritten(Starting(start))
    wide = torch.randn(5, HIDDEN, 6)
    for x in (tokens(), tokens().transpose(0, 1), tokens()[:, ::2], wide.mT, tokens(1, 9).expand(3, -1, -1)):
        assert_fused_and_same(module, original, x)
        assert module(x).stride() == original(x).stride()


class AddsOutOfPlace(Block):
    def __init__(self, add):
        super().__init__()
        self.add = add

    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        weights, ids = self.route(rows)
        places, results = [], []
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            places.append(token)
            results.append(expert(rows[token]) * weights[token, slot, None])
        transposed = rows.T.contiguous().T
        return self.add(torch.zeros_like(transposed), torch.cat(places), torch.cat(results))


@pytest.mark.parametrize(
    "add",
    [
        lambda out, token, rows: out.index_add(0, token, rows),  # which is always contiguous
        lambda out, token, rows: out.index_put((token,), rows, accumulate=True),  # which keeps its strides
    ],
)
@torch.no_grad()
def test_a_sum_into_transposed_zeros_has_the_originals_strides(add):
    module, original = rewritten(AddsOutOfPlace(add))
    assert_fused_and_same(module, original, x := tokens())
    assert module(x).stride() == original(x).stride()


def test_a_hook_on_a_router_among_the_fused_statements():
    module, original = rewritten(ExpertsChooseTokens().half())
    for each in (module, original):
        each.router.register_forward_hook(lambda _, args, logits: logits[:, [1, 0, 2, 3, 4, 5]].float().half())
    assert_same(module, original, torch.randn(2, 9, 32).half(), tolerance=5e-3)


def test_a_sum_that_is_stored_before_the_loop():
    class Model(Block):
        def mix(self, rows, weights, ids):
            self.last = out = torch.zeros_like(rows)
            token, slot = torch.where(ids >= 0)
            every = torch.stack([expert(rows) for expert in self.experts], 1)
            return out.index_add_(0, token, every[token, ids[token, slot]] * weights[token, slot, None])

    assert_alike(Model, lambda model: (model(tokens()), model.last))


@pytest.mark.parametrize("make", [collections.OrderedDict, collections.Counter, dict])
def test_a_dict_of_any_class_that_the_loop_fills(make):
    class Model(Block):
        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            self.loads = make()
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                self.loads[index] = len(token)
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            return out

    moe_compiler.rewrite(model := Model())
    model(tokens(2, 9))
    assert type(model.loads) is make and sum(model.loads.values()) == 2 * 9 * 2


def test_a_private_variable_that_outlives_the_loop():
    class Model(Block):
        def mix(self, rows, weights, ids):
            __count, out = 0, torch.zeros_like(rows)
            for index, expert in enumerate(self.experts):
                token, slot = torch.where(ids == index)
                __count = __count + len(token) * index
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            self.weighted_count = __count
            return out

    assert_alike(Model, lambda model: (model(tokens()), model.weighted_count))


def test_a_router_that_gives_ids_for_which_the_loop_raises():
    class Model(Block):
        def setup(self):
            self.router = nn.Linear(HIDDEN, self.count + 2)

        def mix(self, rows, weights, ids):
            out = torch.zeros_like(rows)
            for index in ids.unique().tolist():
                token, slot = torch.where(ids == index)
                out.index_add_(0, token, self.experts[index](rows[token]) * weights[token, slot, None])
            return out

    moe_compiler.rewrite(model := Model())
    with pytest.raises(IndexError):
        model(tokens(2, 50))
